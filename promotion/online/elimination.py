"""Algorithm 2, thresholded successive elimination, over any bounds.

From Komiyama, Malkomes, Cheng and McCourt, "Bridging Offline and Online Experimentation:
Constraint Active Search for Deployed Performance Optimization". Remark 9 there allows any
anytime-valid bounds in place of Hoeffding's.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from promotion.arrays import Ints, Mask
from promotion.online.bounds import Interval


class Bounds(Protocol):
    """A source of rewards that keeps confidence bounds on every arm."""

    def draw(self, arm: int, active: Mask) -> None:
        """Spend one round on `arm`."""

    def interval(self) -> Interval:
        """L and U, given all rounds so far."""


@dataclass(frozen=True)
class Elimination:
    """The arm drawn in each round, and the arms still active after the last."""

    draws: Ints
    active: Mask

    @property
    def most_drawn(self) -> int:
        """The paper's output. It can be worse than the baseline, so only the gate promotes."""
        return int(np.bincount(self.draws).argmax())


def active_set(bounds: Interval, threshold: float) -> Mask:
    """Ψ = {i : U_i ≥ y0 and U_i ≥ max_j L_j}."""
    return np.asarray((bounds.upper >= threshold) & (bounds.upper >= bounds.lower.max()))


def among(bounds: Interval, arms: Mask) -> Interval:
    """Bounds under which only `arms` can be active, and no other arm eliminates them."""
    return Interval(*(np.where(arms, bound, -np.inf) for bound in bounds))


def leader(bounds: Interval, active: Mask) -> int:
    """I(t) = argmax of U_i over Ψ."""
    return int(np.where(active, bounds.upper, -np.inf).argmax())


def eliminate(bounds: Bounds, rounds: Iterable[object], threshold: float) -> Elimination:
    """Run `rounds`, the paper's range(T), against y0 = `threshold`, while any arm is active."""
    interval = bounds.interval()
    active = interval.upper > -np.inf  # all, unless some were ruled out beforehand
    draws: list[int] = []
    for _ in rounds:
        if not active.any():
            break
        arm = leader(interval, active)
        bounds.draw(arm, active)
        draws.append(arm)
        interval = bounds.interval()
        active = active_set(interval, threshold)
    return Elimination(np.array(draws, dtype=np.int64), active)


class HoeffdingBounds:
    """The paper's bounds for rewards in [0, 1]: ŷ_i ± √(log(N_i² / η) / 2 N_i)."""

    def __init__(self, pull: Callable[[int], float], arms: int, eta: float) -> None:
        self._pull = pull
        self._eta = eta
        self._count = np.zeros(arms)
        self._total = np.zeros(arms)

    def draw(self, arm: int, active: Mask) -> None:
        self._count[arm] += 1
        self._total[arm] += self._pull(arm)

    def interval(self) -> Interval:
        drawn = self._count > 0
        count = np.maximum(self._count, 1)
        mean = self._total / count
        radius = np.sqrt(np.log(count**2 / self._eta) / (2 * count))
        return Interval(np.where(drawn, mean - radius, 0.0), np.where(drawn, mean + radius, 1.0))

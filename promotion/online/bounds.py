"""Confidence sequences for a mean: finite-sample, variance-adaptive, valid at every look.

Take observations x_t with conditional means μ_t, each known beforehand to be at least low_t.
For a bet λ > 0 and any centre m_t ≤ low_t + 1/λ that is fixed before x_t is seen,

    Π_t exp(λ (m_t − μ_t)) · (1 + λ (x_t − m_t))

is a non-negative supermartingale, because 1 + u ≤ exp(u). So is a weighted average over bets,
and by Ville's inequality it ever reaches 1/α with probability at most α. The μ_t enter only
through their sum, so the bound covers the *average* mean so far, however that drifts.

Bounding the logarithm by a parabola would give the empirical-Bernstein mixture; keeping the
logarithm is tighter. The centre is 0 except on a row whose worst case could ruin the bet.
There it moves down, which costs the bet a little wealth instead of its life.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from promotion.arrays import Floats, Ints, ratio

# The largest share of its wealth that a bet may lose on one observation.
STAKE = 0.9
# Bets in units of 1/scale. The smallest suits about a billion observations. Stored tallies hold
# one number for each, so the bets and their prior are part of the stored formats.
BETS = STAKE * 0.5 ** np.arange(14)
# The four largest share most of the prior evenly, since most proofs come from one of them. A
# smaller bet needs so many observations that a smaller weight costs it little.
PRIOR = np.minimum(BETS, BETS[3])
LOG_WEIGHTS = np.log(PRIOR / PRIOR.sum())
# Values handled at a time, so that the passes over them stay in the processor's cache.
CHUNK = 1 << 15


class Interval(NamedTuple):
    """A lower and an upper bound for each arm."""

    lower: Floats
    upper: Floats


@dataclass(frozen=True)
class Observations:
    """Each arm's observed advantages, and the range each was known to lie in beforehand.

    All arrays have shape (arms, observations). The bounds cover the mean under `weights`, which
    must be fixed beforehand too. An observation of weight 0 does not count.
    """

    values: Floats
    low: Floats
    high: Floats
    weights: Floats

    @classmethod
    def of(
        cls,
        values: Floats,
        low: Floats | float,
        high: Floats | float,
        weights: Floats | float = 1.0,
    ) -> Self:
        return cls(values, *(np.broadcast_to(a, values.shape) for a in (low, high, weights)))

    def __getitem__(self, part: slice | Ints) -> Self:
        return type(self)(*(array[:, part] for array in vars(self).values()))

    def weighted(self, array: Floats) -> Floats:
        return np.where(self.weights > 0, array, 0.0) * self.weights


@dataclass(frozen=True)
class Tally:
    """All that the bounds need to know of any number of observations. Tallies add up.

    `scale` is the size of an ordinary worst case, and sets the largest bet. `gains` and
    `losses`, shape (arms, bets), hold the log wealth from betting for and against each arm.
    The other arrays have shape (arms,).

    Where `scale` is only the worst case seen, on these observations and on `vetted` others, a
    rarer one may be worse by `unseen`. N observations can miss a case as rare as log(2/α) / N,
    and the bounds are widened by what it would cost.
    """

    scale: Floats | float
    count: Ints
    weight: Floats
    total: Floats
    gains: Floats
    losses: Floats
    unseen: Floats | float = 0.0
    vetted: int = 0

    @classmethod
    def empty(
        cls, arms: int, scale: Floats | float, unseen: Floats | float = 0.0, vetted: int = 0
    ) -> Self:
        nothing = cls.of(Observations.of(np.empty((arms, 0)), 0.0, 0.0), scale)
        return replace(nothing, unseen=unseen, vetted=vetted)

    @classmethod
    def of(cls, seen: Observations, scale: Floats | float) -> Self:
        arms, count = seen.values.shape
        total, (gains, losses) = np.zeros(arms), np.zeros((2, arms, len(BETS)))
        step, unit = max(1, CHUNK // arms), np.reshape(scale, (-1, 1))
        for start in range(0, count, step):
            part = seen[start : start + step]
            values = part.weighted(part.values)
            total += values.sum(axis=1)
            gains += _log_wealth(values / unit, part.weighted(part.low) / unit)
            losses += _log_wealth(values / -unit, part.weighted(part.high) / -unit)
        counted = (seen.weights > 0).sum(axis=1)
        return cls(scale, counted, seen.weights.sum(axis=1), total, gains, losses)

    def plus(self, seen: Observations) -> Self:
        return self._joined(self.of(seen, self.scale), 1)

    def __add__(self, other: Self) -> Self:
        return self._joined(other, 1)

    def __sub__(self, earlier: Self) -> Self:
        return self._joined(earlier, -1)

    def _joined(self, other: Self, sign: int) -> Self:
        names = "count", "weight", "total", "gains", "losses"
        return replace(self, **{n: getattr(self, n) + sign * getattr(other, n) for n in names})

    @property
    def mean(self) -> Floats:
        """Each arm's estimated advantage; NaN for an arm with no observations."""
        return self.total / np.where(self.count > 0, self.weight, np.nan)

    def interval(self, alpha: float) -> Interval:
        """Bounds that each fail, at any look ever, with probability at most `alpha`.

        An arm with no observations, or one that is not a number, is unbounded.
        """
        usable = (self.count > 0) & np.isfinite(self.total)
        sums = _lowest_sum(np.where(usable[:, None], [self.gains, self.losses], 0.0), alpha)
        means = np.where(usable, self.scale * sums / np.where(usable, self.weight, 1), -np.inf)
        means -= ratio(self._allowance(alpha), self.count + self.vetted)
        return Interval(means[0], -means[1])

    def needed(self, alpha: float, margin: float) -> Floats:
        """About how many observations in all would prove each arm, were the rest like these."""
        wealth = self.gains - np.outer(self.weight / self.scale, BETS) * margin
        growth = wealth / np.maximum(self.count, 1)[:, None]
        target = -np.log(alpha) - LOG_WEIGHTS
        counts = np.divide(target, growth, out=np.full_like(growth, np.inf), where=growth > 0)
        rare = ratio(self._allowance(alpha), self.mean - margin) - self.vetted
        return np.asarray(counts.min(axis=1) + rare.clip(0))

    def _allowance(self, alpha: float) -> Floats:
        return np.asarray(self.unseen * np.log(2 / alpha))


def _log_wealth(values: Floats, low: Floats) -> Floats:
    """Σ_t λ m_t + log(1 + λ (x_t − m_t)) for each arm and bet."""
    # A value outside a range that the user declared counts in full; it is never clipped.
    low = np.minimum(low, values)
    worst = np.fmin.reduce(low, axis=None)
    wealth = np.empty((len(values), len(BETS)))
    with np.errstate(invalid="ignore"):
        for column, bet in enumerate(BETS):
            if bet * worst >= -STAKE:
                wealth[:, column] = np.log1p(bet * values).sum(axis=1)
            else:
                shift = np.minimum(bet * low + STAKE, 0.0)
                returns = np.maximum(bet * values - shift, -STAKE)  # only rounding goes lower
                wealth[:, column] = (shift + np.log1p(returns)).sum(axis=1)
    return wealth


def _lowest_sum(log_wealth: Floats, alpha: float) -> Floats:
    """The s at which Σ_bets weight · exp(log_wealth − λ s) falls to 1/alpha.

    The logarithm of that sum is convex and decreasing in s, and Newton's method starts on its
    left, so every iterate is itself a valid bound.
    """
    excess = log_wealth + LOG_WEIGHTS + np.log(alpha)
    total: Floats = (excess / BETS).max(axis=-1)
    for _ in range(5):
        terms = np.exp(excess - BETS * total[..., None])
        mass = terms.sum(axis=-1)
        total = total + np.log(mass) * mass / (terms @ BETS)
    return total

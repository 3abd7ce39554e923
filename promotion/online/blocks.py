"""The block test: is the advantage steady from day to day, or did a few days carry it?

Requests of one day share their luck, so a bound on the period seen says little about the next.
The test is a one-sided t-test on daily totals, which counts each day once. It allows for luck
that lingers from one day to the next, and for candidates that share their luck.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil
from typing import Literal, Self

import numpy as np
from scipy.special import stdtrit

from promotion.arrays import Floats, Ints, Mask, ratio, sums_by
from promotion.online.bounds import Observations

# Blocks to cut traffic into when it has no dates.
SLICES = 20
# Ids are hashed into this many blocks. Merging independent ids leaves the blocks independent.
BUCKETS = 1024
# The sign-flip test tries every pattern of signs, or this many at random.
FLIPS = 1 << 13
# A correlation above this is a trend more than it is luck, and `holds_lately` answers for those.
MOST_LINGERING = 0.78
# The most that is assumed of luck which cannot be seen through the noise.
MOST_HIDDEN = 0.7

# The first three follow one another in time. Units are people or devices, which come and go.
Kind = Literal["days", "periods", "slices", "units", "ids"]


@dataclass(frozen=True)
class Blocks:
    """Each arm's totals in each block. `totals` has shape (4, arms, blocks).

    They are of its weighted advantages, its weights, those advantages' squares, and its requests.
    `column` names the column that the blocks were inferred from, if they were.
    """

    totals: Floats
    kind: Kind = "days"
    column: str = ""

    @classmethod
    def empty(cls, arms: int, kind: Kind = "days", column: str = "") -> Self:
        return cls(np.zeros((4, arms, 0)), kind, column)

    @classmethod
    def of(cls, sums: Floats, weights: Floats) -> Self:
        """Blocks of whose single requests nothing is known."""
        return cls(np.array([sums, weights, 0 * weights, 0 * weights]))

    @property
    def sums(self) -> Floats:
        return np.asarray(self.totals[0])

    @property
    def weights(self) -> Floats:
        return np.asarray(self.totals[1])

    def __len__(self) -> int:
        return int(self.sums.shape[1])

    @property
    def in_time(self) -> bool:
        return self.kind not in ("units", "ids")

    @property
    def count(self) -> Ints:
        """The blocks in which each arm was under test."""
        return np.asarray((self.weights > 0).sum(axis=1))

    def plus(self, numbers: Ints, seen: Observations) -> Self:
        """Add each observation to its block. One numbered −1 belongs to none."""
        size, values = max(len(self), int(numbers.max()) + 1), seen.weighted(seen.values)
        terms = values, seen.weights, values**2, np.sign(seen.weights)
        totals = np.array([sums_by(numbers + 1, term, size + 1)[:, 1:] for term in terms])
        totals[..., : len(self)] += self.totals
        return replace(self, totals=totals)

    def first(self, count: int | None = None) -> Self:
        """Those of the first `count` blocks that have any evidence."""
        used = np.flatnonzero(self.weights[:, :count].any(axis=0))
        return replace(self, totals=self.totals[..., used])

    def excess(self, margin: float) -> Floats:
        """The totals beyond the margin; all 0 for an arm with one that is not a number."""
        usable = np.isfinite(self.sums).all(axis=1, keepdims=True)
        return np.where(usable, self.sums - margin * self.weights, 0.0)


def slices(count: int, at_least: int) -> Ints:
    """Block numbers that cut `count` observations into consecutive, even slices."""
    return np.arange(count) * min(count, max(SLICES, at_least)) // count


def steady(blocks: Blocks, margin: float, alpha: float, at_least: int) -> Mask:
    """Whether each arm has `at_least` blocks, and is significantly above `margin` across them.

    `alpha` is for all arms together. Splitting it evenly wastes most of it on arms that rise and
    fall as one, so an arm also passes if its t is rare for the *largest* t of any arm when whole
    days change sign at random (Westfall and Young's max-t).
    """
    t, enough = _t(blocks, margin), blocks.count >= max(at_least, 2)
    passed = t > _critical(blocks, alpha / len(t))
    if (enough & ~passed & (t > 1)).any():
        signs = _signs(len(blocks))
        largest = _studentised(blocks.excess(margin), blocks.weights, signs).max(axis=0)
        passed |= (largest >= t[:, None] * (1 - 1e-9)).mean(axis=1) <= alpha
    return np.asarray(enough & passed & (t > 0))


def blocks_needed(blocks: Blocks, margin: float, alpha: float) -> Floats:
    """About how many blocks like these would take each arm through the test."""
    t = _t(blocks, margin)
    shortfall = ratio(_critical(blocks, alpha / len(t)), t)
    return np.asarray(np.where(t > 0, blocks.count * shortfall**2, np.inf))


def lately(blocks: Blocks) -> int:
    """How many blocks make the last quarter."""
    return ceil(len(blocks) / 4)


def holds_lately(blocks: Blocks, margin: float) -> Mask:
    """Whether each arm's mean over the last quarter of the blocks is above `margin`."""
    return np.asarray(blocks.excess(margin)[:, len(blocks) - lately(blocks) :].sum(axis=1) > 0)


def lowest_across_ids(blocks: Blocks, alpha: float, worst: Floats | float) -> Floats:
    """A lower bound on each arm's advantage, given only that different ids are independent.

    It is a t-interval with errors clustered by id. N units can also miss a kind of unit as rare
    as log(1/alpha) / N, on which the arm may lose `worst`, so for units that is taken off too.
    """
    # A heavy id, such as the one that all guests share, counts no more than other large ones.
    shrink = ratio(np.quantile(blocks.weights, 0.9, axis=1, keepdims=True), blocks.weights).clip(
        0, 1
    )
    blocks = replace(blocks, totals=blocks.totals * shrink)
    excess, weight = blocks.excess(0.0), blocks.weights.sum(axis=1)
    error = np.sqrt(_variance(excess, blocks.weights, np.ones((1, len(blocks))))[:, 0])
    lower = ratio(excess.sum(axis=1) - _critical(blocks, alpha) * error, weight)
    if blocks.kind == "units":
        with np.errstate(divide="ignore"):  # the share of empty buckets tells how many ids
            units = -BUCKETS * np.log1p(-blocks.count / BUCKETS)
        lower = lower + ratio(worst * np.log(alpha), units)
    return np.where(blocks.count >= 2, lower, -np.inf)


def lingering(blocks: Blocks) -> Floats:
    """How many times more each arm's mean varies than it would if days were independent.

    Luck with a lag-1 correlation r makes that (1 + r) / (1 − r). Here r is pooled over the arms,
    unless an arm's own is higher by over a standard error. From few days the estimate is too low,
    so it is raised.

    Where a share s of the days' variance is only the noise of single requests, that noise hides
    how long the rest lingers. The rest is then given the correlation (r + 2s²) / (1 − s).

    The constants come from simulation, and from models of real bike rentals. They hold alpha over
    28 days at correlations up to 0.5, and twice alpha at 0.7.
    """
    excess, days = blocks.excess(0.0), max(len(blocks), 2)
    mean = ratio(excess.sum(axis=1), blocks.weights.sum(axis=1))
    residuals = excess - mean[:, None] * blocks.weights
    scatter = np.square(residuals).sum(axis=1)
    varying = max(int(np.count_nonzero(scatter)), 1)
    own = ratio((residuals[:, 1:] * residuals[:, :-1]).sum(axis=1), scatter)
    r = np.maximum(own.sum() / varying, own - days**-0.5)
    r = r * (1 + 16 / days) + 0.6 / days + 12 / days**2

    sums, _, squares, requests = blocks.totals
    within = np.nan_to_num(ratio(requests * squares - sums**2, requests - 1)).clip(0).sum(axis=1)
    noise = min(float(ratio(within * (1 - 1 / days), scatter).sum()) / varying, 0.999)
    plain = r.clip(0, MOST_LINGERING)
    hidden = ((r + 2 * noise**2) / (1 - noise)).clip(0, MOST_HIDDEN)
    factors = (1 + plain) / (1 - plain), noise + (1 - noise) * (1 + hidden) / (1 - hidden)
    return np.asarray(np.maximum(*factors))


def _t(blocks: Blocks, margin: float) -> Floats:
    t = _studentised(blocks.excess(margin), blocks.weights, np.ones((1, len(blocks))))[:, 0]
    return np.asarray(t / np.sqrt(lingering(blocks)))


def _studentised(excess: Floats, weights: Floats, signs: Floats) -> Floats:
    """Each arm's total over its standard error, under each pattern of signs: (arms, patterns)."""
    least = 1e-12 * np.square(excess).sum(axis=1, keepdims=True)  # below this is rounding
    return ratio(excess @ signs.T, np.sqrt(np.maximum(_variance(excess, weights, signs), least)))


def _variance(excess: Floats, weights: Floats, signs: Floats) -> Floats:
    """Σ (s·x − h·total)² / (1 − h), where h is a block's share of the weight.

    With equal blocks this gives Student's t. A day of five rows has little say in it, and a
    busy day is not mistaken for a noisy one.
    """
    share = ratio(weights, weights.sum(axis=1, keepdims=True))
    stretch, total = ratio(1.0, 1 - share), excess @ signs.T
    variance = (
        (stretch * excess**2).sum(axis=1, keepdims=True)
        - 2 * total * ((stretch * share * excess) @ signs.T)
        + total**2 * (stretch * share**2).sum(axis=1, keepdims=True)
    )
    return np.asarray(variance.clip(0))


def _critical(blocks: Blocks, alpha: float) -> Floats:
    """Student's, with as many degrees of freedom as the blocks' unequal weights leave."""
    effective = ratio(blocks.weights.sum(axis=1) ** 2, np.square(blocks.weights).sum(axis=1))
    return np.asarray(-stdtrit(np.maximum(effective - 1, 1), alpha))


@lru_cache(4)
def _signs(blocks: int) -> Floats:
    """Patterns of ±1, one to a row. The first changes nothing, so no p-value is ever 0."""
    if 2**blocks <= FLIPS:
        return 1.0 - 2 * (np.arange(2**blocks)[:, None] >> np.arange(blocks) & 1)
    patterns = min(FLIPS, (1 << 22) // blocks + 1)
    signs = np.random.default_rng(0).choice([1.0, -1.0], (patterns, blocks))
    signs[0] = 1.0
    return signs

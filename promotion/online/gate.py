"""The gate: a pure function from evidence to the one arm, if any, that may be promoted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import zip_longest
from typing import Self

import numpy as np

from promotion.arrays import Floats, Ints, Mask
from promotion.online.blocks import Blocks, holds_lately, lowest_across_ids, steady
from promotion.online.bounds import Interval, Tally
from promotion.online.elimination import active_set, among


class Verdict(StrEnum):
    """What the gate says of one arm."""

    PROMOTED = "promoted"  # proven, with the highest lower bound
    HELD = "held"  # the same, but the evidence itself is in doubt, so a person must decide
    FADED = "faded"  # it leads, but was not better over the last quarter of the traffic
    OUTRANKED = "outranked"  # another candidate did better
    UNSTEADY = "unsteady"  # its bound clears the margin, but not across days, or across ids
    UNPROVEN = "unproven"  # its bounds straddle the margin
    WORSE = "worse"  # its upper bound is below the margin
    BLOCKED = "blocked"  # a safeguard ruled it out, whatever its advantage


# From the verdict that is closest to winning to the one that is furthest.
CLOSEST = (
    Verdict.PROMOTED,
    Verdict.HELD,
    Verdict.FADED,
    Verdict.UNSTEADY,
    Verdict.UNPROVEN,
    Verdict.BLOCKED,
    Verdict.WORSE,
)


@dataclass(frozen=True)
class Rules:
    """What counts as proof.

    `min_blocks` of 0 waives the tests over time. `looks` lists the numbers of blocks at which the
    block test may be read while evidence is still arriving; without it, it is read once, on all.
    An arm may be proven worse in AUC by up to `auc_slack`: one figure for all, or one for each.
    """

    alpha: float
    margin: float
    min_blocks: int
    looks: tuple[int, ...] = ()
    auc_slack: float | tuple[float, ...] = 0.0

    @property
    def harm(self) -> float:
        """An arm is harmful when an upper bound falls below this."""
        return min(self.margin, 0.0)

    @property
    def block_alpha(self) -> float:
        return self.alpha / max(len(self.looks), 1)

    def readable(self, blocks: Blocks) -> Blocks:
        """The blocks as they stood at the last look."""
        if not self.looks:
            return blocks
        return blocks.first(max((n for n in self.looks if n <= len(blocks)), default=0))


@dataclass(frozen=True)
class Snapshot:
    """Each arm's estimate and bounds, after that many observations."""

    observations: int
    mean: Floats
    lower: Floats
    upper: Floats

    @classmethod
    def of(cls, tally: Tally, alpha: float) -> Snapshot:
        return cls(int(tally.count.max()), tally.mean, *tally.interval(alpha))


@dataclass(frozen=True)
class Evidence:
    """All that the gate decides on, and what reviewers are shown beside it.

    The gate reads each arm's tally, its totals by day or slice, why it is blocked if it is, its
    totals by each `inferred` time or id, and why its evidence is in doubt if it is.

    For reviewers: the advantage per request under units, the requests served, the way here, each
    segment's tally, a rehearsal's serving probabilities (batches, models), and the baseline's mean
    reward.
    """

    tally: Tally
    blocks: Blocks
    objections: tuple[str | None, ...]
    inferred: tuple[Blocks, ...] = ()
    doubts: tuple[str | None, ...] = ()
    per_request: Floats | None = None
    served: Ints | None = None
    trace: tuple[Snapshot, ...] = ()
    segment_names: tuple[str, ...] = ()
    segments: tuple[Tally, ...] = ()
    shares: Floats | None = None
    baseline: float | None = None

    def doubt(self, arm: int) -> str | None:
        return self.doubts[arm] if self.doubts else None

    def doubting(self, *more: Sequence[str | None]) -> Self:
        """With more doubts, each given for every arm or for none. A reviewer hears them all."""
        each = zip_longest(self.doubts, *more)
        joined = ("; and ".join(dict.fromkeys(filter(None, own))) or None for own in each)
        return replace(self, doubts=tuple(joined))


@dataclass(frozen=True)
class Decision:
    """The gate's answer.

    `best` has passed every test. `failed` has the blocks on which an arm did not, if any.
    """

    best: int | None
    bounds: Interval
    verdicts: tuple[Verdict, ...]
    active: Mask
    proven: Mask
    failed: dict[int, Blocks]

    @property
    def winner(self) -> int | None:
        """The arm that may be promoted without asking anyone."""
        return self.best if Verdict.PROMOTED in self.verdicts else None


def decide(evidence: Evidence, rules: Rules) -> Decision:
    """Among active arms proven at alpha/K, the one with the highest lower bound wins."""
    arms = len(evidence.objections)
    bounds = evidence.tally.interval(rules.alpha / arms)
    allowed = np.array([objection is None for objection in evidence.objections])
    active = active_set(among(bounds, allowed), rules.margin)
    clear = active & (bounds.lower > rules.margin)

    groupings = [
        blocks
        for blocks in (evidence.blocks, *evidence.inferred)
        if clear.any() and (rules.min_blocks or not blocks.in_time)
    ]
    unsteady = _failures(clear, [(b, is_steady(b, evidence.tally, rules)) for b in groupings])
    passed = clear & ~np.isin(np.arange(arms), list(unsteady))
    timed = [b for b in groupings if b.in_time and len(b) >= rules.min_blocks]
    faded = _failures(clear, [(blocks, is_recent(blocks, rules)) for blocks in timed])
    # When the leader has faded, trying the next in line would give luck K chances.
    leaders = [
        int(np.where(own, bounds.lower, -np.inf).argmax()) for own in (clear, passed) if own.any()
    ]
    fallen = next((arm for arm in leaders if arm in faded), None)
    best = leaders[-1] if passed.any() and fallen is None else None
    proven = passed & ~np.isin(np.arange(arms), list(faded)) & (best is not None)

    def verdict(arm: int) -> Verdict:
        if arm == best:
            return Verdict.HELD if evidence.doubt(arm) else Verdict.PROMOTED
        if arm == fallen:
            return Verdict.FADED
        if bounds.upper[arm] < rules.margin:
            return Verdict.WORSE
        if not allowed[arm]:
            return Verdict.BLOCKED
        if passed[arm] or not active[arm]:
            return Verdict.OUTRANKED
        return Verdict.UNSTEADY if clear[arm] else Verdict.UNPROVEN

    verdicts = tuple(map(verdict, range(arms)))
    failed = unsteady if fallen is None else unsteady | {fallen: faded[fallen]}
    return Decision(best, bounds, verdicts, active, proven, failed)


def closest(evidence: Evidence, rules: Rules, verdicts: Sequence[Verdict]) -> int:
    """The arm that won, or else came closest."""
    tally, verdict = evidence.tally, next((v for v in CLOSEST if v in verdicts), verdicts[0])
    needed = np.maximum(tally.needed(rules.alpha / len(verdicts), rules.margin), tally.count.max())
    return min(
        (arm for arm, its in enumerate(verdicts) if its is verdict),
        key=lambda arm: (needed[arm], -np.nan_to_num(tally.mean[arm], nan=-np.inf)),
    )


def proven_worse(evidence: Evidence, rules: Rules) -> Mask:
    """The gate's test of the baseline against each arm: over the rows, and across their days."""
    worse = evidence.tally.interval(rules.alpha / len(evidence.objections)).upper < 0
    blocks = evidence.blocks
    if rules.min_blocks and len(blocks) >= max(rules.min_blocks, 2):
        mirrored = replace(blocks, totals=blocks.totals * np.array([-1, 1, 1, 1])[:, None, None])
        # Whatever the days say, a loss of several times its own uncertainty is no luck.
        lower, upper = evidence.tally.interval(rules.alpha)
        worse &= steady(mirrored, 0.0, rules.alpha, rules.min_blocks) | (
            upper < 2 * (lower - upper)
        )
    return np.asarray(worse)


def is_steady(blocks: Blocks, tally: Tally, rules: Rules) -> Mask:
    """Whether each arm's lead holds when each day, or each id, counts once."""
    if blocks.in_time:
        return steady(rules.readable(blocks), rules.margin, rules.block_alpha, rules.min_blocks)
    level = rules.block_alpha / len(tally.count)
    return lowest_across_ids(blocks, level, tally.scale + tally.unseen) > rules.margin


def is_recent(blocks: Blocks, rules: Rules) -> Mask:
    """Whether each arm leads lately: at the last look too, so that luck gets no more chances."""
    return holds_lately(rules.readable(blocks), rules.margin) & holds_lately(blocks, rules.margin)


def _failures(arms: Mask, tests: list[tuple[Blocks, Mask]]) -> dict[int, Blocks]:
    """The first blocks on which each of `arms` fails."""
    return {
        int(arm): blocks
        for blocks, passed in reversed(tests)
        for arm in np.flatnonzero(arms & ~passed)
    }

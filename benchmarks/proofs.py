"""Requests to a correct promotion, in shadow and in a canary, against a sequential A/B/n test."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

from benchmarks.abn import abn_test, paired_test
from benchmarks.contests import MODELS, Population, contests, levelled, top_fifth
from benchmarks.row import Row, overall
from harness.sets import present
from promotion.arrays import Floats, Ints
from promotion.config import Online
from promotion.online.canary import allocate, favour
from promotion.online.centres import BINS
from promotion.online.elimination import leader
from promotion.online.estimators import Draws, Responses
from promotion.online.gate import Evidence, Rules, decide
from promotion.online.ledger import Batch, Ledger
from promotion.online.rewards import Feedback, Reward

ALPHA, SEEDS, ARMS = 0.05, (100, 101, 102), MODELS - 1
TIMEOUT, NULL_TIMEOUT = 20_000_000, 200_000
CONTESTS, NULL_CONTESTS = 201, 200
# The peer's N*: GrowthBook's default, and its doubles.
TUNINGS = 5000 * 2.0 ** np.arange(11)
# The stronger peers count fewer observations, so they also get its halves.
STRONGER_TUNINGS = 5000 * 2.0 ** np.arange(-5, 11)
REWARD, DEFAULTS = Feedback(0, 1), Online()
# This leaves production √K times an even share of the rest.
UNSHARED_EXPOSURE = 1 - 1 / (1 + ARMS**0.5)


@dataclass(frozen=True)
class Stage:
    """Without a `ramp` it is shadow. `on_each` is the target on every set."""

    ramp: tuple[float, ...] = ()
    shared: bool = True
    target: float | None = None
    on_each: float | None = None
    contests: int = CONTESTS


STAGES = {
    "shadow_requests": Stage(target=15),
    "canary_requests": Stage((ARMS / MODELS,), target=12, on_each=3),
    "canary_requests_default_ramp": Stage(DEFAULTS.ramp),
    "unshared_requests": Stage((UNSHARED_EXPOSURE,), shared=False, target=1.2, contests=41),
}
# A stronger peer for some stages, which has the advantage that ours has.
STRONGER = {
    "shadow_requests": "paired",
    "canary_requests": "triggered",
    "unshared_requests": "adjusted",
}


def looks(timeout: int) -> Ints:
    """Both sides look whenever traffic has grown by 3%, and by 100 requests."""
    steps = np.geomspace(100, timeout, int(np.log(timeout / 100) / np.log(1.03)))
    return np.unique(steps.round(-2)).astype(int)


def our_test(
    contest: Responses, stage: Stage, timeout: int, rng: np.random.Generator
) -> tuple[float, int]:
    """The requests until the gate promotes, or infinity, and the challenger."""
    population = contest if stage.shared else contest.unshared(contest.rewards)

    def batch(size: int, draws: Draws | None) -> Batch:
        requests = population[rng.integers(len(population), size=size)]
        return Batch(requests, np.zeros(size, int), np.ones(size, bool), draws=draws)

    return canary_test(batch, REWARD, stage.ramp, timeout, rng)


def canary_test(
    batch: Callable, reward: Reward, ramp: tuple[float, ...], timeout: int, rng: np.random.Generator
) -> tuple[float, int]:
    """The same for any requests, which `batch` makes. Without a `ramp`, it is shadow."""
    ledger = Ledger.empty(ARMS, reward, paired=not ramp)
    active, best, step, exposed = np.ones(ARMS, dtype=bool), 0, 0, 0
    for size in np.diff(looks(timeout), prepend=0):
        draws = None
        if ramp:
            chances = allocate(favour(ledger, best, active), active, ramp[step])
            served = rng.choice(MODELS, size, p=chances)
            draws = Draws(served, np.broadcast_to(chances[:, None], (MODELS, size)))
            exposed += np.count_nonzero(served)
            step = min(exposed // DEFAULTS.ramp_after, len(ramp) - 1)
        ledger = ledger.plus(batch(size, draws), reward)
        # As in a live round, an arm that leaves a canary stays out.
        pulled = tuple("is out" if ramp and not each else None for each in active)
        decision = decide(Evidence(ledger.tally, ledger.blocks, pulled), Rules(ALPHA, 0, 0))
        if decision.winner is not None:
            return ledger.closed, decision.winner
        if not (active := decision.active).any():
            break
        best = leader(decision.bounds, active)
    return np.inf, 0


def to_correct(contest: Responses, requests: Floats | float, winners: Ints | int) -> Floats:
    means = contest.rewards.mean(axis=1)
    return np.where((means[1:] > means[0])[winners], requests, np.inf)


def stronger_test(peer: str, contest: Responses, rng: np.random.Generator) -> tuple[Floats, Ints]:
    rewards, rest = contest.rewards, (looks(TIMEOUT), ALPHA, STRONGER_TUNINGS, rng)
    if peer == "paired":
        return paired_test(rewards, *rest)
    if peer == "triggered":
        return abn_test(rewards, *rest, triggered=~contest.alike()[0, 1:])
    # It is given the mean reward in each of our bins, which we must learn.
    bins = pd.qcut(contest.hints[0], BINS, labels=False, duplicates="drop")
    centre = pd.Series(rewards.mean(axis=0)).groupby(bins).transform("mean").to_numpy()
    return abn_test(rewards - centre, *rest)


def measure(name: str, searches: list[Population]) -> dict[str, Row]:
    rng, rows = np.random.default_rng(SEEDS), {}
    drawn = list(islice(contests(searches, rng), CONTESTS))
    theirs = np.array(
        [to_correct(c, *abn_test(c.rewards, looks(TIMEOUT), ALPHA, TUNINGS, rng)) for c in drawn]
    )
    for key, stage in STAGES.items():
        ours = [to_correct(c, *our_test(c, stage, TIMEOUT, rng)) for c in drawn[: stage.contests]]
        medians = np.median(theirs[: stage.contests], axis=0)
        note = f"N* = {TUNINGS[medians.argmin()]:,.0f}"
        rows[key] = Row(f"{key}, {name}", np.median(ours), medians.min(), stage.on_each, note=note)
        if peer := STRONGER.get(key):
            tests = [to_correct(c, *stronger_test(peer, c, rng)) for c in drawn[: stage.contests]]
            against = f"{key}, against the {peer} test"
            rows[against] = Row(f"{against}, {name}", np.median(ours), np.median(tests, 0).min())

    promoted, tuning = [], TUNINGS[[np.median(theirs, axis=0).argmin()]]
    stages = STAGES["shadow_requests"], STAGES["canary_requests"]
    for null in map(levelled, drawn[:NULL_CONTESTS]):
        peer = abn_test(null.rewards, looks(NULL_TIMEOUT), ALPHA, tuning, rng)[0][0]
        promoted.append([*(our_test(null, s, NULL_TIMEOUT, rng)[0] for s in stages), peer])
    *rates, peer = np.isfinite(promoted).mean(axis=0)
    for key, rate in zip(("shadow", "canary"), rates, strict=True):
        rows[key] = Row(f"{key}_false_promotions, {name}", rate, peer)
    return rows


def rows() -> Iterator[Row]:
    names, count = present("flights", "mq2008", "bank"), len(SEEDS)
    found = Parallel(-1)(delayed(top_fifth)(name, seed) for name in names for seed in SEEDS)
    sets = Parallel(-1)(
        delayed(measure)(name, found[count * n : count * (n + 1)]) for n, name in enumerate(names)
    )
    for key in sets[0]:
        if key.partition(",")[0] in STAGES:
            target = STAGES[key].target if key in STAGES else None
            yield overall(key, [each[key] for each in sets], target)
        yield from (each[key] for each in sets)

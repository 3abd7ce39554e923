"""Queries to a proof from clicks on MQ2008, against A/B/n, under two models of clicking."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from joblib import Parallel, delayed

from benchmarks.abn import abn_test
from benchmarks.contests import MODELS, Population, top_fifth
from benchmarks.proofs import ALPHA, ARMS, SEEDS, TUNINGS, canary_test, looks
from benchmarks.row import Row, overall
from harness.clicking import CLICK_MODELS, Clicker
from harness.sets import present
from promotion.arrays import Floats, Ints
from promotion.online.clicks import Lists
from promotion.online.estimators import Draws
from promotion.online.ledger import Batch
from promotion.online.rewards import Clicks

K, CONTESTS, NULL_CONTESTS = 10, 31, 100
TIMEOUT, PEER_TIMEOUT, NULL_TIMEOUT = 400_000, 50_000_000, 30_000
# The best challenger must get this share more than production.
SMALLEST_GAIN = 0.01
POSITIONS = np.arange(1.0, K + 1)
# What the peer may count a click as, by its position.
METRICS = {
    "clicks": POSITIONS**0,
    "reciprocal rank": 1 / POSITIONS,
    "first": 1.0 * (POSITIONS == 1),
}
# What makes a ranker truly better. Under a cascade, order changes only where the one click falls.
TRUTH = {"position": METRICS["clicks"], "cascade": METRICS["reciprocal rank"]}


@dataclass(frozen=True)
class Contest:
    """Five rankers' lists, production's first, and the grade of each row."""

    lists: Lists
    grades: Floats
    clicker: Clicker

    def batch(self, queries: Ints, draws: Draws, rng: np.random.Generator) -> Batch:
        items = self.lists.items[:, queries]
        clicks = self.clicker.clicks(self.grades[items[draws.served, np.arange(len(queries))]], rng)
        lists = Lists(items, self.lists.gaps[:, queries], clicks)
        return Batch(None, 0 * queries, queries >= 0, draws=draws, lists=lists)

    def rewards(self, metric: Floats, rng: np.random.Generator) -> Floats:
        """A population for the peer, whose means are exact."""
        grades = self.grades[self.lists.items]
        drawn = (self.clicker.clicks(np.tile(grades, (1, 100, 1)), rng) @ metric).round(1)
        exact = (self.clicker.chances(grades) @ metric).mean(axis=1)
        return drawn + (exact - drawn.mean(axis=1))[:, None]


def contest(search: Population, models: Ints, clicker: Clicker) -> Contest:
    lists = Lists.of(search.predictions[models], search.truth, 0 * search.truth.starts, K)
    return Contest(lists, np.append(search.truth.labels, -1), clicker)


def levelled(search: Population, models: Ints, clicker: Clicker) -> Contest:
    """Each ranker takes each other's place in turn, so that none is better."""
    turns = [contest(search, np.roll(models, turn), clicker).lists for turn in range(MODELS)]
    items, gaps = (np.hstack([getattr(t, name) for t in turns]) for name in ("items", "gaps"))
    return Contest(Lists(items, gaps, turns[0].clicks), np.append(search.truth.labels, -1), clicker)


def ours(found: Contest, timeout: int, rng: np.random.Generator) -> tuple[float, int]:
    def batch(size: int, draws: Draws) -> Batch:
        return found.batch(rng.integers(found.lists.items.shape[1], size=size), draws, rng)

    return canary_test(batch, Clicks(0, 1), (ARMS / MODELS,), timeout, rng)


def measure(name: str, searches: list[Population]) -> list[Row]:
    rng, clicker = np.random.default_rng(SEEDS), CLICK_MODELS[name]
    everyone = [contest(search, slice(None), clicker) for search in searches]
    worth = [
        (clicker.chances(c.grades[c.lists.items]) @ TRUTH[name]).mean(axis=1) for c in everyone
    ]
    own, theirs, level, worse = [], [], [], []
    while len(own) < CONTESTS or len(level) < NULL_CONTESTS:
        search, means = searches[number := rng.integers(len(searches))], worth[number]
        drawn = rng.choice(len(means), MODELS, replace=False)
        drawn = drawn[np.argsort(means[drawn])]
        if len(level) < NULL_CONTESTS:
            level.append(ours(levelled(search, drawn, clicker), NULL_TIMEOUT, rng)[0])
            worse.append(ours(contest(search, drawn[::-1], clicker), NULL_TIMEOUT, rng)[0])
        models = drawn[[1, 0, *range(2, MODELS)]]
        if len(own) < CONTESTS and means[drawn[-1]] >= (1 + SMALLEST_GAIN) * means[drawn[1]]:
            found, better = contest(search, models, clicker), means[models[1:]] > means[models[0]]
            requests, winner = ours(found, TIMEOUT, rng)
            own.append(requests if better[winner] else np.inf)
            tests = (
                abn_test(found.rewards(metric, rng), looks(PEER_TIMEOUT), ALPHA, TUNINGS, rng)
                for metric in METRICS.values()
            )
            theirs.append([np.where(better[winners], each, np.inf) for each, winners in tests])
    peers = dict(zip(METRICS, np.median(theirs, axis=0).min(axis=1), strict=True))
    best, usual = min(peers, key=peers.get), next(m for m in METRICS if METRICS[m] is TRUTH[name])
    return [
        Row(f"ranking_clicks, {name}", np.median(own), peers[best], note=f"the peer counts {best}"),
        Row(f"ranking_clicks, {name}, against {usual} per query", np.median(own), peers[usual]),
        Row(
            f"ranking_clicks_false_promotions, {name}, levelled",
            np.isfinite(level).mean(),
            ALPHA,
            1,
        ),
        Row(
            f"ranking_clicks_false_promotions, {name}, all worse",
            np.isfinite(worse).mean(),
            ALPHA,
            1,
        ),
    ]


def rows() -> Iterator[Row]:
    if present("mq2008"):
        searches = Parallel(-1)(delayed(top_fifth)("mq2008", seed) for seed in SEEDS)
        found = Parallel(-1)(delayed(measure)(name, searches) for name in CLICK_MODELS)
        yield overall("ranking_clicks", [each[0] for each in found], target=20)
        yield from (row for each in found for row in each)

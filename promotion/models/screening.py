"""Trials only have to rank parameters, so they train on a sample. Candidates then get all rows."""

from math import ceil, log2

import numpy as np

from promotion.arrays import Floats, Mask
from promotion.config import Config, Range, Value
from promotion.data.dataset import Dataset
from promotion.data.rows import Rows
from promotion.models.tasks import search_space

# A sample is this share of the rows, unless that leaves too few rows, or too few requests with a
# label other than the commonest: frauds, say, or queries with a relevant result.
SHARE, FEWEST_ROWS, FEWEST_TELLING = 1 / 16, 4000, 1000
PERIODS, FEWEST_ROLLING_ROWS = 3, 8000
BINS = 64
# Without early stopping, a trial takes this many times fewer steps, each as many times longer.
HASTE = 3
# As a refit's rows grow by a factor, its model grows by one of these powers of it. A larger model
# helps on steady data and hurts under drift. Only traffic can tell which, so candidates take turns.
GROWTH = (0.4, 0.0)


def sample(rows: Rows, labels: Floats, seed: int, fewest: int = FEWEST_ROWS) -> Mask:
    """Whole requests, drawn at random."""
    values, counts = np.unique(labels, return_counts=True)
    telling = np.logical_or.reduceat(labels != values[counts.argmax()], rows.starts).sum()
    share = max(SHARE, fewest / len(rows), FEWEST_TELLING / max(int(telling), 1))
    return (np.random.default_rng(seed).random(len(rows.starts)) < share)[rows.requests]


def periods(dataset: Dataset, config: Config) -> list[tuple[Rows, Rows]]:
    """The pairs of rows on which each trial is trained, and then scored.

    A rolling round has the last three periods of history, each about as long as its new rows, and
    each with all the rows before it to train on. Any other round has its validation rows.
    """
    pairs, fewest = [(dataset.train, dataset.validation)], FEWEST_ROWS
    if config.rolling:
        history, fewest = Rows.join(pairs[0]), FEWEST_ROLLING_ROWS
        share = np.clip(dataset.traffic.rows / len(history), 0.1, 0.2)
        period = np.floor((1 - (history.requests + 1) / len(history.starts)) / share)
        cuts = [(history[period > n], history[period == n]) for n in reversed(range(PERIODS))]
        pairs = [pair for pair in cuts if all(_varies(dataset, rows) for rows in pair)] or pairs

    def screened(rows: Rows) -> Rows:
        if config.screens:
            rows = rows[sample(rows, dataset.labels(rows), config.search.seed, fewest)]
        return shuffle_queries(rows)

    return [(screened(train), screened(later)) for train, later in pairs]


def shuffle_queries(rows: Rows) -> Rows:
    """Shuffle each query's rows. XGBoost breaks ties by order, which may give the labels away."""
    if rows.queries is None:
        return rows
    return rows[np.lexsort((np.random.default_rng(0).random(len(rows)), rows.requests))]


def haste(parameters: dict[str, Value], config: Config) -> int:
    """How many times fewer trees a trial of these parameters has than its candidate."""
    fixed = config.rolling and not parameters["early_stopping_rounds"]
    room = int(parameters["num_boost_round"]) >= 100 and float(parameters["eta"]) * HASTE <= 0.5
    return HASTE if config.screens and fixed and room else 1


def grown(
    parameters: dict[str, Value], trees: int, factor: float, config: Config
) -> dict[str, Value]:
    """A refit's parameters: room for `factor` times the trees and leaves, within the space."""
    most = min(int(parameters["num_boost_round"]), config.search.constraints.get("trees", np.inf))
    depth, depths = parameters["max_depth"], search_space(config)["max_depth"]
    if depth and isinstance(depths, Range):
        depth = int(min(int(depth) + round(log2(factor)), depths.high))
    rounds = int(min(ceil(trees * factor), most))
    return parameters | {"num_boost_round": rounds, "max_depth": depth, "early_stopping_rounds": 0}


def _varies(dataset: Dataset, rows: Rows) -> bool:
    return len(rows) > 0 and bool(np.ptp(dataset.labels(rows)) > 0)

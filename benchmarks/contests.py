"""Five real models at a time, and what each earns on a population of real requests."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Memory

from harness.sets import PARTS, SETS
from promotion.arrays import Floats, Ints
from promotion.config import direction
from promotion.models import packaged
from promotion.models.tasks import search_space
from promotion.models.training import Trainer
from promotion.online.estimators import Responses
from promotion.online.rewards import Accuracy, Ndcg, Reward, Truth
from promotion.search.space import Space
from reproduce import strategies

MODELS, TRIALS, SMALLEST_ADVANTAGE = 5, 100, 0.004


@dataclass(frozen=True)
class Population:
    """Models' predictions on real requests, of which `reward` counts only what is acted on."""

    reward: Reward
    predictions: Floats
    truth: Truth

    def responses(self, models: Ints | slice) -> Responses:
        return Responses.of(self.reward, self.predictions[models], self.truth)


@Memory(os.environ.get("BENCH_SEARCHES"), verbose=0).cache
def _searched(name: str, seed: int) -> tuple[list[bytes], list[pd.DataFrame]]:
    """The best fifth of a search's trials, and the set's history, traffic and later rows."""
    with tempfile.TemporaryDirectory() as folder:
        project = SETS[name].project(Path(folder), seed, refit=False)
        config, fits = project.config, []
        trainer, space = Trainer(config, project.dataset, threads=1), Space(search_space(config))
        parts = [pd.read_parquet(Path(folder, f"{part}.parquet")) for part in PARTS]
    sign = direction(config.metric)

    def objective(point: np.ndarray) -> float:
        fits.append(trainer.fit(space.decode(point)))
        return sign * fits[-1].offline

    strategies.cas(objective, len(space.axes), TRIALS, seed)
    best = sorted(fits, key=lambda fit: -sign * fit.offline)[: TRIALS // 5]
    return [fit.model for fit in best], parts


def best_models(name: str, seed: int) -> tuple[list[packaged.Model], list[pd.DataFrame]]:
    """Suites of one run share each search."""
    models, parts = _searched(name, seed)
    return [*map(packaged.load, models)], parts


def top_fifth(name: str, seed: int) -> Population:
    """The best trials of a search, on its traffic."""
    models, (_, rows, _) = best_models(name, seed)
    scores = np.array([model.predict(rows) for model in models])
    labels = rows["y"].to_numpy(float)
    if SETS[name].task == "ranking":
        # Ties go to the first row, since a caller is shown one result and not an average.
        truth = Truth(labels, np.flatnonzero(~rows["query"].duplicated()))
        return Population(Ndcg(1), scores - 1e-13 * np.arange(len(rows)), truth)
    ranks = np.argsort(np.argsort(-scores, axis=1, kind="stable"), axis=1)
    quantiles, fifth = 1 - ranks / len(rows), 1 - (len(rows) // 5 - 0.5) / len(rows)
    return Population(Accuracy(fifth), quantiles, Truth(labels, np.arange(len(rows))))


def contests(searches: Sequence[Population], rng: np.random.Generator) -> Iterator[Responses]:
    """Endless draws of five from one search, with the second worst as production.

    Only draws in which a challenger has the smallest advantage, or more, are kept.
    """
    each = [search.responses(slice(None)).rewards.mean(axis=1) for search in searches]
    if max(np.ptp(np.sort(means)[1:]) for means in each) < SMALLEST_ADVANTAGE:
        raise RuntimeError("no model of any top fifth has the smallest advantage")
    while True:
        means = each[number := rng.integers(len(searches))]
        drawn = rng.choice(len(means), MODELS, replace=False)
        production = drawn[np.argsort(means[drawn], kind="stable")[1]]
        if means[drawn].max() - means[production] >= SMALLEST_ADVANTAGE:
            yield searches[number].responses(np.append(production, drawn[drawn != production]))


def levelled(contest: Responses) -> Responses:
    """The same disagreements and no advantage: each model takes each other's place in turn."""
    turns = [
        np.hstack([np.roll(array, turn, axis=0) for turn in range(MODELS)])
        for array in (contest.answers, contest.rewards)
    ]
    repeated = contest[np.tile(np.arange(len(contest)), MODELS)]
    return replace(repeated, answers=turns[0], rewards=turns[1])

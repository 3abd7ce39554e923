"""How much of the satisfactory region a hundred trials cover, against Sobol and Optuna's TPE.

As in the paper's Appendix G.1, a forest fitted to real trials stands in for training, so that
the region is known everywhere.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import optuna
from joblib import Parallel, delayed
from scipy.spatial.distance import cdist
from sklearn.ensemble import ExtraTreesRegressor

from benchmarks.row import Row, overall
from harness.sets import SETS, present
from promotion.arrays import Floats
from promotion.config import direction
from promotion.models.tasks import search_space
from promotion.models.training import Trainer
from promotion.search.cas import RADIUS, lookahead
from promotion.search.coverage import sobol
from promotion.search.space import Space
from reproduce.strategies import Objective, cas

BUDGET, REAL_TRIALS, DENSE = 100, 256, 1 << 15
SATISFACTORY = 0.1
SEEDS = range(100, 108)


def landscape(name: str, seed: int) -> ExtraTreesRegressor:
    with tempfile.TemporaryDirectory() as folder:
        project = SETS[name].project(Path(folder), seed)
        config = project.config
        trainer, space = Trainer(config, project.dataset, threads=1), Space(search_space(config))
    points = sobol(len(space.axes), REAL_TRIALS, seed=999)
    scores = [direction(config.metric) * trainer.fit(space.decode(p)).offline for p in points]
    return ExtraTreesRegressor(min_samples_leaf=3, random_state=0).fit(points, scores)


def tpe(objective: Objective, dimensions: int, seed: int) -> Floats:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    names = [str(axis) for axis in range(dimensions)]
    study.optimize(lambda t: objective(np.array([t.suggest_float(n, 0, 1) for n in names])), BUDGET)
    return np.array([[trial.params[name] for name in names] for trial in study.trials])


def coverages(forest: ExtraTreesRegressor, seeds: range) -> Floats:
    """Ours, Sobol's and TPE's: the share of the region that is near a satisfactory trial."""
    dimensions = forest.n_features_in_
    dense = np.random.default_rng(0).random((DENSE, dimensions))
    threshold = np.quantile(scores := forest.predict(dense), 1 - SATISFACTORY)

    def objective(point: Floats) -> float:
        return float(forest.predict([point])[0])

    def coverage(points: Floats) -> float:
        distances = cdist(dense[scores >= threshold], points[forest.predict(points) >= threshold])
        return float((distances < RADIUS * dimensions**0.5).any(axis=1).mean())

    searches = (
        (
            cas(objective, dimensions, BUDGET, seed, ahead=lookahead(BUDGET, 2)).points,
            sobol(dimensions, BUDGET, seed),
            tpe(objective, dimensions, seed),
        )
        for seed in seeds
    )
    return np.mean([list(map(coverage, each)) for each in searches], axis=0)


def _on_set(name: str) -> Floats:
    return coverages(landscape(name, SEEDS[0]), SEEDS)


def rows() -> Iterator[Row]:
    names = present("flights", "mq2008", "bike", "bank")
    found = dict(zip(names, Parallel(-1)(map(delayed(_on_set), names)), strict=True))
    for peer, key, target in (1, "satisfactory_coverage", 2), (2, "satisfactory_coverage_tpe", 1):
        each = [Row(f"{key}, {n}", c[0], c[peer], higher_is_better=True) for n, c in found.items()]
        yield overall(key, each, target)
        yield from each

"""What each part of a rolling round earns: five periods with it, against five without it."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np
import optuna

from benchmarks.lifetime import SEED, in_parallel, land, production_loss, sampled, training_once
from benchmarks.row import Row, overall
from promotion.search import trials
from promotion.search.cas import ConstraintActiveSearch


class Tpe(ConstraintActiveSearch):
    """Suggests by Optuna's TPE, which knows the same trials."""

    def suggest(self, points, scores, pending, slacks=()):
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        axes = {
            str(n): optuna.distributions.FloatDistribution(0, 1) for n in range(points.shape[1])
        }
        sampler = optuna.samplers.TPESampler(seed=SEED + len(points) + len(pending))
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for point, score in zip(points, scores, strict=True):
            if np.isfinite(score):
                given = dict(zip(axes, point, strict=True))
                study.add_trial(optuna.create_trial(params=given, distributions=axes, value=score))
        return np.array([*study.ask(axes).params.values()])


class TopK(ConstraintActiveSearch):
    """Stages the best trials, however alike they are."""

    def select(self, points, scores, good, k, *_):
        return sorted(good.tolist(), key=lambda index: -scores[index])[:k]


# What takes the place of each part: settings, or another search.
WITHOUT = {
    "refresh": {"refresh": False},
    "memory": {"space": {"half_life": 0, "time_steps": 1}},
    "the blend": {"blend": False},
    "CAS, against TPE": {"search": Tpe},
    "the DPP, against the top K": {"search": TopK},
}


def mean_loss(name: str, part: str | None) -> float:
    growing, settings, losses = sampled()[name], dict(WITHOUT.get(part, {})), []
    search = settings.pop("search", ConstraintActiveSearch)
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(trials, "ConstraintActiveSearch", search),
    ):
        project = growing.project(Path(folder), seed=SEED, **settings)
        for period, rows in enumerate(growing.parts()[:-1], 1):
            land(project, period, rows)
            project.promote()
            losses.append(production_loss(project, growing, period))
    return float(np.mean(losses))


@training_once()
def mean_losses(name: str) -> dict[str | None, float]:
    return {part: mean_loss(name, part) for part in (None, *WITHOUT)}


def rows() -> Iterator[Row]:
    losses = dict(zip(sampled(), in_parallel(mean_losses, sampled()), strict=True))
    for part in WITHOUT:
        each = [Row(f"earned by {part}, {n}", losses[n][None], losses[n][part]) for n in sampled()]
        yield from each
        yield overall(f"earned by {part}", each)

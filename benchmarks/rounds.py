"""A whole round against an Optuna flow: the time it takes, and the model that it leaves serving."""

import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pandas as pd
import xgboost as xgb

from benchmarks import optuna_flow
from benchmarks.row import Row, overall
from benchmarks.timing import timed
from harness.project import Project
from harness.sets import SETS, present
from promotion.arrays import Floats
from promotion.models.baseline import constant
from promotion.models.tasks import by_class, label_reward
from promotion.online.blocks import SLICES
from promotion.online.rewards import Truth

SMALL, LARGE = ("flights", "bank", "mq2008", "bike"), "all_flights"
SEEDS = (100, 101, 102)
PATIENCE = {"PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "120"}


@dataclass(frozen=True)
class Race:
    """Pairs of ours and the peer's. `losses` has one for each later request."""

    seconds: tuple[float, float]
    losses: Floats
    promoted: bool


def race(name: str, seed: int, trials: int | None = None) -> Race:
    with tempfile.TemporaryDirectory() as folder:
        project = SETS[name].project(Path(folder), seed, trials=trials)
        ours = timed(project.command, "promote", "--config", project.path).seconds
        theirs = timed(sys.executable, "-P", optuna_flow.__file__, project.path, **PATIENCE).seconds
        return Race((ours, theirs), _later_losses(project), "production" in project.aliases)


def _later_losses(project: Project) -> Floats:
    """A round that promotes nothing is charged with its baseline, the constant predictor."""
    config, dataset = project.config, project.dataset
    history, later = (
        pd.read_parquet(project.folder / f"{n}.parquet") for n in ("history", "later")
    )
    if "production" in project.aliases:
        source = project.versions()[project.aliases["production"]].source
        ours = by_class(mlflow.pyfunc.load_model(source).predict(later), dataset.classes)
    else:
        ours = constant(config, dataset).sample[..., :1].repeat(len(later), axis=-1)
    best = xgb.Booster(model_file=project.folder / optuna_flow.BEST)
    theirs = best.inplace_predict(optuna_flow.features(later, history, config)).astype(float)

    requests = later.get("query", later.index)
    truth = Truth(later["y"].to_numpy(float), np.flatnonzero(~requests.duplicated()))
    reward = label_reward(config, dataset.label_range, dataset.classes)
    earned = reward.earned(np.stack([ours, by_class(theirs, dataset.classes)]), truth)
    return (config.task == "ranking") - earned


def rows() -> Iterator[Row]:
    race("flights", 0, trials=2)  # Prefect builds its database once, for both sides
    seconds, losses = {}, {}
    for name in present(*SMALL, LARGE):
        races = [race(name, seed) for seed in (SEEDS[:1] if name == LARGE else SEEDS)]
        each = np.mean([one.losses for one in races], axis=0)
        # Neighbouring rows share their luck, so the error is taken over slices of them.
        gains = [part.mean() for part in np.array_split(each[1] - each[0], SLICES)]
        note = f"gain {np.mean(gains):.2g} ± {np.std(gains, ddof=1) / SLICES**0.5:.2g}"
        note += f"; promoted in {sum(one.promoted for one in races)} of {len(races)}"
        note += "; the peer's by seed: " + ", ".join(f"{r.losses[1].mean():.4g}" for r in races)
        seconds[name] = Row(
            f"round_seconds, {name}", *np.median([r.seconds for r in races], axis=0)
        )
        losses[name] = Row(f"deployed_loss, {name}", *each.mean(axis=1), note=note)
    yield overall("round_seconds", seconds.values(), target=2)
    yield from seconds.values()
    yield overall("deployed_loss", losses.values(), target=1)
    yield from losses.values()

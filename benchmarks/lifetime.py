"""Five periods of unattended rounds, against the habits and tools that a team might use instead.

Each period is scored by what was in production before it began.
"""

import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import joblib
import numpy as np
import pandas as pd
from loky import ProcessPoolExecutor

from benchmarks import optuna_flow, retraining
from benchmarks.rounds import PATIENCE
from benchmarks.row import Row, overall
from benchmarks.timing import timed
from harness.lifetimes import GROWING, PERIODS, Growing
from harness.project import Project
from harness.sets import find
from promotion.data.overlap import content
from promotion.models.training import Trainer
from promotion.registry.packaging import load_packaged

SEED = 100
# FLAML and AutoGluon need an environment of their own, which `make peers` builds.
PEERS_PYTHON = Path(".venv/peers/bin/python")
PEERS = ["LightGBM", "Optuna", *("FLAML", "AutoGluon") * PEERS_PYTHON.exists()]


def present(tables: dict[str, Growing] = GROWING) -> dict[str, Growing]:
    return {name: each for name, each in tables.items() if not each.file or find(each.file)}


def sampled() -> dict[str, Growing]:
    """The sets with fewer flights, for suites that play many lifetimes."""
    return {name: replace(each, most=50_000) for name, each in present().items()}


def loss(growing: Growing, period: int, predictions: np.ndarray) -> float:
    """Log loss or absolute error, on the labelled rows of that period."""
    y = scored(growing, period)["y"].to_numpy()
    if growing.task == "regression":
        return float(np.abs(predictions - y).mean())
    if growing.task == "multiclass":  # with a column for each class, in sorted order
        class_indices = np.searchsorted(np.unique(y), y)
        probabilities = np.asarray(predictions)[np.arange(len(y)), class_indices]
        return float(-np.log(probabilities.clip(1e-15)).mean())
    return float(-np.log(np.where(y > 0, predictions, 1 - predictions).clip(1e-15)).mean())


def scored(growing: Growing, period: int) -> pd.DataFrame:
    return growing.parts()[period].dropna(subset="y")


def production_loss(project: Project, growing: Growing, period: int) -> float:
    """While nothing is in production, the constant predictor's."""
    if "production" not in project.aliases:
        earlier = pd.concat(growing.parts()[:period])["y"]
        best = earlier.median() if growing.task == "regression" else earlier.mean()
        return loss(growing, period, np.array(best))
    version = project.versions()[project.aliases["production"]]
    model = load_packaged(project.store, version.run_id)
    return loss(growing, period, model.predict(scored(growing, period)))


def land(project: Project, period: int, rows: pd.DataFrame) -> None:
    """Add the rows that come before that period."""
    rows.to_parquet(project.folder / "landing" / f"{period}.parquet", index=False)


def in_parallel(work: Callable, *arguments: Iterable) -> list:
    """Work that is not timed, with a process on each core."""
    with ProcessPoolExecutor(2, env={"OMP_NUM_THREADS": "1"}) as pool:
        return list(pool.map(work, *arguments))


@contextmanager
def training_once() -> Iterator[None]:
    """Reuse any fit of the same parameters on the same rows, for work that is not timed."""
    fits = {}

    def once(method: Callable, rows: Callable) -> Callable:
        def remembered(trainer: Trainer, parameters: dict) -> object:
            key = (
                method,
                joblib.hash(rows(trainer)),
                trainer.description,
                str(sorted(parameters.items())),
            )
            if key not in fits:
                fits[key] = method(trainer, parameters)
            return fits[key]

        return remembered

    def periods(trainer: Trainer) -> list:
        return [(period.train, period.validation) for period in trainer._periods]

    def history(trainer: Trainer) -> object:
        parts = trainer._dataset.train, trainer._dataset.validation
        return np.concatenate([content(rows) for rows in parts])

    with patch.multiple(
        Trainer, _try=once(Trainer._try, periods), train=once(Trainer.train, history)
    ):
        yield


def ours(growing: Growing) -> tuple[list[float], list[float], int]:
    """Each period's loss, each round's seconds, and how many rounds were held."""
    losses, seconds = [], []
    with tempfile.TemporaryDirectory() as folder:
        project = growing.project(Path(folder), seed=SEED)
        for period, rows in enumerate(growing.parts()[:-1], 1):
            land(project, period, rows)
            seconds.append(timed(project.command, "promote", "--config", project.path).seconds)
            losses.append(production_loss(project, growing, period))
        held = sum(round.broken for round in project.state.rounds.values())
    return losses, seconds, held


def theirs(
    growing: Growing, peer: str, parts: list[pd.DataFrame], budget: float
) -> tuple[float, float]:
    """A peer's loss on the period after these `parts`, and its seconds, when retrained on them."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, period = Path(scratch), len(parts)
        pd.concat(parts).dropna(subset="y").to_parquet(folder / "history.parquet", index=False)
        scored(growing, period).to_parquet(folder / "later.parquet", index=False)
        if peer == "Optuna":
            search = dict.fromkeys(["trials", "candidates", "workers", "space"]) | {"seed": SEED}
            config = Project(folder).configure(growing.task, search=search).path
            command = sys.executable, "-P", optuna_flow.__file__, config, budget
        else:
            python = sys.executable if peer == "LightGBM" else PEERS_PYTHON
            command = python, "-P", retraining.__file__, peer, growing.task, folder, budget
        seconds = timed(*command, **PATIENCE).seconds
        if peer == "Optuna":  # time that it was given for its loss must not count against its speed
            seconds -= float((folder / optuna_flow.OVERTIME).read_text())
        return loss(growing, period, np.load(folder / retraining.PREDICTIONS)), seconds


def rows() -> Iterator[Row]:
    losses, times, held = {peer: [] for peer in PEERS}, [], 0
    for name, growing in present().items():
        own, seconds, holds = ours(growing)
        held += holds
        for peer in PEERS:
            parts = growing.parts()
            each = [theirs(growing, peer, parts[:n], limit) for n, limit in enumerate(seconds, 1)]
            loss_of_peer, its_seconds = np.mean(each, axis=0)
            losses[peer].append(Row(f"lifetime_loss, {name}, {peer}", np.mean(own), loss_of_peer))
            yield losses[peer][-1]
            if peer == "Optuna":
                times.append(Row(f"lifetime_seconds, {name}", sum(seconds), PERIODS * its_seconds))
                yield times[-1]
    totals = [
        overall(f"lifetime_loss, {peer}", each, 1 / (0.95 if peer == "LightGBM" else 0.98))
        for peer, each in losses.items()
    ]
    best = min(totals, key=lambda row: row.ratio)
    yield Row("lifetime_loss", best.ours, best.peer, 1 / 0.98, note=f"the best peer: {best.name}")
    yield from totals
    yield overall("lifetime_seconds", times, target=3)
    yield Row("clean_rounds_held", held / (PERIODS * len(times)), 0.1, target=1)

"""Shadow on a million rows of Parquet, against nothing but the same models' predictions."""

import tempfile
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.row import Row
from benchmarks.streaming import MILLION, repeated
from harness.project import Project
from harness.sets import SETS
from promotion.registry.packaging import load_packaged


def timed_round(project: Project) -> float:
    """The seconds that a round spends on its traffic: to read, check, score and judge it."""
    marks: dict[str, float] = {}

    def mark(step: str, done: int, total: int) -> None:
        marks.setdefault(step, time.perf_counter())
        marks[f"after {step}"] = time.perf_counter()

    project.promote(progress=mark)
    reading = marks["after Reading data"] - marks["Reading data"]
    return reading + marks["after Scoring traffic"] - marks["after Staging"]


def prepare(name: str, folder: Path) -> Project:
    """A model in production, and traffic on which to test eight others."""
    project = SETS[name].project(folder, seed=100)
    project.promote()
    traffic = folder / "traffic.parquet"
    rows = repeated(pd.read_parquet(traffic), 0).sort_values("departure")
    rows.to_parquet(traffic, index=False, row_group_size=100_000)
    return project


def bare_seconds(project: Project) -> float:
    """On all cores, from a matrix that is ready: whole or in pieces, whichever is faster."""
    first, second = project.state.rounds.values()
    tested = [*(c for c in first.candidates if c.version == first.winner), *second.candidates]
    models = [load_packaged(project.store, candidate.run_id) for candidate in tested]
    matrix = models[0].encoder.encode(pd.read_parquet(project.folder / "traffic.parquet"))
    seconds = []
    for pieces in (1, 8):
        start = time.perf_counter()
        for piece, model in product(np.array_split(matrix, pieces), models):
            model.booster.inplace_predict(piece)
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def rows() -> Iterator[Row]:
    for name, suffix, target in ("flights", "", 0.7), ("all_flights", ", larger models", None):
        with tempfile.TemporaryDirectory() as folder:
            project = prepare(name, Path(folder))
            rates = MILLION / np.array([timed_round(project), bare_seconds(project)])
        yield Row(f"shadow_rows_per_second{suffix}", *rates, target, higher_is_better=True)

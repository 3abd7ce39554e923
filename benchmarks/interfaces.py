"""The other commands and protocols, on an input and on one ten times as large.

Each row's peer is ten times its own seconds on the small one, so a ratio under 1 is superlinear.
"""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd

import promotion
from benchmarks.row import Row
from benchmarks.streaming import seconds_and_memory
from benchmarks.timing import timed
from harness.project import Project, customers, truth, weak
from harness.servers import free_port, gateway, running
from promotion_flows.temporary_server import prefect_server

ROWS, SEED = 20_000, 100
WIDE = 1500, 2000


def dated(rows: int, seed: int) -> pd.DataFrame:
    days = pd.to_timedelta(200 * (seed - SEED) + np.arange(rows) * 200 // rows, "D")
    return customers(rows, seed).assign(day=pd.Timestamp("2024-01-01") + days)


def seconds_of(work: object, *arguments: object, **options: object) -> float:
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def at_size(folder: Path, rows: int) -> Iterator[tuple[str, float]]:
    def command(*arguments: object) -> float:
        return timed(project.command, *arguments, "--config", project.path).seconds

    project, later = Project(folder), dated(rows, SEED + 1)
    frame = later.assign(old=weak(later), new=truth(later))
    names = {"label": "y", "production": "old", "challengers": ["new"], "time": "day"}
    yield "compare", seconds_of(promotion.compare, frame, task="binary", **names)

    project.write("history.csv", dated(rows, SEED))
    with closing(sqlite3.connect(folder / "warehouse.db")) as warehouse:
        later.to_sql("later", warehouse, index=False)
    query = {"url": f"sqlite:///{folder}/warehouse.db", "query": "select * from later"}
    project.configure(data={"time": "day"}, online={"traffic": query})
    yield "promote on SQL", command("promote")
    yield "predictions", command("predictions", "--out", folder / "predictions.csv")

    project.configure(data={"time": "day"}, online={"traffic": "live", "keep_features": True})
    project.promote()
    project.write("later.csv", later.drop(columns="y"))
    yield "score", command("score", folder / "later.csv", "--out", folder / "scores.csv")
    project.write("labels.csv", pd.read_csv(folder / "scores.csv").assign(label=later["y"]))
    yield "feedback", command("feedback", folder / "labels.csv")
    yield "export", command("export", "--out", folder / "kept.parquet")

    start, port = time.perf_counter(), free_port()
    with gateway(project.path) as (_, client):
        yield "serve, until it answers", time.perf_counter() - start
        cells = json.loads(later[: rows // 20].drop(columns=["y", "day"]).to_json(orient="split"))
        types = {"spend": "FP64", "visits": "INT64", "city": "BYTES"}
        inputs = [
            {"name": name, "shape": [len(column)], "datatype": types[name], "data": column}
            for name, column in zip(types, zip(*cells["data"], strict=True), strict=True)
        ]
        post = lambda: client.post("/v2/models/churn/infer", json={"inputs": inputs})  # noqa: E731
        post().raise_for_status()
        yield "Open Inference, on a twentieth of the rows", seconds_of(post)
    start, ui = time.perf_counter(), [project.command, "ui", "--config", project.path]
    health = f"http://127.0.0.1:{port}/health"
    with running(
        [*ui, f"--port={port}"], health, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ):
        yield "ui, until it answers", time.perf_counter() - start

    project.configure(
        data={"time": "day", "holdout": "new"},
        search={"trials": 16, "candidates": None, "space": None},
        online={"traffic": None},
        tracking_uri=project.store.tracking_uri,
    )
    yield "backtest", command("backtest", "--every", "60d")
    yield "deploy", command("deploy")


def wide_round(folder: Path) -> tuple[float, float]:
    rng, (rows, columns) = np.random.default_rng(SEED), WIDE
    frame = pd.DataFrame(rng.normal(size=(rows, columns)).round(3)).add_prefix("f")
    project = Project(folder)
    project.write(
        "history.csv", frame.assign(y=frame["f0"] + frame["f1"] + rng.normal(size=rows) > 0)
    )
    search = {"trials": 10, "candidates": None, "workers": None, "space": None}
    project.configure(data={"holdout": 0.2}, search=search, online={"traffic": None})
    return seconds_and_memory(project)


def rows() -> Iterator[Row]:
    from prefect.settings import get_current_settings

    with tempfile.TemporaryDirectory() as scratch:
        seconds, gigabytes = wide_round(Path(tempfile.mkdtemp(dir=scratch)))
        importing = timed(sys.executable, "-c", "import mlflow").seconds
        yield Row("wide_round_seconds, against importing MLflow", seconds, importing)
        yield Row("wide_round_gigabytes", gigabytes, 1.5, target=1)
        with prefect_server() as wait_until_up:
            wait_until_up()
            os.environ["PREFECT_API_URL"] = get_current_settings().api.url
            small, large = (
                dict(at_size(Path(tempfile.mkdtemp(dir=scratch)), n)) for n in (ROWS, 10 * ROWS)
            )
            del os.environ["PREFECT_API_URL"]
    for name, seconds in large.items():
        note = f"{small[name]:.3g} s on {ROWS:,} rows"
        yield Row(f"seconds_at_ten_times, {name}", seconds, 10 * small[name], target=1, note=note)

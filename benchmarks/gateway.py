"""The gateway, with eight shadows and logging on, against `mlflow models serve` and MLServer."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.load import Load, load
from benchmarks.row import Row
from harness.project import Project
from harness.servers import free_port, gateway, running
from promotion.registry.packaging import load_packaged
from promotion_flows import demo_live

SECONDS, WARM_UP = 10, 2
TARGETS = {1: 10, 100: 3}
MLSERVER = Path(".venv/mlserver/bin/mlserver").absolute()
# Its worker processes, and the most requests in one batch.
TUNINGS = (0, 0), (0, 8), (0, 16), (1, 16), (2, 8)
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def live_round(folder: Path) -> Project:
    """The demo's winner in production, and eight other candidates in shadow."""
    project = Project(folder)
    demo_live.prepare(folder, trials=30)
    live = project.path.read_text()
    project.path.write_text(live.replace('"live"', '"traffic.parquet"'))
    project.promote()
    project.path.write_text(live)
    if len(project.promote().candidates) != 8:
        raise RuntimeError("the live round did not stage eight candidates")
    return project


def bodies(folder: Path, rows: int) -> list[bytes]:
    flights = pd.read_parquet(folder / "traffic.parquet").drop(columns=["departure", "late"])
    records = json.loads(flights.sample(20_000, random_state=0).to_json(orient="records"))
    starts = range(0, len(records), rows)
    return [json.dumps({"dataframe_records": records[s : s + rows]}).encode() for s in starts]


def peer(project: Project, workers: int) -> dict[int, Load]:
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "models", "serve", "--env-manager=local"]
    command += ["-m", "models:/flight-delay@production", f"--port={port}", f"--workers={workers}"]
    environment = os.environ | {
        "MLFLOW_TRACKING_URI": project.store.tracking_uri,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "OMP_NUM_THREADS": "1",
    }
    with running(command, f"http://127.0.0.1:{port}/ping", env=environment, **QUIET):
        load(port, bodies(project.folder, 1), WARM_UP)
        return {rows: load(port, bodies(project.folder, rows), SECONDS) for rows in TARGETS}


def mlserver(project: Project, workers: int, batch: int) -> dict[int, Load]:
    """MLServer with production's bare booster. Its callers send matrices that are encoded."""
    model = load_packaged(project.store, project.versions()[project.aliases["production"]].run_id)
    flights = pd.read_parquet(project.folder / "traffic.parquet").sample(20_000, random_state=0)
    matrix, port = np.nan_to_num(model.encoder.encode(flights)), free_port()
    (folder := project.folder / "mlserver").mkdir(exist_ok=True)
    model.booster.save_model(folder / "model.ubj")
    shutil.copy(Path(__file__).with_name("mlserver_runtime.py"), folder)
    server = {
        "host": "127.0.0.1",
        "http_port": port,
        "grpc_port": free_port(),
        "metrics_endpoint": None,
    }
    settings = {
        "settings.json": server | {"parallel_workers": workers, "debug": False},
        "model-settings.json": {"name": "m", "implementation": "mlserver_runtime.Booster"}
        | {"max_batch_size": batch, "max_batch_time": 0.002 if batch else 0},
    }
    for name, content in settings.items():
        (folder / name).write_text(json.dumps(content))

    def posts(rows: int) -> list[bytes]:
        parts = np.split(matrix, len(matrix) // rows)
        tensor = {"name": "x", "shape": [rows, matrix.shape[1]], "datatype": "FP32"}
        return [
            json.dumps({"inputs": [tensor | {"data": p.ravel().tolist()}]}).encode() for p in parts
        ]

    environment, path = os.environ | {"OMP_NUM_THREADS": "1"}, "/v2/models/m/infer"
    ready = f"http://127.0.0.1:{port}/v2/models/m/ready"
    with running([MLSERVER, "start", folder], ready, env=environment, cwd=folder, **QUIET):
        load(port, posts(1), WARM_UP, path)
        return {rows: load(port, posts(rows), SECONDS / 2, path) for rows in TARGETS}


def gateway_load(project: Project, size: int, workers: int) -> tuple[Load, float]:
    """Its load, and the share of requests that it logs once that has settled."""
    with gateway(project.path, f"--workers={workers}") as (_, client):
        posts = bodies(project.folder, size)
        load(client.base_url.port, posts, WARM_UP)
        found = load(client.base_url.port, posts, SECONDS)
        return found, client.get("/health").json()["logged_share"]


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        project = live_round(Path(folder))
        theirs = [peer(project, workers) for workers in (1, 2)]
        tuned = {each: mlserver(project, *each) for each in TUNINGS if MLSERVER.exists()}
        for size, target in TARGETS.items():
            each = {workers: gateway_load(project, size, workers) for workers in (1, 2)}
            workers = max(each, key=lambda workers: each[workers][0].per_second)
            (ours, share), suffix = each[workers], f"_{size}" * (size > 1)
            name, best = f"gateway_throughput{suffix}", max(t[size].per_second for t in theirs)
            yield Row(name, ours.per_second, best, target, True, f"{workers} workers")
            yield Row(f"{name}_p99_seconds", ours.p99, min(t[size].p99 for t in theirs), target=1)
            yield Row(f"{name}_share_logged", share, 1, None, higher_is_better=True)
            if tuned:
                how = max(tuned, key=lambda how: tuned[how][size].per_second)
                note, peers = (
                    "its workers and batch: {}, {}".format(*how),
                    tuned[how][size].per_second,
                )
                yield Row(
                    f"gateway_against_mlserver{suffix}", ours.per_second, peers, 2, True, note
                )

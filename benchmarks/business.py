"""Five unattended periods on tables with ids and text, under the config that `init` writes."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import lifetime, retraining
from benchmarks.row import Row, overall
from harness.lifetimes import BUSINESS_TABLES, PERIODS
from harness.project import Project

ROOT = Path(__file__).parents[1]


def run_periods(name: str) -> tuple[Row, list[dict]]:
    """Return the table's loss beside LightGBM's, and the JSON of each `make promote`."""
    growing = BUSINESS_TABLES[name]
    losses = []
    results = []
    with tempfile.TemporaryDirectory() as directory:
        project = Project(Path(directory))
        (project.folder / "landing").mkdir()
        for period in range(1, PERIODS + 1):
            lifetime.land(project, period, growing.parts()[period - 1])
            if period == 1:
                exit_status, output = project.run("init", "landing", "--label=y")
                assert exit_status == 0, output
            command = ["make", "-s", "promote", f"CONFIG={project.path}", "ARGS=--json"]
            process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
            results.append(json.loads(process.stdout))
            history = pd.concat(growing.parts()[:period])
            peer = retraining.lightgbm(growing.task, history, lifetime.scored(growing, period))
            production_loss = lifetime.production_loss(project, growing, period)
            losses.append((production_loss, lifetime.loss(growing, period, peer)))
    outcomes = ", ".join(result["outcome"] for result in results)
    return Row(f"business_loss, {name}", *np.mean(losses, axis=0), note=outcomes), results


def rows() -> Iterator[Row]:
    tables = lifetime.in_parallel(run_periods, lifetime.present(BUSINESS_TABLES))
    loss_rows = [row for row, _ in tables]
    results = [result for _, table_results in tables for result in table_results]
    yield from loss_rows
    yield overall("business_loss", loss_rows, target=1)
    has_model = [r["production"] and r["outcome"] != "awaiting_approval" for r in results]
    share = np.mean([*map(bool, has_model)])
    yield Row("business_rounds_without_hold", share, 1.0, target=1, higher_is_better=True)
    has_alert = [any(a["kind"] == "data_quality" for a in r["alerts"]) for r in results]
    yield Row("business_rounds_with_alert", np.mean(has_alert), 1 / 50, target=1)

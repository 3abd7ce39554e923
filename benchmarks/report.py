"""What the pages and the risk review add to a round on the demo's flights, and on a million."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pandas as pd

from benchmarks.row import Row
from benchmarks.streaming import repeated
from harness.project import Project
from harness.sets import SETS
from promotion.report.publishing import Publisher
from promotion.rounds import assessing


def seconds_of_review(project: Project) -> float:
    """Without its imports, which the command line does while it waits for Prefect's server."""
    import_module("promotion.report.charts")
    spent = []

    def clocked(work: Callable) -> Callable:
        def run(*arguments: object, **options: object) -> object:
            start, result = time.perf_counter(), work(*arguments, **options)
            spent.append(time.perf_counter() - start)
            return result

        return run

    with ExitStack() as patches:
        for owner, name in (Publisher, "publish"), (assessing.Sampler, "add"), (assessing, "_with"):
            patches.enter_context(patch.object(owner, name, clocked(getattr(owner, name))))
        project.promote()
    return sum(spent)


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        project, traffic = (
            SETS["flights"].project(Path(folder), 100),
            Path(folder, "traffic.parquet"),
        )
        project.path.write_text(
            project.path.read_text().replace("[online]", '[online]\nstages = ["shadow", "canary"]')
        )
        yield Row("report_seconds", small := seconds_of_review(project), 1.0, target=1)
        repeated(pd.read_parquet(traffic), 0).sort_values("departure").to_parquet(traffic)
        yield Row("report_seconds, on a million rows", seconds_of_review(project), small, 0.5)

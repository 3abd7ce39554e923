"""Large tables: scoring a file, reading a query, and a round that only tests a challenger."""

import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import sqlalchemy as sa

from benchmarks.commands import seconds
from benchmarks.row import Row
from benchmarks.streaming import LAUNCHER, MILLION, write_traffic
from benchmarks.timing import timed
from harness.project import Project, customers, truth, weak
from harness.servers import stack_of
from promotion.registry.packaging import load_packaged
from promotion_flows import demo

TEN_MILLION = """
create table big as select
    timestamp '2026-01-01' + n * interval '1 second' as day, spend, n % 7 as visits,
    (array['Oslo', 'Lima', 'Pune'])[n % 3 + 1] as city, random() as a, random() as b,
    case when random() < 1 / (1 + exp(-1.5 * spend)) then 'yes' else 'no' end as y
from (select n, 4 * random() - 2 as spend from generate_series(1, 10000000) n) drawn
"""
EMPTY_FLOW = """
import mlflow, sys
from promotion_flows.temporary_server import prefect_server
with prefect_server() as wait:
    mlflow.MlflowClient(sys.argv[1]).search_registered_models()
    from prefect import flow
    wait()
    flow(lambda: None, name="empty")()
"""


def measured(project: Project, *arguments: object) -> tuple[float, float]:
    """A command's seconds and gigabytes."""
    command = project.command, *arguments, "--config", project.path
    taken, output = timed(sys.executable, "-c", LAUNCHER, *command)
    return taken, int(output.split()[-1]) * 1024 / 1e9


def bare_seconds(project: Project, path: Path) -> float:
    """Of production's `inplace_predict` alone, on all cores, from matrices that are ready."""
    version = project.versions()[project.aliases["production"]]
    model, taken = load_packaged(project.store, version.run_id), 0.0
    for batch in pq.ParquetFile(path).iter_batches(MILLION):
        matrix, start = model.encoder.encode(batch.to_pandas()), time.perf_counter()
        model.booster.inplace_predict(matrix)
        taken += time.perf_counter() - start
    return taken


def scoring(folder: Path) -> Iterator[Row]:
    """With the model that the demo promotes, and then with eight shadows behind it."""
    project, settings = Project(folder), Path("promotion.toml").read_text()
    project.path.write_text(settings)
    demo.prepare(project.config)
    project.promote()
    write_traffic(project, 10)
    taken, memory = measured(
        project, "score", folder / "10.parquet", "--out", folder / "out.parquet"
    )
    rates = 10 * MILLION / taken, 10 * MILLION / bare_seconds(project, folder / "10.parquet")
    yield Row("score_rows_per_second", *rates, target=0.7, higher_is_better=True)
    yield Row("score_gigabytes", memory, 2, target=1)

    project.path.write_text(settings.replace(".promotion/demo/traffic.parquet", "live"))
    project.promote()
    pq.write_table(
        pq.ParquetFile(folder / "10.parquet").read_row_groups(range(5)), folder / "part.parquet"
    )
    taken, _ = measured(project, "score", folder / "part.parquet", "--out", folder / "out.parquet")
    yield Row("score_rows_per_second, logged", MILLION / 2 / taken, rates[1], higher_is_better=True)


def gate_only(folder: Path, url: str, query: str) -> Project:
    project = Project(folder).configure(
        data={"train": None, "time": "day"},
        search={"trials": 0, "challengers": ["models:/churn/2"]},
        online={"traffic": {"url": url, "query": query}},
    )
    project.register(weak)
    return project


def querying(small: Path, large: Path) -> Iterator[Row]:
    with stack_of("postgres") as stack:
        engine = sa.create_engine(url := stack.database("events"), poolclass=sa.NullPool)
        days = pd.date_range("2026-01-01", periods=100_000, freq="30s")
        customers(100_000, 1).assign(day=days).to_sql("small", engine, index=False)
        project = gate_only(small, url, "select * from small")
        project.register(truth, alias=None)
        start = seconds(sys.executable, "-c", EMPTY_FLOW, project.store.tracking_uri, repeats=3)
        taken, _ = measured(project, "promote", "--expect=promoted")
        note = f"{taken:.1f} s in all"
        yield Row("gate_only_seconds, beyond the start", taken - start, 5, target=1, note=note)

        with engine.begin() as connection:
            connection.execute(sa.text(TEN_MILLION))
        project = gate_only(large, url, "select * from big")
        project.register(lambda rows: 1 / (1 + 2.718 ** (-1.5 * rows["spend"].to_numpy())), None)
        taken, memory = measured(project, "promote", "--expect=promoted")
        yield Row("query_gigabytes", memory, 2, target=1, note=f"{taken:.0f} s")
        yield Row("query_seconds, with nothing new", measured(project, "promote")[0], taken)


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in range(3)]
        yield from scoring(folders[0])
        yield from querying(*folders[1:])

"""A whole `promotion promote` on one and on ten million rows of traffic: time and peak memory."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.row import Row
from benchmarks.timing import timed
from harness.project import Project
from promotion_flows import demo

MILLION = 1_000_000
# A process's peak memory starts at its parent's, so a small parent comes between.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def repeated(flights: pd.DataFrame, year: int) -> pd.DataFrame:
    """A million of these flights, in random order, that many years later."""
    rows = flights.sample(MILLION, replace=True, random_state=year)
    later = pd.Timedelta(days=365 * year) + pd.to_timedelta(range(MILLION), "us")
    return rows.assign(departure=rows["departure"] + later)


def write_traffic(project: Project, millions: int) -> None:
    flights = pd.read_parquet(project.folder / ".promotion/demo/traffic.parquet")
    schema = pa.Schema.from_pandas(flights, preserve_index=False)
    with pq.ParquetWriter(project.folder / f"{millions}.parquet", schema) as writer:
        for year in range(millions):
            rows = pa.Table.from_pandas(repeated(flights, year), schema, preserve_index=False)
            writer.write_table(rows, 100_000)


def measure(millions: int) -> tuple[float, float]:
    """Seconds, and gigabytes."""
    with tempfile.TemporaryDirectory() as folder:
        project, settings = Project(Path(folder)), Path("promotion.toml").read_text()
        settings = settings.replace(".promotion/demo/traffic", str(millions)).replace(
            ', "canary"', ""
        )
        project.path.write_text(settings + "[search]\ntrials = 8\n")
        demo.prepare(project.config)
        write_traffic(project, millions)
        return seconds_and_memory(project)


def seconds_and_memory(project: Project) -> tuple[float, float]:
    """Of one `promotion promote`. Memory is its largest process's, in gigabytes."""
    promote = project.command, "promote", "--config", project.path
    seconds, output = timed(sys.executable, "-c", LAUNCHER, *promote)
    return seconds, int(output.split()[-1]) * 1024 / 1e9


def rows() -> Iterator[Row]:
    (small, _), (large, memory) = measure(1), measure(10)
    yield Row("ten_million_rows_seconds, against 11 × one million", large, 11 * small, target=1)
    yield Row("ten_million_rows_gigabytes", memory, 2, target=1)

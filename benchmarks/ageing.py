"""Whether fifty rolling rounds slow the commands, against a new registry with the same rows."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.commands import seconds
from benchmarks.row import Row
from harness.project import Project, customers

ROUNDS, FIRST_WEEKS, ROWS = 50, 8, 700


def land(project: Project, week: int) -> None:
    days = pd.date_range("2024-01-01", periods=7 * (week + 1))[-7:]
    project.write(f"landing/{week}.csv", customers(ROWS, week).assign(day=days.repeat(ROWS // 7)))


def timings(rounds: int) -> dict[str, float]:
    """Of each command, after that many rounds on the table's last weeks."""
    weeks = FIRST_WEEKS + ROUNDS
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "landing").mkdir()
        project = Project(Path(folder)).configure(
            data={"train": "landing", "time": "day", "holdout": "new"},
            search={"trials": None, "candidates": None},
            online={"traffic": None},
        )
        for week in range(weeks):
            land(project, week)
            if week >= weeks - rounds:
                project.promote()
        assert len(project.state.rounds) == rounds

        def command(name: str, *options: str, repeats: int = 5) -> float:
            arguments = name, *options, "--config", project.path
            return seconds(project.command, *arguments, repeats=repeats)

        found = {"status": command("status"), "promote, waiting": command("promote")}
        refreshes = []
        for week in range(weeks, weeks + 3):
            land(project, week)
            refreshes.append(command("promote", "--expect=refreshed", repeats=1))
        return found | {"promote, refreshing": sorted(refreshes)[1]}


def rows() -> Iterator[Row]:
    old, new = timings(ROUNDS), timings(1)
    for name in old:
        yield Row(f"seconds after {ROUNDS} rolling rounds, {name}", old[name], new[name], 0.5)

"""How long each command takes: against the import of MLflow, and after 500 rounds against one."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.row import Row
from benchmarks.timing import timed
from harness.project import Project, weak
from promotion.lifecycle.records import Decided, Settled
from promotion.registry.journal import Journal
from promotion.registry.lease import lease
from promotion.report.publishing import Publisher

ROUNDS, REPEATS = 500, 5
DAILY = ("status", "history", "promote")


def seconds(*command: object, repeats: int = REPEATS) -> float:
    return float(np.median([timed(*command).seconds for _ in range(repeats)]))


class Ticker(Publisher):
    """Marks pages as written, which a real round's are. Writing 500 would take minutes."""

    def _update_versions(self, *_: object) -> bool:
        return True

    _update_run = _update_versions


def add_history(project: Project) -> None:
    """Copies of the one real round, each with its entries and its eight versions."""
    journal, client, name = Journal(project.store), project.client, project.config.name
    real, versions = journal.read().latest, project.versions().values()
    for number in range(1, ROUNDS):
        renamed = {"round": f"copy-{number}"}
        with lease(journal):
            journal.append(real.opened.model_copy(update=renamed | {"key": renamed["round"]}))
            journal.append(real.staged.model_copy(update=renamed))
            journal.append(Decided(reason=real.reason, candidates=real.candidates, **renamed))
            journal.append(Settled())
        for version in versions:
            tags = version.tags | renamed | {"stage": "archived"}
            client.create_model_version(name, version.source, version.run_id, tags)
    Ticker(journal).publish()


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder)).setup(search={"trials": 10, "candidates": 8})
        project.promote()

        def command(*arguments: object, repeats: int = REPEATS) -> float:
            return seconds(project.command, *arguments, "--config", project.path, repeats=repeats)

        importing = seconds(sys.executable, "-c", "import mlflow")
        yield Row("help_seconds", seconds(project.command, "--help"), 0.5, target=1)
        first = {name: command(name) for name in (*DAILY, "plan")}
        for name, taken in first.items():
            yield Row(f"{name}_seconds, against importing MLflow", taken, importing)
        add_history(project)
        for name in DAILY:
            yield Row(f"{name}_seconds, after {ROUNDS} rounds", command(name), first[name], 0.1)

        project = Project(Path(tempfile.mkdtemp(dir=folder)))
        once = {"init": command("init", Path(folder, "history.csv"), "--label=y", repeats=1)}
        project.setup(online={"approval": True}).register(weak)
        for name in ("reject", "approve"):
            project.promote(again=True)
            once[name] = command(name, repeats=1)
        once["rollback"] = command("rollback", repeats=1)
        for name, taken in once.items():
            yield Row(f"{name}_seconds, against importing MLflow", taken, importing)

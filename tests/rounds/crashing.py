"""Kills a round with SIGKILL just before each of its writes to MLflow in turn, then runs it again.

This is a process of its own, so that it can fork with the libraries already imported.
"""

import itertools
import os
import shutil
import signal
import sys
import tempfile
import traceback
from importlib import import_module
from pathlib import Path

from mlflow import MlflowClient
from mlflow.utils.request_utils import _cached_get_request_session

from harness.project import Project, weak
from promotion.registry.packaging import client_of
from promotion.rounds.machine import Machine
from promotion.rounds.status import history
from tests.rolling import Growing

for module in ("report.page", "report.charts", "rounds.trials", "rounds.refresh", "rounds.policy"):
    import_module(f"promotion.{module}")
for module in ("tracking", "model_registry"):
    import_module(f"mlflow.store.{module}.sqlalchemy_store")

WRITES = ("create_", "set_", "log_", "delete_", "finalize_", "transition_", "update_")


def in_child(action, die_at=None):
    """Whether the action ran to its end."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL), "the child failed"
        return status == 0
    count = itertools.count()
    _cached_get_request_session.cache_clear()  # a child must not share its parent's connections

    def deadly(write):
        def wrapper(*arguments, **options):
            if next(count) == die_at:
                os.kill(os.getpid(), signal.SIGKILL)
            return write(*arguments, **options)

        return wrapper

    for name in filter(lambda name: name.startswith(WRITES), dir(MlflowClient)):
        setattr(MlflowClient, name, deadly(getattr(MlflowClient, name)))
    try:
        action()
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def finish_and_check(project, rolled_back):
    result = Machine(project.config).roll_back() if rolled_back else project.promote()
    outcome = "rolled_back" if rolled_back else "promoted"
    past, versions = history(project.config), project.versions()
    assert [round.outcome for round in past.rounds] == [result.outcome] == [outcome]
    assert len(past.rollbacks) == rolled_back
    assert (result.production == "1") == rolled_back
    assert project.in_stage("Production") == {result.production} == {project.aliases["production"]}
    assert (len(versions), len(project.trials())) == (3, 2)
    assert all("verdict" in versions[candidate.version].tags for candidate in result.candidates)
    assert project.state.settled


def main(project, rolled_back, first, step):
    """Return the first write at which there was nothing left to kill."""
    for write in range(first, 1000, step):
        top = {"tracking_uri": project.config.tracking_uri, "name": f"killed-{os.getpid()}-{write}"}
        project.setup(rows=400, search={"trials": 2}, online={"min_days": 0}, **top)
        project.register(weak)
        if rolled_back:
            in_child(project.promote)
        action = (lambda: Machine(project.config).roll_back()) if rolled_back else project.promote
        survived = in_child(action, die_at=write)
        in_child(lambda: finish_and_check(project, rolled_back))
        if survived:
            return write
    raise AssertionError("the writes never end")


def check_refresh(project):
    project.promote()
    past, versions = history(project.config), project.versions()
    assert [round.outcome for round in past.rounds] == ["promoted", "refreshed"]
    assert project.in_stage("Production") == {project.aliases["production"]} == {"6"}
    assert (len(versions), versions["6"].tags["verdict"]) == (6, "refreshed")
    assert project.state.settled


def kill_refreshes(project, first, step):
    """The same for a refresh. Each starts from a copy of the store after the first round."""
    growing, store = Growing(project).start(months=2), project.folder / ".promotion"
    in_child(project.promote)
    growing.add()
    before = shutil.copytree(store, project.folder / "before")
    for write in range(first, 1000, step):
        shutil.rmtree(store)
        shutil.copytree(before, store)
        survived = in_child(project.promote, die_at=write)
        in_child(lambda: check_refresh(project))
        if survived:
            return write
    raise AssertionError("the writes never end")


if __name__ == "__main__":
    folder, command, first, step = sys.argv[1:]
    client_of("http://127.0.0.1", None, Path(tempfile.mkdtemp(dir=folder)))  # a first save is slow
    if command == "refresh":
        print(kill_refreshes(Project(Path(folder)), int(first), int(step)))
    else:
        print(main(Project(Path(folder)), command == "rollback", int(first), int(step)))

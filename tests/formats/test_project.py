"""A whole project, as the first release left it, opens and carries on.

It holds a finished round on files (version 1), a live round whose winner is being watched
(version 3), and an open live round in shadow, with 20 requests counted and 30 not yet.
"""

import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from harness.project import customers
from promotion.registry.runs import NOTE
from promotion.report.notes import theirs

ARCHIVE = Path(__file__).parent / "1" / "project.tar.xz"
WRITTEN_IN = "/srv/project"
LAST_REQUEST = 1_799_069_846


def restore_project(archive_path, directory):
    (directory / ".promotion" / "mlflow.db").unlink()
    with tarfile.open(archive_path) as archive:
        archive.extractall(directory, filter="data")
    for dump in directory.glob(".promotion/*.sql"):
        with closing(sqlite3.connect(dump.with_suffix(".db"))) as database:
            database.executescript(dump.read_text().replace(WRITTEN_IN, str(directory)))


@pytest.fixture
def released(live):
    restore_project(ARCHIVE, live.project.folder)
    live.task, live.batches, live.clock.now = "binary", 200, LAST_REQUEST
    live.router = live.replica()
    return live


@pytest.mark.slow
def test_the_open_round_goes_on_to_promote_and_every_earlier_version_can_return(released):
    project = released.project
    past = project.run("history")[1]
    assert [round["outcome"] for round in past["rounds"]] == ["promoted", "promoted", "waiting"]
    assert project.promote(now=LAST_REQUEST).round == past["rounds"][2]["round"]

    result = released.look()
    assert (result.production, result.candidates[0].observations) == ("3", 50)
    assert not any("changed" in note for note in result.notes)
    assert any("Version 3 is watched against version 1" in note for note in result.notes)

    result = released.until(lambda result: result.outcome == "promoted")
    assert (result.round, result.previous) == (past["rounds"][2]["round"], "3")
    assert result.production in ("5", "6")
    assert [project.run("rollback", "--to", to)[1]["production"] for to in "31"] == ["3", "1"]
    assert len(released.replica().predict(customers(5, 0).drop(columns="y")).predictions) == 5


def test_its_descriptions_are_rewritten_and_a_note_in_one_stays(released):
    project = released.project
    project.client.update_model_version(
        "churn", "1", f"{project.versions()['1'].description} Mine."
    )
    released.look()
    versions, runs = project.versions(), project.state.rounds.values()
    assert versions["1"].description.startswith("Replaced.")
    assert "".join(theirs(version.description) for version in versions.values()) == "Mine."
    assert not any(theirs(project.client.get_run(r.opened.run_id).data.tags[NOTE]) for r in runs)


def test_the_watch_still_rolls_back(released):
    opposite = {"yes": "no", "no": "yes"}
    result = released.until(lambda result: result.outcome == "rolled_back", relabel=opposite.get)
    assert result.production == "1"

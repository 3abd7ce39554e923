import pytest

from harness.project import customers, weak
from promotion.errors import InputError
from promotion.lifecycle.records import RolledBack
from promotion.registry.journal import Journal
from promotion.registry.lease import lease
from promotion.registry.versions import Versions
from promotion.rounds.machine import Machine
from promotion.rounds.status import status
from tests.rounds.test_round import at


@pytest.fixture
def project(project):
    project.setup().register(weak)
    return project


def test_restores_the_replaced_version_once_and_needs_no_data(project):
    promoted = project.promote()
    (project.folder / "history.csv").rename(project.folder / "away")
    result = Machine(project.config).roll_back()
    assert (result.outcome, result.production, result.previous) == (
        "rolled_back",
        "1",
        promoted.production,
    )
    assert project.in_stage("Production") == {"1"}
    assert project.versions()[promoted.production].tags["verdict"] == "rolled_back"

    (project.folder / "away").rename(project.folder / "history.csv")
    before = project.snapshot()
    assert (
        Machine(project.config).roll_back() == project.promote() == status(project.config) == result
    )
    assert project.snapshot() == before


@pytest.mark.slow
def test_a_rolled_back_trial_is_not_staged_again(project):
    winner = project.promote().production
    run_id = project.versions()[winner].run_id
    Machine(project.config).roll_back()
    project.write("recent.csv", customers(2000, 2))
    assert run_id not in {candidate.run_id for candidate in project.promote().candidates}


def test_going_further_takes_a_version_and_repairs_a_disagreement(project):
    project.promote()
    project.client.set_registered_model_alias("churn", "production", "1")
    assert Machine(project.config).roll_back(to="1").production == "1"
    assert project.in_stage("Production") == {"1"}
    with pytest.raises(InputError, match="has no version 99"):
        Machine(project.config).roll_back(to="99")


def test_with_nothing_to_restore_it_says_so(project):
    before = project.snapshot()
    with pytest.raises(InputError, match="pass --to VERSION"):
        Machine(project.config).roll_back()
    assert project.snapshot() == before


def test_preempts_a_round_under_way(project):
    cut_short = project.promote(
        progress=at("Scoring traffic", 0, lambda: Machine(project.config).roll_back())
    )
    result = project.promote()
    assert (result.outcome, result.production, result) == ("kept", "1", cut_short)


def test_a_promoter_that_writes_its_alias_late_restores_the_rollback(project, monkeypatch):
    move = Versions.move

    def overtaken(versions, alias, version):
        monkeypatch.setattr(Versions, "move", move)
        Machine(project.config).roll_back()
        move(versions, alias, version)

    monkeypatch.setattr(Versions, "move", overtaken)
    assert project.promote().outcome == "rolled_back"
    assert (project.aliases["production"], project.in_stage("Production")) == ("1", {"1"})
    assert project.promote().outcome == "rolled_back"


@pytest.mark.parametrize("moved", ["stage", "alias"])
def test_repairing_a_disagreement_is_no_rollback(project, moved):
    winner = project.promote().production
    if moved == "stage":
        project.client.transition_model_version_stage("churn", "1", "Production", True)
    else:
        project.client.set_registered_model_alias("churn", "production", "1")
    repaired = Machine(project.config).roll_back(to=winner)
    assert (repaired.outcome, repaired.production) == ("promoted", winner)
    assert project.in_stage("Production") == {winner}
    assert project.versions()[winner].tags["verdict"] == "promoted"
    assert Machine(project.config).roll_back().production == "1"


def test_a_repair_that_the_first_release_recorded_blocks_no_rollback(project):
    winner = project.promote().production
    with lease(journal := Journal(project.store)):
        journal.append(RolledBack(alias="production", source=winner, target=winner, reason=""))
    Machine(project.config).monitor()
    assert project.state.latest.outcome == "promoted"
    assert Machine(project.config).roll_back().production == "1"


def test_going_forward_again_can_be_rolled_back(project):
    winner = project.promote().production
    Machine(project.config).roll_back()
    assert Machine(project.config).roll_back(to=winner).production == winner
    assert [Machine(project.config).roll_back().production for _ in range(2)] == ["1", "1"]

from contextlib import closing

import pytest

from harness.project import weak
from promotion.errors import LeaseLostError, PromotionError
from promotion.events.store import EventStore
from promotion.lifecycle.phases import NEXT, Phase
from promotion.lifecycle.records import Decided, Review
from promotion.registry.journal import Journal
from promotion.registry.lease import lease
from promotion.registry.store import Store
from promotion.rounds import machine
from promotion.rounds.machine import Machine


def test_every_phase_has_its_row_and_can_be_reached():
    assert set(NEXT) == set(Phase) == {Phase.SEARCHING}.union(*NEXT.values())


@pytest.mark.slow
def test_a_live_round_passes_through_each_phase_in_turn(live):
    project = live.start(online={"approval": True, "watch_days": 0.1}).project
    phases = [project.state.latest.phase]

    def note(result):
        phases.append(project.state.latest.phase)
        return result.outcome == "awaiting_approval"

    live.until(note)
    answer = Review(approved=True, version=None, by="a reviewer", why="")
    note(Machine(project.config, clock=live.clock).review(answer))
    note(live.look(after=20_000))
    assert list(dict.fromkeys(phases)) == [
        "shadow",
        "canary",
        "awaiting_approval",
        "watch",
        "promoted",
    ]


def test_the_journal_refuses_a_move_that_the_table_lacks(project):
    result = project.setup(search={"threshold": 0.01}).promote()
    journal = Journal(project.store)
    with lease(journal), pytest.raises(PromotionError, match="cannot go from kept to promoted"):
        journal.append(Decided(round=result.round, reason="", winner="1"))
    assert project.state.latest.phase is Phase.KEPT


@pytest.mark.slow
def test_a_machine_on_a_scratch_store_leaves_the_configs_own_alone(project, tmp_path):
    before, uri = project.setup().snapshot(), f"sqlite:///{tmp_path}/scratch/mlflow.db"
    result = Machine(project.config, Store("churn", uri, uri)).promote()
    assert (result.outcome, project.snapshot()) == ("promoted", before)


def test_an_alias_that_is_put_back_before_the_lease_is_taken_voids_nothing(live, monkeypatch):
    project = live.start().project
    project.register(weak)

    def slow_lease(journal, preempt=False):
        project.client.set_registered_model_alias("churn", "production", "1")
        return lease(journal, preempt)

    monkeypatch.setattr(machine, "lease", slow_lease)
    assert live.look().outcome == "waiting"


def test_no_approval_goes_ahead_of_a_guardrail_that_could_not_act(live, monkeypatch):
    project = live.start(online={"approval": True, "stages": ["shadow"]}).project
    live.until(lambda result: result.outcome == "awaiting_approval")
    round, busy = project.state.open, [LeaseLostError("another process is at work")]
    with closing(EventStore(project.config)) as events:
        events.raise_alarm(
            round.routing.test, round.routing.versions.index(round.proven.winner), "failed"
        )

    def briefly_taken(journal, preempt=False):
        if busy:
            raise busy.pop()
        return lease(journal, preempt)

    monkeypatch.setattr(machine, "lease", briefly_taken)
    answer = Review(approved=True, version=None, by="a reviewer", why="")
    with pytest.raises(LeaseLostError):
        Machine(project.config, clock=live.clock).review(answer)
    assert Machine(project.config, clock=live.clock).review(answer).outcome == "kept"

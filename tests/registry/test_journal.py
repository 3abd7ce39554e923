import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from promotion.errors import InputError, LeaseLostError, RegistryError
from promotion.lifecycle.records import Leased, RolledBack, Settled
from promotion.registry import lease as leases
from promotion.registry.journal import Journal
from promotion.registry.lease import lease
from promotion.registry.store import Store

ELSEWHERE = Leased(host="another-runner", pid=1, pid_namespace="")


@pytest.fixture
def store(project):
    return project.configure().store


@pytest.fixture
def quick_heart(monkeypatch):
    monkeypatch.setattr(leases, "HEARTBEAT_SECONDS", 0.05)


def test_racing_creators_share_one_journal_and_one_wins_each_entry(store):
    journals = [Journal(store) for _ in range(4)]

    def claim(journal):
        try:
            journal.append(ELSEWHERE)
        except LeaseLostError:
            return False
        return True

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(Journal.create, journals))
        assert len({journal.run_id for journal in journals}) == 1
        for _ in range(10):
            assert sum(pool.map(claim, journals)) == 1
    assert {journal.length for journal in journals} == {10}


def test_an_entry_longer_than_a_param_comes_back_whole(store):
    reason = "é 東京 " * 4000
    with lease(journal := Journal(store)):
        journal.append(RolledBack(alias="production", source="2", target="1", reason=reason))
    assert Journal(store).read().rollbacks[0].reason == reason


def test_a_living_holder_keeps_the_lease_until_it_is_preempted(store, quick_heart):
    with lease(first := Journal(store)):
        with pytest.raises(LeaseLostError, match="is at work"), lease(Journal(store)):
            pass
        with lease(Journal(store), preempt=True):
            pass
        for _ in range(2):  # having read the journal since does not let it back in
            with pytest.raises(LeaseLostError):
                first.append(Settled())


def test_a_silent_holder_on_another_machine_is_replaced(store, quick_heart, monkeypatch):
    monkeypatch.setattr(leases, "SILENCE_SECONDS", 0.3)
    (dead := Journal(store)).create()
    dead.append(ELSEWHERE)
    with lease(journal := Journal(store)):
        assert journal.held


def test_heartbeats_do_not_grow_the_journal(store, quick_heart):
    with lease(journal := Journal(store)):
        time.sleep(0.3)
    assert journal.length == 2


def test_a_deleted_journal_is_an_error_and_not_a_lost_race(store):
    with lease(journal := Journal(store)):
        store.client.delete_run(journal.run_id)
        with pytest.raises(RegistryError, match="mlflow runs restore"):
            journal.append(Settled())
    with pytest.raises(RegistryError, match="was deleted"):
        Journal(store).read()


def test_a_journal_from_a_later_release_is_refused(store):
    (journal := Journal(store)).create()
    store.client.log_param(journal.run_id, "entry.00000000", '{"format": 99, "kind": "new"}')
    with pytest.raises(RegistryError, match="upgrade promotion"):
        journal.read()


def test_ci_refuses_the_implicit_store_only(project, monkeypatch):
    monkeypatch.setenv("CI", "true")
    with pytest.raises(InputError, match="CI is set"):
        Store.of(project.configure().config)
    assert (
        project.configure(tracking_uri="sqlite:///own.db").store.file == project.folder / "own.db"
    )


def test_the_config_outranks_the_environment(project, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:////team.db")
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "sqlite:////registry.db")
    assert project.configure().store.registry_uri == "sqlite:////registry.db"
    assert (
        project.configure(tracking_uri="sqlite:////own.db").store.registry_uri
        == "sqlite:////own.db"
    )

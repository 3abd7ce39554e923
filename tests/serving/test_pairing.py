"""Feedback goes to its own request or to none, and every logged request is counted."""

import threading

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa
from fastapi.testclient import TestClient

from harness.project import customers, truth, weak
from promotion.events.store import EventStore
from promotion.serving import recorder
from promotion.serving.http.gateway import create_app
from tests.live import LIVE
from tests.serving.test_router import CANARY

UNDECIDED = {"alpha": 1e-300}


def send(live, ids, router=None, labelled=True):
    features, labels = live.rows(len(ids))
    (router or live.router).predict(features, request_ids=ids)
    if labelled:
        return live.router.feedback(pd.DataFrame({"request_id": ids, "label": labels}))
    return None


def observations(live, after=3700):
    return live.look(after).candidates[0].observations


@pytest.mark.slow
def test_customer_numbers_as_request_ids_prove_nothing_against_the_best_model(live):
    live.start(incumbent=truth, data={"id": "customer"}, online={"stages": ["shadow"]})
    for _ in range(2):
        features, labels = live.rows(3000)
        ids = live.router.predict(features.assign(customer=range(3000))).request_ids
        live.router.feedback(pd.DataFrame({"request_id": ids, "label": labels}))
    result = live.look()
    assert (result.outcome, result.candidates[0].observations <= 3) == ("waiting", True)
    assert "left out because another request had their id" in result.notes[-1]


@pytest.mark.parametrize("store", ["sqlite", "postgresql"])
@pytest.mark.slow
def test_a_retry_counts_once_and_another_request_under_an_id_never(live, store, request):
    events = request.getfixturevalue(store) if store == "postgresql" else None
    other = live.start(online=UNDECIDED | {"events": events}, name=f"pairing-{store}").replica()
    features, labels = live.rows(10)
    ids = [f"retried-{number}" for number in range(10)]
    for router in live.router, other, live.router:
        router.predict(features, request_ids=ids)
        live.look(after=5)
    live.router.feedback(pd.DataFrame({"request_id": ids, "label": labels}))
    send(live, ["in one call", "in one call", "on two replicas", "single"])
    send(live, ["on two replicas"], other)
    assert observations(live) == 11

    send(live, ["single", "new"])  # its first request has been counted
    assert observations(live) == 12


def test_an_id_is_known_to_be_reused_even_if_its_other_request_is_not_logged(live, monkeypatch):
    live.start(online=UNDECIDED | {"max_days": 0.02})
    send(live, ["dropped", "after the end", "single"])
    with monkeypatch.context() as patch:
        patch.setattr(recorder, "BACKLOG_CELLS", -1)
        send(live, ["dropped"])
    live.look(after=1800)
    send(live, ["after the end"])
    assert observations(live) == 1


def test_a_label_for_an_earlier_stages_request_is_not_given_to_a_later_one(live):
    live.start()
    send(live, ["overdue"], labelled=False)
    send(live, ["labelled"])
    live.until(lambda result: result.stage == "canary")
    live.clock.now += 7300
    send(live, ["overdue", "labelled"], labelled=False)
    live.router.dispatcher.recorder.flush()
    usable = [
        live.router.feedback([{"request_id": id, "label": "no"}]).usable
        for id in ("overdue", "labelled")
    ]
    assert usable == [0, 1]


def test_feedback_says_how_many_records_can_count(live):
    client = TestClient(create_app(live.start(online=UNDECIDED).router, token=None))
    send(live, ["expired"], labelled=False)
    live.look()
    send(live, ["logged", "twice", "twice"], labelled=False)
    live.look(after=1)
    assert send(live, ["just served"]).usable == 1
    records = [{"request_id": id, "label": "no"} for id in ("expired", "logged", "twice", "typo")]
    answer = client.post("/feedback", json=records).json()
    assert answer == {"accepted": 4, "usable": 1, "late": 1, "unmatched": 2}
    assert live.router.feedback(records) == 4


@pytest.mark.parametrize("store", ["sqlite", "postgresql"])
@pytest.mark.slow
def test_requests_that_are_committed_late_are_still_counted(live, store, request):
    events = request.getfixturevalue(store) if store == "postgresql" else None
    live.start(online=UNDECIDED | {"events": events}, name=f"late-{store}")
    stalled, resume = threading.Event(), threading.Event()

    def stall(connection, cursor, statement, *_):
        if statement.startswith("INSERT") and not stalled.is_set():
            stalled.set()
            resume.wait(60)

    sa.event.listen(live.router._events._engine, "before_cursor_execute", stall)
    live.router.predict(live.rows(30)[0])
    assert stalled.wait(60)
    routers, live.routers = live.routers, []  # the monitor looks while the write is under way
    live.look(after=10)
    live.routers = routers
    resume.set()
    assert "Requests logged in shadow: 30;" in live.look(after=10).notes[-1]


@pytest.mark.slow
def test_a_unit_whose_request_is_logged_late_counts_once_in_the_sample_ratio(live):
    from promotion.rounds.live import take_look

    live.task, online = "binary", LIVE | CANARY | UNDECIDED
    live.project.configure(data={"unit": "user"}, online=online).register(weak)
    live.project.write("history.csv", customers(2000, 0).assign(user=range(2000)))
    (experiment,) = live.begin().router.follower.routes.experiments
    events = EventStore(live.project.config)

    def units_counted():
        live.clock.now += 10
        look = take_look(events, experiment.routing, experiment.config, live.clock(), save=True)
        return np.max(look.checkpoint.health.ratio.count)

    features = live.rows(40)[0].assign(user=range(40))
    with live.router.dispatcher.recorder._flushing:
        live.router.predict(features)
        assert units_counted() == 0
    live.router.predict(features)
    for _ in range(2):
        live.router.dispatcher.recorder.flush()
        assert units_counted() == 40
        live.router.predict(features)

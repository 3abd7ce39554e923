import os
import queue
import random
import sqlite3
import sys
import time

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import promotion
from harness.project import customers, signal, weak
from promotion import Router
from promotion.errors import EventStoreError, InputError
from promotion.events import schema
from promotion.events.reading import Reader
from promotion.events.store import EventStore
from promotion.models.features import Features
from promotion.models.packaged import Encoder
from promotion.models.scorers import Scorer
from promotion.rounds.machine import Machine
from promotion.rounds.status import history, status
from promotion.serving import recorder
from tests.live import LIVE

CANARY = {"stages": ["canary"], "ramp": [0.5], "reward": "accuracy"}


def rows_in(project, table):
    events = EventStore(project.config)
    with events.transaction() as connection:
        found = pd.read_sql(sa.select(table), connection)
    events.close()
    return found


class Faulty(Scorer):
    def __init__(self, scorer, fault):
        self.scorer, self.fault = scorer, fault

    def predict(self, features):
        return self.fault(self.scorer.predict(features))


def lack_a_column():
    schema = {"features": [{"name": "age", "categories": ["young"]}], "missing": []}
    Encoder(schema).encode_records([{}])


def spoil(router, model, fault):
    scorers = router.follower.routes.experiments[-1].scorers
    scorers[model] = Faulty(scorers[model], fault)


@pytest.mark.slow
def test_a_promoted_model_that_turns_harmful_is_rolled_back(live):
    live.start()
    features, _ = live.rows(50)
    assert live.router.predict(features).predictions == pytest.approx(weak(features))
    assert live.until(lambda result: result.stage == "canary").outcome == "waiting"
    promoted = live.until(lambda result: result.outcome != "waiting")
    assert (promoted.outcome, promoted.stage) == ("promoted", "watch")
    assert live.router.follower.routes.version == promoted.production != "1"

    result = live.until(lambda r: r.stage is None, relabel={"yes": "no", "no": "yes"}.get)
    assert (result.outcome, result.production) == ("rolled_back", "1")
    assert "harmful" in result.reason
    assert live.router.predict(features).predictions == pytest.approx(weak(features))
    assert live.project.promote().outcome == "rolled_back"
    assert len(history(live.project.config).rounds) == 1


@pytest.mark.slow
def test_a_multiclass_canary_answers_in_productions_shape(live):
    def guess(frame):
        return pd.DataFrame([[0.3, 0.3, 0.4]] * len(frame), columns=["mid", "low", "high"])

    live.start("multiclass", guess, CANARY)
    features, _ = live.rows(400)
    answer = live.router.predict(features).predictions
    challenged = answer["mid"] != 0.3
    assert list(answer) == ["mid", "low", "high"]
    assert 0.4 < challenged.mean() < 0.6
    assert np.corrcoef(answer["high"][challenged], signal(features)[challenged])[0, 1] > 0.8
    assert live.until(lambda result: result.outcome != "waiting").outcome == "promoted"


@pytest.mark.slow
def test_duplicates_count_once_and_corrections_count_until_the_window_closes(live):
    live.start("regression", lambda frame: np.zeros(len(frame)), {"alpha": 1e-30})
    features, _ = live.rows(3)
    live.router.feedback([{"request_id": "a", "label": 1e6}] * 3)  # before its request
    for _ in range(2):
        live.router.predict(features, request_ids=["a", "b", 7.0])
    live.router.feedback([{"request_id": "b", "label": -1e6}, {"request_id": "b", "label": 1e6}])
    assert live.look(after=1800).candidates[0].observations == 0
    live.clock.now += 1801
    live.router.feedback([{"request_id": "a", "label": -1e6}, {"request_id": "7", "label": 5}])

    candidate = live.look().candidates[0]
    model = live.router.follower.routes.experiments[0].scorers[1]
    assert candidate.observations == 2
    assert candidate.advantage == pytest.approx(model.predict(Features(features))[:2].mean())


@pytest.mark.slow
def test_each_look_reads_only_new_evidence(live, monkeypatch):
    live.start(online={"margin": 5.0, "alpha": 1e-300})
    read, closed = [], Reader.closed

    def counted(*span):
        pages = list(closed(*span))
        read.extend(len(page.labelled) for page in pages)
        return pages

    monkeypatch.setattr(Reader, "closed", counted)
    for count in (30, 20):
        live.send(count)
        result = live.look()
    live.look()
    assert (read, result.candidates[0].observations) == ([30, 20], 50)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda scores: 1 / 0, "raised ZeroDivisionError"),
        (lambda scores: scores * np.nan, "no valid prediction"),
        (lambda scores: lack_a_column(), "failed because the input lacks the columns ['age'],"),
    ],
)
@pytest.mark.slow
def test_production_answers_for_a_broken_arm_which_every_replica_then_pulls(live, fault, reason):
    other = live.start(online=CANARY).replica()
    for model in (1, 2):
        spoil(live.router, model, fault)
    features, _ = live.rows(100)
    assert live.router.predict(features).predictions == pytest.approx(weak(features))
    live.router.dispatcher.recorder.flush()
    for router in live.routers:
        router.exchange_alarms()
    assert other.predict(features).predictions == pytest.approx(weak(features))
    result = live.look(after=5)
    assert (result.outcome, result.production) == ("kept", "1")
    assert reason in result.reason


def test_a_fault_in_the_experiment_itself_does_not_reach_the_caller(live, monkeypatch):
    monkeypatch.setattr(
        live.start(online=CANARY).router.follower.routes.experiments[0], "draw", None
    )
    features, _ = live.rows(20)
    assert live.router.predict(features).predictions == pytest.approx(weak(features))


def test_a_slow_arm_is_pulled(live):
    live.start(online=CANARY | {"max_latency": "20ms"})
    spoil(live.router, 1, lambda scores: time.sleep(0.03) or scores)
    for _ in range(15):
        live.router.predict(live.rows(40)[0])
    assert live.look(after=5).candidates[0].objection == "kept taking longer than 20 ms"


def test_a_callers_own_bad_input_is_refused_and_blamed_on_no_arm(live):
    live.start(online=CANARY)
    for _ in range(20):
        with pytest.raises(InputError, match="cannot score this input: 'visits'"):
            live.router.predict(live.rows(5)[0].drop(columns="visits"))
    features, _ = live.rows(200)
    live.router.predict(features.assign(spend=["many", *features["spend"][1:]]))
    assert not any(candidate.objection for candidate in live.look(after=5).candidates)


def test_the_replaced_version_stands_in_for_a_new_one_that_breaks(live):
    live.start(online={"stages": ["shadow"]}).until(lambda result: result.outcome == "promoted")
    broken = Faulty(live.router.follower.routes.production, lambda scores: 1 / 0)
    object.__setattr__(live.router.follower.routes, "production", broken)
    features, _ = live.rows(50)
    assert live.router.predict(features).predictions == pytest.approx(weak(features))
    assert live.look(after=5).outcome == "rolled_back"


def test_a_unit_keeps_its_model_across_replicas_and_ramp_steps(live):
    live.task, online = "binary", LIVE | CANARY | {"ramp": [0.2, 0.8], "unit_horizon": "9d"}
    live.project.configure(data={"unit": "user"}, online=online).register(weak)
    live.project.write("history.csv", customers(2000, 0).assign(user=range(2000)))
    live.begin()
    features = live.rows(500)[0].assign(user=range(500))
    first = live.router.predict(features).predictions
    live.look(after=5)
    assert np.array_equal(live.replica().predict(features.astype({"user": str})).predictions, first)
    newcomers = live.router.predict(features.assign(user=range(500, 1000))).predictions
    shares = [(answers != weak(features)).mean() for answers in (first, newcomers)]
    assert shares == pytest.approx([0.2, 0.8], abs=0.06)


def test_predictions_survive_the_event_store_and_the_backlog_stays_bounded(live, monkeypatch):
    live.start(online=CANARY)
    monkeypatch.setattr(recorder, "BACKLOG_CELLS", 3000)
    with sqlite3.connect(EventStore(live.project.config).url.database) as database:
        for table in ("requests", "feedback"):
            database.execute(f"ALTER TABLE promotion_{table} RENAME TO away_{table}")
        for _ in range(30):
            assert len(live.router.predict(live.rows(100)[0]).predictions) == 100
            live.router.dispatcher.recorder.flush()
        assert live.router.dispatcher.recorder.backlog <= 1000
        with pytest.raises(EventStoreError):
            live.router.feedback([{"request_id": "a", "label": "yes"}])
        database.execute("ALTER TABLE away_requests RENAME TO promotion_requests")
    live.router.dispatcher.recorder.flush()
    counts = live.router.dispatcher.recorder.counts
    assert (
        counts["logged"] + counts["dropped"]
        == 3000
        > counts["logged"]
        == len(rows_in(live.project, schema.requests))
    )


def test_another_event_store_is_an_error_and_not_an_absence_of_traffic(live):
    live.start().project.configure(online=LIVE | {"events": "sqlite:///other.db"})
    with pytest.raises(EventStoreError, match="not the one that this round began with"):
        live.project.promote()
    stray = live.replica()
    assert len(stray.predict(live.rows(3)[0]).predictions) == 3
    with pytest.raises(EventStoreError):
        stray.feedback([{"request_id": "a", "label": "yes"}])


@pytest.mark.slow
def test_an_open_round_keeps_its_settings_and_needs_no_files(live):
    round_id = live.start().look().round
    live.project.configure(online=LIVE | {"alpha": 0.01, "stages": ["shadow"]})
    (live.project.folder / "history.csv").unlink()
    for result in live.project.promote(), status(live.project.config):
        assert (result.outcome, result.round) == ("waiting", round_id)
        assert "applies to the next round" in result.notes[-1]
    assert live.until(lambda result: result.stage != "shadow").stage == "canary"


@pytest.mark.slow
def test_the_watch_goes_on_beside_the_next_round_and_a_rollback_ends_both(live):
    first = live.start(online={"stages": ["shadow"]}).until(lambda r: r.outcome == "promoted")
    assert live.project.promote().round == first.round
    live.project.write("history.csv", customers(2000, 5))
    assert live.project.promote(now=live.clock()).round != first.round
    live.look(after=1)
    assert [e.routing.stage for e in live.router.follower.routes.experiments] == ["watch", "shadow"]
    Machine(live.project.config).roll_back()
    live.look(after=1)
    assert (live.router.follower.routes.version, live.router.follower.routes.experiments) == (
        "1",
        (),
    )


def test_production_moved_by_someone_else_ends_a_live_round(live):
    version = live.start(online=CANARY).project.register(weak)
    live.router.follower.refresh()
    assert (live.router.follower.routes.version, live.router.follower.routes.experiments) == (
        version,
        (),
    )
    assert live.look().outcome == "kept"


@pytest.mark.slow
def test_no_feature_is_stored_and_events_expire(live):
    live.start(online={"retention": "2d", "alpha": 1e-300}).send(30)
    live.look()
    stored = b"".join(path.read_bytes() for path in live.project.folder.glob(".promotion/events*"))
    assert b"Oslo" not in stored
    assert (
        len(rows_in(live.project, schema.requests))
        == len(rows_in(live.project, schema.feedback))
        == 30
    )
    assert live.look(after=2 * 86_400).candidates[0].observations == 30
    live.send(5)
    Machine(live.project.config).roll_back()
    live.look(after=1)
    live.look(after=3 * 86_400)  # with no round under way
    assert rows_in(live.project, schema.requests).empty
    assert rows_in(live.project, schema.feedback).empty


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"request_id": "a", "reward": 1}, 'send {"request_id", "label"}'),
        ({"request_id": "a", "label": "maybe"}, "none of no, yes"),
        ({"request_id": "a", "label": {}}, "is not a label"),
        ({"request_id": "\0", "label": "no"}, "printable characters"),
        ({"label": "no"}, "a request id is"),
    ],
)
def test_bad_feedback_is_refused_whole(live, record, message):
    with pytest.raises(InputError, match=f"record 2: .*{message}"):
        live.start().router.feedback([{"request_id": "b", "label": "YES"}, record])
    assert rows_in(live.project, schema.feedback).empty


@pytest.mark.slow
def test_labels_load_in_bulk_by_the_users_own_id(live):
    live.start(data={"id": "order"}, online={"alpha": 1e-300})
    features, labels = live.rows(50)
    orders = [f"00{number}" for number in range(50)]
    assert live.router.predict(features.assign(order=orders)).request_ids == orders
    live.router.dispatcher.recorder.flush()
    late = pd.DataFrame({"Order": [*orders, "x", "y"], "y": [*labels, "no", None]})
    late.to_csv(live.project.folder / "late.csv", sep=";", index=False)
    assert live.project.run("feedback", "late.csv") == (
        0,
        {"accepted": 51, "blank": 1, "late": 0, "unmatched": 1},
    )
    assert live.look().candidates[0].observations == 50


def test_live_traffic_needs_a_model_in_production(project):
    before = project.setup(online=LIVE).snapshot()
    with pytest.raises(InputError, match="needs a model in production"):
        project.promote()
    with pytest.raises(InputError, match="has no version under the alias"):
        promotion.Router(project.path)
    assert project.snapshot() == before


def test_the_migrations_build_exactly_the_tables_in_use(project):
    with EventStore(project.configure().config).transaction() as connection:
        context = MigrationContext.configure(
            connection, opts={"version_table": schema.VERSION_TABLE}
        )
        assert compare_metadata(context, schema.metadata) == []


@pytest.mark.parametrize("healthy", [True, False])
@pytest.mark.slow
def test_guardrails_keep_running_while_a_winner_awaits_approval(live, healthy):
    live.start(online={"approval": True, "stages": ["shadow"]})
    live.until(lambda result: result.outcome == "awaiting_approval")
    if not healthy:
        for model in (1, 2):
            spoil(live.router, model, lambda scores: scores * np.nan)
    live.send(100)
    assert live.look().outcome == ("awaiting_approval" if healthy else "kept")
    if healthy:
        status_code, out = live.project.run("approve", "--reason", "fine")
        assert (status_code, out["outcome"], out["stage"]) == (0, "promoted", "watch")


@pytest.mark.slow
def test_a_live_winner_that_is_worse_in_one_segment_is_blocked(live):
    live.start(online={"segments": ["visits"]})
    features, labels = live.rows(8000)
    ids, upturned = live.router.predict(features).request_ids, {"yes": "no", "no": "yes"}
    labels = [upturned[y] if n == 0 else y for y, n in zip(labels, features["visits"], strict=True)]
    live.router.feedback(pd.DataFrame({"request_id": ids, "label": labels}))
    assert 'is proven worse where visits is "0"' in live.look().reason


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a priority for each thread")
def test_shadows_are_scored_at_a_lower_priority_than_callers(live, monkeypatch):
    live.start()
    callers, seen, findings = os.nice(0), queue.SimpleQueue(), recorder._findings
    monkeypatch.setattr(recorder, "_findings", lambda *a: seen.put(os.nice(0)) or findings(*a))
    with Router(live.project.path, clock=live.router.clock) as router:
        router.predict(live.rows(1)[0])
        assert seen.get(timeout=30) == min(callers + 10, 19)
    assert os.nice(0) == callers


@pytest.mark.slow
def test_under_overload_an_even_sample_is_logged_and_its_share_is_known(live, monkeypatch):
    live.start()
    monkeypatch.setattr(recorder, "BACKLOG_CELLS", 3000)
    monkeypatch.setattr(recorder, "random", random.Random(0))
    own, row, taken = live.router.dispatcher.recorder, live.rows(1)[0], []
    with own._flushing:  # the test stands in for a scorer that keeps up with one call in four
        for call in range(4000):
            live.router.predict(row, [str(call)])
            taken += own._take(min(len(own._queue), call % 4 == 0))
    assert own.share == pytest.approx(0.25, abs=0.06)
    late = np.array([int(call.ids[0]) for call in taken[200:]])
    assert np.bincount(late % 4, minlength=4) / len(late) == pytest.approx([0.25] * 4, abs=0.06)
    own.flush()
    live.clock.now += 60
    live.router.predict(row)
    assert own.share == pytest.approx(1, abs=0.01)

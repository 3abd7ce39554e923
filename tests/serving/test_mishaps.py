"""An ordinary mishap causes no outage, and does not pass unseen."""

import json
import shutil
import socket
import sqlite3
import subprocess
import sys
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import pytest
import uvicorn
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from harness.project import customers, weak
from harness.servers import free_port, mlflow_server, wait_for
from promotion import Router
from promotion.errors import EventStoreError, InputError
from promotion.events import schema
from promotion.events.store import EventStore
from promotion.rounds import status
from promotion.serving import following
from promotion.serving.http import admission
from promotion.serving.http.gateway import create_app
from tests.live import LIVE
from tests.serving.test_gateway import ROW
from tests.serving.test_router import CANARY, rows_in, spoil

FEATURES = customers(200, 1).drop(columns="y")


def client_of(router):
    return TestClient(create_app(router, token=None))


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


@pytest.mark.slow
def test_a_replica_starts_without_a_deleted_candidate_and_pulls_it(live):
    live.start(online=CANARY).project.client.delete_model_version("churn", "2")
    replica = live.replica()
    assert "was deleted" in client_of(replica).get("/health").json()["problems"][0]
    assert len(replica.predict(FEATURES).predictions) == 200
    pulled = {c.version for c in live.look(after=5).candidates if c.objection}
    assert pulled == {"2"}


@pytest.mark.slow
def test_a_deleted_candidate_is_blocked_at_the_next_look_and_another_wins(live):
    live.start().until(lambda result: result.stage == "canary")
    routing = live.project.state.open.routing
    best = routing.versions[routing.shadowed.proven[0]]
    live.project.client.delete_model_version("churn", best)
    for result in status.status(live.project.config), live.look(after=5):
        found = next(c for c in result.candidates if c.version == best)
        assert (found.verdict, found.objection) == ("blocked", "was deleted")
    result = live.until(lambda result: result.outcome != "waiting")
    assert result.outcome == "promoted"
    assert result.production != best


@pytest.mark.slow
def test_a_candidate_that_does_not_load_at_a_router_is_blocked_without_traffic(live):
    folder = live.start().project.versions()["2"].source.removeprefix("file://")
    next(Path(folder).rglob("*.ubj")).write_bytes(b"cut short")
    live.replica()
    found = next(c for c in live.look(after=5).candidates if c.version == "2")
    assert found.verdict == "blocked"
    assert found.objection.startswith("does not load at a router")


@pytest.mark.slow
def test_a_hold_for_errors_gives_the_counts_and_the_limit(live):
    live.start(online={"stages": ["shadow"], "max_error_rate": 0.0001})
    scorers = live.router.follower.routes.experiments[0].scorers
    healthy = list(scorers)
    for model in range(1, len(scorers)):
        spoil(live.router, model, lambda scores: scores * float("nan"))
    live.send(1)
    live.look()
    scorers[:] = healthy
    live.send(3000)
    assert "failed on 1 of 3,001 requests, and max_error_rate allows 0.01%" in live.look().reason


@pytest.mark.slow
def test_a_replica_starts_without_the_replaced_version_and_never_turns_to_it(live):
    live.start(online={"stages": ["shadow"]}).until(lambda result: result.outcome == "promoted")
    expected = live.router.predict(FEATURES).predictions
    live.project.client.delete_model_version("churn", "1")
    replica = live.replica()
    replica.follower.routes.experiments[0].alarms[1] = "was slow"
    assert replica.predict(FEATURES).predictions == pytest.approx(expected)


@pytest.mark.slow
def test_a_replica_starts_while_a_candidates_files_or_the_journal_are_away(live):
    project = live.start().project
    folder = project.versions()["2"].source.removeprefix("file://")
    shutil.move(folder, f"{folder}-away")
    replica = live.replica()
    assert replica.predict(FEATURES).predictions == pytest.approx(weak(FEATURES))
    shutil.move(f"{folder}-away", folder)
    replica.follower.refresh()
    assert (len(replica.follower.routes.experiments), replica.follower.problem) == (1, None)

    project.client.delete_run(replica.follower._journal.run_id)
    version = project.register(weak)
    assert live.replica().follower.routes.version == version


@pytest.mark.slow
def test_a_replica_starts_on_the_kept_model_while_mlflow_is_down(project, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    port, database = free_port(), f"sqlite:///{project.folder}/.promotion/mlflow.db"
    project.setup(tracking_uri=f"http://127.0.0.1:{port}")
    with mlflow_server(database, project.folder / "served", port):
        project.register(lambda frame: frame["visits"].to_numpy())
        with Router(project.path) as router:
            version = project.register(weak)
            wait_for(lambda: router.follower.routes.version == version)
    with Router(project.path) as router:
        assert router.predict(FEATURES).predictions == pytest.approx(weak(FEATURES))
        health = client_of(router).get("/health").json()
        assert (health["status"], health["production"]) == ("degraded", version)

    monkeypatch.setattr(following, "START_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", port)), Router(project.path) as router:  # it hangs
        assert router.follower.routes.version == version


def test_the_kept_model_is_not_served_once_the_alias_is_taken_away(project):
    project.setup().register(weak)
    Router(project.path).close()
    project.client.delete_registered_model_alias("churn", "production")
    with pytest.raises(InputError, match="has no version under the alias"):
        Router(project.path)


@pytest.fixture
def port(project):
    project.setup().register(weak)
    with Router(project.path) as router, socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(router, None), log_level="warning"))
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        wait_for(lambda: server.started)
        yield listener.getsockname()[1]
        server.should_exit = True
        thread.join()


def upload(port, declared, sent):
    connection = socket.create_connection(("127.0.0.1", port), timeout=30)
    head = "POST /invocations HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {declared}\r\n\r\n".encode() + b" " * sent)
    return connection


@pytest.mark.parametrize(("count", "sent"), [(4, 0), (40, 0), (6, (16 << 20) - 1)])
def test_stalled_uploads_keep_nobody_out(port, monkeypatch, count, sent):
    monkeypatch.setattr(admission, "MAX_CALLS", 30)
    with ExitStack() as stack, httpx.Client(base_url=f"http://127.0.0.1:{port}") as client:
        declared = 16 << 20 if count < 10 else 100
        stalled = [stack.enter_context(upload(port, declared, sent)) for _ in range(count)]
        client.get("/ping")
        assert client.post("/invocations", json={"instances": [ROW]}).status_code == 200
        if sent:  # the longest silent has made room
            assert stalled[0].recv(100).startswith(b"HTTP/1.1 503")


def test_an_upload_that_stalls_is_ended(port, monkeypatch):
    monkeypatch.setattr(admission, "STALL_SECONDS", 0.1)
    for sent in (0, 5):
        with upload(port, 100, sent) as connection:
            assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_without_a_token_only_calls_addressed_to_loopback_are_answered(port):
    with httpx.Client(base_url=f"http://127.0.0.1:{port}") as client:
        for host in ("localhost", f"LOCALHOST:{port}", f"[::1]:{port}", "127.0.0.1"):
            assert client.post("/feedback", json=[], headers={"Host": host}).status_code == 200
        for host in (f"other.example:{port}", "localhost.example", "127.0.0.1.example", "["):
            for path in ("/feedback", "/invocations"):
                assert client.post(path, json=[], headers={"Host": host}).status_code == 403
            assert client.get("/ping", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize("way", ["records", "frame", "gateway"])
@pytest.mark.slow
def test_long_text_fills_the_backlog_by_its_size(live, way):
    live.project.setup().promote()
    live.project.configure(online=LIVE)
    client, recorder = client_of(live.begin().router), live.router.dispatcher.recorder
    rows = 100 if way == "frame" else 1
    frame = FEATURES[:rows].fillna({"spend": 0, "city": ""}).assign(note="x" * (8_000_000 // rows))
    with recorder._flushing:
        for _ in range(12):
            if way == "gateway":
                client.post("/invocations", json={"instances": frame.to_dict("records")})
            else:
                live.router.predict(frame)
        assert 0 < recorder.backlog <= 9 * rows


def test_a_crash_in_production_is_a_500_that_health_and_metrics_show(project):
    def fragile(frame):
        if (frame["visits"] < 0).any():
            raise RuntimeError("no connection for Oslo")
        return weak(frame)

    project.setup().register(fragile)
    with Router(project.path) as router:
        client = client_of(router)

        def call(row):
            response = client.post("/invocations", json={"dataframe_records": [row]})
            return response.status_code, client.get("/health").json()["status"]

        assert call({"spend": 1}) == (400, "ok")
        assert call(ROW | {"visits": -1}) == (500, "degraded")
        assert "Oslo" not in client.get("/health").text
        assert call(ROW) == (200, "ok")
        assert [call({"spend": 1}) for _ in range(5)][-2:] == [(400, "ok"), (400, "degraded")]
        name = "promotion_prediction_errors_total"
        assert [metric(client, name, cause=cause) for cause in ("model", "input")] == [1, 6]
        with pytest.raises(InputError, match="crashed with RuntimeError"):
            router.predict(FEATURES.assign(visits=-1))


@pytest.mark.slow
def test_an_outage_of_the_event_store_shows_in_a_canary_with_units(live):
    live.task = "binary"
    live.project.configure(data={"unit": "user"}, online=LIVE | CANARY).register(weak)
    live.project.write("history.csv", customers(2000, 0).assign(user=range(2000)))
    client, features = client_of(live.begin().router), FEATURES.assign(user=range(200))
    with closing(sqlite3.connect(EventStore(live.project.config).url.database)) as database:
        database.execute("ALTER TABLE promotion_units RENAME TO away")
        assert live.router.predict(features).predictions == pytest.approx(weak(features))
        live.router.dispatcher.recorder.flush()
        assert client.get("/health").json()["status"] == "degraded"
        assert metric(client, "promotion_requests_dropped_total") == 200
        database.execute("ALTER TABLE away RENAME TO promotion_units")
    wait_for(lambda: live.router.predict(features) and not client.get("/health").json()["problems"])


def test_the_count_of_rows_served_never_falls(live):
    served, seen = live.start(online=CANARY).router.dispatcher.served, []
    live.router.predict(FEATURES)
    for arm in (1, 2):
        spoil(live.router, arm, lambda scores: seen.append(served["1"]) or scores)
    before = served["1"]
    answers = live.router.predict(FEATURES).predictions
    assert min(seen) >= before
    assert (served.total(), served["1"] - before) == (400, (answers == weak(FEATURES)).sum())


FORKING = """
import json, os, sys
import pandas as pd
import promotion

router, frame = promotion.Router(sys.argv[1]), pd.DataFrame([json.loads(sys.argv[2])])
router.predict(frame, ["before"])
for worker in "ab":
    if not os.fork():
        router.predict(frame, [worker])
        router.feedback([{"request_id": worker, "label": "yes"}])
        sys.stdin.readline()
        sys.exit()
os.wait(), os.wait()
router.predict(frame, ["after"])
"""


@pytest.mark.slow
def test_a_router_made_before_a_fork_logs_in_every_process(live):
    command = [sys.executable, "-c", FORKING, live.start().project.path, json.dumps(ROW)]

    def logged():
        return set(rows_in(live.project, schema.requests)["id"])

    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        wait_for(lambda: logged() == {"before", "a", "b"}, 60)
    assert (process.returncode, logged()) == (0, {"before", "a", "b", "after"})
    assert len(rows_in(live.project, schema.feedback)) == 2


@pytest.mark.slow
def test_the_advice_about_a_lost_event_store_keeps_production(live):
    project, online = live.project, LIVE | {"stages": ["shadow"]}
    lost = online | {"events": "sqlite:///other.db"}
    live.start(online=online).project.configure(online=lost)
    with pytest.raises(EventStoreError, match="`promotion reject`"):
        project.promote()
    assert project.run("reject")[1]["production"] == "1"

    project.configure(online=online).promote(again=True, now=live.clock())
    live.look(after=1)
    promoted = live.until(lambda result: result.outcome == "promoted")
    assert project.run("reject")[0] == 2  # a watch that works is not given up
    with pytest.raises(EventStoreError, match="`promotion reject`, which ends the watch"):
        project.configure(online=lost).promote()
    assert project.run("reject")[0] == 0
    assert (project.promote().production, project.state.routings) == (promoted.production, {})


@pytest.mark.slow
def test_a_watch_never_rolls_back_to_a_version_that_is_gone(live):
    promoted = live.start().until(lambda result: result.outcome == "promoted")
    live.send(3000, relabel={"yes": "no", "no": "yes"}.get)
    live.project.client.delete_model_version("churn", "1")
    result = live.look()
    assert (result.outcome, result.production) == ("promoted", promoted.production)
    assert any("version 1 is gone, so production stays" in note for note in result.notes)
    assert not any("Back to" in note for note in result.notes)

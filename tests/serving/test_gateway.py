import asyncio
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from harness.project import Project, customers, weak
from harness.servers import free_port, gateway, mlflow_server, wait_for
from promotion import Router
from promotion.events import schema
from promotion.rounds.machine import Machine
from promotion.serving.http import admission
from promotion.serving.http.gateway import create_app
from promotion_flows import demo_live
from tests.live import LIVE
from tests.serving.test_router import CANARY, rows_in

ROW = {"spend": 0.5, "visits": 3, "city": "Oslo"}


def records(frame):
    return json.loads(frame.to_json(orient="records"))


def predict(client, rows):
    return client.post("/invocations", json={"dataframe_records": rows}).raise_for_status().json()


@pytest.mark.slow
def test_the_demos_flights_go_from_shadow_through_canary_to_promotion(tmp_path):
    config, stages = demo_live.prepare(tmp_path, trials=3), []
    with demo_live.gateway(config) as client:  # which raises on any failed request
        Project(tmp_path).promote()
        result = demo_live.drive(config, client, lambda _, now: stages.append(now.stage))
    assert list(dict.fromkeys(stages)) == ["shadow", "canary", "watch"]
    assert (result.outcome, result.previous) == ("promoted", "1")


@pytest.mark.slow
@pytest.mark.full
def test_a_ranker_is_promoted_from_clicks_alone(project):
    online = {"reward": "feedback", "decision": {"top_k": 1}, "label_window": "1s"}
    project.setup("ranking", online=LIVE | online).register(
        lambda frame: -frame["visits"].to_numpy(float)
    )
    project.promote()
    with gateway(project.path) as (_, client):
        for batch in range(10, 60):
            for _, query in customers(8 * 100, batch, "ranking").groupby("query"):
                answer = predict(client, records(query[list(ROW)]))
                if query["y"].iloc[np.argmax(answer["predictions"])]:
                    (id,) = answer["request_ids"]
                    client.post(
                        "/feedback", json=[{"request_id": id, "reward": 1}]
                    ).raise_for_status()
            if (result := Machine(project.config).monitor()).outcome != "waiting":
                break
        assert result.outcome == "promoted"
        wait_for(lambda: client.get("/health").json()["production"] == result.production)


@pytest.fixture
def client(live):
    return TestClient(create_app(live.start().router, token=None))


def test_takes_each_of_mlflows_request_formats(client):
    frame = customers(5, 1).drop(columns="y")
    bodies = [
        {"json": {"dataframe_records": records(frame)}},
        {"json": {"instances": records(frame)}},
        {"json": {"dataframe_split": json.loads(frame.to_json(orient="split"))}},
        {
            "content": json.dumps({"inputs": frame.to_dict("list")}),
            "headers": {"content-type": "application/json"},
        },
        {
            "content": frame.to_csv(index=False),
            "headers": {"content-type": "text/csv; charset=utf-8"},
        },
    ]
    for body in bodies:
        answer = client.post("/invocations", **body).json()
        assert answer["predictions"] == pytest.approx(weak(frame))
        assert len(set(answer["request_ids"])) == 5
    families = {f.name: f for f in text_string_to_metric_families(client.get("/metrics").text)}
    assert families["promotion_rows_served"].samples[0].value == 25
    assert client.get("/health").json()["experiments"][0]["stage"] == "shadow"


def test_refuses_bad_and_oversized_calls_by_name(client):
    def chunks():
        yield from [b" " * (1 << 20)] * 17

    as_json = {"headers": {"content-type": "application/json"}}
    for path, body, status, message in [
        ("/invocations", {"content": "{", **as_json}, 400, "not valid JSON"),
        ("/invocations", {"content": "[" * 100_000, **as_json}, 400, "recursion limit"),
        ("/invocations", {"json": {"rows": []}}, 400, "exactly one of"),
        ("/invocations", {"json": {"inputs": [[1, 2]]}}, 400, "must name its columns"),
        ("/invocations", {"json": {"instances": [{"spend": 1}]}}, 400, "'visits'"),
        ("/invocations", {"json": {"instances": [ROW], "request_ids": [1, 2]}}, 400, "a list of 1"),
        ("/invocations", {"json": {"instances": [ROW] * 10_001}}, 413, "10,000 rows"),
        ("/invocations", {"content": b" " * (17 << 20), **as_json}, 413, "16 MiB"),
        ("/invocations", {"content": chunks(), **as_json}, 413, "16 MiB"),
        (
            "/feedback",
            {"content": "[]", "headers": {"content-type": "text/plain"}},
            415,
            "Content-Type",
        ),
        ("/feedback", {"json": {"request_id": "a"}}, 400, "must be a list"),
        ("/feedback", {"json": [{}] * 10_001}, 413, "10,000 records"),
    ]:
        response = client.post(path, **body)
        assert (response.status_code, message in response.json()["error"]) == (status, True), (
            response.text
        )


def test_calls_served_together_get_their_own_answers_and_overload_is_refused(live, monkeypatch):
    monkeypatch.setattr(admission, "MAX_CALLS", 30)
    transport = httpx.ASGITransport(create_app(live.start().router, token=None))
    rows = [ROW | {"visits": "many" if number == 7 else number} for number in range(40)]

    async def all_at_once():
        async with httpx.AsyncClient(transport=transport, base_url="http://gateway") as client:
            return await asyncio.gather(
                *(client.post("/invocations", json={"instances": [r]}) for r in rows)
            )

    responses = asyncio.run(all_at_once())
    assert [r.status_code for r in responses] == [200] * 7 + [400] + [200] * 22 + [503] * 10
    for number in {*range(30)} - {7}:
        assert responses[number].json()["predictions"] == pytest.approx(
            [1 / (1 + np.exp(0.3 - number / 10))]
        )


def test_calls_of_many_rows_are_merged_without_mixing_their_answers_or_ids(project):
    project.setup().promote()
    frames = [customers(10 * size, size).drop(columns="y") for size in range(1, 16)]
    bodies = [
        {
            "dataframe_records": json.loads(frame.to_json(orient="records")),
            "request_ids": [f"{len(frame)}-{row}" for row in frame.index],
        }
        for frame in frames
    ]
    bodies[3]["dataframe_records"][5]["visits"] = "many"

    async def all_at_once(transport):
        async with httpx.AsyncClient(transport=transport, base_url="http://gateway") as client:
            return await asyncio.gather(*(client.post("/invocations", json=b) for b in bodies))

    with Router(project.path) as router:
        responses = asyncio.run(all_at_once(httpx.ASGITransport(create_app(router, token=None))))
        expected = [router.predict(frame).predictions for frame in frames]
    assert responses[3].status_code == 400
    for number in {*range(15)} - {3}:
        assert responses[number].json()["predictions"] == pytest.approx(expected[number])
        assert responses[number].json()["request_ids"] == bodies[number]["request_ids"]


@pytest.mark.slow
def test_a_token_guards_all_but_the_probes_and_other_addresses_need_one(live):
    client = TestClient(create_app(live.start().router, token="secret"))
    statuses = [client.get(path).status_code for path in ("/ping", "/health", "/metrics")]
    assert statuses == [200, 200, 401]
    for token, status in ("wrong", 401), ("secret", 200):
        headers = {"Authorization": f"Bearer {token}"}
        assert client.post("/feedback", json=[], headers=headers).status_code == status
    refused = live.project.start("serve", "--host", "0.0.0.0")
    assert "needs PROMOTION_TOKEN" in refused.communicate(timeout=60)[1]
    assert refused.returncode == 2


@pytest.mark.slow
def test_killing_the_gateway_under_load_loses_no_acknowledged_feedback(project):
    project.setup(online=LIVE).register(weak)
    project.promote()
    acknowledged = []

    def keep_sending(client):
        with pytest.raises(httpx.TransportError):  # noqa: PT012
            for _ in range(100_000):
                (id,) = predict(client, [ROW])["request_ids"]
                client.post(
                    "/feedback", json=[{"request_id": id, "label": "yes"}]
                ).raise_for_status()
                acknowledged.append(id)

    with ThreadPoolExecutor(6) as pool, gateway(project.path) as (process, client):
        senders = [pool.submit(keep_sending, client) for _ in range(6)]
        wait_for(lambda: len(acknowledged) > 300)
        process.kill()
        for sender in senders:
            sender.result()
    assert set(acknowledged) <= set(rows_in(project, schema.feedback)["id"])


@pytest.mark.slow
@pytest.mark.full
def test_stopping_mlflow_under_load_fails_no_prediction(project):
    port, stop, answers = free_port(), threading.Event(), []
    database = f"sqlite:///{project.folder}/.promotion/mlflow.db"

    def keep_asking(client):
        while not stop.is_set():
            answers.append(predict(client, [ROW])["predictions"][0])

    with ExitStack() as stack:
        server = stack.enter_context(ExitStack())
        server.enter_context(mlflow_server(database, project.folder / "served", port))
        project.setup(tracking_uri=f"http://127.0.0.1:{port}").promote()
        project.configure(tracking_uri=f"http://127.0.0.1:{port}", online=LIVE | CANARY).promote()
        _, client = stack.enter_context(gateway(project.path, MLFLOW_HTTP_REQUEST_MAX_RETRIES="0"))
        pool = stack.enter_context(ThreadPoolExecutor(2))
        stack.callback(stop.set)
        askers = [pool.submit(keep_asking, client) for _ in range(2)]
        server.close()
        wait_for(lambda: client.get("/health").json()["status"] == "degraded")
        answers.clear()
        time.sleep(1.5)
        stop.set()
        for asker in askers:
            asker.result()
    assert len(set(answers)) == 3  # production and both arms


@pytest.mark.slow
def test_two_replicas_on_postgresql_agree_on_every_units_arm(live, postgresql):
    project, online = live.project, LIVE | CANARY | {"ramp": [0.2, 0.8], "label_window": "2s"}
    online |= {"events": postgresql, "unit_horizon": "1s"}
    project.configure(data={"unit": "user"}, online=online).register(weak)
    project.write("history.csv", customers(2000, 0).assign(user=range(2000)))
    project.promote()
    frame = customers(1200, 1).assign(user=range(1200))
    rows = records(frame.drop(columns="y"))
    with gateway(project.path) as (_, first), ThreadPoolExecutor(2) as pool:
        early = predict(first, rows[:400])
        wait_for(lambda: "80%" in Machine(project.config).monitor().reason)
        with gateway(project.path) as (_, second):
            one, two = pool.map(lambda client: predict(client, rows), (first, second))
            labels = [
                {"request_id": i, "label": y}
                for i, y in zip(two["request_ids"], frame["y"], strict=True)
            ]
            second.post("/feedback", json=labels).raise_for_status()
            assert one["predictions"] == two["predictions"]
            assert two["predictions"][:400] == early["predictions"]
            assert len(rows_in(project, schema.units)) == 1200
            wait_for(lambda: Machine(project.config).monitor().candidates[0].observations >= 800)


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(project):
    project.setup().promote()
    project.configure(online=LIVE).promote()
    with gateway(project.path) as (_, client):
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{client.base_url}/openapi.json",
        ]
        command += [
            "--checks=not_a_server_error,response_schema_conformance",
            "--seed=1",
            "--max-examples=40",
        ]
        done = subprocess.run(command, cwd=project.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]

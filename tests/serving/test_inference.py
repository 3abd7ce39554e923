"""The Open Inference protocol, several workers, and challengers that run at an endpoint."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from harness.project import Project, customers, truth, weak
from harness.servers import gateway, wait_for
from promotion import Router
from promotion.models.endpoint import Endpoint
from promotion.registry.loading import load_version
from promotion.serving.http.gateway import create_app
from tests.live import LIVE
from tests.rounds.test_challengers import gate
from tests.serving.test_gateway import ROW, predict, records

INFER = "/v2/models/churn/infer"
INPUTS = [
    {"name": "spend", "shape": [2], "datatype": "FP64", "data": [0.5, None]},
    {"name": "visits", "shape": [2, 1], "datatype": "INT64", "data": [[3], [1]]},
    {"name": "city", "shape": [2, 1], "datatype": "BYTES", "data": ["Oslo", "東京"]},
]
ROWS = [ROW, {"spend": None, "visits": 1, "city": "東京"}]


@pytest.fixture
def client(project, request):
    project.setup(getattr(request, "param", "binary"), rows=600).promote()
    with TestClient(create_app(Router(project.config), token=None)) as client:
        yield client


@pytest.mark.parametrize("client", ["binary", "multiclass"], indirect=True)
def test_infer_gives_what_invocations_does(client):
    expected = predict(client, ROWS)["predictions"]
    outputs = client.post(INFER, json={"inputs": INPUTS}).raise_for_status().json()["outputs"]
    described = client.get("/v2/models/churn").json()
    assert [o["name"] for o in outputs] == [o["name"] for o in described["outputs"]]
    assert [(i["name"], i["datatype"]) for i in described["inputs"]] == [
        ("spend", "FP64"),
        ("visits", "FP64"),
        ("city", "BYTES"),
    ]
    for output in outputs:
        own = [row[output["name"]] if isinstance(row, dict) else row for row in expected]
        assert (output["data"], output["shape"], output["datatype"]) == (own, [2], "FP64")


def test_request_ids_come_from_the_id_or_the_parameters(client):
    def ids(inputs=INPUTS, **given):
        answer = client.post(INFER, json={"inputs": inputs, **given}).raise_for_status().json()
        return answer["id"], json.loads(answer["parameters"]["request_ids"])

    one = [each | {"shape": [1], "data": each["data"][:1]} for each in INPUTS]
    assert ids(one, id="a") == ("a", ["a"])
    assert ids(id="a") == ("a", ["a-0", "a-1"])
    assert ids(id="a", parameters={"request_ids": ["x", 7]}) == ("a", ["x", "7"])
    assert ids(parameters={"request_ids": '["x", "y"]'}) == ("x", ["x", "y"])
    id, (generated,) = ids(one)
    assert id == generated


def test_wrong_calls_are_told_what_is_wrong(client):
    def but(**changes):
        return {"inputs": [INPUTS[0] | changes, *INPUTS[1:]]}

    for path, body, status, message in [
        (INFER, {}, 400, "inputs: Field required"),
        (INFER, but(datatype="REAL"), 400, "inputs.0.datatype"),
        (INFER, but(data=[1]), 400, '"spend" has 1 values, and the shape [2]'),
        (INFER, but(shape=[2, 2], data=[1] * 4), 400, "send each column as an input"),
        (INFER, but(name="visits"), 400, 'more than one column "visits"'),
        (INFER, but(name="spent"), 400, "lacks the columns"),
        (INFER, but(shape=[10**9]), 413, "up to 10,000 rows"),
        (INFER, but(parameters={"binary_data_size": "many"}), 400, '"spend" is not valid'),
        (INFER, but() | {"outputs": [{"name": "x"}]}, 400, 'only "predictions"'),
        ("/v2/models/other/infer", but(), 404, 'this gateway serves "churn"'),
        ("/v2/models/churn/versions/99/infer", but(), 404, "now at version"),
    ]:
        answer = client.post(path, json=body)
        assert (answer.status_code, message in answer.json()["error"]) == (status, True), message
    assert (
        client.post(INFER, content=json.dumps(but()), headers={"Origin": "null"}).status_code == 415
    )


def total(client, name):
    families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
    return sum(s.value for family in families for s in family.samples if s.name == name)


@pytest.mark.slow
def test_the_metrics_of_several_workers_add_up_and_outlive_one(live):
    def send(_):  # each on a connection of its own, so that they spread over the workers
        return httpx.post(
            client.base_url.join("/invocations"), json={"instances": ROWS}, trust_env=False
        )

    def workers():
        listed = subprocess.check_output(
            ["ps", "-ww", "-o", "pid=,args=", "--ppid", str(server.pid)], text=True
        )
        return [int(line.split()[0]) for line in listed.splitlines() if "spawn_main" in line]

    with gateway(live.start().project.path, "--workers=2") as (server, client):
        sent, (first, second) = 0, workers()
        for idle in first, second:  # so each of the two answers twenty calls
            os.kill(idle, signal.SIGSTOP)
            with ThreadPoolExecutor(4) as pool:
                sent += sum(answer.is_success for answer in pool.map(send, range(20)))
            os.kill(idle, signal.SIGCONT)
        assert total(client, "promotion_rows_served_total") == 2 * sent == 80
        assert total(client, "promotion_invocation_seconds_count") == 40
        assert total(client, "promotion_production_version") == 1
        wait_for(lambda: total(client, "promotion_requests_logged_total") == 80)
        os.kill(first, signal.SIGKILL)
        wait_for(lambda: len({*workers()} - {first}) == 2)
        client.headers["Connection"] = "close"
        assert total(client, "promotion_rows_served_total") == 80
        assert client.get("/health").json()["status"] == "ok"


@pytest.fixture
def elsewhere(tmp_path_factory):
    """The best model, behind a gateway of its own, which speaks both protocols."""
    project = Project(tmp_path_factory.mktemp("elsewhere")).configure()
    project.register(truth)
    with gateway(project.path) as (server, client):
        yield server, str(client.base_url)


@pytest.mark.slow
def test_a_model_at_an_endpoint_is_promoted_and_then_loads_as_any_other(project, elsewhere):
    _, address = elsewhere
    rows = customers(2500, 3).drop(columns="y")
    assert Endpoint(address + INFER).predict(rows) == pytest.approx(truth(rows))
    gate(project, f"{address}/invocations").register(weak)
    assert project.promote().production == "2"
    model = load_version(project.store, "2", project.folder / "loaded")
    assert model.predict(rows) == pytest.approx(truth(rows))
    with TestClient(create_app(Router(project.config), token=None)) as client:
        assert predict(client, records(rows))["predictions"] == pytest.approx(truth(rows))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
@pytest.mark.slow
def test_an_endpoint_that_fails_mid_canary_is_pulled_and_fails_no_call(live, elsewhere, fault):
    (server, address), project, live.task = elsewhere, live.project, "binary"
    search = {"trials": 0, "challengers": [{"uri": "models:/churn/2", "endpoint": address + INFER}]}
    project.setup(search=search, online=LIVE | {"max_latency": "150ms"}).register(weak)
    project.register(lambda rows: 1 / 0, alias=None)
    live.begin().until(lambda result: result.stage == "canary", count=400)
    server.send_signal(fault)
    rows, _ = live.rows(200)
    assert live.router.predict(rows).predictions == pytest.approx(weak(rows))
    result = live.look()
    assert (result.outcome, result.production) == ("kept", "1")
    assert "version 2 raised ConnectionError" in result.reason

"""What a model gets of a request's body. MLflow's own scoring server is the oracle."""

import io
import json
from contextlib import contextmanager

import mlflow.pyfunc
import mlflow.sklearn
import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from mlflow.models import ModelSignature, infer_signature
from mlflow.pyfunc import scoring_server
from mlflow.types import ColSpec, Schema, TensorSpec
from sklearn.linear_model import LogisticRegression

from harness.project import customers, weak
from promotion import Router
from promotion.events import schema
from promotion.models.packaged import Encoder
from promotion.serving.http.gateway import create_app
from tests.live import LIVE
from tests.serving.test_gateway import ROW, records
from tests.serving.test_router import CANARY, Faulty, rows_in

CSV, PARQUET = "text/csv", "application/vnd.apache.parquet"
TABLE = pd.DataFrame({"code": ["1.50", "007"], "count": [2**60 + 1, 2]})
NAMED = ModelSignature(Schema([ColSpec("string", "code"), ColSpec("long", "count")]))
TENSOR = ModelSignature(Schema([TensorSpec(np.dtype("float32"), (-1, 2))]))
TENSORS = ModelSignature(Schema([TensorSpec(np.dtype("int32"), (-1, 2), name) for name in "ab"]))
AS_TABLE = [
    (CSV, TABLE.to_csv(index=False)),
    (CSV, '\ufeffcode,count\r\n\r\nNA,1\r\n"a,\nb",2\r\n'),
    (PARQUET, TABLE.to_parquet()),
    {"dataframe_records": TABLE.to_dict("records")},
    {"dataframe_split": TABLE.to_dict("split") | {"index": [5, 3]}},
]
BY_NAME = [{"inputs": TABLE.to_dict("list")}, {"instances": TABLE.to_dict("records")}]
BY_POSITION = [
    {"inputs": [[1, 2], [3, 4]]},
    {"instances": [[1, 2], [3, 4]]},
    {"dataframe_split": {"data": [[1, 2], [3, 4]]}},
    {"dataframe_split": {"columns": [0, 1], "data": [[1, 2], [3, 4]]}},
    {"dataframe_records": [[1, 2], [3, 4]]},
    (CSV, "0,1\n1,2\n3,4\n"),
]
BY_TENSOR = [
    {"inputs": {"a": [[1, 2], [3, 4]], "b": [[5, 6], [7, 8]]}},
    {"instances": [{"a": [1, 2], "b": [5, 6]}, {"a": [3, 4], "b": [7, 8]}]},
]


def post(client, body):
    kind, content = body if isinstance(body, tuple) else ("application/json", json.dumps(body))
    return client.post("/invocations", content=content, headers={"content-type": kind})


@contextmanager
def both(project, monkeypatch):
    """Clients of the gateway and of `mlflow models serve`, for version 1."""
    monkeypatch.setenv("_MLFLOW_IS_IN_SERVING_ENVIRONMENT", "false")  # which its server sets
    theirs = scoring_server.init(mlflow.pyfunc.load_model(project.versions()["1"].source))
    with Router(project.path) as router:
        yield TestClient(create_app(router, token=None)), TestClient(theirs)


@pytest.mark.parametrize(
    ("signature", "bodies"),
    [
        (NAMED, AS_TABLE + BY_NAME),
        (None, AS_TABLE + BY_POSITION + BY_TENSOR),
        (TENSOR, BY_POSITION),
        (TENSORS, BY_TENSOR),
    ],
    ids=["named", "none", "tensor", "tensors"],
)
def test_someone_elses_model_gets_what_mlflow_gives_it(project, monkeypatch, signature, bodies):
    def echo(given):
        return np.array([f"{given!r} {getattr(given, 'dtypes', '')}"] * 2)

    project.setup().register(echo, signature=signature)
    with both(project, monkeypatch) as clients:
        for body in bodies:
            ours, theirs = (post(client, body).json() for client in clients)
            assert ours.get("predictions") == theirs["predictions"], (body, ours)


def test_refusals_have_mlflows_fields_and_the_version_is_mlflows(project, monkeypatch):
    project.setup().register(lambda frame: frame["count"].to_numpy(), signature=NAMED)
    with both(project, monkeypatch) as clients:
        for body in [{"dataframe_records": [{"code": "a"}]}, {"inputs": [], "instances": []}]:
            ours, theirs = (post(client, body) for client in clients)
            assert ours.status_code == theirs.status_code
            assert ours.json()["message"] == ours.json()["error"]
            assert ours.json() | theirs.json() | {"message": ours.json()["error"]} == ours.json()
        assert post(clients[0], {"dataframe_split": {"data": [["a", 1]]}}).status_code == 400
        assert len({client.get("/version").text for client in clients}) == 1
        assert clients[0].get("/nothing").json()["error_code"] == "ENDPOINT_NOT_FOUND"


@pytest.fixture
def ours(project):
    project.setup().promote()
    with Router(project.path) as router:
        yield router, TestClient(create_app(router, token=None))


def test_our_own_model_gets_a_csvs_text_and_reads_every_body_alike(ours, monkeypatch):
    (router, client), frame = ours, customers(100, 1).drop(columns="y")
    expected = router.predict(frame).predictions
    for body in (CSV, frame.to_csv()), (PARQUET, frame.to_parquet()):
        assert post(client, body).json().get("predictions") == pytest.approx(expected)
    seen, encode = [], Encoder.encode_records
    monkeypatch.setattr(
        Encoder, "encode_records", lambda self, rows: seen.extend(rows) or encode(self, rows)
    )
    post(client, (CSV, "spend,visits,city\n1.50,,NA\n"))
    assert seen == [{"spend": "1.50", "visits": "", "city": "NA"}]


def test_a_body_is_refused_rather_than_shifted_guessed_or_unpacked(ours):
    wide = [f"c{number}" for number in range(20_000)]
    repeated = io.BytesIO()
    pd.DataFrame({"city": pd.Categorical(["x" * 100_000] * 2000)}).pipe(_without_types, repeated)
    for body, status, message in [
        ((CSV, "spend,visits,city\n1,3,Oslo,\n"), 400, "row 1 of the CSV has 4 fields"),
        ((CSV, "spend,visits,city\n1,3,Oslo\n1,3\n"), 400, "row 2 of the CSV has 2 fields"),
        ((CSV, "spend,visits,city\n7,1,3,Oslo\n"), 400, "has 4 fields, and its header 3"),
        ((CSV, "spend,visits,city,spend\n1,3,Oslo,2\n"), 400, 'more than one column "spend"'),
        ((CSV, 'spend,visits,city\n1,3,"Oslo\n'), 400, "not valid CSV"),
        ((CSV, b"spend,visits,city\n1,3,Z\xfcrich\n"), 400, "UTF-8"),
        ((CSV, ""), 400, "header"),
        ((CSV, "spend;visits;city\n1,5;3;Oslo\n"), 400, "separator must be a comma"),
        ((CSV, '"spend";"visits";"city"\n1;3;"Oslo"\n'), 400, "separator must be a comma"),
        ((CSV, "spend\tvisits\tcity\n1\t3\tOslo\n"), 400, "separator must be a comma"),
        ((PARQUET, "spend"), 400, "not valid Parquet"),
        ({"dataframe_split": {"columns": list(ROW), "data": [[1, 3]]}}, 400, "has 2 fields"),
        ({"dataframe_split": {"data": [list(ROW.values())]}}, 400, "must name its columns"),
        ({"inputs": [[0.5, 3, 1]]}, 400, "must name its columns"),
        ({"instances": [ROW], "params": [1]}, 400, "params must be an object"),
        ((CSV, ",".join(wide) + "\n" + "1," * 19_999 + "1"), 413, "10,000 columns"),
        ({"instances": [dict.fromkeys(wide, 1)]}, 413, "10,000 columns"),
        ({"inputs": [[1]] * 10_001}, 413, "10,000 rows"),
        ((PARQUET, customers(10_001, 1).to_parquet()), 413, "10,000 rows"),
        ((PARQUET, repeated.getvalue()), 413, "may unpack to 64 MiB"),
    ]:
        response = post(ours[1], body)
        error = response.json().get("error", "")
        assert (response.status_code, message in error) == (status, True), response.text


def _without_types(frame, file):
    """So that a reader gives each row its own copy of a category."""
    frame.to_parquet(file, store_schema=False)


def test_params_reach_production_and_no_candidate_answers_in_its_place(live):
    class Theirs(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            chance = 1 / (1 + np.exp(-0.1 * (model_input["visits"].to_numpy(float) - 3)))
            return 1 - chance if params["of"] == "no" else chance

    project, frame = live.project.setup(online=LIVE), customers(100, 1)[["visits"]]
    signature = infer_signature(frame, params={"of": "yes"})
    folder = project.folder / "theirs"
    mlflow.pyfunc.save_model(
        folder, python_model=Theirs(), signature=signature, pip_requirements=[]
    )
    project.register_folder(folder)
    live.task, client = "binary", TestClient(create_app(live.begin().router, token=None))
    features = live.rows(100)[0]
    body = {"dataframe_records": records(features), "params": {"of": "no"}}
    assert post(client, body).json()["predictions"] == pytest.approx(1 - weak(features))
    live.look(after=5)
    logged = [np.frombuffer(blob)[0] for blob in rows_in(project, schema.requests)["scores"]]
    assert logged == pytest.approx(weak(features))  # it is judged on what it was vetted for

    live.until(lambda result: result.stage == "canary")
    assert post(client, body).json()["predictions"] == pytest.approx(1 - weak(features))


def test_positional_calls_get_production_and_cost_no_candidate_its_place(live):
    project, history = live.project.setup(online=LIVE | CANARY), customers(2000, 0)
    model = LogisticRegression().fit(history[["visits"]], history["y"])
    mlflow.sklearn.save_model(
        model, project.folder / "theirs", pip_requirements=[], serialization_format="cloudpickle"
    )
    project.register_folder(project.folder / "theirs")
    client = TestClient(create_app(live.begin().router, token=None))
    answer = post(client, {"inputs": history[["visits"]].to_numpy().tolist()}).json()
    assert answer.get("predictions") == model.predict(history[["visits"]]).tolist()
    assert not any(candidate.objection for candidate in live.look(after=5).candidates)


@pytest.mark.slow
def test_the_replaced_version_reads_a_csv_in_its_own_way_during_the_watch(live):
    live.start(incumbent=lambda frame: 0.5 + frame["visits"].to_numpy() / 1000)
    live.until(lambda result: result.outcome == "promoted")
    client = TestClient(create_app(live.router, token=None))
    ids = [
        post(client, (CSV, f"spend,visits,city\n1,{visits},Oslo\n")).json()["request_ids"][0]
        for visits in range(5)
    ]
    live.look(after=5)
    logged = rows_in(live.project, schema.requests).set_index("id").loc[ids, "scores"]
    assert [np.frombuffer(blob)[0] for blob in logged] == pytest.approx(0.5 + np.arange(5) / 1000)

    def with_gaps(scores):
        return np.where(np.arange(len(scores)) % 2, np.nan, scores)

    routes = live.router.follower.routes
    object.__setattr__(routes, "production", Faulty(routes.production, with_gaps))
    frame = pd.DataFrame([ROW | {"visits": visits} for visits in range(4)])
    for body in (
        (CSV, frame.to_csv(index=False)),
        (PARQUET, frame.to_parquet()),
        {"inputs": frame.to_dict("list")},
    ):  # it stands in for some rows only
        assert post(client, body).json()["predictions"][1::2] == pytest.approx([0.501, 0.503])


def test_ids_in_a_csv_match_those_sent_as_json(project):
    project.setup(data={"id": "order"}).register(weak)
    with Router(project.path) as router:
        body = (CSV, "order,visits\n7.0,1\n007,1\n1.50,1\n")
        answer = post(TestClient(create_app(router, token=None)), body).json()
    assert answer["request_ids"] == ["7", "007", "1.50"]

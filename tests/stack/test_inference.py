"""With other people's servers and clients: MLServer, Triton's client, and Delta on S3."""

import json
import os
import subprocess
from pathlib import Path

import deltalake
import pandas as pd
import pytest

from harness.project import Project, customers, weak
from harness.servers import free_port, gateway, running
from promotion.serving.scoring import score
from tests.live import LIVE, Live
from tests.serving.test_gateway import predict, records

pytestmark = pytest.mark.stack

THEIRS = Path(".venv/mlserver/bin").absolute()
TRAIN = """
import joblib, pandas
from sklearn import compose, impute, linear_model, pipeline, preprocessing
rows = pandas.read_csv("history.csv").dropna(subset="city")
columns = compose.make_column_transformer(
    (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["city"]),
    (impute.SimpleImputer(), ["spend", "visits"]),
)
model = pipeline.make_pipeline(columns, linear_model.LogisticRegression())
joblib.dump(model.fit(rows.drop(columns="y"), rows["y"]), "served/model.joblib")
"""
ASK = """
import json, sys, numpy, pandas, tritonclient.http as triton
client, rows = triton.InferenceServerClient(sys.argv[1]), pandas.read_json(sys.stdin)
assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("churn")
for binary in True, False:
    inputs = []
    for given in client.get_model_metadata("churn")["inputs"]:
        cells = rows[given["name"]].to_numpy(float if given["datatype"] == "FP64" else object)
        inputs.append(triton.InferInput(given["name"], cells.shape, given["datatype"]))
        inputs[-1].set_data_from_numpy(cells, binary_data=binary)
    answer = client.infer("churn", inputs, request_id="a")
    print(json.dumps(answer.as_numpy("predictions").tolist()))
"""


def test_tritons_client_gets_what_invocations_gives(tmp_path):
    Project(tmp_path).setup().promote()
    rows = records(customers(50, 2).drop(columns="y").dropna())
    with gateway(tmp_path / "promotion.toml") as (_, client):
        command = [THEIRS / "python", "-c", ASK, client.base_url.netloc.decode()]
        lines = subprocess.check_output(command, input=json.dumps(rows), text=True).splitlines()
        for line in lines:
            assert json.loads(line) == pytest.approx(predict(client, rows)["predictions"])
    assert len(lines) == 2


@pytest.mark.parametrize(("killed", "outcome"), [(False, "promoted"), (True, "kept")])
def test_a_challenger_in_mlserver_wins_unless_it_is_killed_mid_canary(tmp_path, killed, outcome):
    live, port, served = Live(project := Project(tmp_path)), free_port(), tmp_path / "served"
    live.task, address = "binary", f"http://127.0.0.1:{port}/v2/models/rival"
    search = {"trials": 0, "challengers": [f"{address}/infer#predict_proba"]}
    project.setup(search=search, online=LIVE | {"max_latency": "2s"})
    project.register(lambda rows: pd.DataFrame({0: 1 - weak(rows), 1: weak(rows)}).to_numpy())
    served.mkdir()
    subprocess.run([THEIRS / "python", "-c", TRAIN], cwd=tmp_path, check=True)
    model = {"name": "rival", "implementation": "mlserver_sklearn.SKLearnModel"}
    (served / "model-settings.json").write_text(json.dumps(model))
    settings = {"host": "127.0.0.1", "http_port": port, "grpc_port": free_port()}
    settings |= {"metrics_endpoint": None, "parallel_workers": 0, "debug": False}
    (served / "settings.json").write_text(json.dumps(settings))
    with running([THEIRS / "mlserver", "start", "."], f"{address}/ready", cwd=served) as server:
        live.begin().until(lambda result: result.stage == "canary")
        if killed:
            server.kill()
        result = live.until(
            lambda result: result.outcome != "waiting"
        )  # which raises if a call does
        live.router.close()
    assert (result.outcome, result.production) == (outcome, "1" if killed else "2"), result.reason


def test_a_delta_table_in_s3_is_trained_on_and_scored_into_s3(project, stack):
    options = {name: os.environ[name] for name in os.environ if name.startswith("AWS_")}
    options |= {"allow_http": "true", "AWS_REGION": "us-east-1"}
    deltalake.write_deltalake("s3://data/lake", customers(3000, 0), storage_options=options)
    project.configure(
        name="lake", data={"train": "s3://data/lake", "holdout": 0.3}, online={"traffic": None}
    )
    assert project.promote().outcome == "promoted"
    score(project.config, "s3://data/lake", "s3://data/scores.csv", lambda rows: None)
    assert len(pd.read_csv(stack.s3().get_object(Bucket="data", Key="scores.csv")["Body"])) == 3000

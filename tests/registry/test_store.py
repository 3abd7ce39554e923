"""The kinds of address that a registry can have."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import mlflow.pyfunc
import pytest

from harness.project import Project
from harness.servers import free_port, mlflow_server
from promotion.errors import InputError
from promotion.registry.loading import load_version
from promotion.registry.store import Store
from promotion.rounds.machine import Machine
from promotion.rounds.status import status


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("databricks", "Databricks is not supported"),
        ("databricks://profile", "Databricks is not supported"),
        ("databricks-uc", "Databricks is not supported"),
        ("https://dbc-1.cloud.databricks.com", "Databricks is not supported"),
        ("https://adb-1.2.azuredatabricks.net/", "Databricks is not supported"),
        ("arn:aws:sagemaker:eu-west-1:1:mlflow-tracking-server/a", "SageMaker.* not supported"),
        ("azureml://westeurope.api.azureml.ms/mlflow/v1.0", "Azure ML.* not supported"),
        ("./mlruns", "neither"),
        ("https://ann:12/hunter2@127.0.0.1", "percent-encode"),
        ("postgresql://ann:p@hunter2@127.0.0.1/mlflow", "percent-encode"),
    ],
)
def test_an_address_that_cannot_work_is_refused_with_the_reason(tmp_path, uri, message):
    with pytest.raises(InputError, match=message) as refusal:
        Store.of(Project(tmp_path).configure(tracking_uri=uri).config)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("name", ["feature%2Fchurn", "why? 100% #1"])
@pytest.mark.slow
def test_the_folder_may_have_any_name(tmp_path, name):
    (folder := tmp_path / name).mkdir()
    project = Project(folder).setup()
    load_version(project.store, project.promote().production, tmp_path / "model")
    assert project.promote().outcome == "promoted"
    assert {path.name for path in tmp_path.iterdir()} == {name, "model"}


@pytest.fixture
def on_postgresql(postgresql, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", postgresql.replace("/events", "/mlflow"))
    (runner := tmp_path / "runner").mkdir()
    monkeypatch.chdir(runner)
    return Project(runner)


@pytest.mark.parametrize("scheme", ["postgresql", "postgres"])
def test_postgresql_needs_no_driver_named(on_postgresql, scheme):
    uri = on_postgresql.configure().store.tracking_uri.replace("postgresql+psycopg2", scheme)
    assert status(on_postgresql.configure(tracking_uri=uri).config).outcome is None


def test_a_database_needs_a_lasting_place_for_models(on_postgresql, tmp_path):
    project = on_postgresql.setup(name="lasting")
    with pytest.raises(InputError, match="set artifact_location"):
        project.promote()
    assert project.store.find_experiment("promotion/lasting") is None
    project.configure(name="lasting", artifact_location=str(tmp_path / "shared"))
    winner = project.promote().production
    assert str(tmp_path / "shared") in project.versions()[winner].source
    assert {path.suffix for path in project.folder.iterdir()} == {".csv", ".toml"}


@pytest.mark.slow
def test_an_experiment_in_mlruns_is_refused_until_it_is_vouched_for_or_renamed(
    on_postgresql, tmp_path
):
    project = on_postgresql.setup(name="older")
    experiment = project.client.create_experiment("promotion/older", "mlruns/7")
    with pytest.raises(InputError, match=r"mlruns.*set artifact_location"):
        project.promote()
    project.configure(name="older", artifact_location=str(project.folder / "mlruns"))
    first = project.promote()

    project.configure(name="older", artifact_location=str(tmp_path / "shared"))
    with pytest.raises(InputError, match="mlflow experiments rename"):
        project.promote(again=True)
    project.client.rename_experiment(experiment, "promotion/older (before)")
    staged = project.promote(again=True).candidates[0].version
    assert str(tmp_path / "shared") in project.versions()[staged].source
    assert first.round in project.state.rounds


@pytest.fixture(scope="module")
def server(tmp_path_factory, empty_database):
    folder, port = tmp_path_factory.mktemp("server"), free_port()
    (folder / "mlflow.db").write_bytes(empty_database.read_bytes())
    with mlflow_server(f"sqlite:///{folder}/mlflow.db", folder / "artifacts", port):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def flaky_gateway(server, delivered):
    """Answers 504 to each request the first time, having `delivered` it or not."""
    failed = set()

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            fails = (self.path, body) not in failed
            failed.add((self.path, body))
            answer = httpx.Response(504, text="Gateway Timeout")
            if delivered or not fails:
                headers = {"Content-Type": self.headers.get("Content-Type", "")}
                real = upstream.request(self.command, self.path, content=body, headers=headers)
                answer = answer if fails else real
            self.send_response(answer.status_code)
            self.send_header("Content-Length", str(len(answer.content)))
            self.end_headers()
            self.wfile.write(answer.content)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay  # noqa: N815

        def log_message(self, *_):
            pass

    with (
        httpx.Client(base_url=server, trust_env=False, timeout=60) as upstream,
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as gateway,
    ):
        threading.Thread(target=gateway.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{gateway.server_port}"
        finally:
            gateway.shutdown()


@pytest.mark.parametrize("delivered", [True, False])
@pytest.mark.slow
def test_a_504_on_any_call_fails_nothing_and_doubles_nothing(
    server, tmp_path, monkeypatch, delivered
):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    with flaky_gateway(server, delivered) as uri:
        project = Project(tmp_path).setup(name=f"flaky-{delivered}", tracking_uri=uri)
        winner = project.promote().production
        assert project.in_stage("Production") == {winner}
        experiments = [project.store.experiment_id]
        assert len(project.client.search_runs(experiments)) == 6  # journal, round, four trials
        assert len(project.versions()) == len(project.client.search_logged_models(experiments)) == 2
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        mlflow.pyfunc.load_model(f"models:/flaky-{delivered}@production")
        (loser,) = set(project.versions()) - {winner}
        assert Machine(project.config).roll_back(to=loser).production == loser

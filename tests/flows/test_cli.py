import os
import re
import socket
import subprocess
import sys

import httpx
import pytest
from typer.testing import CliRunner

from harness.project import Project, customers, finish, weak
from harness.servers import free_port, wait_for
from promotion.rounds.status import history
from promotion_flows.cli import app


def invoke(project, *arguments):
    return CliRunner().invoke(app, [*arguments, "--config", str(project.path)])


@pytest.mark.slow
def test_four_simultaneous_first_runs_give_one_round_and_one_production_version(tmp_path):
    project = Project(tmp_path).setup()  # no store and no Prefect server yet
    race(project)
    assert {path.name for path in tmp_path.iterdir()} == {
        ".promotion",
        "history.csv",
        "promotion.toml",
        "recent.csv",
    }


def race(project):
    rivals = [project.start("promote", "--json") for _ in range(4)]
    results = [finish(rival) for rival in rivals]
    assert {status for status, _ in results} == {0}
    assert {"promoted"} <= {out["outcome"] for _, out in results} <= {"promoted", "waiting"}
    assert len(history(project.config).rounds) == 1
    assert (len(project.versions()), len(project.trials())) == (2, 4)
    assert project.in_stage("Production") == {project.aliases["production"]}


@pytest.mark.slow
def test_a_killed_run_is_finished_by_the_next_through_prefect(project, prefect_api):
    project.setup(search={"trials": 30}).register(weak)
    doomed = project.start("promote")  # on a temporary server of its own
    wait_for(lambda: doomed.poll() is not None or (project.state.open and project.trials()))
    assert doomed.poll() is None, doomed.communicate()
    doomed.kill()
    doomed.communicate(timeout=30)  # nothing that it started still holds its output

    status, out = project.run("promote", "--expect", "promoted", PREFECT_API_URL=prefect_api)
    assert (status, out["outcome"], out["previous"]) == (0, "promoted", "1")
    assert {"version", "offline", "advantage", "lower", "upper", "observations"} <= set(
        out["candidates"][0]
    )
    assert len(project.trials()) == 30
    flows = httpx.post(f"{prefect_api}/flows/filter", trust_env=False).json()
    assert {"promotion-round", "promotion-search", "promotion-online"} <= {f["name"] for f in flows}


@pytest.mark.slow
def test_the_flows_run_alone_and_leave_the_callers_environment_as_it_was(project, prefect_api):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    def settings():
        return {
            k: v for k, v in os.environ.items() if re.search("MLFLOW_HTTP|AWS|PROXY", k.upper())
        }

    before = settings()
    from promotion_flows.rounds import online_flow, search_flow

    with temporary_settings({PREFECT_API_URL: prefect_api}):
        staged = search_flow(str(project.setup().path))
        assert (staged.outcome, len(staged.candidates), staged.production) == ("waiting", 2, None)
        assert online_flow(str(project.path)).outcome == "promoted"
    assert settings() == before


@pytest.mark.slow
def test_commands_with_nothing_to_train_import_neither_torch_nor_prefect(project):
    project.setup().register(weak)
    project.promote()
    script = f"""
import sys
from promotion_flows.cli import app
for command in "promote", "status", "history", "rollback":
    app([command, "--config", {str(project.path)!r}], standalone_mode=False)
print({{"torch", "prefect", "xgboost"}} & set(sys.modules))
"""
    out = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert out.endswith("set()\n")
    for shown in "Advantage", "promoted: Version", "Alpha spent: 0.05", "rolled_back: Production":
        assert shown in out


@pytest.mark.slow
def test_status_before_any_round_is_null_and_creates_nothing(tmp_path):
    project = Project(tmp_path).configure()
    assert project.run("status")[1]["outcome"] is None
    assert invoke(project, "status", "--expect", "promoted").exit_code == 3
    assert not (tmp_path / ".promotion").exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: (p.folder / "history.csv").unlink(), "there is no file history.csv"),
        (lambda p: p.configure(label="churned"), 'no column "churned"'),
        (lambda p: p.write("history.csv", customers(99, 0).assign(y="no")), "the one label"),
        (lambda p: p.write("recent.csv", customers(0, 1)), "recent.csv has no rows"),
        (lambda p: (p.folder / "recent.csv").write_text(""), "recent.csv is empty"),
        (lambda p: p.configure(search={"trails": 3}), 'did you mean "trials"'),
        (lambda p: p.path.unlink(), "pass --config"),
    ],
)
@pytest.mark.slow
def test_bad_input_exits_2_with_one_message_and_changes_nothing(project, spoil, message):
    project.setup(rows=99).register(weak)
    before = project.snapshot()
    spoil(project)
    plain, as_json = invoke(project, "promote"), invoke(project, "promote", "--json")
    assert (plain.exit_code, as_json.exit_code, plain.stdout) == (2, 2, "")
    assert message in plain.stderr.splitlines()[-1]
    assert as_json.stdout.startswith('{"error": ')
    assert project.snapshot() == before


@pytest.mark.slow
def test_a_server_that_is_down_exits_1_without_showing_its_password(project):
    project.setup(rows=99, tracking_uri=f"http://ann:hunter2@127.0.0.1:{free_port()}")
    status, out = project.run("status", MLFLOW_HTTP_REQUEST_MAX_RETRIES="0")
    assert status == 1
    assert "127.0.0.1" in out["error"]
    assert "hunter2" not in out["error"]


@pytest.mark.slow
def test_a_proxy_is_not_used_for_prefects_server_on_loopback(project):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        settings = {"HTTP_PROXY": proxy, "http_proxy": proxy, "NO_PROXY": "", "no_proxy": "corp"}
        status, out = project.setup().run("promote", **settings)
    assert (status, out.get("outcome")) == (0, "promoted"), out

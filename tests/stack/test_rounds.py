import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from harness.project import Project, finish
from harness.servers import free_port, running, wait_for
from promotion.data.sources import find_sources
from promotion.rounds.status import history
from tests.flows.test_cli import race
from tests.rounds.test_crashes import kill_at_each_write

pytestmark = pytest.mark.stack
YEARLY = "0 0 1 1 *"


def prefect(stack, path, **body):
    return (
        httpx.post(f"{stack.url('prefect')}/api/{path}", json=body, trust_env=False)
        .raise_for_status()
        .json()
    )


def test_a_prefix_with_more_objects_than_one_listing_is_read_whole(project, stack):
    s3 = stack.s3()
    for index in range(1100):
        s3.put_object(
            Bucket="data", Key=f"many/part-{index}.csv", Body=f"x,y\n{index},1\n".encode()
        )
    config = project.configure(data={"train": "s3://data/many"}).config
    assert len(find_sources(config, with_traffic=False).history.parts) == 1100


def trigger_round(stack, name):
    """Run a deployment now, as its schedule would."""
    filters = {
        "deployments": {"name": {"any_": [name]}},
        "flows": {"name": {"any_": ["promotion-round"]}},
    }
    (deployment,) = wait_for(lambda: prefect(stack, "deployments/filter", **filters))
    assert [schedule["schedule"]["cron"] for schedule in deployment["schedules"]] == [YEARLY]
    prefect(stack, f"deployments/{deployment['id']}/create_flow_run")


def test_a_deployment_runs_a_round_on_data_in_s3_beside_another_model(
    project, stack, on_s3, tmp_path_factory
):
    other = Project(tmp_path_factory.mktemp("other"))
    other.setup(name="other", schedule={"monitor": YEARLY})
    project.configure(name="scheduled", schedule={"round": YEARLY, "monitor": YEARLY}, **on_s3)
    assert len(project.dataset.train) + len(project.dataset.validation) == 4400
    for each in (project, other, project):
        assert each.run("deploy")[0] == 0
    deployments = prefect(
        stack, "deployments/filter", deployments={"name": {"any_": ["other", "scheduled"]}}
    )
    try:
        assert sorted(d["name"] for d in deployments) == ["other"] * 2 + ["scheduled"] * 2
        assert not any(d["path"] or d["pull_steps"] for d in deployments)
        trigger_round(stack, "scheduled")
        artifacts = {"key": {"any_": ["promotion-scheduled"]}}
        found = wait_for(
            lambda: [
                a
                for a in prefect(stack, "artifacts/filter", artifacts=artifacts)
                if "Promoted" in a["data"]
            ],
            240,
        )
    finally:
        for deployment in deployments:
            httpx.delete(
                f"{stack.url('prefect')}/api/deployments/{deployment['id']}", trust_env=False
            )

    assert project.state.latest.reason in found[0]["data"]
    assert project.in_stage("Production") == {project.aliases["production"]}
    keys = [item["Key"] for item in stack.s3().list_objects_v2(Bucket="mlflow")["Contents"]]
    assert any(key.endswith("/MLmodel") for key in keys)
    assert not (project.folder / ".promotion").exists()


def test_a_second_runner_with_an_empty_disk_picks_up_an_unfinished_round(
    project, on_s3, tmp_path_factory
):
    settings = {"name": "handed-over", "search": {"trials": 30}, **on_s3}
    first = project.configure(**settings).start("promote")
    wait_for(lambda: project.state.open and len(project.trials()) > 3)
    first.kill()
    first.communicate()
    round_id, done = (
        project.state.open.id,
        {t.info.run_id for t in project.trials() if t.info.status == "FINISHED"},
    )

    second = Project(tmp_path_factory.mktemp("second")).configure(**settings)
    status, out = second.run("promote", CI="true", HOME=str(second.folder))
    assert (status, out["outcome"], out["round"]) == (0, "promoted", round_id)
    assert done < {trial.info.run_id for trial in project.trials()}
    assert len(project.trials()) == 30


@pytest.mark.full
def test_four_simultaneous_runs_give_one_round(project):
    race(project.setup(name="raced"))


@pytest.mark.parametrize(("command", "writes"), [("promote", 40), ("rollback", 8)])
@pytest.mark.full
def test_after_sigkill_at_any_write_the_next_run_records_one_outcome(project, command, writes):
    assert kill_at_each_write(project.configure(), command, 0, 1) >= writes


def test_restarting_mlflow_in_mid_round_loses_nothing(project, stack):
    # The default retries last for 20 seconds, and a restart on a busy machine takes longer.
    retries = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "8", "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1"}
    project.setup(name="restarted", search={"trials": 16})
    run = project.start("promote", "--json", **retries)
    wait_for(lambda: project.state.open and project.trials())
    stack.stop("mlflow")
    stack.start("mlflow")
    status, out = finish(run)
    assert (status, out["outcome"]) == (0, "promoted")
    assert (len(history(project.config).rounds), len(project.versions())) == (1, 2)
    assert sum(trial.info.status == "FINISHED" for trial in project.trials()) == 16


def test_an_outage_names_the_server_and_a_missing_object_is_bad_input(project, on_s3):
    address = f"127.0.0.1:{free_port()}"
    project.configure(name="cut-off", **on_s3)
    outages = [
        project.start("promote", "--json", **{name: f"{scheme}://{address}"})
        for name, scheme in [
            ("AWS_ENDPOINT_URL", "http"),
            ("MLFLOW_TRACKING_URI", "http"),
            ("MLFLOW_TRACKING_URI", "postgresql+psycopg2"),
        ]
    ]
    for status, out in map(finish, outages):
        assert (status, address in out["error"]) == (1, True)
    status, out = project.configure(name="cut-off", data={"train": "s3://data/nothing"}).run(
        "promote"
    )
    assert (status, out["error"]) == (2, "data.train: there is no file s3://data/nothing")


def test_a_search_completes_on_dask_while_one_of_two_workers_is_killed(project, on_s3):
    dask, ports = Path(sys.executable).with_name("dask"), [free_port() for _ in range(4)]
    address = f"tcp://127.0.0.1:{ports[0]}"

    def start(port, *arguments):
        command = [dask, *arguments, "--host=127.0.0.1", f"--dashboard-address=127.0.0.1:{port}"]
        return servers.enter_context(
            running(
                command,
                f"http://127.0.0.1:{port}/health",
                cwd=project.folder,
                stderr=subprocess.DEVNULL,
            )
        )

    with ExitStack() as servers:
        start(ports[1], "scheduler", f"--port={ports[0]}")
        workers = [
            start(port, "worker", address, "--nthreads=1", "--no-nanny") for port in ports[2:]
        ]
        project.configure(
            name="on-dask", search={"trials": 30, "dask": address, "workers": None}, **on_s3
        )
        run = project.start("promote", "--json")
        wait_for(
            lambda: run.poll() is not None or (project.state.open and len(project.trials()) > 3),
            240,
        )
        workers[0].kill()
        assert len(project.trials()) < 30
        status, out = finish(run)
    assert (status, out.get("outcome")) == (0, "promoted"), out
    assert [trial.info.status for trial in project.trials()] == ["FINISHED"] * 30

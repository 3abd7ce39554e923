import httpx
import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from promotion_flows import deployment


@pytest.fixture
def api(prefect_api):
    with (
        temporary_settings({PREFECT_API_URL: prefect_api}),
        httpx.Client(base_url=prefect_api, trust_env=False, timeout=60) as client,
    ):
        yield client


def deploy(project, api, name, **settings):
    config = project.configure(name=name, tracking_uri="sqlite:///own.db", **settings).config
    deployment.deploy(config, "pool", None)
    return api.get(f"/deployments/name/promotion-round/{name}").json()


def test_of_runs_that_are_due_together_only_one_starts(project, api):
    deployed, states = deploy(project, api, "late")["id"], []
    for _ in range(3):
        run = api.post(f"/deployments/{deployed}/create_flow_run", json={}).json()["id"]
        asked = api.post(f"/flow_runs/{run}/set_state", json={"state": {"type": "PENDING"}})
        states.append(asked.json()["state"]["type"])
    assert states == ["PENDING", "CANCELLED", "CANCELLED"]


def test_deploying_again_keeps_what_operators_have_set(project, api):
    first = deploy(project, api, "tuned")
    address = f"/deployments/{first['id']}"
    theirs = {"working_dir": "/srv", "env": {"AWS_PROFILE": "ml"}}
    edits = {"job_variables": theirs, "paused": True, "tags": ["team"]}
    edits |= {"work_pool_name": "pool", "work_queue_name": "large"}
    api.patch(address, json=edits).raise_for_status()
    schedule = f"{address}/schedules/{first['schedules'][0]['id']}"
    api.patch(schedule, json={"active": False}).raise_for_status()

    second = deploy(project, api, "tuned", schedule={"round": "0 4 * * *"})
    assert [(s["schedule"]["cron"], s["active"]) for s in second["schedules"]] == [
        ("0 4 * * *", False)
    ]
    assert (second["paused"], second["work_queue_name"]) == (True, "large")
    assert "team" in second["tags"]
    environment = {"AWS_PROFILE": "ml", "PROMOTION_DEPLOYED": "1"}
    assert second["job_variables"] == theirs | {"env": environment}

"""Registering a config's round and monitor flows as scheduled Prefect deployments."""

import logging
import os
from contextlib import suppress
from pathlib import Path

import prefect
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType
from prefect.workers.process import ProcessWorker
from pydantic import ValidationError

from promotion.config import Config
from promotion.errors import InputError, without_secrets
from promotion.registry.store import DEPLOYED, Store

from .rounds import monitor_flow, round_flow

log = logging.getLogger("promotion")

URIS = ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI")
# Any one run does all the work that is due, so those that piled up in an outage need not start.
ONE_AT_A_TIME = ConcurrencyLimitConfig(
    limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
)


def deploy(config: Config, pool: str, worker_config: Path | None) -> list[str]:
    """Register on a work pool, which is created if it is missing. Returns the names."""
    deployments = _deployments(config, worker_config or config.path, pool)
    template = ProcessWorker.get_default_base_job_template()
    with prefect.get_client(sync_client=True) as client, suppress(ObjectAlreadyExists):
        client.create_work_pool(
            WorkPoolCreate(name=pool, type="process", base_job_template=template)
        )
    for deployment in deployments:
        deployment.apply()
    return [deployment.full_name for deployment in deployments]


def serve(config: Config) -> None:
    """Run the schedules in this process until it is stopped."""
    deployments = _deployments(config, config.path, pool=None)
    os.environ.update(_environment(config))
    # A pause on shutdown could not be told from an operator's, which a restart must keep.
    prefect.serve(*deployments, pause_on_shutdown=False)


def _deployments(config: Config, path: Path, pool: str | None) -> list[RunnerDeployment]:
    Store.of(config, unattended=True)
    if not get_current_settings().api.url:
        raise InputError("schedules need a Prefect server; set PREFECT_API_URL")
    schedule, deployments = config.schedule, []
    for key, flow in ("round", round_flow), ("monitor", monitor_flow):
        try:
            cron = CronSchedule(cron=getattr(schedule, key), timezone=schedule.timezone)
        except ValidationError as error:
            problem = error.errors()[0]
            where = key if problem["loc"] == ("cron",) else "timezone"
            raise InputError(f'schedule.{where} = "{problem["input"]}" is not valid') from None
        deployment = RunnerDeployment.from_flow(
            flow,
            name=config.name,
            schedules=[cron],
            concurrency_limit=ONE_AT_A_TIME,
            parameters={"config": str(path)},
            tags=["promotion", config.name],
            work_pool_name=pool,
            job_variables={"env": _environment(config)} if pool else None,
            # By module, or else this checkout's path would be recorded.
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        with prefect.get_client(sync_client=True) as client, suppress(ObjectNotFound):
            _keep_edits(deployment, cron, client.read_deployment_by_name(deployment.full_name))
        deployments.append(deployment)
    return deployments


def _keep_edits(new: RunnerDeployment, cron: CronSchedule, old: DeploymentResponse) -> None:
    """Carry over what operators set in Prefect, which applying a deployment would reset."""
    # The first release, which set no limit, paused what it served whenever it stopped.
    new.paused = old.paused and bool(old.work_pool_name or old.global_concurrency_limit)
    active = not old.schedules or any(schedule.active for schedule in old.schedules)
    slug = old.schedules[0].slug if old.schedules else None
    new.schedules = [DeploymentScheduleCreate(schedule=cron, active=active, slug=slug)]
    new.tags = sorted({*new.tags, *old.tags})
    if new.paused or not active:
        log.warning("%s is paused, and stays so until it is resumed in Prefect.", new.full_name)
    if new.work_pool_name:
        if new.work_pool_name == old.work_pool_name:
            new.work_queue_name = old.work_queue_name
        theirs = {
            name: value
            for name, value in (old.job_variables.get("env") or {}).items()
            if not (name in URIS and _is_plain_uri(str(value)))  # as an earlier `deploy` set it
        }
        new.job_variables = old.job_variables | {"env": theirs | new.job_variables["env"]}


def _is_plain_uri(text: str) -> bool:
    return "://" in text and without_secrets(text) == text


def _environment(config: Config) -> dict[str, str]:
    """Runs use the registry that `deploy` saw. One with a password must be in their environment."""
    store, environment = Store.of(config), {DEPLOYED: "1"}
    uris = dict(zip(URIS, (store.tracking_uri, store.registry_uri), strict=True))
    if not config.tracking_uri and all(map(_is_plain_uri, uris.values())):
        environment |= uris
    return environment

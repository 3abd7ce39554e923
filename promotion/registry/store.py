"""Which MLflow a config means, and the experiment that holds a model's runs."""

import os
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

import mlflow.artifacts
from mlflow import MlflowClient
from mlflow.entities import Experiment, Run
from mlflow.exceptions import MlflowException
from mlflow.store.entities import PagedList
from mlflow.utils.file_utils import local_file_uri_to_path

from promotion.config import Config
from promotion.errors import InputError, RegistryError, first_line, without_secrets
from promotion.registry.addresses import DATABASES, SQLITE, registry_address, sqlite_uri
from promotion.registry.retries import OUTAGE_SECONDS, persist

# Opens the experiment in the UI's view for model training, and not the one for agents.
TRAINING_KIND = {"mlflow.experimentKind": "custom_model_development"}
# Unique to a run, so that one whose creation was never confirmed can be found.
CREATION_TAG = "promotion.creation"
# Set for the runs of a Prefect deployment.
DEPLOYED = "PROMOTION_DEPLOYED"


@dataclass(frozen=True)
class Store:
    """One model's place in MLflow. Nothing is created there until `create` is called."""

    name: str
    tracking_uri: str
    registry_uri: str
    artifacts: str | None = None

    @classmethod
    def of(cls, config: Config, unattended: bool = False) -> Store:
        artifacts = config.artifact_location
        if config.tracking_uri:
            uri = registry_address(config.tracking_uri, config.path.parent)
            return cls(config.name, uri, uri, artifacts)
        if uri := os.environ.get("MLFLOW_TRACKING_URI", ""):
            registry = os.environ.get("MLFLOW_REGISTRY_URI") or uri
            uri, registry = (registry_address(each, Path.cwd()) for each in (uri, registry))
            return cls(config.name, uri, registry, artifacts)
        ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
        if ci or unattended or DEPLOYED in os.environ:
            raise InputError(
                f"{'CI is set' if ci else 'this is a deployment'}, and a promotion in a runner's "
                "empty local store would mean nothing; "
                f"set MLFLOW_TRACKING_URI, or tracking_uri in {config.path.name}"
            )
        uri = sqlite_uri(config.path.parent / ".promotion" / "mlflow.db")
        return cls(config.name, uri, uri, artifacts)

    def __repr__(self) -> str:
        return f"MLflow at {without_secrets(self.tracking_uri)}"

    @property
    def file(self) -> Path | None:
        if not self.tracking_uri.startswith(SQLITE):
            return None
        return Path(unquote(self.tracking_uri.removeprefix(SQLITE).partition("?")[0]))

    @property
    def exists(self) -> bool:
        return self.file is None or self.file.exists()

    @cached_property
    def client(self) -> MlflowClient:
        for uri in {self.tracking_uri, self.registry_uri}:
            _await_database(uri)
        return MlflowClient(self.tracking_uri, self.registry_uri)

    def create(self) -> None:
        """Make a local database whole and then link it, so that no crash or race leaves half."""
        if self.file is None or self.exists:
            return
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        self.file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.file.parent) as folder:
            draft = Path(folder, self.file.name)
            artifacts = self.file.parent / "artifacts"
            SqlAlchemyStore(sqlite_uri(draft), artifacts.as_uri()).engine.dispose()
            with suppress(FileExistsError):
                self.file.hardlink_to(draft)

    def find_experiment(self, name: str) -> Experiment | None:
        experiment = self.client.get_experiment_by_name(name) if self.exists else None
        if experiment and experiment.lifecycle_stage != "active":
            raise RegistryError(
                f'the experiment "{name}" was deleted, and it holds the record of promotions; run '
                f"`mlflow experiments restore --experiment-id {experiment.experiment_id}`"
            )
        return experiment

    def claim_experiment(self, name: str, tags: dict[str, str] | None = None) -> Experiment:
        """The experiment of that name. Of racing creators, only one's `tags` are kept."""
        # MLflow would put a database's artifacts in the current directory.
        location = (self.file.parent / "artifacts" / self.name).as_uri() if self.file else None
        location = f"{self.artifacts}/{self.name}" if self.artifacts else location
        return self.find_experiment(name) or persist(
            lambda: self.client.get_experiment(self.client.create_experiment(name, location, tags)),
            lambda: self.find_experiment(name),
        )

    @property
    def experiment_name(self) -> str:
        return f"promotion/{self.name}"

    @cached_property
    def experiment_id(self) -> str:
        if self.find_experiment(self.experiment_name) is None:
            self.require_lasting_artifacts()
        return str(self.claim_experiment(self.experiment_name, TRAINING_KIND).experiment_id)

    def require_lasting_artifacts(self) -> None:
        """Refuse a place for models that would not outlive this process's working directory."""
        if not (self.artifacts or self.tracking_uri.startswith(DATABASES)):
            return
        experiment = self.find_experiment(self.experiment_name)
        location = experiment.artifact_location if experiment else None
        if self.artifacts:
            if experiment and not _within(experiment.artifact_location, self.artifacts):
                raise InputError(
                    f'the experiment "{experiment.name}" keeps its files in {location}, outside '
                    "artifact_location, and MLflow cannot move it; to start a new one and keep the "
                    f"history, run `mlflow experiments rename --experiment-id "
                    f"{experiment.experiment_id} --new-name ANOTHER`"
                )
        elif location is None or re.fullmatch(r"(file:)?/(.*/)?mlruns/\d+", location):
            raise InputError(
                f"{self} is a database, which holds no files, so models would be left in "
                f"{location or './mlruns'} on this machine; set artifact_location to a place that "
                'lasts and that all who load them can reach, such as "s3://bucket/models"'
            )

    def create_run(self, name: str, tags: dict[str, str], started: float | None = None) -> Run:
        start = int((started or time.time()) * 1000)
        experiment, token = self.experiment_id, uuid.uuid4().hex
        query = f"tags.`{CREATION_TAG}` = '{token}'"
        return persist(
            lambda: self.client.create_run(experiment, start, tags | {CREATION_TAG: token}, name),
            lambda: next(iter(self.client.search_runs([experiment], query)), None),
        )

    def fetch(self, uri: str, folder: Path) -> str:
        """Download a file or a tree into `folder`, and return its path there."""
        return mlflow.artifacts.download_artifacts(
            uri,
            dst_path=str(folder),
            tracking_uri=self.tracking_uri,
            registry_uri=self.registry_uri,
        )

    def has_files(self, uri: str) -> bool:
        return bool(mlflow.artifacts.list_artifacts(uri, tracking_uri=self.tracking_uri))


def if_exists[T](fetch: Callable[[], T]) -> T | None:
    try:
        return fetch()
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def all_pages[T](search: Callable[[str | None], PagedList[T]]) -> Iterator[T]:
    page = search(None)
    yield from page
    while page.token:
        yield from (page := search(page.token))


def _await_database(uri: str) -> None:
    """Wait briefly for a database. MLflow would retry for minutes, and has no setting for that."""
    if not uri.startswith(DATABASES):
        return None
    import sqlalchemy

    patience = {"connect_timeout": 5} if uri.startswith(("postgresql", "mysql")) else {}
    try:
        engine = sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool, connect_args=patience)
    except ModuleNotFoundError as error:
        driver = "the package's `postgres` extra" if error.name == "psycopg2" else error.name
        raise InputError(f"MLflow's database {without_secrets(uri)} needs {driver}") from None
    deadline = time.monotonic() + OUTAGE_SECONDS
    while True:
        try:
            return engine.connect().close()
        except sqlalchemy.exc.OperationalError as error:
            if time.monotonic() > deadline or "password" in str(error):
                problem = (
                    f"cannot use MLflow's database {without_secrets(uri)}: {first_line(error)}"
                )
                raise RegistryError(problem) from None
            time.sleep(1)


def _within(location: str, root: str) -> bool:
    location, root = (local_file_uri_to_path(uri).rstrip("/") + "/" for uri in (location, root))
    return location.startswith(root)

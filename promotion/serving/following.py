"""Following the registry, so that a router switches models without a restart.

A copy of production is kept on disk, so that it can also start while MLflow is down.
"""

import hashlib
import logging
import os
import shutil
import tempfile
import threading
import time
import weakref
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZipFile

from mlflow.pyfunc import PyFuncModel

from promotion.config import Config
from promotion.errors import InputError, RegistryError, first_line, without_secrets
from promotion.events.store import EventStore
from promotion.lifecycle.records import Routing
from promotion.models.foreign import scorer_of
from promotion.models.scorers import Scorer, Unloadable
from promotion.registry.journal import Journal
from promotion.registry.loading import load_folder, load_version
from promotion.registry.store import Store
from promotion.registry.versions import Versions
from promotion.serving.experiment import Experiment

log = logging.getLogger(__name__)

# The journal is read when the registered model changes, and this often in case a writer died.
REREAD_SECONDS = 30.0
# How long a start waits for MLflow's first answer, when there is a kept model to serve instead.
START_SECONDS = 10.0


@dataclass(frozen=True)
class Routes:
    """What to serve. There may be two experiments: a watch, and then the next round's."""

    version: str
    production: Scorer
    experiments: tuple[Experiment, ...] = ()

    @property
    def all_ours(self) -> bool:
        return self.production.ours and all(s.ours for e in self.experiments for s in e.scorers)


class NoProductionError(InputError):
    """The registry answers, and has nothing to serve."""


class Follower:
    """The part of a router that keeps `routes` in step with the registry and the journal.

    `routes` is replaced whole, once its models are loaded, and `problem` says why it is stale.
    `routings` are those in force, whether or not they can run here, and None until MLflow answers.
    """

    routes: Routes

    def __init__(self, config: Config, store: Store, events: EventStore, interactive: bool) -> None:
        self._config, self._events, self._interactive = config, events, interactive
        self._journal, self._versions = Journal(store), Versions(store)
        self._kept = Kept(config, store)
        self._loaded: dict[str, tuple[Scorer, Folder]] = {}
        self._experiments: dict[str, Experiment] = {}
        self._seen: object = None
        self._read_at = time.monotonic()
        self.problem: str | None = None
        self.routings: list[Routing] | None = None

    def start(self) -> None:
        """Load the first routes: from MLflow, or while it is down, from the kept copy."""
        try:
            self._seen = self._first_answer() if self._kept.exists else self._versions.fingerprint()
            self.routes = self._load()
        except Exception as error:
            if isinstance(error, NoProductionError) or not self._kept.exists:
                raise
            version, model = self._kept.load(folder := Folder.create())
            self.routes = Routes(version, scorer_of(model, self._config, folder, self._interactive))
            self._report(f"Version {version} is served from {self._kept.path}", error)

    def refresh(self) -> None:
        try:
            seen = self._versions.fingerprint()
            due = time.monotonic() > self._read_at + REREAD_SECONDS
            if self.problem or seen != self._seen or due:
                self._seen, self._read_at = seen, time.monotonic()
                self.routes = self._load()
        except Exception as error:  # noqa: BLE001 (whatever is wrong there, serving goes on)
            self._report("The last known models keep serving", error)

    def _first_answer(self) -> object:
        """Ask MLflow in a thread and give up early, since its client retries for minutes."""
        answer: Future[object] = Future()

        def ask() -> None:
            try:
                answer.set_result(self._versions.fingerprint())
            except Exception as error:  # noqa: BLE001 (it is raised again below)
                answer.set_exception(error)

        threading.Thread(target=ask, daemon=True).start()
        try:
            return answer.result(START_SECONDS)
        except TimeoutError:
            raise RegistryError(f"{self._versions.store} does not answer") from None

    def _load(self) -> Routes:
        """Load what is to be served. A broken experiment does not keep production from it."""
        config, errors = self._config, []
        try:
            self._journal.read()
        except Exception as error:  # noqa: BLE001 (the routings that were last read stay)
            errors.append(error)
        version = self._versions.production(config.alias).version
        if version is None:
            raise NoProductionError(
                f'"{config.name}" has no version under the alias "{config.alias}" in '
                f"{self._journal.store}; promote one on file traffic, or set the alias"
            )
        production = self._scorer(version)
        self._kept.save(version, self._loaded[version][1])
        routings = self._journal.state.routings.values()
        self.routings = [r for r in routings if r.versions[r.production] == version]
        experiments = {}
        for routing in self.routings:
            try:
                experiments[routing.test] = self._experiment(routing)
            except Exception as error:  # noqa: BLE001 (it is tried again at each refresh)
                errors.append(error)
        if errors:
            self._report("Experiments are held up", errors[0])
        else:
            self.problem = None
        needed = {version, *(number for routing in self.routings for number in routing.versions)}
        self._loaded = {number: both for number, both in self._loaded.items() if number in needed}
        self._experiments = experiments
        return Routes(version, production, tuple(experiments.values()))

    def _experiment(self, routing: Routing) -> Experiment:
        if known := self._experiments.get(routing.test):
            known.routing = routing
            return known
        config = self._config.frozen(self._journal.state.rounds[routing.round].opened.settings)
        self._events.require(routing)
        scorers = [self._scorer_or_stand_in(version) for version in routing.versions]
        experiment = Experiment(routing, config, scorers)
        broken = {n: s.reason for n, s in enumerate(scorers) if n and isinstance(s, Unloadable)}
        experiment.alarms.update(broken | self._events.alarms(routing.test))
        return experiment

    def _scorer_or_stand_in(self, version: str) -> Scorer:
        """Load a version. A failed download may yet succeed, so it raises and blames no model."""
        if version not in self._loaded and self._versions.get(version) is None:
            return Unloadable(
                f'version {version} of "{self._config.name}" was deleted', "was deleted"
            )
        try:
            return self._scorer(version)
        except InputError as error:
            cause = first_line(error.__cause__ or error)
            return Unloadable(first_line(error), f"does not load at a router ({cause})")

    def _scorer(self, version: str) -> Scorer:
        if version not in self._loaded:
            model = load_version(self._journal.store, version, (folder := Folder.create()).path)
            self._loaded[version] = (
                scorer_of(model, self._config, folder, self._interactive),
                folder,
            )
        return self._loaded[version][0]

    def _report(self, consequence: str, error: Exception) -> None:
        problem = first_line(error)
        if self.problem is None:
            log.warning("%s: %s", consequence, problem)
        self.problem = problem


@dataclass(frozen=True)
class Folder:
    """A temporary folder. Unlike the standard one, it outlives a forked child that exits."""

    path: Path

    @classmethod
    def create(cls) -> Folder:
        folder = cls(Path(tempfile.mkdtemp(prefix="promotion-")))
        weakref.finalize(folder, _remove, folder.path, os.getpid())
        return folder


class Kept:
    """The last production model of one registry and alias, as one file that is replaced whole."""

    def __init__(self, config: Config, store: Store) -> None:
        source = f"{without_secrets(store.registry_uri)} {config.alias}"
        name = f"serving-{config.name}-{hashlib.sha256(source.encode()).hexdigest()[:8]}.zip"
        self.path = config.path.parent / ".promotion" / name
        self._saved: str | None = None

    @property
    def exists(self) -> bool:
        return os.access(self.path, os.R_OK)

    def save(self, version: str, folder: Folder) -> None:
        """Replace the copy. A disk that is full or read-only costs the copy, and nothing else."""
        if version == self._saved:
            return
        self._saved = version
        try:
            self.path.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path.parent) as scratch:
                with ZipFile(draft := Path(scratch, "draft"), "w", strict_timestamps=False) as copy:
                    copy.comment = version.encode()
                    for file in folder.path.rglob("*"):
                        copy.write(file, file.relative_to(folder.path))
                draft.chmod(0o600)
                draft.replace(self.path)
        except OSError as error:
            log.warning("Version %s is not kept for a start without MLflow: %s", version, error)

    def load(self, folder: Folder) -> tuple[str, PyFuncModel]:
        """Unpack the copy into `folder`, and return its version and the model."""
        try:
            with ZipFile(self.path) as copy:
                copy.extractall(folder.path)
                version = copy.comment.decode()
            top = min(folder.path.rglob("MLmodel"), key=lambda path: len(path.parts)).parent
            return version, load_folder(top)
        except Exception as error:
            raise RegistryError(
                f"MLflow gave no model, and the copy in {self.path} does not load: "
                f"{first_line(error)}"
            ) from error


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)

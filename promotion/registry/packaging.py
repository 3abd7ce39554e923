"""Trials as MLflow pyfunc models.

A trial's model is an MLflow logged model. Its files lie outside the trial's run, so that deleting
the run takes nothing from the versions that point at them.
"""

import hashlib
import json
import tempfile
import threading
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import mlflow.pyfunc
import xgboost
from mlflow.entities import LoggedModel, LoggedModelStatus, Run
from mlflow.models import Model, ModelSignature

from promotion.lifecycle.records import Entrant
from promotion.models import endpoint, packaged
from promotion.registry.retries import persist
from promotion.registry.runs import MODEL_FILE
from promotion.registry.store import Store

FOLDER = "model"
# The code that goes into every model.
SHIPPED = ("data/cells.py", "models/packaged.py")
# A model's note, as JSON. The first release kept the model in its run, and this tag on that run.
PACKAGED_TAG = "promotion.packaged"

# MLflow's first save reads every installed package's list of files, in each thread that is early.
_saving = threading.Lock()


class Package(NamedTuple):
    """The address of a pyfunc model, and anything that its reviewers should know."""

    source: str
    model_id: str
    note: str


def reuse_package(store: Store, run_id: str) -> Package | None:
    """The model that a trial has already. One that is still in its run is copied out."""
    if found := _whole(store, run_id):
        return found
    run = store.client.get_run(run_id)
    if (note := run.data.tags.get(PACKAGED_TAG)) is None or not store.has_files(_in_run(run)):
        return None
    return package(store, run_id, _booster(store, _in_run(run)), json.loads(note))


def load_packaged(store: Store, run_id: str) -> packaged.Model:
    """A run's model from the very bytes that ship, without MLflow's wrapper."""
    return packaged.load(read_packaged(store, run_id))


def read_packaged(store: Store, run_id: str) -> bytes:
    found = _whole(store, run_id)
    source = found.source if found else _in_run(store.client.get_run(run_id))
    return _booster(store, source)


def package(store: Store, run_id: str, content: bytes, note: str = "") -> Package:
    """Log a booster as a run's pyfunc model. A finished model's files are never written again."""
    model = packaged.load(content)
    meaning = {"format": packaged.FORMAT, "task": model.task, "classes": model.classes}
    meaning["columns"] = model.encoder.names
    # Not xgboost-cpu, which would write over the files of an xgboost that is installed.
    needs = [*_pinned("mlflow", "numpy", "pandas"), f"xgboost=={xgboost.__version__}"]
    with tempfile.TemporaryDirectory() as scratch:
        (data := Path(scratch, MODEL_FILE)).write_bytes(content)
        # No signature: MLflow's types refuse raw cells, and MLServer refuses its `any`.
        described = Model(run_id=run_id, artifact_path=FOLDER)
        folder = _save(data, SHIPPED, needs, {packaged.ATTRIBUTE: meaning}, described)
        return _log(store, run_id, folder, note)


def copy_in(store: Store, run_id: str, entrant: Entrant) -> Package:
    """A challenger's files as a run's model, so that it outlasts the place where it came from."""
    if found := _whole(store, run_id):
        return found
    with tempfile.TemporaryDirectory() as scratch:
        if entrant.files:
            return _log(store, run_id, Path(store.fetch(entrant.files, Path(scratch))), "")
        return _log(store, run_id, client_of(str(entrant.endpoint), None, Path(scratch)), "")


def client_of(address: str, signature: ModelSignature | None, scratch: Path) -> Path:
    """A pyfunc model that calls an endpoint."""
    (data := scratch / "address.txt").write_text(address, encoding="utf-8")
    needs, described = _pinned("httpx", "mlflow", "numpy", "pandas"), Model(signature=signature)
    return _save(data, ("models/endpoint.py",), needs, {endpoint.KEY: address}, described)


def _save(
    data: Path, files: Sequence[str], needs: list[str], metadata: dict[str, Any], described: Model
) -> Path:
    """Write a pyfunc model beside its `data`, with these `files` of ours. The last loads it."""
    code = {name: (Path(packaged.__file__).parents[1] / name).read_bytes() for name in files}
    # Python keeps one module per name, and one process may load models of several releases.
    module = f"promotion_model_{hashlib.sha256(b''.join(code.values())).hexdigest()[:12]}"
    for name, source in code.items():
        (path := data.parent / module / name).parent.mkdir(parents=True)
        path.write_bytes(source)
    with _saving, warnings.catch_warnings():
        # An input example would copy a row of the user's data into the registry.
        warnings.filterwarnings("ignore", ".*An input example")
        mlflow.pyfunc.save_model(
            folder := data.parent / FOLDER,
            loader_module=f"{module}.{files[-1].removesuffix('.py').replace('/', '.')}",
            data_path=str(data),
            code_paths=[str(data.parent / module)],
            mlflow_model=described,
            pip_requirements=needs,
            metadata=metadata,
        )
    # Files beyond these, such as a uv.lock that MLflow found, describe another project.
    for name in ("uv.lock", "pyproject.toml", ".python-version"):
        (folder / name).unlink(missing_ok=True)
    return folder


def _log(store: Store, run_id: str, folder: Path, note: str) -> Package:
    logged = _draft(store, run_id)
    store.client.log_model_artifacts(logged.model_id, str(folder))
    store.client.set_logged_model_tags(logged.model_id, {PACKAGED_TAG: json.dumps(note)})
    store.client.finalize_logged_model(logged.model_id, "READY")
    return Package(logged.artifact_location, logged.model_id, note)


def _in_run(run: Run) -> str:
    return f"{run.info.artifact_uri}/{FOLDER}"


def _booster(store: Store, source: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        return Path(store.fetch(f"{source}/data/{MODEL_FILE}", Path(folder))).read_bytes()


def _logged(store: Store, run_id: str, status: LoggedModelStatus) -> list[LoggedModel]:
    query = f"name = '{FOLDER}' AND source_run_id = '{run_id}'"
    found = store.client.search_logged_models([store.experiment_id], query)
    return [model for model in found if model.status == status]


def _whole(store: Store, run_id: str) -> Package | None:
    for model in _logged(store, run_id, LoggedModelStatus.READY):
        if store.has_files(model.artifact_location):
            note = json.loads(model.tags[PACKAGED_TAG])
            return Package(model.artifact_location, model.model_id, note)
    return None


def _draft(store: Store, run_id: str) -> LoggedModel:
    """A model to write files into, which a process that crashed may have created already."""

    def find() -> LoggedModel | None:
        return next(iter(_logged(store, run_id, LoggedModelStatus.PENDING)), None)

    def create() -> LoggedModel:
        return store.client.create_logged_model(store.experiment_id, FOLDER, run_id)

    return find() or persist(create, find)


def _pinned(*names: str) -> list[str]:
    return [f"{name}=={version(name)}" for name in names]

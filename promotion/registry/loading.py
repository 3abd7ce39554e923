"""Registered versions, and other MLflow models, loaded as pyfuncs."""

import sys
import tempfile
from pathlib import Path

import mlflow.pyfunc
from mlflow.models import Model
from mlflow.pyfunc import PyFuncModel

from promotion.errors import InputError, first_line
from promotion.models.packaged import ATTRIBUTE
from promotion.registry.packaging import client_of
from promotion.registry.store import Store
from promotion.registry.versions import ENDPOINT_TAG

# What cloudpickle writes when it stores a function's bytecode, and not only its name.
BYTECODE = (b"_builtin_type", b"\x8c\x08CodeType")


class OtherPythonError(Exception):
    """A model holds another Python's bytecode, which would crash the process or answer wrongly."""


def describe(store: Store, files: str, folder: Path) -> Model:
    """A model's MLmodel file, which takes none of its libraries to read."""
    description: Model = Model.load(store.fetch(f"{files}/MLmodel", folder))
    return description


def files_of(store: Store, number: str) -> str:
    return str(store.client.get_model_version_download_uri(store.name, number))


def read_input_columns(store: Store, number: str) -> list[str] | None:
    """Return the columns that a version takes, if it was trained here and lists them."""
    with tempfile.TemporaryDirectory() as directory:
        metadata = describe(store, files_of(store, number), Path(directory)).metadata or {}
    columns: list[str] | None = metadata.get(ATTRIBUTE, {}).get("columns")
    return columns


def load_version(store: Store, number: str, folder: Path) -> PyFuncModel:
    """Download a version into `folder`, and load it; or a client, if it runs at an endpoint."""
    address = store.client.get_model_version(store.name, number).tags.get(ENDPOINT_TAG)
    name, instead = (
        f'version {number} of "{store.name}"',
        "name its logged predictions in online.baseline",
    )
    return load_model(store, files_of(store, number), address, folder, name, instead)


def load_model(
    store: Store, files: str | None, address: str | None, folder: Path, name: str, instead: str
) -> PyFuncModel:
    """Load a model from its `files`, or a client of its `address`. `instead` ends an error."""
    if address:
        with tempfile.TemporaryDirectory() as scratch:
            signature = describe(store, files, Path(scratch)).signature if files else None
        folder.mkdir(parents=True, exist_ok=True)
        path = str(client_of(address, signature, folder))
    else:
        path = store.fetch(str(files), folder)
    try:
        return load_folder(Path(path))
    except OtherPythonError as error:
        raise InputError(f"{name} does not load here: {error}, or {instead}") from None
    except Exception as error:
        raise InputError(
            f"{name} does not load here: {first_line(error)}; install what its requirements.txt "
            f"lists, or {instead}"
        ) from error


def load_folder(folder: Path) -> PyFuncModel:
    flavor = Model.load(folder).flavors.get(mlflow.pyfunc.FLAVOR_NAME, {})
    ours = "{}.{}".format(*sys.version_info)
    theirs = ".".join(str(flavor.get("python_version", ours)).split(".")[:2])
    if theirs != ours and any(map(_may_hold_bytecode, folder.rglob("*.pkl*"))):
        raise OtherPythonError(
            f"its code was pickled by Python {theirs}, and this is {ours}; "
            f"save it again under Python {ours}"
        )
    model: PyFuncModel = mlflow.pyfunc.load_model(str(folder), suppress_warnings=True)
    return model


def _may_hold_bytecode(file: Path) -> bool:
    """MLflow compresses only the pickles of a `PythonModel`, which nearly always do."""
    content = file.read_bytes() if file.is_file() else b""
    return file.suffix in (".gz", ".bz2", ".xz") or all(mark in content for mark in BYTECODE)

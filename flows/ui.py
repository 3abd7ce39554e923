"""The MLflow UI, on the store that a config uses."""

import os
import socket
import sys
import webbrowser
from urllib.parse import quote

from promotion.config import Config
from promotion.errors import InputError, without_secrets
from promotion.registry.store import Store


def open_ui(config: Config, port: int) -> None:
    """Open a server's own UI; for a database, become a server on loopback."""
    store, page = Store.of(config), f"/#/models/{quote(config.name)}"
    if store.tracking_uri.startswith("http"):
        address = without_secrets(store.tracking_uri).replace("***@", "").rstrip("/") + page
        print(address, file=sys.__stdout__)
        if sys.stdin.isatty():
            webbrowser.open(address)
        return
    if not store.exists:
        raise InputError(f"there is nothing to review in {store.file} yet; run `promotion promote`")
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise InputError(
            f"cannot listen on port {port}: {error.strerror}; pass another --port"
        ) from None
    print(f"http://127.0.0.1:{port}{page}", file=sys.__stdout__, flush=True)
    command = ["-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    command += ["--no-serve-artifacts", "--uvicorn-opts=--log-level warning"]
    if store.file:
        command.append(f"--default-artifact-root={(store.file.parent / 'artifacts').as_uri()}")
    settings = {
        # In the environment, because a command line shows its passwords to every user.
        "MLFLOW_BACKEND_STORE_URI": store.tracking_uri,
        "MLFLOW_REGISTRY_STORE_URI": store.registry_uri,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    os.execve(sys.executable, [sys.executable, *command], os.environ | settings)

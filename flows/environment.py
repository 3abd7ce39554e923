"""Settings of the libraries underneath, for every process that does our work."""

import atexit
import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    # These ride out a restart of 20 seconds, and give up within a minute. MLflow's own defaults
    # retry a dead server for four minutes, and a hung one for twenty.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "3",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "8",
    "AWS_RETRY_MODE": "standard",
    "AWS_MAX_ATTEMPTS": "4",
}

_lock, _users, _before = threading.Lock(), set[object](), dict[str, str | None]()


def unset(**more: str) -> dict[str, str]:
    """Our settings, but for those that the user has set. These libraries read no other place."""
    ours = {name: value for name, value in (DEFAULTS | more).items() if name not in os.environ}
    return ours | direct_loopback()


@contextmanager
def library_defaults() -> Iterator[None]:
    """Have our settings while any flow runs, and then leave the environment as it was."""
    with _lock:
        changes = {} if _users else unset()
        _before.update({name: os.environ.get(name) for name in changes})
        os.environ.update(changes)
        _users.add(user := object())
    try:
        yield
    finally:
        with _lock:
            _users.remove(user)
            while _before and not _users:
                name, value = _before.popitem()
                os.environ.pop(name, None) if value is None else os.environ.update({name: value})


def direct_loopback() -> dict[str, str]:
    """The settings that keep a proxy away from loopback, where Prefect's temporary server is."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    hosts = dict.fromkeys([*filter(None, listed.split(",")), "127.0.0.1", "localhost"])
    return {} if listed == "*" else dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(hosts))


def collect_less() -> None:
    """Collect garbage less often, in a process of our own.

    Imports make many objects that are never garbage. At Python's defaults they are searched again
    and again during the start, and once more at exit.
    """
    gc.set_threshold(100_000, 20, 20)
    atexit.register(gc.freeze)

"""`promotion serve`: the gateway on a port, in one process or several."""

import gc
import ipaddress
import os
import socket
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.supervisors import Multiprocess

from promotion.config import Config
from promotion.errors import InputError, PromotionError
from promotion.serving.http.gateway import create_app
from promotion.serving.http.workers import Siblings
from promotion.serving.router import Router

SETTINGS: dict[str, Any] = {
    "log_level": "warning",
    "proxy_headers": False,
    "timeout_graceful_shutdown": 10,
    "timeout_worker_healthcheck": 120,  # a worker is silent while it imports
}


def serve(config: Config, host: str, port: int, workers: int = 1) -> None:
    """Serve until interrupted. A worker that dies is replaced."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except OSError as error:
        raise InputError(f'cannot listen on "{host}": {error.strerror}') from None
    if not os.environ.get("PROMOTION_TOKEN") and not ipaddress.ip_address(address[0]).is_loopback:
        raise InputError(f"feedback moves production, so serving on {host} needs PROMOTION_TOKEN")
    with Router(config) as router:  # also with workers, so that a failure is reported once
        try:
            listener = socket.create_server(address[:2], family=family, backlog=2048)
        except OSError as error:
            raise PromotionError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        print(f'Serving "{config.name}" on http://{host}:{listener.getsockname()[1]}', flush=True)
        if workers == 1:
            return uvicorn.Server(uvicorn.Config(_app(router, host), **SETTINGS)).run([listener])
    with tempfile.TemporaryDirectory(prefix="promotion-") as folder:
        start = partial(_worker, config, host, Siblings(Path(folder)))
        settings = uvicorn.Config(start, factory=True, workers=workers, **SETTINGS)
        return Multiprocess(settings, sockets=[listener]).run()


def _worker(config: Config, host: str, siblings: Siblings) -> ASGIApp:
    return _app(Router(config), host, siblings)


def _app(router: Router, host: str, siblings: Siblings | None = None) -> ASGIApp:
    app = create_app(router, os.environ.get("PROMOTION_TOKEN"), host, siblings)
    # What the libraries built at import is here to stay, and need not be searched for garbage.
    gc.freeze()
    return app

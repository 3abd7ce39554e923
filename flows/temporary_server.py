"""Prefect's temporary server, tied to the life of the process that asks for it.

Prefect would start one itself, but that one outlives a killed parent and holds its terminal,
races with others over the first migration, and makes the caller wait idle while it starts.
"""

import atexit
import os
import socket
import subprocess
import sys
import threading
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from promotion.errors import PromotionError

from .environment import collect_less

START_SECONDS = 180


@contextmanager
def prefect_server() -> Iterator[Callable[[], None]]:
    """Use the configured Prefect API, or start one. Yields a function that waits until it is up."""
    from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

    settings = get_current_settings()
    if settings.api.url:
        yield lambda: None
        return

    settings.home.mkdir(parents=True, exist_ok=True)
    log = settings.home / "promotion-server.log"
    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("ab") as output:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # a signal meant for us must not cut a migration short
            env=os.environ
            | {
                "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
                "PREFECT_SERVER_UI_ENABLED": "false",
                "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
                "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "500",
            },
        )
    # Prefect sends its last events as the interpreter exits, so the server must last until then.
    atexit.register(_stop, server)
    with temporary_settings({PREFECT_API_URL: url}):
        yield lambda: _await_health(url, log)


def _await_health(url: str, log: Path) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        direct.open(f"{url}/health", timeout=START_SECONDS).close()
    except OSError as error:
        raise PromotionError(
            f"Prefect's temporary server did not start ({error}); see {log}"
        ) from None


def _stop(server: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        server.communicate(timeout=5)  # closes its input


def _serve(descriptor: int) -> None:
    import uvicorn
    from filelock import FileLock
    from prefect.server.api.server import create_app
    from prefect.settings import get_current_settings

    starting = FileLock(get_current_settings().home / "promotion-server.lock", thread_local=False)

    class Server(uvicorn.Server):
        """Uvicorn's server, started under the lock and ended with its parent."""

        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            with starting:
                await super().startup(sockets)
            threading.Thread(target=self._follow_parent, daemon=True).start()

        def _follow_parent(self) -> None:
            sys.stdin.read()  # returns when the parent ends, however it ends
            self.should_exit = True

    app = create_app(ephemeral=True, final=True)
    config = uvicorn.Config(app, log_level="error", lifespan="on", timeout_graceful_shutdown=2)
    Server(config).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    collect_less()
    _serve(int(sys.argv[1]))

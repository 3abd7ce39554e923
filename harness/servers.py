"""Servers that a test starts on loopback, and ends by process id."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from infra.stack import Stack, free_port


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return found


def answers(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False


@contextmanager
def running(command, health, **options):
    process = subprocess.Popen(command, start_new_session=True, **options)
    try:
        wait_for(lambda: process.poll() is not None or answers(health))
        assert process.poll() is None, "the server exited"
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def stack_of(*services):
    """Those of the real stack's services, or all of them, on free ports and with no data."""
    with tempfile.TemporaryDirectory() as folder:
        stack = Stack(Path(folder))
        try:
            stack.start(*services) if services else stack.up()
            yield stack
        finally:
            stack.down(patience=2)  # its data is thrown away
            shutil.rmtree(stack.cluster, ignore_errors=True)


def mlflow_server(database, artifacts, port):
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--host=127.0.0.1",
        f"--port={port}",
        "--workers=1",
    ]
    command += [f"--backend-store-uri={database}", f"--artifacts-destination={artifacts}"]
    light = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    return running(command, f"http://127.0.0.1:{port}/health", env=os.environ | light)


@contextmanager
def gateway(config, *options, **environment):
    """`promotion serve`. Yields its process and a client."""
    port = free_port()
    command = [
        Path(sys.executable).with_name("promotion"),
        "serve",
        f"--config={config}",
        f"--port={port}",
        *options,
    ]
    address = f"http://127.0.0.1:{port}"
    with (
        running(command, f"{address}/ping", env=os.environ | environment) as process,
        httpx.Client(base_url=address, trust_env=False, timeout=30) as client,
    ):
        yield process, client

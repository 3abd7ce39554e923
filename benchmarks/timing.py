"""Timing a command from process start to exit."""

import os
import subprocess
import time
from typing import NamedTuple


class Timed(NamedTuple):
    seconds: float
    output: str


def timed(*command: object, **environment: str) -> Timed:
    start = time.perf_counter()
    run = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, env=os.environ | environment
    )
    if run.returncode:
        raise RuntimeError(run.stderr[-2000:])
    return Timed(time.perf_counter() - start, run.stdout)

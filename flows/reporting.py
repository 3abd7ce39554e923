"""How every command ends: one result or one error, and an exit status."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

import typer

from promotion.errors import explained

from .environment import unset

log = logging.getLogger("promotion")


@contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    """Turn a failure into its message and exit status, and keep stdout clear for the result."""
    quiet = unset(MLFLOW_LOGGING_LEVEL="ERROR", PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="CRITICAL")
    os.environ.update(quiet)  # this process is our own
    if not log.handlers:
        log.addHandler(logging.StreamHandler())
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Exception as error:
        if os.environ.get("PROMOTION_DEBUG"):
            raise
        failure = explained(error)
        message = json.dumps({"error": str(failure)}) if as_json else f"Error: {failure}"
        typer.echo(message, err=not as_json)
        raise typer.Exit(failure.exit_code) from None

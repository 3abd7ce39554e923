"""Repeating the calls that MLflow will not: those that create something.

After a timeout or a 5xx such a call may have taken effect, so we look before we repeat it.
"""

import time
from collections.abc import Callable

from mlflow.environment_variables import (
    MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR,
    MLFLOW_HTTP_REQUEST_MAX_RETRIES,
)
from mlflow.exceptions import MlflowException

OUTAGE_SECONDS = 25


def persist[T](write: Callable[[], T], find: Callable[[], T | None] = lambda: None) -> T:
    """The result of `write`, or what `find` shows that a failed one, or a rival's, has made."""
    deadline, failures = time.monotonic() + OUTAGE_SECONDS, 0
    while True:
        try:
            return write()
        except MlflowException as error:
            again = (
                error.get_http_status_code() >= 500
                and failures < MLFLOW_HTTP_REQUEST_MAX_RETRIES.get()
                and (not failures or time.monotonic() < deadline)
            )
            if again:  # the pause also lets a slow server finish
                time.sleep(MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR.get() * 2**failures)
            if (found := find()) is not None:
                return found
            if not again:
                raise
            failures += 1

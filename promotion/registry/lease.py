"""The right to write the journal.

Safety never rests on a clock: taking the lease is an append, after which the old holder's next
append fails. The heartbeat only tells others whether to wait. It is a tag, so that a long
search does not grow the journal.
"""

import itertools
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mlflow.exceptions import MlflowException

from promotion.errors import LeaseLostError, PromotionError, first_line
from promotion.lifecycle.records import Leased, Released
from promotion.registry.journal import HEAD_TAG, Journal
from promotion.registry.versions import Versions

log = logging.getLogger(__name__)

HEARTBEAT_TAG = "promotion.heartbeat"
HEARTBEAT_SECONDS = 3.0
# A holder whose heartbeat stands still for this long is taken for dead.
SILENCE_SECONDS = 30.0


@contextmanager
def lease(journal: Journal, preempt: bool = False) -> Iterator[None]:
    """Hold the lease, or raise LeaseLostError if a living process does and we may not `preempt`."""
    journal.create()
    while not journal.held:
        journal.read()
        if not preempt:
            require_vacancy(journal)
        with suppress(LeaseLostError):
            journal.append(
                Leased(host=socket.gethostname(), pid=os.getpid(), pid_namespace=_pid_namespace())
            )
    stop = threading.Event()
    heart = threading.Thread(target=_beat, args=(journal, stop), daemon=True)
    heart.start()
    outage = False
    try:
        yield
    except MlflowException:
        outage = True  # waiting on MLflow a second time would double the time it takes to fail
        raise
    finally:
        stop.set()
        if not outage:
            heart.join()
            _release(journal)


def _release(journal: Journal) -> None:
    # A lease that cannot be released lapses, and must not hide the error that ended the work.
    with suppress(PromotionError, MlflowException):
        journal.append(Released())
        if journal.state.rounds and Versions(journal.store).tags():
            journal.store.client.set_registered_model_tag(
                journal.store.name, HEAD_TAG, journal.length
            )


def require_vacancy(journal: Journal) -> None:
    """Return once the lease is free, or its holder is dead."""
    first = journal.length, journal.tags.get(HEARTBEAT_TAG)
    deadline = time.monotonic() + SILENCE_SECONDS
    while (holder := journal.state.holder) and not _has_exited(holder):
        if first != (journal.length, journal.tags.get(HEARTBEAT_TAG)):
            raise LeaseLostError(f"process {holder.pid} on {holder.host} is at work on this model")
        if time.monotonic() > deadline:
            return
        time.sleep(HEARTBEAT_SECONDS / 6)
        journal.read()


def _beat(journal: Journal, stop: threading.Event) -> None:
    beats = itertools.count()
    while journal.held and not stop.wait(HEARTBEAT_SECONDS):
        try:
            beat = f"{journal.writer}.{next(beats)}"
            journal.store.client.set_tag(str(journal.run_id), HEARTBEAT_TAG, beat)
            journal.read()
        except (PromotionError, MlflowException) as error:
            log.warning("Missed a heartbeat: %s", first_line(error))


def _has_exited(holder: Leased) -> bool:
    """Known at once for a process on this machine; other machines must wait out the silence."""
    here = (holder.host, holder.pid_namespace) == (socket.gethostname(), _pid_namespace())
    if not here or os.name != "posix":
        return False
    try:
        os.kill(holder.pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _pid_namespace() -> str:
    """What tells apart containers that share a host name, but not their processes."""
    link = Path("/proc/self/ns/pid")
    return str(link.readlink()) if link.is_symlink() else ""

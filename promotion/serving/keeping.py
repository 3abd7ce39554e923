"""Keeping what callers sent, so that it can train a later round."""

import json
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from promotion.events.store import EventStore
from promotion.models.features import Features

# Feature cells that may wait to be stored. Past that, requests are served but not kept.
BACKLOG_CELLS = 1_000_000
BATCH_CALLS = 500


class _Call(NamedTuple):
    features: Features
    ids: Sequence[str]
    at: float


class Keeper:
    """A queue of served calls, whose features `flush` writes to the event store."""

    def __init__(self, events: EventStore) -> None:
        self._events, self._queue = events, deque[_Call]()
        self._cells, self._lock = 0, threading.Lock()

    def add(self, features: Features, ids: Sequence[str], at: float) -> bool:
        """Whether there was room."""
        with self._lock:
            if room := self._cells <= BACKLOG_CELLS:
                self._cells += features.weight
                self._queue.append(_Call(features, ids, at))
        return room

    def waiting_ids(self) -> set[str]:
        with self._lock:
            return {id for call in self._queue for id in call.ids}

    def flush(self) -> bool:
        """Write what is waiting, and tell if there was any. If that fails, it goes on waiting."""
        with self._lock:
            waiting = list(self._queue)
        for start in range(0, len(waiting), BATCH_CALLS):
            calls = waiting[start : start + BATCH_CALLS]
            self._events.add_features([request for call in calls for request in _requests(call)])
            with self._lock:
                self._cells -= sum(self._queue.popleft().features.weight for _ in calls)
        return bool(waiting)


def _requests(call: _Call) -> list[tuple[str, float, str]]:
    """Each row is a request, unless there is one id for all: then they are a query."""
    rows = call.features.rows
    records: list[Any] = (
        rows if isinstance(rows, list) else rows.rename(columns=str).to_dict("records")
    )
    groups = [records] if len(call.ids) == 1 else [[record] for record in records]
    return [(id, call.at, _encode(own)) for id, own in zip(call.ids, groups, strict=True)]


def _plain(cell: Any) -> Any:
    if cell is pd.NA or cell is pd.NaT:
        return None
    return cell.item() if isinstance(cell, np.number | np.bool_) else str(cell)


_encode = json.JSONEncoder(default=_plain, separators=(",", ":"), skipkeys=True).encode

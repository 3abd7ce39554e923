"""The router: it serves production, runs whatever experiment is on, and records what happened."""

import atexit
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import pandas as pd
from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore as RegistryStore
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore as TrackingStore

from promotion.config import Config, load_config
from promotion.errors import EventStoreError, PromotionError
from promotion.events.feedback import Receipt, check_feedback, store_feedback
from promotion.events.store import EventStore
from promotion.models.features import Features
from promotion.registry.store import Store
from promotion.serving.dispatch import Dispatcher, Served
from promotion.serving.following import Follower

log = logging.getLogger(__name__)

FOLLOW_SECONDS = 1.0
FLUSH_SECONDS = 0.1
# How long a fork waits for a chore that is under way.
FORK_SECONDS = 10.0
# When all cores are busy, a thread this much nicer gets a tenth of a caller's time.
NICER = 10

_running: set[Chores] = set()


class Router:
    """Serves a config's model inside your own service. Any number of threads may share one.

        with Router("promotion.toml") as router:
            served = router.predict(frame)
            router.feedback([{"request_id": served.request_ids[0], "label": "yes"}])

    It works in background threads. After a fork, the child starts its own on first use. One that
    is not `interactive` serves a batch job: it uses all cores, and waits for whatever is slow.
    """

    def __init__(
        self,
        config_path: str | Path | Config,
        clock: Callable[[], float] = time.time,
        interactive: bool = True,
    ) -> None:
        self._interactive = interactive
        self.config = config_path if isinstance(config_path, Config) else load_config(config_path)
        self._events, self.clock = EventStore(self.config), clock
        self.follower = Follower(self.config, Store.of(self.config), self._events, interactive)
        self.follower.start()
        self.problem: str | None = None  # why alarms cannot be exchanged
        self._closed, self._starting = False, threading.Lock()
        self._start()
        atexit.register(self.close)

    def predict(self, frame: pd.DataFrame, request_ids: Sequence[Any] | None = None) -> Served:
        """Predict for `frame`. Each row is a request, or in ranking, all of them are one.

        Raises InputError if production cannot score it. Nothing that goes wrong with a
        candidate, MLflow or the event store reaches the caller.
        """
        # Someone else's model may depend on the frame's own types.
        ours = self.follower.routes.all_ours
        return self.serve(Features.of(pd.DataFrame(frame), as_records=ours), request_ids)

    def serve(self, features: Features, request_ids: Sequence[Any] | None = None) -> Served:
        if self._closed:
            raise PromotionError("this router is closed")
        self._follow_fork()
        return self.dispatcher.serve(self.follower.routes, features, request_ids)

    def feedback(self, records: Iterable[Mapping[str, Any]] | pd.DataFrame) -> Receipt:
        """Store `{"request_id", "label"}` or `{"request_id", "reward"}` records, and count them.

        They are on disk when this returns. If it raises, none was stored. The count also tells
        how many are `usable`, `late` and `unmatched`.
        """
        if isinstance(records, pd.DataFrame):
            records = records.to_dict("records")  # type: ignore[assignment]
        config, classes = self.config, None
        if experiments := self.follower.routes.experiments:
            config, classes = experiments[-1].config, experiments[-1].classes
        checked = check_feedback(records, config, classes)  # type: ignore[arg-type]
        self._follow_fork()
        if routings := self.follower.routings:
            self._events.require(routings[-1])
        waiting = self.dispatcher.recorder.waiting_ids()
        return store_feedback(self._events, config, checked, self.clock(), routings, waiting)

    def close(self) -> None:
        """Log the requests that are still waiting, and stop."""
        was_open, self._closed = not self._closed, True
        atexit.unregister(self.close)
        if was_open and self._pid == os.getpid():  # else what waits is the parent's to log
            self._chores.stop()
            self.dispatcher.close()
            self.exchange_alarms()
            self._events.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def exchange_alarms(self) -> None:
        """Tell the other replicas and the monitor which models we pulled, and learn theirs."""
        try:
            for experiment in self.follower.routes.experiments:
                stored = self._events.alarms(test := experiment.routing.test)
                for model in set(experiment.alarms) - set(stored):
                    self._events.raise_alarm(test, model, experiment.alarms[model])
                experiment.alarms.update(stored)
        except EventStoreError as error:
            self.problem = str(error)
        else:
            self.problem = None

    def _start(self) -> None:
        self.dispatcher = Dispatcher(self.config, self._events, self.clock, self._interactive)
        self._chores = Chores(before_fork=self._events.close)
        self._chores.start(self.follower.refresh, FOLLOW_SECONDS)
        self._chores.start(self.exchange_alarms, FOLLOW_SECONDS)
        self._chores.start(self.dispatcher.recorder.flush, FLUSH_SECONDS, yields=self._interactive)
        self._pid = os.getpid()

    def _follow_fork(self) -> None:
        if self._pid != os.getpid():
            with self._starting:
                if self._pid != os.getpid():
                    _drop_inherited_connections()
                    self._start()


class Chores:
    """A router's background threads, which stand still while their process forks.

    A child inherits locks and connections but no threads, so a fork waits until none is at work,
    and then calls `before_fork`.
    """

    def __init__(self, before_fork: Callable[[], None]) -> None:
        self._before_fork = before_fork
        self._stopped, self._idle = threading.Event(), threading.Condition()
        self._at_work: set[int] = set()
        self._forks = 0

    def start(self, chore: Callable[[], None], seconds: float, yields: bool = False) -> None:
        """Repeat it in a thread, with so many seconds between. It may yield the cores to others."""
        threading.Thread(target=self._repeat, args=(chore, seconds, yields), daemon=True).start()
        _running.add(self)

    def stop(self) -> None:
        self._stopped.set()
        _running.discard(self)

    def pause(self) -> None:
        with self._idle:
            self._forks += 1
            # The fork may be a model's own, from inside a chore.
            self._idle.wait_for(lambda: self._at_work <= {threading.get_ident()}, FORK_SECONDS)
        self._before_fork()

    def resume(self) -> None:
        with self._idle:
            self._forks = max(0, self._forks - 1)

    def _repeat(self, chore: Callable[[], None], seconds: float, yields: bool) -> None:
        if yields and sys.platform == "linux":  # elsewhere this would slow the whole process
            with suppress(OSError):
                os.nice(NICER)
        while not self._stopped.wait(seconds):
            with self._idle:
                if self._forks:
                    continue
                self._at_work.add(threading.get_ident())
            try:
                chore()
            except Exception:
                log.exception("A background task of the router failed, and will run again.")
            with self._idle:
                self._at_work.remove(threading.get_ident())
                self._idle.notify_all()


def _drop_inherited_connections() -> None:
    """Empty MLflow's pool for each database, whose connections are still the parent's."""
    for store in TrackingStore, RegistryStore:
        for engine in store._engine_map.values():
            engine.dispose(close=False)


def _each(action: Callable[[Chores], None]) -> None:
    for chores in tuple(_running):
        action(chores)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _each(Chores.pause),
        after_in_parent=lambda: _each(Chores.resume),
        after_in_child=_running.clear,
    )

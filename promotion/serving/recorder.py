"""The work off the caller's path: scoring the shadows in batches, and logging each request."""

import logging
import random
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from promotion.arrays import Floats, Ints, Mask
from promotion.errors import EventStoreError
from promotion.events.store import EventStore, Row
from promotion.models.features import Features
from promotion.serving.experiment import Assignment, Experiment, pseudonym
from promotion.serving.keeping import Keeper

log = logging.getLogger(__name__)

# Feature cells that may wait to be scored. From half of that on, calls are logged by lot, at a
# chance that falls to 0 and so settles at the share that can be scored. That costs evidence and
# biases nothing, since it depends on neither their models nor their content.
BACKLOG_CELLS = 1_000_000
# Of requests that are not logged, this many ids may wait to be noted.
BACKLOG_IDS = 500_000
BATCH_ROWS = 4000
# In the share that is logged, a request this old counts half.
HALF_LIFE = 3.0


@dataclass(frozen=True)
class Call:
    """A call that was served. `sizes` are its requests' rows, and `scores` production's.

    `failures` marks, by model, the rows on which it failed when asked to serve them.
    """

    experiment: Experiment
    features: Features
    ids: Sequence[str]
    sizes: Ints
    assignment: Assignment
    at: float
    scores: Floats
    failures: dict[int, Ints]
    own_ids: bool  # the caller's, which may have been used before
    error: Exception | None = None  # production's


@dataclass(frozen=True)
class Scored:
    """Calls of one experiment, as the event store's rows."""

    experiment: Experiment
    requests: list[Row]
    units: list[Row]
    own_ids: bool


class Recorder:
    """A queue of served calls, which `flush` scores with every model and logs.

    `counts` has the requests that were "logged", "dropped", "skipped" as unfit for it, and
    "unkept": those whose features should have been stored, and found no room. `share` is the part
    of recent requests that were drawn to be logged.
    """

    def __init__(self, events: EventStore, clock: Callable[[], float], samples: bool) -> None:
        """A batch job never `samples`, since it can wait for every request to be logged."""
        self._events, self._clock, self._samples = events, clock, samples
        self._queue: deque[Call] = deque()
        self._keeper = Keeper(events)
        self._cells = 0
        self._taken_ids: list[str] = []
        self._unwritten: deque[Scored] = deque()
        self._unlogged: list[tuple[str, str, float]] = []
        self._counting, self._flushing = threading.Lock(), threading.Lock()
        self.counts: Counter[str] = Counter()
        self.backlog, self.share = 0, 1.0
        self._recent, self._latest = 0.0, 0.0
        self.problem: str | None = None

    def add(self, call: Call) -> None:
        cost = call.features.weight
        with self._counting:
            room = BACKLOG_CELLS - self._cells
            chance = min(2 * room / BACKLOG_CELLS, 1.0) if self._samples else 1.0
            chance *= room >= 0
            self._recent *= 0.5 ** (max(call.at - self._latest, 0) / HALF_LIFE)
            self._recent, self._latest = self._recent + len(call.ids), call.at
            self.share += (chance - self.share) * len(call.ids) / self._recent
            if random.random() < chance:
                self._cells += cost
                self.backlog += len(call.ids)
                self._queue.append(call)
                return
        self.count("dropped", len(call.ids))
        if call.own_ids:
            self.note_unlogged(call.experiment.routing.test, call.ids, call.at)

    def keep(self, features: Features, ids: Sequence[str], at: float) -> None:
        """Have a call's features stored."""
        if not self._keeper.add(features, ids, at):
            self.count("unkept", len(ids))

    def count(self, what: str, requests: int) -> None:
        with self._counting:
            self.counts[what] += requests

    def note_unlogged(self, test: str, ids: Sequence[str], at: float) -> None:
        """Note ids that are not logged, so that their feedback is not taken for another's."""
        with self._counting:
            if len(self._unlogged) < BACKLOG_IDS:
                self._unlogged += [(test, id, at) for id in ids]

    def waiting_ids(self) -> set[str]:
        with self._counting:
            calls, taken = list(self._queue), self._taken_ids
        return set(taken).union(self._keeper.waiting_ids(), *(call.ids for call in calls))

    def flush(self) -> None:
        """Log what is waiting now. If the store is down, it goes on waiting."""
        with self._flushing:
            try:
                self._write()
                waiting = len(self._queue)
                while waiting:
                    waiting -= len(calls := self._take(waiting))
                    calls.sort(key=lambda call: call.experiment.routing.test)
                    for experiment, group in groupby(calls, lambda call: call.experiment):
                        self._unwritten.append(self._prepare(experiment, list(group)))
                    self._write()
                if self._keeper.flush():
                    self.problem = None
            except EventStoreError as error:
                if self.problem is None:
                    log.warning("Requests are served but not logged: %s", error)
                self.problem = str(error)

    def _take(self, most: int) -> list[Call]:
        calls: list[Call] = []
        rows = 0
        with self._counting:
            while len(calls) < most and rows < BATCH_ROWS:
                calls.append(call := self._queue.popleft())
                rows += len(call.features)
                self._cells -= call.features.weight
                self.backlog -= len(call.ids)
            self._taken_ids = [id for call in calls for id in call.ids]
        return calls

    def _prepare(self, experiment: Experiment, calls: list[Call]) -> Scored:
        key, findings = self._events.key(experiment.routing.test), _findings(experiment, calls)
        scored = Scored(experiment, [], [], any(call.own_ids for call in calls))
        for call in calls:
            drawn = call.assignment
            each = zip(call.ids, drawn.units, drawn.models.tolist(), drawn.chances, strict=True)
            for (id, unit, model, chances), found in zip(each, findings, strict=False):
                if chances is None:  # it has no unit, or its unit could not be enrolled
                    self.count("dropped" if unit else "skipped", 1)
                    self.note_unlogged(experiment.routing.test, [id] * call.own_ids, call.at)
                    continue
                draw = {"test": key, "unit": unit, "at": call.at, "arm": model, "chances": chances}
                scored.requests.append({"id": id, **draw, **found})
                if unit and not experiment.exposes:
                    scored.units.append(draw)
        return scored

    def _write(self) -> None:
        if noted := self._unlogged[:]:
            self._events.note_unlogged(noted)
            with self._counting:
                del self._unlogged[: len(noted)]
            self.problem = None
        while self._unwritten:
            if (scored := self._unwritten[0]).requests:
                test, reward = scored.experiment.routing.test, scored.experiment.config.reward
                reuses = partial(_reuses, reward) if scored.own_ids else None
                self._events.log(test, scored.requests, scored.units, self._clock(), reuses)
                self.count("logged", len(scored.requests))
                self.problem = None
            self._unwritten.popleft()
        self._taken_ids = []


def _reuses(reward: str, first: Row, row: Row) -> bool:
    """Whether `row` is another request than the `first` with its id.

    Features are not stored. But where every model says the same of both, either's label suits.
    """
    telling = ("unit", "segments", "arm") if reward == "feedback" else ("unit", "segments")
    if any(first[column] != row[column] for column in telling):
        return True
    if first["scores"] == row["scores"]:
        return False
    old, new = np.frombuffer(first["scores"]), np.frombuffer(row["scores"])
    # A model may round differently in another batch, or have failed on one of the two.
    return len(old) != len(new) or bool((np.abs(old - new) > 1e-6 * np.abs(old)).any())


def _findings(experiment: Experiment, calls: list[Call]) -> Iterator[dict[str, Any]]:
    """Yield, for each request, the columns that scoring it fills."""
    features = Features.join([call.features for call in calls])
    sizes = np.concatenate([call.sizes for call in calls])
    starts = sizes.cumsum() - sizes
    scores, failed = _score(experiment, calls, features, starts)
    raw, stride, troubled = scores.tobytes(), scores[0].nbytes, set(failed.nonzero()[0].tolist())
    cells = [features.column(name) for name in experiment.routing.terms.segments]
    segments = experiment.segments.encode(cells).T.astype("<i2") if cells else None
    # An id that is no unit steers nothing, but the gate must know which requests share one.
    ids = [features.column(name) for name in experiment.routing.terms.repeating]
    for request, (start, size) in enumerate(zip(starts.tolist(), sizes.tolist(), strict=True)):
        yield {
            "scores": raw[start * stride : (start + size) * stride],
            "failed": failed[request].tobytes() if request in troubled else None,
            "segments": None if segments is None else segments[start].tobytes(),
        } | ({"unit": pseudonym(ids[0][start])} if ids else {})


def _score(
    experiment: Experiment, calls: list[Call], features: Features, starts: Ints
) -> tuple[Floats, Mask]:
    """Return scores, shape (rows, models, outputs), and failures, shape (requests, models)."""
    routing = experiment.routing
    scores = np.full((len(features), len(routing.versions), experiment.width), np.nan)
    scores[:, routing.production] = np.concatenate([call.scores for call in calls])
    working = [model for model in range(len(routing.versions)) if model not in experiment.alarms]
    errors = {routing.production: next((call.error for call in calls if call.error), None)}
    joinable = all(call.features.joinable for call in calls)
    for model in working:
        if model != routing.production:
            # Someone else's model reads each body in its own way.
            together = joinable or experiment.scorers[model].ours
            parts = [features] if together else [call.features for call in calls]
            scores[:, model], errors[model] = _score_parts(experiment, model, parts)
    offset = 0
    for call in calls:
        for model, rows in call.failures.items():
            scores[offset + rows, model] = np.nan
        offset += len(call.features)

    answered = np.logical_and.reduceat(np.isfinite(scores).all(axis=2), starts)
    failed = np.zeros_like(answered)
    for model in working[1:]:
        failed[:, model] = answered[:, 0] & ~answered[:, model]
        experiment.count_errors(model, int(failed[:, model].sum()), len(starts), errors.get(model))
    return scores, failed


def _score_parts(
    experiment: Experiment, model: int, parts: list[Features]
) -> tuple[Floats, Exception | None]:
    scores: list[Floats] = []
    last = None
    for part in parts:
        if isinstance(last, ConnectionError):  # each further call would wait as long
            scores.append(np.full((len(part), experiment.width), np.nan))
            continue
        started = time.perf_counter()
        theirs, error = experiment.score(model, part)
        if model == 0:
            experiment.count_latency(0, time.perf_counter() - started, len(part))
        scores.append(theirs)
        last = error or last
    return np.concatenate(scores), last

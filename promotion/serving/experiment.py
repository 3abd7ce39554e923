"""One stage of a live round, as a router runs it: its models, their breakers, and its draws."""

import hashlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from promotion.arrays import Floats, Ints
from promotion.config import Config
from promotion.data.labels import Classes
from promotion.data.schema import Segments
from promotion.errors import EventStoreError
from promotion.events.feedback import spelled
from promotion.events.store import Enrolment, EventStore
from promotion.lifecycle.records import Routing
from promotion.models.features import Features
from promotion.models.outputs import Form, score_width
from promotion.models.packaged import MissingColumnsError
from promotion.models.scorers import Scorer
from promotion.online.guardrails import Breaker

log = logging.getLogger(__name__)

# A call may take max_latency for each this many rows, and one call in twenty may take longer.
LATENCY_ROWS = 1000
SLOW_SHARE = 0.05
CACHED_UNITS = 200_000
# How long a caller may wait for the event store, plus a little for each unit, and how long
# nobody waits after it has failed.
PATIENCE, PATIENCE_PER_UNIT, BACK_OFF = 0.5, 0.0002, 2.0


class Experiment:
    """A routing with its models loaded, and the breakers that pull one that fails or is slow.

    Models are numbered as in `Routing.versions`: 0 is the baseline. `alarms` holds those that a
    router has pulled, ahead of the journal.
    """

    def __init__(self, routing: Routing, config: Config, scorers: Sequence[Scorer]) -> None:
        self.routing, self.config, self.scorers = routing, config, scorers
        self.classes = Classes(routing.terms.classes) if routing.terms.classes else None
        self.width = score_width(self.classes, config.task)
        self.segments = Segments(routing.terms.segments)
        self.alarms: dict[int, str] = {}
        self.enrolled: dict[str, Enrolment] = {}
        self.baseline_is_slow = False
        rate = config.online.max_error_rate
        self._errors: dict[int, Breaker] = defaultdict(lambda: Breaker(rate, max(0.05, 5 * rate)))
        self._delays: dict[int, Breaker] = defaultdict(lambda: Breaker(SLOW_SHARE, 0.5))
        self._salt = hashlib.sha256(routing.test.encode()).digest()
        self._lock = threading.Lock()

    @property
    def exposes(self) -> bool:
        """Whether any model but production may serve. A canary's units outlast its chances."""
        return self.routing.stage == "canary" or self.routing.chances[self.routing.production] < 1

    @property
    def may_block(self) -> bool:
        """Whether a call could wait for the event store, or for a model that is not ours."""
        return self.serves_foreign or (self.exposes and self.config.data.unit is not None)

    @property
    def serves_foreign(self) -> bool:
        """Whether a model that is not ours may be asked while a caller waits."""
        answering = self.exposes or self.routing.stage == "watch"
        return answering and not all(scorer.ours for scorer in self.scorers)

    def is_out(self, model: int) -> bool:
        return model in self.alarms or model in self.routing.pulled

    def chances(self, now: float) -> Floats:
        chances = np.array(self.routing.chances)
        if now > self.routing.until:
            chances = np.eye(len(chances))[self.routing.production]
        for model in tuple(self.alarms):
            chances[0], chances[model] = chances[0] + chances[model], 0.0
        return chances

    def draw(self, keys: Sequence[str], chances: Floats) -> Ints:
        """Draw a model for each key by hash, so that a retry draws the same on any replica."""
        if chances.max() == 1:
            return np.full(len(keys), chances.argmax())
        hashes = (hashlib.blake2b(key.encode(), digest_size=8, key=self._salt) for key in keys)
        uniform = np.frombuffer(b"".join(hash.digest() for hash in hashes), "<u8") >> 11
        edges = chances.cumsum()
        return np.asarray(np.searchsorted(edges / edges[-1], uniform / 2**53, side="right"))

    def score(self, model: int, features: Features) -> tuple[Floats, Exception | None]:
        return self.scorers[model].try_scores(features, self.form(model))

    def form(self, model: int) -> Form:
        swapped, scorer = self.routing.terms.swapped and model == 0, self.scorers[model]
        return Form(self.classes, self.width, swapped=swapped, vocabulary=scorer.vocabulary)

    def count_latency(self, model: int, seconds: float, rows: int) -> None:
        slow = seconds > self.config.online.max_latency * -(-rows // LATENCY_ROWS)
        if model == 0:
            self.baseline_is_slow = slow
        elif not self.baseline_is_slow:  # when both are slow, the machine is to blame
            limit = f"{1000 * self.config.online.max_latency:g} ms"
            self._count(self._delays[model], model, slow, 1, f"kept taking longer than {limit}")

    def count_errors(self, model: int, failed: int, requests: int, error: Exception | None) -> None:
        # The error's own text may quote a feature, which must not reach the journal.
        how = f"raised {type(error).__name__}" if error else "gave no valid prediction"
        if isinstance(error, MissingColumnsError):
            how = f"failed because {error},"
        reason = f"{how} on requests that version {self.routing.versions[0]} answered"
        if self._count(self._errors[model], model, failed, requests, reason) and error:
            log.warning("Its last error was: %s", error)

    def _count(self, breaker: Breaker, model: int, failed: int, trials: int, reason: str) -> bool:
        with self._lock:
            tripped = breaker.trips(failed, trials) and model not in self.alarms
            if tripped:
                self.alarms[model] = reason
                log.warning("Version %s is pulled: it %s.", self.routing.versions[model], reason)
        return tripped


@dataclass(frozen=True)
class Assignment:
    """The model drawn for each request of a call. Where `chances` is None, it takes no part."""

    models: Ints
    chances: Sequence[bytes | None]
    units: Sequence[str | None]


class Assigner:
    """The source of assignments. A unit keeps its model, on every replica and ramp step.

    `problem` says why the last new units could not be enrolled.
    """

    def __init__(self, events: EventStore, interactive: bool) -> None:
        self._events, self._interactive = events, interactive
        self._pool = ThreadPoolExecutor(4, thread_name_prefix="promotion-enrol")
        self._retry_at = 0.0
        self.problem: str | None = None

    def assign(
        self, experiment: Experiment, ids: Sequence[str], cells: Sequence[Any] | None, now: float
    ) -> Assignment:
        """Draw a model for each request, or for its unit if `cells` has the callers' units."""
        chances = experiment.chances(now)
        blob = chances.tobytes()
        if cells is None:
            return Assignment(experiment.draw(ids, chances), [blob] * len(ids), [None] * len(ids))

        units = [pseudonym(cell) for cell in cells]
        cached = experiment.enrolled
        known = {unit: found for unit in units if unit and (found := cached.get(unit))}
        if new := [unit for unit in dict.fromkeys(units) if unit and unit not in known]:
            models = experiment.draw(new, chances).tolist()
            drawn = {unit: Enrolment(model, blob) for unit, model in zip(new, models, strict=True)}
            # Where only production serves there is nothing to agree on, and nobody need wait.
            known |= self._enrol(experiment, drawn, now) if experiment.exposes else drawn
        each = [known.get(unit or "") for unit in units]
        return Assignment(
            np.array([found.model if found else experiment.routing.production for found in each]),
            [found.chances if found else None for found in each],
            units,
        )

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _enrol(
        self, experiment: Experiment, drawn: dict[str, Enrolment], now: float
    ) -> dict[str, Enrolment]:
        if time.monotonic() < self._retry_at:
            return {}
        try:
            future = self._pool.submit(self._events.enrol, experiment.routing.test, drawn, now)
            patience = PATIENCE + PATIENCE_PER_UNIT * len(drawn)
            enrolled = future.result(patience if self._interactive else None)
        except (EventStoreError, TimeoutError) as error:
            future.cancel()
            cause = str(error) or f"{self._events} does not answer in time"
            problem = f"new units get production, and are not logged: {cause}"
            if self.problem is None:
                log.warning("In the canary, %s", problem)
            self.problem = problem
            self._retry_at = time.monotonic() + BACK_OFF
            return {}
        self.problem = None
        if len(experiment.enrolled) > CACHED_UNITS:
            experiment.enrolled = {}
        experiment.enrolled.update(enrolled)
        return enrolled


def pseudonym(cell: Any) -> str | None:
    """Hash a user's own id, to keep it out of the store. 7, 7.0 and "7" get the same name."""
    text = spelled(cell)
    return text and hashlib.blake2b(text.encode(errors="replace"), digest_size=12).hexdigest()

"""The caller's path: production answers, and another model may then answer in its place."""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from promotion.arrays import Floats, Ints, Mask
from promotion.config import Config
from promotion.errors import InputError, model_error
from promotion.events.feedback import request_id
from promotion.events.store import EventStore
from promotion.models.features import Features
from promotion.models.outputs import Output
from promotion.models.scorers import Unloadable
from promotion.serving.experiment import Assigner, Experiment
from promotion.serving.following import Routes
from promotion.serving.recorder import Call, Recorder

log = logging.getLogger(__name__)

SHAPES = (
    'a list of records [{"column": 1}], a "dataframe_split" {"columns": [...], "data": [[...]]}, '
    'or "inputs" by column, all of one length {"column": [1]}'
)


class UnscoredError(InputError):
    """Production refused the input. If it is someone else's model, the fault may be its own."""

    version: str
    ours: bool


class CrashError(UnscoredError):
    """Production failed, and not over the input. Callers of `Router.predict` catch both alike."""


@dataclass(frozen=True)
class Served:
    """The answer to a call, with an id for each request.

    `predictions` is an array, or for multiclass a data frame.
    """

    predictions: Output
    request_ids: list[str]


@dataclass(frozen=True)
class Attempt:
    """Production's answer, which is empty if it raised."""

    output: Output
    seconds: float
    error: Exception | None = None


class Dispatcher:
    """The part of a router that answers calls. `served` counts each version's rows."""

    def __init__(
        self,
        config: Config,
        events: EventStore,
        clock: Callable[[], float],
        interactive: bool = True,
    ) -> None:
        self._config, self._clock = config, clock
        self.assigner = Assigner(events, interactive)
        self.recorder = Recorder(events, clock, samples=interactive)
        self.served: Counter[str] = Counter()
        self._counting = threading.Lock()

    def serve(self, routes: Routes, features: Features, given_ids: Sequence[Any] | None) -> Served:
        rows, now = len(features), self._clock()
        if not rows:
            return Served(np.empty(0), [])
        ranking = self._config.task == "ranking"
        sizes = np.array([rows]) if ranking else np.ones(rows, dtype=np.int64)
        own_ids = self._own_ids(features, given_ids, len(sizes))
        ids = own_ids or _new_ids(len(sizes), now)
        routes, running = self._taking_part(routes, features, len(ids), now)
        watched = any(e.routing.stage == "watch" for e in running)

        first = _attempt(routes, features)
        calls, answer = [], first.output
        others: dict[int, str] = {}  # the version behind each row that production did not answer
        try:
            for experiment in running if first.error is None or watched else ():
                call = self._enter(experiment, first, features, ids, bool(own_ids), sizes, now)
                calls.append(call)
                scores = self._by_others(call, others)
                if scores is not None and not (first.error and np.isnan(scores).any()):
                    answer = _shaped_like(answer, scores, experiment)
        except Exception:
            log.exception("An experiment failed on a call, which production answers alone.")
            calls, answer, others = [], first.output, {}
        if first.error and not answer.size:
            raise _unscored(routes, features, first.error) from first.error
        with self._counting:
            self.served[routes.version] += rows - len(others)
            self.served.update(others.values())
        for call in calls:
            self.recorder.add(call)
        if own_ids and not calls and (self._config.live or routes.experiments):
            self.recorder.note_unlogged("", ids, now)
        if self._config.online.keep_features and features.named:
            self.recorder.keep(features, ids, now)
        return Served(answer, ids.copy())  # the caller may change it, and ours waits to be logged

    def close(self) -> None:
        self.assigner.close()
        self.recorder.flush()

    def _taking_part(
        self, routes: Routes, features: Features, requests: int, now: float
    ) -> tuple[Routes, list[Experiment]]:
        """Decide who is production for this call, and which experiments it takes part in."""
        running = [e for e in routes.experiments if now <= e.routing.until + e.config.horizon]
        watch = next((e for e in running if e.routing.stage == "watch"), None)
        if watch and watch.is_out(1) and not isinstance(watch.scorers[0], Unloadable):
            # The monitor is about to roll it back.
            return Routes(watch.routing.versions[0], watch.scorers[0]), []
        # Candidates need names, and cannot do what `params` ask of production.
        steered = features.params and routes.production.takes_params
        fitting = [e for e in running if features.named and not (steered and e.exposes)]
        if len(fitting) < len(running):
            self.recorder.count("skipped", requests)
        return routes, fitting

    def _enter(
        self,
        experiment: Experiment,
        first: Attempt,
        features: Features,
        ids: list[str],
        own_ids: bool,
        sizes: Ints,
        now: float,
    ) -> Call:
        production = experiment.routing.production
        scorer = experiment.scorers[production]
        if scorer.vocabulary or (features.params and scorer.takes_params):  # it gave no scores
            scores, _ = experiment.score(production, features)
        else:
            scores = experiment.form(production).scores_or_nan(first.output, len(features))
        experiment.count_latency(production, first.seconds, len(features))
        unit = experiment.config.data.unit
        cells = features.column(unit)[: len(sizes)] if unit else None
        assignment = self.assigner.assign(experiment, ids, cells, now)
        return Call(
            experiment, features, ids, sizes, assignment, now, scores, {}, own_ids, first.error
        )

    def _by_others(self, call: Call, others: dict[int, str]) -> Floats | None:
        """Have other models score their rows, which join `others`. None if they answered none."""
        experiment, routing = call.experiment, call.experiment.routing
        models = call.assignment.models.repeat(call.sizes)
        if routing.stage == "watch":  # the replaced version stands in where production fails
            models = np.where(_unanswered(call.scores, call.sizes), 0, models)
        scores = None
        for model in set(models.tolist()) - {routing.production}:
            if experiment.is_out(model):
                continue
            rows, started = np.flatnonzero(models == model), time.perf_counter()
            theirs, _ = experiment.score(model, call.features[rows])
            experiment.count_latency(model, time.perf_counter() - started, len(rows))
            failed = _unanswered(theirs, call.sizes)
            call.failures[model], rows = rows[failed], rows[~failed]
            if len(rows):
                scores = call.scores.copy() if scores is None else scores
                scores[rows] = theirs[~failed]
                others |= dict.fromkeys(rows.tolist(), routing.versions[model])
        return scores

    def _own_ids(self, features: Features, given: Sequence[Any] | None, count: int) -> list[str]:
        if given is None and (column := self._config.data.id):
            cells = features.column(column)[:count]
            given = None if all(cell is None for cell in cells) else cells
        if given is None:
            return []
        if isinstance(given, str) or len(given) != count:
            per = "query" if self._config.task == "ranking" else "row"
            raise InputError(f"request_ids must be a list of {count}, one for each {per}")
        return [request_id(cell) for cell in given]


def by_production(routes: Routes, features: Features) -> Output:
    """Production's answer, where there is nothing to record."""
    if error := (attempt := _attempt(routes, features)).error:
        raise _unscored(routes, features, error) from error
    return attempt.output


def _new_ids(count: int, now: float) -> list[str]:
    # Ids that begin with the time go to the end of the store's indexes, which is cheapest.
    prefix, random = f"{int(now * 1000):012x}", os.urandom(10 * count).hex()
    return [prefix + random[start : start + 20] for start in range(0, 20 * count, 20)]


def _attempt(routes: Routes, features: Features) -> Attempt:
    started = time.perf_counter()
    try:
        return Attempt(routes.production.predict(features), time.perf_counter() - started)
    except Exception as error:  # noqa: BLE001 (a model is someone else's code)
        return Attempt(np.empty(0), 0.0, error)


def _unscored(routes: Routes, features: Features, error: Exception) -> UnscoredError:
    version, gist = routes.version, model_error(error)
    if routes.production.refuses(features, error):
        hint = "" if features.named else f"; for such a model it must name its columns, as {SHAPES}"
        found = UnscoredError(f"version {version} cannot score this input: {gist}{hint}")
    else:
        found = CrashError(f"version {version} crashed with {type(error).__name__}: {gist}")
    found.version, found.ours = version, routes.production.ours
    return found


def _unanswered(scores: Floats, sizes: Ints) -> Mask:
    """Mark the rows with no valid score. A query is answered whole or not at all."""
    missing = np.isnan(scores[:, 0])
    return np.full(len(scores), missing.any()) if len(sizes) == 1 else missing


def _shaped_like(output: Output, scores: Floats, experiment: Experiment) -> Output:
    """Put scores in the form that production gives its callers, whoever answered."""
    if output.size:
        return experiment.form(experiment.routing.production).output(scores, like=output)
    # Production failed, so there is no example of its form. Its callers get that of our own models.
    classes = experiment.routing.terms.classes
    return pd.DataFrame(scores, columns=classes) if experiment.width > 1 else scores[:, 0]

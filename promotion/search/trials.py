"""A whole search: trials under Constraint Active Search, and the choice of candidates among them.

Whoever calls it does the training and keeps the results, so it needs neither XGBoost nor MLflow.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from promotion.arrays import Floats
from promotion.config import SIZES, Config, direction
from promotion.errors import PromotionError
from promotion.search.cas import ConstraintActiveSearch, feasible, lookahead
from promotion.search.kernel import Kernel
from promotion.search.space import Space, Trial
from promotion.search.surrogate import FitKernel

# A warm search runs this share of the trials, of which this share are retried.
WARM_SHARE, RETRIED = 0.25, 0.4

# Starts training a trial, and returns a function that waits for it and gives its result.
Start = Callable[[Trial], Callable[[], Trial]]


@dataclass(frozen=True)
class Selection:
    """The trials that become candidates, and the offline score that made them satisfactory."""

    trials: list[Trial]
    threshold: float
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Earlier:
    """A past search of the same space: its trials, favourites first, and any kernel it learned."""

    trials: Sequence[Trial]
    kernel: Kernel | None


class Search:
    """The search that a config asks for, over that space.

    With `earlier` searches, the latest first, it starts warm: it retries the favourites and runs a
    quarter of the trials. The GP knows all the earlier ones, and keeps the kernel that it had.
    """

    def __init__(
        self, config: Config, space: Space, fit: FitKernel, earlier: Sequence[Earlier] = ()
    ) -> None:
        self._settings, self._metric, self._space = config.search, config.metric, space
        self._sign, self._width = direction(config.metric), max(1, len(space.axes))
        given = config.search.threshold
        threshold = None if given is None else self._sign * given
        kernel = next((search.kernel for search in earlier if search.kernel), None)
        self._cas = ConstraintActiveSearch(
            self._width, config.search.seed, threshold, fit=fit, kernel=kernel
        )
        self.total = config.search.trials if space.axes else 1
        self._earlier = [search.trials for search in earlier]
        if earlier:
            self.total = min(
                self.total, max(ceil(self.total * WARM_SHARE), 3 * config.search.candidates)
            )
        self._retried = (
            [t.point for t in self._earlier[0][: ceil(self.total * RETRIED)]] if earlier else []
        )

    @property
    def learned(self) -> Kernel | None:
        return self._cas.surrogate.learned

    def run(
        self,
        done: Mapping[int, Trial],
        start: Start,
        workers: int,
        progress: Callable[[int, int], object] = lambda done, total: None,
    ) -> list[Trial]:
        """Every trial of the search, of which those in `done` are not trained again.

        Suggestions run a fixed number of trials ahead of the results they use. That keeps the
        workers busy, and makes the search the same whichever worker finishes first.
        """
        ahead, done = lookahead(self.total, workers), dict(done)
        waiting = [number for number in range(self.total) if number not in done]
        pending: dict[int, tuple[Floats, Callable[[], Trial]]] = {}
        while waiting or pending:
            progress(len(done), self.total)
            if waiting and len(pending) < ahead:
                started = [point for point, _ in pending.values()]
                point = self._suggest(waiting[0], [done[n] for n in sorted(done)], started)
                trial = Trial(waiting.pop(0), tuple(point.tolist()), self._space.decode(point))
                pending[trial.number] = point, start(trial)
            else:
                number = min(pending)
                done[number] = pending.pop(number)[1]()
        progress(self.total, self.total)
        return [done[number] for number in range(self.total)]

    def select(self, trials: Sequence[Trial], barred: Collection[int] = ()) -> Selection:
        """The best trial and the most diverse others, but none whose number is `barred`."""
        failed, wanted = [trial for trial in trials if trial.error], self._settings.candidates
        if len(failed) == len(trials):
            first = failed[0].error
            raise PromotionError(f"all {len(trials)} trials failed, the first with: {first}")
        notes = (f"{len(failed)} of {len(trials)} trials failed.",) * bool(failed)
        points, scores, slacks = self._observed(trials)
        usable = np.where([trial.number in barred for trial in trials], np.nan, scores)
        if np.isnan(usable).all():
            note = "Every trial is in production, or was rejected or rolled back."
            return Selection([], 0.0, (*notes, note))
        if np.isnan(usable := feasible(usable, slacks)).all():
            pairs = zip(self._settings.constraints, slacks, strict=True)
            met = ", ".join(f"{name} by {(slack >= 0).sum()}" for name, slack in pairs)
            note = f"No trial meets all of search.constraints (met: {met})."
            return Selection([], 0.0, (*notes, note))
        threshold = self._cas.threshold(
            usable, at_least=ceil(wanted * (1.5 if self._earlier else 1))
        )
        if len(good := np.flatnonzero(usable >= threshold)) < wanted:
            notes += (
                f"Only {len(good)} of {len(trials)} trials reached a satisfactory score "
                f"({self._metric} of {self._sign * threshold:.4g} or better), so fewer than "
                f"{wanted} are staged.",
            )
        chosen = self._cas.select(points, scores, good, wanted, self._settings.selection, slacks)
        return Selection([trials[index] for index in chosen], self._sign * threshold, notes)

    def _suggest(self, number: int, done: list[Trial], started: list[Floats]) -> Floats:
        if number < len(self._retried):
            return np.array(self._retried[number])
        # Scores rise and fall with the period, so each search's are scaled to today's best.
        known, now = list(done), self._best(done)
        for search in self._earlier if np.isfinite(now) else ():
            factor = now / (self._best(search) or np.nan)
            known += [replace(trial, offline=trial.offline * factor) for trial in search]
        points, scores, slacks = self._observed(known)
        return self._cas.suggest(points, scores, np.reshape(started, (-1, self._width)), slacks)

    def _best(self, trials: Sequence[Trial]) -> float:
        scores = (trial.offline for trial in trials if not trial.error)
        return max(scores, key=lambda score: self._sign * score, default=np.nan)

    def _observed(self, trials: Sequence[Trial]) -> tuple[Floats, Floats, list[Floats]]:
        """Points, scores to maximise, and each constraint's slack. Sizes vary by factors."""
        points = np.reshape([trial.point for trial in trials], (-1, self._width))
        slacks: list[Floats] = []
        for name, limit in self._settings.constraints.items():
            values = np.array([trial.measures.get(name, np.nan) for trial in trials])
            slacks.append(
                np.log(limit / values) if name in SIZES else direction(name) * (values - limit)
            )
        return points, self._sign * np.array([trial.offline for trial in trials]), slacks

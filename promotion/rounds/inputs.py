"""Everything a round reads, loaded and checked before anything is trained or written."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import ceil

import numpy as np

from promotion.arrays import Floats
from promotion.config import Config
from promotion.data.dataset import Dataset, Evaluation, load_dataset, load_traffic
from promotion.data.parsed_rows import ParsedRows
from promotion.data.rows import Rows
from promotion.data.scratch import scratch_folder
from promotion.data.sources import Sources
from promotion.data.windows import Window
from promotion.errors import InputError, PromotionError
from promotion.lifecycle.records import Candidate, Entrant
from promotion.models.baseline import Baseline, constant, logged, suspicion
from promotion.models.foreign import scorer_of
from promotion.models.interface import Interface, our_answer
from promotion.models.memorising import too_good
from promotion.models.packaged import Model
from promotion.models.scorers import Packaged, score_candidates
from promotion.models.tasks import online_reward
from promotion.models.vetting import registered
from promotion.online.rewards import Reward
from promotion.registry.loading import describe, files_of, load_model, load_version
from promotion.registry.packaging import load_packaged
from promotion.registry.store import Store
from promotion.rounds.contest import Contest
from promotion.rounds.workshop import Workshop

# The most rows of history on which regressors' predictions are compared.
HISTORY_ROWS = 200_000


@dataclass(frozen=True)
class Inputs:
    """A round's config and data, and the means to score models on them.

    It has a `workshop` to train in if it searches, and a `window` if it is rolling.
    `challenger_errors` has the failure of each challenger that a refresh goes on without.
    """

    config: Config
    store: Store
    dataset: Evaluation
    reward: Reward
    entrants: dict[str, Entrant]
    workshop: Workshop | None
    window: Window | None
    challenger_errors: dict[str, str] = field(default_factory=dict)
    _vetted: dict[str | Entrant | None, Baseline] = field(default_factory=dict)
    _loaded: dict[str, Model] = field(default_factory=dict)

    def baseline(self, version: str | None) -> Baseline:
        """A registered version, tried on the sample; for None, the constant predictor."""
        if version not in self._vetted:
            self._vetted[version] = self._load(version)
        return self._vetted[version]

    def challenger(self, name: str) -> Baseline:
        """The challenger of that name, tried on the sample."""
        if (entrant := self.entrants[name]) not in self._vetted:
            try:
                self._vetted[entrant] = self._load_challenger(entrant)
            except PromotionError as error:
                self._record_failure(entrant, error)
                self._vetted[entrant] = Baseline(
                    self._fill_with_nan, self._fill_with_nan(self.dataset.sample)
                )
        return self._vetted[entrant]

    def changes(self, version: str | None, challenger: str | None = None) -> tuple[str, ...]:
        """What callers would notice if that challenger, or else a trial, replaced the version."""
        old, new = self.baseline(version).interface, None
        if challenger:
            new = self.challenger(challenger).interface
        elif self.workshop:
            columns = [feature.name for feature in self.workshop.dataset.schema.features]
            new = Interface(columns, our_answer(self.config.task, self.dataset.classes))
        return old.changes_to(new) if old and new else ()

    def importances(self, candidate: Candidate) -> dict[str, float]:
        if candidate.challenger:
            return self.challenger(candidate.challenger).importances()
        return Packaged(self._trained(candidate)).importances()

    def suspicion(self, version: str | None) -> str | None:
        """Why that baseline may be misread, if it may."""
        if not (version or self.config.online.baseline):
            return None
        name = "the logged baseline" if self.config.online.baseline else f"version {version}"
        return suspicion(self.baseline(version), name, self.config, self.dataset)

    def disbelief(self, candidate: Candidate, version: str | None) -> str | None:
        """Why a challenger that may have seen the traffic beats that baseline by too much."""
        entrant, times = self.entrants.get(candidate.challenger or ""), self.dataset.sample.times
        if entrant is None or entrant.predictions or (times and entrant.trained_until is not None):
            return None
        if times and times.dated and entrant.created and entrant.created < times.values.min():
            return None
        if entrant.name in self.challenger_errors:
            return None
        own, baseline = self.challenger(entrant.name).sample, self.baseline(version).sample
        return too_good(own, baseline, self.config, self.dataset)

    def contest(self, candidates: Sequence[Candidate], version: str | None) -> Contest:
        """These candidates against that baseline. Challengers come last."""
        ours = [self._trained(c) for c in candidates if not c.challenger]
        names = [c.challenger for c in candidates if c.challenger]

        def score(rows: Rows) -> list[Floats]:
            trained = score_candidates(ours, rows, self.dataset.all_classes) if ours else []
            return [*trained, *(self._predict_challenger(name, rows) for name in names)]

        return self._contest(score, version)

    def duel(self, version: str, against: str | None) -> Contest:
        """Any registered version against that baseline."""
        return self._contest(lambda rows: [self._predict(self.baseline(version), rows)], against)

    def _contest(self, score: Callable[[Rows], list[Floats]], version: str | None) -> Contest:
        def predict(rows: Rows) -> Floats:
            return np.stack([self._predict(self.baseline(version), rows), *score(rows)])

        dataset = self.dataset
        contest = Contest(self.config, dataset, predict, suspicion=self.suspicion(version))
        if self.reward.needs_gaps and isinstance(dataset, Dataset):
            step = ceil(len(dataset.history_labels) / HISTORY_ROWS)
            parts = [r[np.arange(0, len(r), step)] for r in (dataset.train, dataset.validation)]
            vetted = sum(len(r) if r.units is None else r.units.nunique() for r in parts)
            with suppress(InputError):  # a model from elsewhere need not be able to score history
                return replace(contest, history=list(map(predict, parts)), vetted=vetted)
        return contest

    def _trained(self, candidate: Candidate) -> Model:
        if candidate.run_id not in self._loaded:
            self._loaded[candidate.run_id] = load_packaged(self.store, candidate.run_id)
        return self._loaded[candidate.run_id]

    def _predict(self, model: Baseline, rows: Rows) -> Floats:
        return model.sample if rows is self.dataset.sample else model.predict(rows)

    def _predict_challenger(self, name: str, rows: Rows) -> Floats:
        try:
            return self._predict(self.challenger(name), rows)
        except PromotionError as error:
            if isinstance(error, InputError):  # the caller goes on without these rows
                raise
            self._record_failure(self.entrants[name], error)
            return self._fill_with_nan(rows)

    def _record_failure(self, entrant: Entrant, error: PromotionError) -> None:
        """Raise `error`, unless an endpoint or a mask caused it and it would stop a refresh."""
        window = self.window
        is_masked = window is not None and any(mask.until > window.after for mask in window.masks)
        if not (window and self.workshop and (entrant.endpoint or is_masked)):
            raise error
        self.challenger_errors[entrant.name] = str(error)

    def _fill_with_nan(self, rows: Rows) -> Floats:
        """Return predictions that the gate blocks."""
        return np.full_like(constant(self.config, self.dataset).predict(rows), np.nan)

    def _load(self, version: str | None) -> Baseline:
        config, dataset = self.config, self.dataset
        if columns := config.online.baseline:
            name = f"online.baseline ({', '.join(columns)})"
            return self._logged(columns, name, version and files_of(self.store, version))
        if version is None:
            return constant(config, dataset)
        scorer = scorer_of(load_version(self.store, version, scratch_folder()), config)
        return registered(scorer, f'version {version} of "{self.store.name}"', config, dataset)

    def _load_challenger(self, entrant: Entrant) -> Baseline:
        name = f"the challenger {entrant.name}"
        if entrant.predictions:
            return self._logged(entrant.predictions, name, entrant.files)
        instead = "run it at an endpoint, and name that in search.challengers"
        model = load_model(
            self.store, entrant.files, entrant.endpoint, scratch_folder(), name, instead
        )
        scorer = scorer_of(model, self.config)
        return registered(scorer, name, self.config, self.dataset, challenger=True)

    def _logged(self, columns: Sequence[str], name: str, files: str | None) -> Baseline:
        found = logged(self.config, self.dataset, columns, name)
        if not files:
            return found
        description = describe(self.store, files, scratch_folder())
        interface = Interface.described(description, self.config.task, self.dataset.classes)
        return replace(found, interface=interface)


def load_inputs(
    config: Config,
    sources: Sources,
    store: Store,
    window: Window | None = None,
    entrants: Sequence[Entrant] = (),
    parsed: ParsedRows | None = None,
) -> Inputs:
    stated = (e.trained_until for e in entrants if e.trained_until is not None)
    trained = max(stated, default=None)
    dataset: Evaluation
    workshop = None
    if sources.traffic and not sources.train:
        runs_models = not (config.online.baseline and all(e.predictions for e in entrants))
        dataset = load_traffic(config, sources.traffic, trained, with_features=runs_models)
    else:
        dataset = whole = load_dataset(config, sources, window, trained, parsed)
        workshop = Workshop.of(config, sources, whole, window) if config.search.trials else None
    reward = online_reward(config, dataset.label_range, dataset.all_classes)
    by_name = {entrant.name: entrant for entrant in entrants}
    return Inputs(config, store, dataset, reward, by_name, workshop, window)

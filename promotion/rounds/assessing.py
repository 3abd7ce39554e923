"""Gathering a round's risk review, on a sample of fixed size. Failing to changes no outcome."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from promotion.arrays import Floats
from promotion.data.dataset import Dataset
from promotion.data.rows import Rows
from promotion.data.schema import Segments
from promotion.errors import first_line
from promotion.lifecycle.assessment import Assessment, Drift, Features
from promotion.lifecycle.phases import Step
from promotion.lifecycle.state import Round
from promotion.online.gate import closest, decide
from promotion.report import measures

if TYPE_CHECKING:
    from promotion.rounds.inputs import Inputs
    from promotion.rounds.live import Look

log = logging.getLogger(__name__)

ROWS, DRIFT_ROWS = 20_000, 5_000


@dataclass
class Sampler:
    """Keeps about `ROWS` of the traffic's `total` rows as they are scored, in whole requests."""

    total: int
    rows: list[Rows] = field(default_factory=list)
    predictions: list[Floats] = field(default_factory=list)

    def add(self, rows: Rows, predictions: Floats) -> None:
        draws = np.random.default_rng(len(self.rows)).random(len(rows.starts))
        kept = (draws < ROWS / self.total)[rows.requests]
        self.rows.append(rows[kept])
        self.predictions.append(predictions[..., kept])


def on_files(step: Step, round: Round, inputs: Inputs, sampler: Sampler) -> Step:
    def assess() -> Assessment:
        data, rows, arm = inputs.dataset, Rows.join(sampler.rows), _subject(step)
        both = np.concatenate([part[[0, arm + 1]] for part in sampler.predictions], axis=-1)
        segments = data.segments_of(rows), data.segments.names
        sample = measures.Sample(both, data.truth(rows), True, *segments)
        return Assessment(
            features=_features(round, inputs, _drift(inputs, rows)),
            behaviour=measures.behaviour(round.candidates[arm].version, sample, inputs.config),
        )

    return _with(step, assess)


def at_live_start(step: Step, round: Round, inputs: Inputs) -> Step:
    return _with(step, lambda: Assessment(features=_features(round, inputs, ())))


def on_live_traffic(step: Step, round: Round, look: Look) -> Step:
    def assess() -> Assessment | None:
        latest = look.reader.latest(look.checkpoint.closed_until, ROWS)
        if latest is None or not latest.labelled.any():
            return None
        arm, labelled = _subject(step), look.config.reward != "feedback"
        predictions, truth = latest.known() if labelled else (latest.predictions, latest.truth)
        segments = None if latest.segments is None else latest.segments[:, latest.labelled]
        names = Segments(look.routing.terms.segments).names
        sample = measures.Sample(predictions[[0, arm + 1]], truth, labelled, segments, names)
        version = round.candidates[arm].version
        return Assessment(behaviour=measures.behaviour(version, sample, look.config))

    return _with(step, assess)


def _with(step: Step, assess: Callable[[], Assessment | None]) -> Step:
    try:
        return replace(step, assessment=assess())
    except Exception as error:  # noqa: BLE001 (importances come from someone else's model)
        log.warning("The report will lack its risk review: %s", first_line(error))
        return step


def _subject(step: Step) -> int:
    """The arm that was chosen, or else came closest."""
    assert step.evidence
    for arm, candidate in enumerate(step.candidates):
        if candidate.version == step.winner or candidate.verdict == "refitted":
            return arm
    return closest(*step.evidence, decide(*step.evidence).verdicts)


def _features(round: Round, inputs: Inputs, drift: tuple[Drift, ...]) -> Features:
    return Features(
        baseline=measures.shares(inputs.baseline(round.opened.baseline).importances()),
        candidates={c.version: measures.shares(inputs.importances(c)) for c in round.candidates},
        drift=drift,
    )


def _drift(inputs: Inputs, traffic: Rows) -> tuple[Drift, ...]:
    """Dates are left out, since traffic is always later."""
    if not isinstance(data := inputs.dataset, Dataset):
        return ()
    rng, time = np.random.default_rng(0), data.train.table.find(inputs.config.data.time or "")

    def some(rows: Rows, of: int) -> Rows:
        return rows[rng.random(len(rows)) < DRIFT_ROWS / of]

    whole = len(data.train) + len(data.validation)
    history = Rows.join([some(data.train, whole), some(data.validation, whole)])
    names = [name for name, kind in history.kinds.items() if kind.name != "date" and name != time]
    return measures.drift(history.features[names], some(traffic, len(traffic)).features)

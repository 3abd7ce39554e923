"""The measures of a risk review: calibration, decisions, importance and drift."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from promotion.arrays import Floats, Ints
from promotion.config import Config
from promotion.config.sections import Decision
from promotion.lifecycle.assessment import Behaviour, Calibration, Decisions, Drift
from promotion.online.rewards import Accuracy, Truth

BINS = 10
MOST_DRIFTED = 8
# A feature with less than this share of a model's importance is not stored.
NEGLIGIBLE = 0.001
# What callers are taken to act on where the config does not say.
ASSUMED = {
    "binary": Decision(threshold=0.5),
    "multiclass": Decision(top_class=True),
    "ranking": Decision(top_k=3),
}


@dataclass(frozen=True)
class Sample:
    """The baseline's and one candidate's predictions, as rewards take them, on some requests.

    It is not `labelled` where callers send rewards. `segments` is as in `Batch`.
    """

    predictions: Floats
    truth: Truth
    labelled: bool
    segments: Ints | None
    segment_names: Sequence[str]


def behaviour(version: str, sample: Sample, config: Config) -> Behaviour | None:
    if not np.isfinite(sample.predictions).all():
        return None
    decision = config.online.decision or ASSUMED.get(config.task)
    calibrated = sample.predictions if sample.labelled and config.task != "ranking" else ()
    return Behaviour(
        version=version,
        rows=sample.predictions.shape[-1],
        calibration=tuple(_calibration(own, sample.truth.labels) for own in calibrated),
        rule=_rule(decision) if decision else None,
        declared=config.online.decision is not None,
        decisions=tuple(_decisions(sample, decision)) if decision else (),
    )


def shares(importances: Mapping[str, float]) -> dict[str, float]:
    total = sum(importances.values())
    return {name: own / total for name, own in importances.items() if own > NEGLIGIBLE * total}


def drift(history: pd.DataFrame, traffic: pd.DataFrame) -> tuple[Drift, ...]:
    """The total variation of each column, over its categories or the tenths of its history."""
    binned = {str(name): _binned(history[name], traffic[name]) for name in history}
    moved = {name: _variation(*both) for name, both in binned.items()}
    most = sorted(moved, key=moved.__getitem__, reverse=True)[:MOST_DRIFTED]
    typical = {name: _typical(history[name], traffic[name]) for name in most}
    return tuple(
        Drift(column=name, share=moved[name], history=before, traffic=now)
        for name, (before, now) in typical.items()
    )


def _calibration(predictions: Floats, labels: Floats) -> Calibration:
    """Of the positive class; among many, of the top class; and for a regressor, of the label."""
    if predictions.ndim == 2:
        many = len(predictions) > 2
        labels = (labels == (predictions.argmax(axis=0) if many else 1)).astype(float)
        predictions = predictions.max(axis=0) if many else predictions[1]
    tenth = np.searchsorted(_deciles(predictions), predictions)
    rows = pd.DataFrame({"predicted": predictions, "observed": labels})
    predicted, observed = rows.groupby(tenth).mean().to_numpy().T
    return Calibration(predicted=tuple(predicted), observed=tuple(observed))


def _rule(decision: Decision) -> str:
    if decision.top_k:
        return f"an item is shown if it is among the top {decision.top_k} of its query"
    if decision.threshold is None:
        return "a row gets its likeliest class"
    return f"a row is flagged at a prediction of {decision.threshold:g} or more"


def _decisions(sample: Sample, decision: Decision) -> Iterator[Decisions]:
    truth, names = sample.truth, ("", *sample.segment_names)
    requests = np.arange(len(truth.starts)).repeat(
        np.diff(truth.starts, append=sample.predictions.shape[-1])
    )
    right: Any = truth.labels
    chosen: Any
    if decision.top_k:
        # Ties fall at random, and alike for both models.
        luck = np.random.default_rng(0).random(len(requests))
        ranks = [np.lexsort((luck, -own, requests)).argsort() for own in sample.predictions]
        chosen, right = ranks - truth.starts[requests] < decision.top_k, right > 0
    else:
        chosen = Accuracy(decision.threshold).answers(sample.predictions, truth)
        if sample.predictions.ndim == 2:
            right = right >= (decision.threshold or 0.0)
    classes = sample.predictions.shape[1] if decision.top_class else 2
    by_column = () if sample.segments is None else sample.segments[:, requests] + 1
    for groups in (np.zeros_like(requests), *by_column):
        rows, flips = np.bincount(groups), np.bincount(groups, chosen[0] != chosen[1])
        scores = np.full((2, 2, len(rows)), np.nan)
        if sample.labelled:
            scores = np.array([_scores(right, own, groups, classes) for own in chosen])
        for group in np.flatnonzero(rows):
            p0, r0, p1, r1 = (None if np.isnan(s) else s for s in scores[..., group].ravel())
            yield Decisions(
                segment=names[group],
                rows=int(rows[group]),
                flips=int(flips[group]),
                precision=(p0, p1),
                recall=(r0, r1),
            )


def _scores(right: Floats, chosen: Floats, groups: Ints, classes: int) -> Floats:
    """Precision and recall in each group: of the positive class, or the mean over many classes."""
    count = partial(np.bincount, minlength=(groups.max() + 1) * classes)
    true, given = (groups * classes + each.astype(int) for each in (right, chosen))
    found = np.ma.divide(count(true[true == given]), [count(given), count(true)])
    scores = found.reshape(2, -1, classes)
    return np.asarray((scores[..., 1] if classes == 2 else scores.mean(axis=-1)).filled(np.nan))


def _deciles(values: Floats) -> Floats:
    known = values[np.isfinite(values)]
    return np.quantile(known, np.linspace(0, 1, BINS + 1)[1:-1]) if len(known) else known


def _tenths(values: Floats, of: Floats) -> Ints:
    edges = _deciles(of)
    # A value that many rows share, such as 0, gets a bin of its own.
    return np.searchsorted(edges, values) + np.searchsorted(edges, values, "right")


def _binned(history: pd.Series, traffic: pd.Series) -> tuple[Ints, Ints]:
    """Each row's bin, where 0 is for the empty ones."""
    if history.dtype.kind == "f":
        before, now = history.to_numpy(), traffic.to_numpy()
        first, second = (np.where(np.isnan(v), 0, _tenths(v, before) + 1) for v in (before, now))
        return first, second
    both = pd.concat([history.astype("str"), traffic.astype("str")])
    # Rare categories share a bin, since two samples of the same rows would differ in them.
    common = both.value_counts().index[: 2 * BINS]
    bins = np.where(both.isna(), 0, common.get_indexer(pd.Index(both)) + 2)
    return bins[: len(history)], bins[len(history) :]


def _variation(before: Ints, now: Ints) -> float:
    size = max(before.max(), now.max()) + 1
    first, second = (np.bincount(bins, minlength=size) / len(bins) for bins in (before, now))
    return float(np.abs(first - second).sum() / 2)


def _typical(history: pd.Series, traffic: pd.Series) -> tuple[str, str]:
    """A few words on a column in each of the two, about whatever has changed most."""
    empty = history.isna().mean(), traffic.isna().mean()
    if abs(empty[0] - empty[1]) > 0.1 or max(empty) == 1:
        return f"{empty[0]:.0%} empty", f"{empty[1]:.0%} empty"
    if history.dtype.kind == "f":
        before, now = (column.quantile([0.1, 0.9]).to_numpy() for column in (history, traffic))
        return "mostly {:.4g} to {:.4g}".format(*before), "mostly {:.4g} to {:.4g}".format(*now)
    were, are = (column.astype("str").value_counts(normalize=True) for column in (history, traffic))
    value = are.sub(were, fill_value=0).abs().idxmax()
    shown = str(value)[:40]
    return f'"{shown}" in {were.get(value, 0):.0%}', f'"{shown}" in {are.get(value, 0):.0%}'

"""What a prediction earns once its label is known. Higher is better, so losses are negated.

Predictions have shape (models, rows), or (models, classes, rows) for classifiers. Model 0 is
the baseline. Results have one column per request: a row, or a whole query in ranking.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from promotion.arrays import Floats, Ints
from promotion.online.bounds import Tally
from promotion.online.ndcg import exposure, ndcg

# Keeps the logarithm finite. It is far below anything a 32-bit model can tell from certainty.
SMALLEST_PROBABILITY = 1e-15

# The share of labels at each end that does not count towards their usual range.
EXTREMES = 0.005

Range = tuple[Floats | float, Floats | float]


@dataclass(frozen=True)
class Truth:
    """Labels (class numbers, for classifiers) and, in ranking, the first row of each query."""

    labels: Floats
    starts: Ints


@dataclass(frozen=True)
class Gaps:
    """The largest gap between each arm's prediction and the baseline's.

    They were measured on traffic, and on `vetted` requests or units of history.
    """

    largest: tuple[float, ...]
    vetted: int = 0

    @classmethod
    def of(cls, predictions: Sequence[Floats], vetted: int) -> Gaps:
        each = np.hstack([np.abs(part[1:] - part[0]) for part in predictions])
        return cls(tuple(each.max(axis=1, where=np.isfinite(each), initial=0.0).tolist()), vetted)


class Reward(ABC):
    """A reward, with what can be said of it before the label arrives."""

    needs_gaps: ClassVar[bool] = False

    @property
    def scale(self) -> float:
        """The worst case that the bounds always allow for, even before they have seen it."""
        return 1.0

    def paired_tally(self, arms: int) -> Tally:
        """An empty tally of differences from the baseline on the same labels."""
        return Tally.empty(arms, self.scale)

    def knowing(self, gaps: Gaps | None) -> Reward:
        """This reward, with whatever the `gaps` tell of its worst case."""
        return self

    @abstractmethod
    def earned(self, predictions: Floats, truth: Truth) -> Floats:
        """Each model's reward on each request."""

    def limits(self, predictions: Floats) -> Range:
        """The least and the most that each model could earn."""
        return 0.0, 1.0

    def spread(self, predictions: Floats) -> Range:
        """The least and the most that each arm could earn over the baseline."""
        return -self.scale, self.scale

    def answers(self, predictions: Floats, truth: Truth) -> Floats:
        """A number per model and request. Models with equal numbers earn equal rewards."""
        if predictions.ndim == 3:
            return np.asarray(_salt(predictions.shape[1]) @ predictions)
        return _per_request(predictions, truth.starts)


class LogLoss(Reward):
    """The log of the probability that was given to the true class."""

    def earned(self, predictions: Floats, truth: Truth) -> Floats:
        return _log(_of_true_class(predictions, truth))

    def limits(self, predictions: Floats) -> Range:
        return _log(predictions.min(axis=1)), _log(predictions.max(axis=1))

    def spread(self, predictions: Floats) -> Range:
        logs = _log(predictions)
        gaps = logs[1:] - logs[0]
        return gaps.min(axis=1), gaps.max(axis=1)


class Brier(Reward):
    """Half the squared distance to the true class, which for two classes is (p − y)²."""

    def earned(self, predictions: Floats, truth: Truth) -> Floats:
        squares = np.square(predictions, dtype=np.float64).sum(axis=1)
        return np.asarray(_of_true_class(predictions, truth) - (squares + 1) / 2)

    def limits(self, predictions: Floats) -> Range:
        return -1.0, 0.0


@dataclass(frozen=True)
class Accuracy(Reward):
    """Whether the top class is right; or with a `threshold`, the flag raised at or above it."""

    threshold: float | None = None

    def earned(self, predictions: Floats, truth: Truth) -> Floats:
        chosen = self.answers(predictions, truth)
        return np.where(np.isnan(chosen), np.nan, chosen == truth.labels)

    def answers(self, predictions: Floats, truth: Truth) -> Floats:
        scores = predictions if predictions.ndim == 3 else predictions[:, None]
        chosen = (
            scores.argmax(axis=1) if self.threshold is None else scores[:, -1] >= self.threshold
        )
        return np.where(np.isfinite(scores).all(axis=1), chosen, np.nan)


@dataclass(frozen=True)
class LinearError(Reward):
    """Absolute error, or pinball error when `under` and `over` are q and 1 − q.

    `lowest` and `highest` are the labels' usual range. A model that is usually a little better
    may rarely be wrong by all of it, so without `gaps` that range is the scale. But on one label,
    two errors differ by no more than the two predictions do. So with `gaps`, the largest of them
    is the scale, and the rest of the range is a disaster too rare to have been seen.
    """

    lowest: float
    highest: float
    under: float = 1.0
    over: float = 1.0
    gaps: Gaps | None = None
    needs_gaps = True

    @property
    def scale(self) -> float:
        return max(self.under, self.over) * (self.highest - self.lowest) or 1.0

    def paired_tally(self, arms: int) -> Tally:
        if self.gaps is None:
            return super().paired_tally(arms)
        return Tally.empty(arms, self._reach, (self.scale - self._reach).clip(0), self.gaps.vetted)

    def knowing(self, gaps: Gaps | None) -> Reward:
        return replace(self, gaps=gaps)

    def earned(self, predictions: Floats, truth: Truth) -> Floats:
        return -self._loss(truth.labels - predictions)

    def limits(self, predictions: Floats) -> Range:
        ends = self._loss(self.lowest - predictions), self._loss(self.highest - predictions)
        return -np.maximum(np.maximum(*ends), self.scale), 0.0

    def spread(self, predictions: Floats) -> Range:
        gap = max(self.under, self.over) * np.abs(predictions[1:] - predictions[0])
        reach = np.maximum(gap, self._reach[:, None])
        return -reach, reach

    @property
    def _reach(self) -> Floats:
        if self.gaps is None:
            return np.array([self.scale])
        # The floor leaves bets that are small enough for a gap as wide as the range.
        seen = max(self.under, self.over) * np.array(self.gaps.largest)
        return np.asarray(np.maximum(seen, self.scale / 1000))

    def _loss(self, error: Floats) -> Floats:
        return np.asarray(np.maximum(self.under * error, -self.over * error))


@dataclass(frozen=True)
class SquaredError(Reward):
    """Squared error, given the declared `largest` that the baseline makes on one row."""

    largest: float

    @property
    def scale(self) -> float:
        return self.largest

    def earned(self, predictions: Floats, truth: Truth) -> Floats:
        return np.asarray(-np.square(truth.labels - predictions))

    def limits(self, predictions: Floats) -> Range:
        return -np.square(np.sqrt(self.largest) + np.abs(predictions - predictions[0])), 0.0

    def spread(self, predictions: Floats) -> Range:
        gap = np.abs(predictions[1:] - predictions[0])
        return -gap * (gap + 2 * np.sqrt(self.largest)), self.largest


@dataclass(frozen=True)
class Ndcg(Reward):
    """A query's discounted gain over its top results, as a share of the best possible."""

    k: int

    def earned(self, predictions: Floats, truth: Truth) -> Floats:
        return ndcg(predictions, truth.labels, truth.starts, self.k)

    def answers(self, predictions: Floats, truth: Truth) -> Floats:
        shown = np.array([exposure(scores, truth.starts, self.k) for scores in predictions])
        return _per_request(shown, truth.starts)


@dataclass(frozen=True)
class Feedback(Reward):
    """A reward that callers send for what was served, such as a click. It is the truth's label.

    `decision` tells which part of a response they act on; without it, that is all of it.
    """

    lowest: float
    highest: float
    decision: Reward | None = None

    @property
    def scale(self) -> float:
        return self.highest - self.lowest

    def earned(self, predictions: Floats, truth: Truth) -> Floats:
        return np.broadcast_to(truth.labels, (len(predictions), len(truth.labels)))

    def limits(self, predictions: Floats) -> Range:
        return self.lowest, self.highest

    def answers(self, predictions: Floats, truth: Truth) -> Floats:
        if self.decision:
            return self.decision.answers(predictions, truth)
        return super().answers(predictions, truth)


@dataclass(frozen=True)
class Clicks(Feedback):
    """Clicks on a ranker's items, as a label for each row. `clicks.py` makes evidence of them."""

    def earned(self, predictions: Floats, truth: Truth) -> Floats:
        any_click = np.maximum.reduceat(truth.labels, truth.starts)
        return np.broadcast_to(any_click, (len(predictions), len(any_click)))


def usual_range(labels: Floats) -> tuple[float, float]:
    """The labels' range without its extremes, unless they are all that varies."""
    low = np.quantile(labels, EXTREMES, method="higher")
    high = np.quantile(labels, 1 - EXTREMES, method="lower")
    return (float(low), float(high)) if low < high else (float(labels.min()), float(labels.max()))


def _per_request(values: Floats, starts: Ints) -> Floats:
    if len(starts) == values.shape[1]:
        return values
    return np.add.reduceat(values * _salt(values.shape[1]), starts, axis=1)


def _log(probabilities: Floats) -> Floats:
    floored: Floats = np.maximum(probabilities, SMALLEST_PROBABILITY, dtype=np.float64)
    return np.log(floored, out=floored)


def _of_true_class(predictions: Floats, truth: Truth) -> Floats:
    return np.take_along_axis(predictions, truth.labels.astype(np.intp)[None, None], axis=1)[:, 0]


def _salt(size: int) -> Floats:
    """Random weights, under which different vectors have different weighted sums."""
    return np.random.default_rng(0).uniform(1, 2, size)

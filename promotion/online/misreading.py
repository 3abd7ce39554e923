"""Signs that a baseline's output does not mean what we take it to mean.

Any candidate beats a model whose classes are read in the wrong order, however good that model is.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from promotion.arrays import Floats, Ints, ratio, sums_by
from promotion.errors import quoted
from promotion.online.rewards import Accuracy, LinearError, Ndcg, Reward, Truth

# A baseline is far worse than the constant predictor at this many times its loss.
FAR_WORSE = 2.0
# Another reading must be better by this many standard errors.
SIGNIFICANT = 3.0
# Another class order must raise the correlation of outputs with classes by this much.
CLEARER = 0.1


@dataclass(frozen=True)
class Sample:
    """The baseline's predictions on labelled requests, and any weight for each request."""

    reward: Reward
    predictions: Floats
    truth: Truth
    weights: Floats | None = None

    def losses(self, predictions: Floats) -> Floats:
        perfect = isinstance(self.reward, Accuracy | Ndcg)
        return np.asarray(perfect - self.reward.earned(predictions[None], self.truth)[0])

    def loss(self, predictions: Floats) -> float:
        return float(np.average(self.losses(predictions), weights=self.weights))

    def prefers(self, reading: Floats) -> bool:
        gains = self.losses(self.predictions) - self.losses(reading)
        gains = gains if self.weights is None else gains * self.weights
        return bool(gains.mean() > SIGNIFICANT * gains.std() / np.sqrt(len(gains)))


def best_constant(reward: Reward, labels: Floats, weights: Floats | None, classes: int) -> Floats:
    """The one prediction that suits these labels best. For ranking, any is a random order."""
    if classes:
        shares = np.bincount(labels.astype(int), weights, classes)
        return np.asarray(shares / shares.sum())
    if isinstance(reward, LinearError):
        level = reward.under / (reward.under + reward.over)
        method = "linear" if weights is None else "inverted_cdf"
        return np.asarray(np.quantile(labels, level, method=method, weights=weights))  # type: ignore[call-overload]
    return np.asarray(0.0 if isinstance(reward, Ndcg) else np.average(labels, weights=weights))


def misreading(
    sample: Sample, constant: Floats, classes: Sequence[str], far: float = FAR_WORSE
) -> str | None:
    """What is suspect about the baseline, worded to follow its name."""
    given, labels = sample.predictions, sample.truth.labels
    weightless = sample.weights is not None and not sample.weights.any()
    if not len(labels) or labels.min() == labels.max() or weightless:
        return None
    own, flat = sample.loss(given), sample.loss(np.multiply.outer(constant, np.ones(len(labels))))
    losses = f"its loss is {own:.3g}, and the constant predictor's {flat:.3g}"
    order = _clearer_order(given, labels) if classes else None
    if order is not None and sample.prefers(given[order]):
        how = "it seems to give the other class's probability"
        if len(classes) > 2:
            how = f"its outputs seem to be for {quoted([classes[c] for c in np.argsort(order)])}"
        better = sample.loss(given[order])
        return f"does better under another class order: {how} (loss {better:.3g}, not {own:.3g})"
    if not classes and sample.prefers(-given) and sample.loss(-given) < flat:
        return f"does better with its sign reversed: {losses}"
    if own > far * flat > 0:
        return f"is far worse than a constant: {losses}"
    if not classes and own > 1.1 * flat and not isinstance(sample.reward, Ndcg):
        ranks = np.argsort(np.argsort([given, labels], axis=1), axis=1)
        if 0 < given.std() < labels.std() / 5 and np.corrcoef(ranks).min() > 0.5:
            return f"follows the label, but seems to be on another scale, such as a log: {losses}"
    return None


def _clearer_order(predictions: Floats, labels: Floats) -> Ints | None:
    """The output that goes best with each class, if that is clearly not the order given."""
    count, rows = predictions.shape
    centred = predictions - predictions[:, :1]  # so that a constant leaves no rounding
    centred = centred - centred.mean(axis=1, keepdims=True)
    together = sums_by(labels.astype(int), centred, count).T
    sizes = np.bincount(labels.astype(int), minlength=count)
    spreads = np.outer(sizes * (1 - sizes / rows), np.square(centred).sum(axis=1))
    correlation = ratio(together, np.sqrt(spreads))  # (classes, outputs)
    if (correlation.max(axis=1) - correlation.diagonal()).max() <= CLEARER:
        return None
    from scipy.optimize import linear_sum_assignment  # slow to import

    classes, order = linear_sum_assignment(correlation, maximize=True)
    gains = (correlation[classes, order] - correlation.diagonal())[order != classes]
    return np.asarray(order) if len(gains) and gains.mean() > CLEARER else None

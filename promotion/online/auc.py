"""Whether a classifier orders cases worse than the baseline, whatever its calibration."""

import numpy as np
from scipy.special import ndtri

from promotion.arrays import Floats, Mask


def auc_upper_bounds(
    predictions: Floats, labels: Floats, alpha: float, weights: Floats | None = None
) -> Floats:
    """An upper bound on each arm's AUC minus the baseline's, by DeLong's paired method.

    `predictions` has shape (models, classes, rows). With more than two classes, AUC is the mean
    over classes of one against the rest. The bound is infinite where no class has two rows on
    each side.
    """
    models, classes, rows = predictions.shape
    weights = np.ones(rows) if weights is None else weights
    judged = [
        number
        for number in ([1] if classes == 2 else range(classes))
        if min(np.count_nonzero(weights[side]) for side in (labels == number, labels != number)) > 1
    ]
    if not judged:
        return np.full(models - 1, np.inf)

    def measure(model: Floats) -> tuple[float, Floats]:
        areas, influences = zip(
            *(_auc(model[c], labels == c, weights) for c in judged), strict=True
        )
        return float(np.mean(areas)), np.mean(influences, axis=0)

    baseline, baseline_influence = measure(predictions[0])
    return np.array(
        [
            area - baseline - ndtri(alpha) * np.linalg.norm(influence - baseline_influence)
            for area, influence in map(measure, predictions[1:])
        ]
    )


def _auc(scores: Floats, positive: Mask, weights: Floats) -> tuple[float, Floats]:
    """AUC, and each row's share of its sampling error."""
    _, level = np.unique(scores, return_inverse=True)
    positives, negatives = (np.bincount(level, weights * side) for side in (positive, ~positive))
    beats = (negatives.cumsum() - negatives / 2) / negatives.sum()
    beaten = 1 - (positives.cumsum() - positives / 2) / positives.sum()
    area = float(beats @ positives / positives.sum())
    return area, weights * np.where(
        positive,
        (beats[level] - area) / positives.sum(),
        (beaten[level] - area) / negatives.sum(),
    )

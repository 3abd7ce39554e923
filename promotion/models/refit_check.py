"""Comparing a refit, which no round has tested, with its tested parent before it ships."""

import numpy as np
import pandas as pd

from promotion.arrays import Floats
from promotion.models import packaged
from promotion.models.unseen_categories import MIN_ID_CARDINALITY

MAX_ROW_COUNT = 2000
# On later rows, the refit may differ from its parent by this many times as much as on the rows that
# it has learned, plus a share of the parent's own error.
MAX_DIVERGENCE_RATIO = 3.0
PARENT_ERROR_SHARE = 0.5
# On the rows that only it has learned, its error may be this many times its parent's.
MAX_ERROR_RATIO = 1.25
UNSEEN_VALUE = "\0unseen"


def check_refit(
    refit: packaged.Model,
    parent: packaged.Model,
    features: pd.DataFrame,
    labels: Floats,
    time_column: str,
    period: float,
) -> str | None:
    """Describe how the refit diverges from its parent, if more than one period of data explains.

    Args:
        features: The rows that only the refit has learned, in time order.
        labels: Their numbers or class indices.
        period: How long those rows last, in the units of the feature `time_column`.
    """
    # The newest half of the rows, which the next period resembles most.
    indices = np.arange(len(labels) // 2, len(labels), len(labels) // (2 * MAX_ROW_COUNT) + 1)
    features = features.iloc[indices]

    def predict_both(frame: pd.DataFrame) -> list[Floats]:
        return [model.score(model.encoder.pack(frame)) for model in (refit, parent)]

    refit_scores, parent_scores = predict_both(features)
    parent_error = _compute_error(parent, parent_scores, labels[indices])
    refit_error = _compute_error(refit, refit_scores, labels[indices])
    if refit.task != "ranking" and refit_error > MAX_ERROR_RATIO * parent_error + 1e-6:
        return f"its mean error on the new rows is {refit_error:.3g}, against {parent_error:.3g}"
    explained = np.abs(refit_scores - parent_scores).mean()
    later = features.copy()
    later[time_column] += period
    scenarios = {"one period later": later}
    for index, category_count in refit.encoder.unseen_codes.items():
        if category_count >= MIN_ID_CARDINALITY:
            name = refit.encoder.names[index]
            scenario = f'one period later, with an unseen value of "{name}"'
            scenarios[scenario] = later.copy()
            scenarios[scenario][name] = UNSEEN_VALUE
    for scenario, frame in scenarios.items():
        divergence = np.abs(np.subtract(*predict_both(frame))).mean()
        if not divergence <= MAX_DIVERGENCE_RATIO * explained + PARENT_ERROR_SHARE * parent_error:
            return (
                f"on the newest rows {scenario}, their predictions differ by {divergence:.3g} on "
                f"average, against {explained:.3g} on those rows as they are"
            )
    return None


def _compute_error(model: packaged.Model, scores: Floats, labels: Floats) -> float:
    """Return the mean absolute error. A ranker's scores have no scale, so theirs is the spread."""
    if model.task == "ranking":
        return float(np.abs(scores - scores.mean()).mean())
    targets = np.eye(scores.shape[1])[labels.astype(int)] if scores.ndim == 2 else labels
    return float(np.abs(scores - targets).mean())

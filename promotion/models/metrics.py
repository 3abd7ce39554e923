"""Offline measures of a trial: the one that the search follows, and those that constrain it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from promotion.arrays import Floats
from promotion.config import Config
from promotion.online import rewards
from promotion.online.rewards import Reward, Truth

# Of predictions as rewards take them, the truth, and a weight for each request.
Measure = Callable[[Floats, Truth, Floats | None], float]


@dataclass(frozen=True)
class Metric:
    """An offline measure, and XGBoost's nearest one, by which training stops early."""

    measure: Measure
    stop_on: str


def metric(name: str, config: Config) -> Metric:
    many, quantile = config.task == "multiclass", config.online.quantile or 0.5
    if name.startswith("ndcg@"):
        # The minus scores a query with nothing relevant 0, as the reward does.
        return Metric(partial(_mean, rewards.Ndcg(int(name.removeprefix("ndcg@"))), 1), f"{name}-")
    squared = partial(_mean, rewards.SquaredError(1), -1)
    return {
        "log_loss": Metric(
            partial(_mean, rewards.LogLoss(), -1), "mlogloss" if many else "logloss"
        ),
        "auc": Metric(partial(_by_class, "roc_auc_score"), "mlogloss" if many else "auc"),
        "average_precision": Metric(
            partial(_by_class, "average_precision_score"), "mlogloss" if many else "aucpr"
        ),
        "mae": Metric(partial(_mean, rewards.LinearError(0, 1), -1), "mae"),
        "rmse": Metric(lambda *given: float(np.sqrt(squared(*given))), "rmse"),
        "pinball": Metric(
            partial(_mean, rewards.LinearError(0, 1, quantile, 1 - quantile), -1), "quantile"
        ),
    }[name]


def _mean(
    reward: Reward, sign: int, predictions: Floats, truth: Truth, weights: Floats | None
) -> float:
    return sign * float(np.average(reward.earned(predictions[None], truth)[0], weights=weights))


def _by_class(name: str, predictions: Floats, truth: Truth, weights: Floats | None) -> float:
    """A score of scikit-learn's: of the positive class, or the mean of each against the rest."""
    import sklearn.metrics  # slow to import, and the default metrics do without it

    score = getattr(sklearn.metrics, name)
    classes = [1] if len(predictions) == 2 else range(len(predictions))
    judged = [c for c in classes if 0 < (truth.labels == c).sum() < len(truth.labels)]
    if not judged:
        raise ValueError("validation has only one class")
    return float(
        np.mean([score(truth.labels == c, predictions[c], sample_weight=weights) for c in judged])
    )

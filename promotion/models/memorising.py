"""Telling a challenger that has seen the traffic from one that is merely good.

A quick model is cross-validated on the traffic itself. An honest challenger may beat it and
production a little. One that beats both by far has more likely learned the answers.
"""

from dataclasses import asdict

import numpy as np
import xgboost as xgb

from promotion.arrays import Floats
from promotion.config import Config
from promotion.data.dataset import Evaluation
from promotion.data.rows import Rows
from promotion.data.schema import learn_schema
from promotion.models.packaged import Encoder
from promotion.models.tasks import by_class, mean_loss, objective, plain_reward

# The share of the loss that a challenger can believably take off the better of the two.
BELIEVABLE = {"regression": 0.25, "ranking": 0.25, "binary": 0.1, "multiclass": 0.15}
ROWS, FOLDS, TREES = 12_000, 3, 60
PROBE = {"eta": 0.15, "max_depth": 4, "min_child_weight": 5, "max_bin": 64}


def too_good(challenger: Floats, baseline: Floats, config: Config, data: Evaluation) -> str | None:
    """Say why these predictions for the data's sample are too good to believe, if they are."""
    chosen = data.sample.requests % (len(data.sample) // ROWS + 1) == 0
    rows, floor = data.sample[chosen], 1 - BELIEVABLE[config.task]

    def loss(predictions: Floats) -> float:
        reward = plain_reward(config, data.label_range)
        return mean_loss(reward, predictions, data.truth(rows), data.traffic.weights(rows))

    own = loss(challenger[..., chosen])
    if own >= floor * loss(baseline[..., chosen]) or len(rows.starts) < FOLDS:
        return None
    if own >= floor * (honest := loss(_cross_validated(rows, config, data))):
        return None
    return (
        f"it may have been trained on this traffic: its loss is {own:.3g}, where a model that is "
        f"cross-validated on the same rows has {honest:.3g}. If it was not, state its trained_until"
    )


def _cross_validated(rows: Rows, config: Config, data: Evaluation) -> Floats:
    encoder = Encoder(asdict(learn_schema([rows.features], rows.kinds)))
    matrix, labels, folds = encoder.pack(rows.features), data.labels(rows), rows.requests % FOLDS
    settings, scores = objective(config, data.all_classes) | PROBE, []
    for fold in range(FOLDS):
        known = folds != fold
        queries = None if rows.queries is None else rows.requests[known]
        train = xgb.DMatrix(
            matrix[known], labels[known], qid=queries, feature_types=encoder.feature_types
        )
        scores.append(xgb.train(settings, train, TREES).inplace_predict(matrix[~known]))
    places = np.argsort(np.argsort(folds, kind="stable"))
    return by_class(np.concatenate(scores)[places].astype(float), data.all_classes)

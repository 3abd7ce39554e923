"""Merging models into one booster, so that a blend is served as any other model is."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xgboost as xgb
from scipy.special import expit, logit, softmax

from promotion.arrays import Floats
from promotion.errors import PromotionError, first_line
from promotion.models import packaged

# The most models in a blend, and the fewest candidates of which a round makes one a blend.
MEMBERS, FEWEST_CANDIDATES = 3, 4
VERIFICATION_ROW_COUNT = 500
# Relative to the largest prediction. XGBoost adds leaves in single precision.
VERIFICATION_TOLERANCE = 1e-3


class BlendError(PromotionError):
    """The members cannot be merged into a booster that predicts their average."""


def merge(contents: Sequence[bytes], features: pd.DataFrame) -> bytes:
    """Merge models that share a schema, and verify the result on a sample of `features`.

    Raises BlendError unless the merged model predicts the average of its members.
    """
    if len(contents) == 1:
        return contents[0]
    models = [packaged.load(content) for content in contents]
    matrix = models[0].encoder.pack(features[:: len(features) // VERIFICATION_ROW_COUNT + 1])
    expected = average([model.score(matrix) for model in models], models[0].task)
    try:
        content = _merge_boosters(models)
        difference = np.abs(packaged.load(content).score(matrix) - expected).max()
    except (ValueError, LookupError) as error:
        raise BlendError(f"its members cannot be merged: {first_line(error)}") from None
    if not difference <= VERIFICATION_TOLERANCE * np.abs(expected).max():
        raise BlendError(f"it differs from the average of its members by up to {difference:.3g}")
    return content


def _merge_boosters(models: Sequence[packaged.Model]) -> bytes:
    """Concatenate the members' trees.

    Classifiers and rankers average their margins, so each leaf is divided among them. Regressors
    may predict the label on different scales, so each becomes an output of its own.
    """
    saved = [_dump_without_description(model.booster) for model in models]
    forests = [each["learner"]["gradient_booster"]["model"] for each in saved]
    learner, bases = saved[0]["learner"], [_base_margin(model.booster) for model in models]
    if models[0].task == "regression":
        for output, forest in enumerate(forests):
            forest["tree_info"] = [output] * len(forest["trees"])
        base_score = json.dumps([float(base[0]) for base in bases])
        learner["learner_model_param"] |= {"num_target": str(len(models)), "base_score": base_score}
    else:
        for forest, base in zip(forests, bases, strict=True):
            _rescale(forest, 1 / len(models), base - bases[0])
    trees, groups, rounds = list[Any](), [], [0]
    for forest in forests:
        rounds += [len(trees) + end for end in forest["iteration_indptr"][1:]]
        trees += forest["trees"]
        groups += forest["tree_info"]
    trees = [tree | {"id": number} for number, tree in enumerate(trees)]
    forests[0] |= {"trees": trees, "tree_info": groups, "iteration_indptr": rounds}
    forests[0]["gbtree_model_param"]["num_trees"] = str(len(trees))
    learner["attributes"] = {}
    merged = xgb.Booster(model_file=bytearray(json.dumps(saved[0]), "utf-8"))
    description = json.loads(str(models[0].booster.attr(packaged.ATTRIBUTE)))
    description["recipe"] = [member for model in models for member in model.recipe]
    merged.set_attr(**{packaged.ATTRIBUTE: json.dumps(description)})
    return bytes(merged.save_raw("ubj"))


def _dump_without_description(booster: xgb.Booster) -> Any:
    """XGBoost's JSON does not preserve the escapes of an attribute, such as a control character."""
    copy = booster.copy()
    copy.set_attr(**{packaged.ATTRIBUTE: None})
    return json.loads(copy.save_raw("json"))


def average(scores: Sequence[Floats], task: str) -> Floats:
    """What the merged model gives, from its members' own scores."""
    if task == "binary":
        return np.asarray(expit(logit(np.clip(scores, 1e-12, 1 - 1e-12)).mean(axis=0)))
    if task == "multiclass":
        return np.asarray(softmax(np.log(np.clip(scores, 1e-30, 1)).mean(axis=0), axis=1))
    return np.asarray(np.mean(scores, axis=0))


def _base_margin(booster: xgb.Booster) -> Floats:
    """What a booster adds to its leaves, for each output, whatever its link function."""
    row = np.full((1, booster.num_features()), np.nan)
    margin = booster.inplace_predict(row, predict_type="margin")
    leaves = booster.inplace_predict(row, predict_type="margin", base_margin=0 * margin)
    return np.ravel(margin.astype(float) - leaves)


def _rescale(forest: dict[str, Any], factor: float, offsets: Floats) -> None:
    """Multiply every leaf by `factor`, having added each output's offset to its first tree."""
    pending = dict(enumerate(offsets))
    for tree, output in zip(forest["trees"], forest["tree_info"], strict=True):
        values, leaf = np.array(tree["split_conditions"], float), np.less(tree["left_children"], 0)
        values[leaf] = (values[leaf] + pending.pop(output, 0.0)) * factor
        tree["split_conditions"] = values.tolist()

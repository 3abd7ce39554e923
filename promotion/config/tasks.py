"""The kinds of task, and the rewards and metrics that suit each."""

import re
from typing import Literal

from promotion.errors import did_you_mean

Task = Literal["binary", "multiclass", "regression", "ranking"]

# The first of each is the default.
REWARDS: dict[Task, tuple[str, ...]] = {
    "binary": ("log_loss", "brier", "accuracy"),
    "multiclass": ("log_loss", "brier", "accuracy"),
    "regression": ("absolute_error", "squared_error", "pinball"),
    "ranking": ("ndcg@10",),
}
METRICS: dict[Task, tuple[str, ...]] = {
    "binary": ("log_loss", "auc", "average_precision"),
    "multiclass": ("log_loss", "auc", "average_precision"),
    "regression": ("mae", "rmse", "pinball"),
    "ranking": ("ndcg@10",),
}
SIZES = ("trees", "size_mb")


def direction(metric: str) -> int:
    """Return 1 for a metric where higher is better, and −1 where lower is."""
    return 1 if metric.startswith(("auc", "average_precision", "ndcg")) else -1


def is_loss(reward: str) -> bool:
    """Whether people quote this reward negated, so that lower is better."""
    return reward in (*REWARDS["regression"], "log_loss", "brier")


def shown_as(metric: str) -> str:
    """An offline metric under the name of the reward that measures the same thing."""
    return "absolute_error" if metric == "mae" else metric


def require_known(key: str, name: str, known: tuple[str, ...], task: str) -> None:
    if re.sub(r"@[1-9]\d{0,3}$", "@10", name) not in known:
        hint = did_you_mean(name, known)
        raise ValueError(f'{key} "{name}" does not suit {task}{hint}; use {" or ".join(known)}')

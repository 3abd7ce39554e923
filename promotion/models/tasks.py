"""What a task and its reward imply: the training objective, the offline metric, the space."""

import numpy as np

from promotion.arrays import Floats
from promotion.config import REWARDS, Config, Dimension, Range, Value
from promotion.data.labels import Classes
from promotion.models.own_reward import load_reward
from promotion.online import rewards
from promotion.online.rewards import Reward, Truth

TREES: dict[str, Dimension] = {
    "eta": Range(low=0.03, high=0.4, log=True),
    "max_depth": Range(low=2, high=10, integer=True),
    "min_child_weight": Range(low=0.5, high=100, log=True),
    "subsample": Range(low=0.5, high=1),
    "colsample_bytree": Range(low=0.4, high=1),
    "lambda": Range(low=0, high=100, log=True),
    "alpha": Range(low=0, high=10, log=True),
    "num_boost_round": 500,
    "early_stopping_rounds": 20,
}
# A query's gradients are normalised, so a leaf of a ranker holds far less weight.
RANKING = TREES | {
    "min_child_weight": Range(low=0.05, high=20, log=True),
    "alpha": Range(low=0, high=2, log=True),
}
# Drift makes early stopping erratic, so rolling rounds fix the trees. `eta` sets how far they go.
ROLLING: dict[str, Dimension] = {
    "eta": Range(low=0.01, high=0.15, log=True),
    "max_depth": Range(low=3, high=9, integer=True),
    "alpha": 0,
    "num_boost_round": 300,
    "early_stopping_rounds": 0,
}
# XGBoost's other names for the same parameters.
SYNONYMS = {
    "learning_rate": "eta",
    "reg_lambda": "lambda",
    "reg_alpha": "alpha",
    "min_split_loss": "gamma",
    "n_estimators": "num_boost_round",
}


def search_space(config: Config) -> dict[str, Dimension]:
    given = {SYNONYMS.get(name, name): value for name, value in config.search.space.items()}
    space = RANKING if config.task == "ranking" else TREES
    return space | (ROLLING if config.rolling else {}) | given


def online_reward(
    config: Config, label_range: tuple[float, float], classes: Classes | None
) -> Reward:
    if config.reward != "feedback":
        return label_reward(config, label_range, classes)
    if config.online.clicks:
        return rewards.Clicks(0.0, 1.0)
    acted_on: Reward | None = None
    if decision := config.online.decision:
        acted_on = (
            rewards.Ndcg(decision.top_k) if decision.top_k else rewards.Accuracy(decision.threshold)
        )
    lowest, highest = config.online.reward_range or (0.0, 1.0)
    return rewards.Feedback(lowest, highest, acted_on)


def label_reward(
    config: Config, label_range: tuple[float, float], classes: Classes | None
) -> Reward:
    return (
        load_reward(config, classes) if ":" in config.reward else plain_reward(config, label_range)
    )


def plain_reward(config: Config, label_range: tuple[float, float]) -> Reward:
    """The reward from labels; or where that is the user's own, the task's usual one."""
    online = config.online
    match (REWARDS[config.task][0] if ":" in config.reward else config.label_reward).split("@"):
        case ["log_loss"]:
            return rewards.LogLoss()
        case ["brier"]:
            return rewards.Brier()
        case ["accuracy"]:
            return rewards.Accuracy(online.decision.threshold if online.decision else None)
        case ["ndcg", k]:
            return rewards.Ndcg(int(k))
        case ["squared_error"] if online.reward_range:
            return rewards.SquaredError(max(map(abs, online.reward_range)))
        case _:
            weights = () if online.quantile is None else (online.quantile, 1 - online.quantile)
            return rewards.LinearError(*label_range, *weights)


def mean_loss(reward: Reward, predictions: Floats, truth: Truth, weights: Floats | None) -> float:
    """How far one model's reward falls short of 1 for a share such as accuracy, or else of 0."""
    best = isinstance(reward, rewards.Ndcg | rewards.Accuracy)
    return best - float(np.average(reward.earned(predictions[None], truth)[0], weights=weights))


def objective(config: Config, classes: Classes | None) -> dict[str, Value]:
    """What XGBoost optimises. A regressor trains to match its reward, or else its metric."""
    if config.task == "multiclass" and classes:
        return {"objective": "multi:softprob", "num_class": len(classes.names)}
    if config.task != "regression":
        return {"objective": "binary:logistic" if classes else "rank:ndcg"}
    if config.online.quantile or config.metric == "pinball":
        return {"objective": "reg:quantileerror", "quantile_alpha": config.online.quantile or 0.5}
    squared = config.reward == "squared_error" or (
        config.reward not in REWARDS["regression"] and config.metric == "rmse"
    )
    return {"objective": "reg:squarederror" if squared else "reg:absoluteerror"}


def by_class(scores: Floats, classes: Classes | None) -> Floats:
    """A model's output as rewards take it: (classes, rows) for a classifier.

    A class that the model has never heard of gets probability 0.
    """
    if classes is None:
        return scores
    if scores.ndim == 1:
        return np.stack([1 - scores, scores])
    return np.pad(scores.T, ((0, len(classes.names) - scores.shape[1]), (0, 0)))

"""Peers that retrain on all rows: default LightGBM, FLAML and AutoGluon.

Run it with the peer's name, the task, a folder and the seconds allowed. The folder holds
history.parquet and later.parquet, with the label in "y" and the time in "t". This file imports
nothing of the project, since two of the peers have an environment of their own.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

PREDICTIONS = "predictions.npy"


def lightgbm(task: str, history: pd.DataFrame, later: pd.DataFrame, *_: object) -> np.ndarray:
    from lightgbm import LGBMClassifier, LGBMRegressor

    rows = pd.concat([history, later]).drop(columns=["y", "t"])
    rows = rows.astype(dict.fromkeys(rows.select_dtypes(exclude="number"), "category"))
    model = (LGBMRegressor if task == "regression" else LGBMClassifier)(verbose=-1)
    model.fit(rows[: len(history)], history["y"])
    return _predict(model, task, rows[len(history) :])


def flaml(
    task: str, history: pd.DataFrame, later: pd.DataFrame, seconds: float, _: Path
) -> np.ndarray:
    from flaml import AutoML

    model = AutoML()
    model.fit(
        history.drop(columns="y"),
        history["y"],
        task="classification" if task == "binary" else task,
        metric="log_loss" if task == "binary" else "mae",
        time_budget=seconds,
        split_type="time",
        eval_method="holdout",
        split_ratio=0.2,
        retrain_full=True,
        verbose=0,
    )
    return _predict(model, task, later.drop(columns="y"))


def autogluon(
    task: str, history: pd.DataFrame, later: pd.DataFrame, seconds: float, folder: Path
) -> np.ndarray:
    from autogluon.tabular import TabularPredictor

    metric, cut = "log_loss" if task == "binary" else "mean_absolute_error", int(0.8 * len(history))
    model = TabularPredictor("y", task, metric, path=str(folder / "autogluon"), verbosity=0)
    model.fit(
        history[:cut],
        tuning_data=history[cut:],
        time_limit=seconds,
        hyperparameters={"GBM": {}, "XGB": {}, "CAT": {}},
        refit_full=True,
        set_best_to_refit_full=True,
    )
    return _predict(model, task, later.drop(columns="y"))


def _predict(model, task: str, rows: pd.DataFrame) -> np.ndarray:
    if task == "regression":
        return np.asarray(model.predict(rows))
    probabilities = np.asarray(model.predict_proba(rows))
    return probabilities[:, 1] if task == "binary" else probabilities


if __name__ == "__main__":
    peer, task, folder, seconds = sys.argv[1], sys.argv[2], Path(sys.argv[3]), float(sys.argv[4])
    parts = (pd.read_parquet(folder / f"{name}.parquet") for name in ("history", "later"))
    retrain = {"LightGBM": lightgbm, "FLAML": flaml, "AutoGluon": autogluon}[peer]
    np.save(folder / PREDICTIONS, retrain(task, *parts, seconds, folder))

"""The peer of a round: Optuna's TPE in a Prefect flow, with every trial's model in MLflow.

Run it with the path of a config. It takes the space, the objective and the seed from there, bins
the data once for each core, and trains one trial on each. The best trial is then refitted on all
rows, as our candidates are. Given a number of seconds too, it searches for at least that long,
writes down by how much that outlasted its trials, and predicts later.parquet.
"""

from promotion_flows.environment import collect_less

if __name__ == "__main__":  # as our command does, before the imports
    collect_less()

import sys
import threading
import time
from pathlib import Path

import mlflow
import mlflow.xgboost
import numpy as np
import optuna
import pandas as pd
import xgboost as xgb
from prefect import flow, task
from prefect.cache_policies import NO_CACHE

from promotion.config import Config, load_config
from promotion.models.tasks import search_space
from promotion.search.space import Space

BEST, OVERTIME = "optuna-best.ubj", "overtime.txt"
WORKERS = 2
OBJECTIVES = {
    "binary": {"objective": "binary:logistic", "eval_metric": "logloss"},
    "regression": {"objective": "reg:absoluteerror", "eval_metric": "mae"},
    "ranking": {"objective": "rank:ndcg", "eval_metric": "ndcg@10-"},
}


def features(rows: pd.DataFrame, history: pd.DataFrame, config: Config) -> pd.DataFrame:
    columns = history.columns.drop(["y", "query", config.data.time], errors="ignore")
    text = history[columns].select_dtypes("str")
    known = {name: pd.CategoricalDtype(sorted(text[name].unique())) for name in text}
    seen = {name: rows[name].where(rows[name].isin(known[name].categories)) for name in text}
    seen |= {
        name: rows[name].astype("int64") for name in history[columns].select_dtypes("datetime")
    }
    return rows[columns].assign(**seen).astype(known)


class Trials:
    def __init__(self, config: Config) -> None:
        self.config, self.space = config, Space(search_space(config))
        self.history = pd.read_parquet(config.path.with_name("history.parquet"))
        self.cut = int(0.8 * len(self.history))
        if "query" in self.history:
            self.cut = int(self.history["query"].searchsorted(self.history["query"][self.cut]))
        self.local = threading.local()

    def matrices(self) -> list[xgb.DMatrix]:
        if not hasattr(self.local, "matrices"):
            train = self._matrix(self.history[: self.cut], xgb.QuantileDMatrix)
            self.local.matrices = train, self._matrix(self.history[self.cut :], xgb.DMatrix)
        return self.local.matrices

    def _matrix(self, rows: pd.DataFrame, kind: type[xgb.DMatrix]) -> xgb.DMatrix:
        data = features(rows, self.history, self.config)
        return kind(data, rows["y"], qid=rows.get("query"), enable_categorical=True, nthread=1)

    def fit(self, point: list[float]) -> tuple[float, xgb.Booster]:
        given = self.space.decode(np.array(point))
        rounds, patience = given.pop("num_boost_round"), given.pop("early_stopping_rounds")
        train, validation = self.matrices()
        booster = xgb.train(
            OBJECTIVES[self.config.task] | given | {"nthread": 1, "seed": self.config.search.seed},
            train,
            rounds,
            evals=[(validation, "validation")],
            early_stopping_rounds=patience,
            verbose_eval=False,
        )
        score, booster = booster.best_score, booster[: booster.best_iteration + 1]
        with mlflow.start_run():
            mlflow.log_params(given)
            mlflow.log_metric("offline", score)
            mlflow.xgboost.log_model(booster, name="model", pip_requirements=["xgboost"])
        return score, booster

    def refit(self, point: list[float], rounds: int) -> xgb.Booster:
        given = self.space.decode(np.array(point))
        del given["num_boost_round"], given["early_stopping_rounds"]
        data = features(self.history, self.history, self.config)
        queries = self.history.get("query")
        matrix = xgb.QuantileDMatrix(data, self.history["y"], qid=queries, enable_categorical=True)
        return xgb.train(OBJECTIVES[self.config.task] | given, matrix, rounds)


@task(cache_policy=NO_CACHE)
def train_trial(trials: Trials, point: list[float]) -> tuple[float, xgb.Booster]:
    return trials.fit(point)


@flow
def search(path: str, seconds: float | None) -> None:
    config, started = load_config(path), time.monotonic()
    trials, boosters = Trials(config), {}
    mlflow.set_tracking_uri(f"sqlite:///{config.path.with_name('optuna.db')}")
    artifacts = config.path.with_name("optuna-artifacts").as_uri()
    mlflow.set_experiment(experiment_id=mlflow.create_experiment("optuna", artifacts))

    def objective(trial: optuna.Trial) -> float:
        point = [trial.suggest_float(name, 0, 1) for name in trials.space.axes]
        score, boosters[trial.number] = train_trial(trials, point)
        return score

    study = optuna.create_study(
        direction="maximize" if config.task == "ranking" else "minimize",
        sampler=optuna.samplers.TPESampler(seed=config.search.seed),
    )
    study.optimize(objective, config.search.trials, n_jobs=WORKERS)
    if seconds:
        done = time.monotonic()
        if (left := seconds - (done - started)) > 0:
            study.optimize(objective, timeout=left, n_jobs=WORKERS)
        Path(path).with_name(OVERTIME).write_text(str(time.monotonic() - done))
    point = [study.best_params[name] for name in trials.space.axes]
    best = trials.refit(point, boosters[study.best_trial.number].num_boosted_rounds())
    best.save_model(Path(path).with_name(BEST))
    if seconds:
        later = features(
            pd.read_parquet(Path(path).with_name("later.parquet")), trials.history, config
        )
        np.save(Path(path).with_name("predictions.npy"), best.inplace_predict(later))


if __name__ == "__main__":
    search(sys.argv[1], float(sys.argv[2]) if sys.argv[2:] else None)

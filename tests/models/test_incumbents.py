"""Models that we did not train, saved by their own libraries' MLflow flavors."""

from pathlib import Path

import lightgbm
import mlflow.lightgbm
import mlflow.sklearn
import mlflow.xgboost
import numpy as np
import pandas as pd
import pytest
import xgboost
from mlflow.models import Model
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from harness.project import customers, truth, weak
from promotion.errors import InputError
from promotion.lifecycle.records import Review
from promotion.registry.loading import load_version
from promotion.rounds.machine import Machine

PICKLED = {"pip_requirements": [], "serialization_format": "cloudpickle"}
COLUMNS = ["city", "spend", "visits"]  # not the file's order


def categorical(frame):
    return frame[COLUMNS].astype({"city": "category"})


def pipeline(frame, codes, folder):
    columns = make_column_transformer((OneHotEncoder(), ["city"]), (SimpleImputer(), COLUMNS[1:]))
    model = make_pipeline(columns, LogisticRegression()).fit(frame[COLUMNS], frame["y"])
    mlflow.sklearn.save_model(model, folder, **PICKLED)


def xgb_classifier(frame, codes, folder):
    model = xgboost.XGBClassifier(n_estimators=40, max_depth=3).fit(frame[COLUMNS[1:]], codes)
    mlflow.xgboost.save_model(model, folder, pip_requirements=[])


def booster(frame, codes, folder):
    many = {"objective": "multi:softprob", "num_class": 3}
    settings = {"max_depth": 3} | (many if codes.max() > 1 else {"objective": "binary:logistic"})
    model = xgboost.train(settings, xgboost.DMatrix(frame[COLUMNS[1:]], codes), 40)
    mlflow.xgboost.save_model(model, folder, pip_requirements=[])


def lgbm_classifier(frame, codes, folder):
    model = lightgbm.LGBMClassifier(num_leaves=8, verbose=-1).fit(categorical(frame), frame["y"])
    mlflow.lightgbm.save_model(model, folder, **PICKLED)


def lgbm_booster(frame, codes, folder):
    settings = {"num_leaves": 8, "verbose": -1} | (
        {"objective": "multiclass", "num_class": 3} if codes.max() > 1 else {"objective": "binary"}
    )
    mlflow.lightgbm.save_model(
        lightgbm.train(settings, lightgbm.Dataset(categorical(frame), codes)),
        folder,
        pip_requirements=[],
    )


def install(project, save, task, good, rename=None, **config):
    """A `good` incumbent faces barely trained candidates. A bad one learned shuffled labels."""
    frames = [customers(3000, seed, task).replace(rename or {}) for seed in range(3)]
    project.write("history.csv", frames[0])
    project.write("recent.csv", frames[1])
    frame = frames[2] if good else frames[2].assign(y=frames[2]["y"].to_numpy()[::-1])
    space = {"num_boost_round": 1, "eta": 0.05} if good else {"num_boost_round": 30}
    project.configure(task, search={"space": space}, alias="champion", **config)
    save(frame, np.unique(frame["y"], return_inverse=True)[1], project.folder / "theirs")
    project.register_folder(project.folder / "theirs", alias="champion")


def replaced(project):
    result = project.promote()
    if result.outcome == "awaiting_approval":
        assert "callers would" in result.reason
        result = Machine(project.config).review(
            Review(approved=True, version=None, by="ann", why="")
        )
    return result.outcome == "promoted" and project.aliases["champion"] != "1"


@pytest.mark.parametrize("save", [pipeline, xgb_classifier, booster, lgbm_classifier, lgbm_booster])
@pytest.mark.parametrize(
    ("task", "good"), [("binary", True), ("multiclass", True), ("binary", False)]
)
@pytest.mark.slow
def test_a_better_incumbent_is_kept_and_a_worse_one_replaced(project, save, task, good):
    install(project, save, task, good)
    assert replaced(project) != good
    assert not good or {c.verdict for c in project.state.latest.candidates} == {"worse"}


@pytest.mark.parametrize("save", [pipeline, xgb_classifier, booster])
def test_a_positive_class_that_sorts_first_is_not_mistaken_for_the_other(project, save):
    install(project, save, "binary", True, {"yes": "churn", "no": "stay"}, positive="churn")
    assert {c.verdict for c in project.promote().candidates} == {"worse"}


def test_a_promotion_that_callers_would_notice_waits_and_says_what_changes(project):
    install(project, xgb_classifier, "binary", good=False)
    result = project.promote()
    assert (result.outcome, result.production) == ("awaiting_approval", "1")
    assert 'callers would also have to send "city"' in result.reason
    assert 'callers would get the probability of "yes", where they now get classes' in result.reason


def as_if_saved_by_an_older_python(project, version):
    folder = Path(project.versions()[version].source.removeprefix("file://"))
    described = Model.load(folder)
    described.flavors["python_function"]["python_version"] = "3.11.7"
    described.save(folder / "MLmodel")


@pytest.mark.parametrize("compression", ["", "gzip"])
def test_another_pythons_bytecode_is_never_run(project, monkeypatch, compression):
    monkeypatch.setenv("MLFLOW_LOG_MODEL_COMPRESSION", compression)
    as_if_saved_by_an_older_python(project, project.setup().register(weak))
    with pytest.raises(InputError, match=r"pickled by Python 3\.11, .*; save it again"):
        project.promote()


def test_another_pythons_pickle_loads_if_it_holds_no_code(project):
    rows = customers(500, 0)
    model = LogisticRegression().fit(rows[["visits"]], rows["y"])
    mlflow.sklearn.save_model(model, folder := project.folder / "theirs", **PICKLED)
    as_if_saved_by_an_older_python(project, version := project.setup().register_folder(folder))
    loaded = load_version(project.store, version, project.folder / "loaded")
    assert loaded.predict(rows[["visits"]]).tolist() == model.predict(rows[["visits"]]).tolist()


@pytest.mark.parametrize(("model", "outcome"), [(truth, "kept"), (weak, "promoted")])
def test_logged_predictions_stand_in_for_a_model_that_does_not_load(project, model, outcome):
    project.setup(online={"baseline": "logged"}).register(lambda frame: 1 / 0)
    traffic = customers(2000, 1)
    project.write("recent.csv", traffic.assign(logged=model(traffic)))
    assert project.promote().outcome == outcome


@pytest.mark.parametrize(
    ("save", "task"),
    [(pipeline, "multiclass"), (xgb_classifier, "binary"), (booster, "multiclass")],
)
def test_a_canary_never_mixes_two_forms_of_response(project, save, task):
    from promotion import Router

    online = {"traffic": "live", "stages": ["canary"], "ramp": [0.9]}
    install(project, save, task, good=False, online=online)
    frame = customers(400, 5, task)
    features, labels = frame[COLUMNS if save is pipeline else COLUMNS[1:]], frame["y"]
    if save is not pipeline:
        project.configure(task, {"ignore": ["city"]}, online=online, alias="champion")
    with Router(project.path) as router:
        before = router.predict(features).predictions
    project.promote()
    with Router(project.path) as router:
        during = router.predict(features).predictions
    assert (type(during), during.shape, during.dtype.kind) == (
        type(before),
        before.shape,
        before.dtype.kind,
    )
    chosen = during.argmax(axis=1) if during.ndim == 2 else during
    expected = labels if save is pipeline else pd.factorize(labels, sort=True)[0]
    assert (chosen == expected).mean() > 0.45


def test_an_estimator_fitted_on_a_bare_array_is_not_replaced_without_a_look_at_its_order(project):
    frame = customers(2000, 2, "regression").dropna()
    model = xgboost.XGBRegressor(n_estimators=20).fit(
        frame[["visits", "spend"]].to_numpy(), frame["y"]
    )
    mlflow.sklearn.save_model(model, project.folder / "theirs", **PICKLED)
    project.setup("regression", data={"ignore": ["city"]}).register_folder(
        project.folder / "theirs"
    )
    result = project.promote()
    assert result.outcome == "awaiting_approval"
    assert 'only if its order is "spend", "visits"' in result.reason


def test_logged_predictions_lose_nothing_to_rounding_and_gaps_logged_as_zero_are_refused(project):
    traffic = customers(2000, 1)
    rounded = truth(traffic).round(2)
    rounded[np.flatnonzero(traffic["y"] == "yes")[0]] = 0
    project.setup(online={"baseline": "p"}).write("recent.csv", traffic.assign(p=rounded))
    assert max(candidate.advantage for candidate in project.promote().candidates) < 0
    project.write("recent.csv", traffic.assign(p=rounded * (traffic.index % 5 > 0)))
    with pytest.raises(InputError, match="rules out the true class"):
        project.promote()

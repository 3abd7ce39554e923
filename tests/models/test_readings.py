"""An incumbent is judged on the very predictions that it gives for the raw rows."""

import lightgbm
import mlflow.catboost
import mlflow.lightgbm
import mlflow.sklearn
import mlflow.xgboost
import numpy as np
import pandas as pd
import pytest
import xgboost
from mlflow.models import infer_signature
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from harness.project import customers
from promotion.data.sources import find_sources
from promotion.errors import InputError
from promotion.registry.packaging import load_packaged
from promotion.rounds.inputs import load_inputs

PICKLED = {"serialization_format": "cloudpickle"}


def table(seed):
    frame = customers(600, seed).dropna().assign(y=lambda f: (f["y"] == "yes") * 1)
    kind = frame["city"].map({city: n for n, city in enumerate(sorted({*frame["city"]}))})
    seen = pd.Timestamp("2024-05-16") + pd.to_timedelta(frame["visits"], "D")
    return frame.assign(
        kind=kind,
        gappy=kind.mask(frame.index % 9 == 0),
        long=kind + 1_234_567_890_123_456_000,
        seen=seen.mask(frame.index % 7 == 0),
    )


def piped(step, column):
    return make_pipeline(make_column_transformer((step, [column])), LogisticRegression())


def weekday():
    return FunctionTransformer(lambda f: f["seen"].dt.day_of_week.fillna(9).to_frame())


def coded(name):
    return lambda f: f[["spend", "visits", name]].astype({name: pd.CategoricalDtype([0, 1, 2, 3])})


XGB = {"n_estimators": 5, "enable_categorical": True}
LGBM = {"n_estimators": 5, "verbose": -1}
CAT = {
    "iterations": 5,
    "verbose": 0,
    "allow_writing_files": False,
    "cat_features": ["city", "kind"],
}
# The flavor, the model, what its callers send, and whether it has a signature.
INCUMBENTS = {
    "long codes": ("sklearn", piped(OneHotEncoder(), "long"), lambda f: f[["long"]], False),
    "long codes, signed": ("sklearn", piped(OneHotEncoder(), "long"), lambda f: f[["long"]], True),
    "date gaps": ("sklearn", piped(weekday(), "seen"), lambda f: f[["seen"]], False),
    "date gaps, signed": ("sklearn", piped(weekday(), "seen"), lambda f: f[["seen"]], True),
    "xgboost codes": ("xgboost", xgboost.XGBClassifier(**XGB), coded("kind"), False),
    "xgboost codes with gaps": ("xgboost", xgboost.XGBClassifier(**XGB), coded("gappy"), False),
    "lightgbm codes": ("lightgbm", lightgbm.LGBMClassifier(**LGBM), coded("gappy"), False),
    "catboost": ("catboost", None, lambda f: f[["kind", "spend", "city"]], False),
}


@pytest.mark.parametrize("file", ["csv", "parquet"])
@pytest.mark.parametrize("name", INCUMBENTS)
def test_an_incumbent_gets_the_values_that_its_callers_send(project, name, file):
    flavor, model, sent, signed = INCUMBENTS[name]
    if flavor == "catboost":  # it has no build for the newest Python
        model = pytest.importorskip("catboost").CatBoostClassifier(**CAT)
    for seed, part in enumerate(["history", "recent"]):
        getattr(table(seed), f"to_{file}")(project.folder / part, index=False)
    project.configure(data={"train": "history"}, online={"traffic": "recent"})
    model.fit(sent(table(0)), table(0)["y"])
    options = PICKLED if flavor in ("sklearn", "lightgbm") else {}
    signature = infer_signature(sent(table(0))) if signed else None
    getattr(mlflow, flavor).save_model(
        model, str(project.folder / "theirs"), pip_requirements=[], signature=signature, **options
    )
    version = project.register_folder(project.folder / "theirs")
    inputs = load_inputs(project.config, find_sources(project.config), project.store)
    expected = model.predict_proba(sent(table(1))).T
    assert np.ptp(expected[1]) > 0.05
    assert inputs.baseline(version).sample == pytest.approx(expected, abs=1e-6)


def test_monotone_constraints_go_by_feature_name(project):
    space = {"num_boost_round": 30, "monotone_constraints": {"spend": -1}}
    result = project.setup(search={"space": space}).promote()
    model = load_packaged(project.store, result.candidates[0].run_id)
    frame = pd.DataFrame({"spend": np.linspace(-3, 3, 50), "visits": 3, "city": "Oslo"})
    assert (np.diff(model.predict(frame)) <= 0).all()


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"monotone_constraints": {"spent": 1}}, '"spent" is not a feature .did you mean "spend"'),
        ({"monotone_constraints": {"city": 1}}, "is a category"),
        ({"monotone_constraints": {"spend": 2}}, "write monotone_constraints"),
        ({"tree_method": "exact"}, "search.space: .*categorical"),
    ],
)
def test_a_space_that_does_not_suit_the_features_is_refused_before_training(
    project, space, message
):
    before = project.setup(search={"space": space}).snapshot()
    with pytest.raises(InputError, match=message):
        project.promote()
    assert project.snapshot() == before


@pytest.mark.parametrize("method", ["exact", "approx"])
def test_other_tree_methods_train_on_numbers(project, method):
    space = {"num_boost_round": 30, "tree_method": method, "monotone_constraints": "(1,0)"}
    result = project.setup(data={"ignore": ["city"]}, search={"space": space}).promote()
    assert (result.outcome, "failed" in " ".join(result.notes)) == ("promoted", False)

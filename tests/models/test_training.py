"""What every trained model predicts for inputs and labels at the edge of its data."""

import numpy as np
import pandas as pd
import pytest

from promotion.models import packaged
from promotion.models.refit_check import check_refit
from promotion.models.training import Trainer

RECIPE = {"num_boost_round": 60, "early_stopping_rounds": 0, "max_depth": 4, "eta": 0.3}


def train_regressor(project, rows, **parameters):
    project.write("history.csv", rows)
    project.configure("regression", data={"holdout": 0.1}, online={"traffic": None})
    fit = Trainer(project.config, project.dataset, threads=1).train(RECIPE | parameters)
    return packaged.load(fit.model)


@pytest.mark.parametrize("customer_count", [5, 200])
def test_an_unseen_category_is_predicted_as_a_typical_one(project, customer_count):
    generator = np.random.default_rng(0)
    indices = generator.integers(0, customer_count, 6000)
    labels = 5 + 10 * indices / customer_count + generator.normal(size=6000)
    rows = pd.DataFrame({"customer": [f"c{i}" for i in indices], "noise": generator.random(6000)})
    rows["y"] = labels
    rows.loc[::250, ["customer", "y"]] = [[f"bulk{index}", 100.0] for index in range(24)]
    rows.loc[1::50, ["customer", "y"]] = [None, 40.0]
    model = train_regressor(project, rows, label_scale="linear")
    unseen, null = (model.predict(rows.assign(customer=v)).mean() for v in ("new", None))
    assert unseen == pytest.approx(labels.mean(), abs=1.5)
    assert null == pytest.approx(40, abs=2)


@pytest.mark.parametrize("label_scale", ["plain", "linear", "log"])
def test_predictions_stay_within_the_range_of_the_labels(project, label_scale):
    generator = np.random.default_rng(0)
    rows = pd.DataFrame(generator.normal(size=(3000, 2)), columns=["a", "b"])
    rows["y"] = np.minimum(generator.poisson(np.exp(2 * rows["a"]) * (rows["b"] > 0)), 9)
    predictions = train_regressor(project, rows, label_scale=label_scale).predict(rows)
    assert (predictions.min(), predictions.max()) == (0, 9)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (None, None),
        ("last day", "one period later, their predictions differ"),
        ("unseen", 'with an unseen value of "customer"'),
        ("worse", "its mean error on the new rows"),
    ],
)
def test_a_refit_that_diverges_from_its_parent_is_detected(project, fault, expected):
    generator = np.random.default_rng(0)
    customers = [f"c{index}" for index in generator.integers(0, 50, 4000)]
    rows = pd.DataFrame({"customer": customers, "x": generator.normal(size=4000)})
    rows["time"] = np.arange(4000) // 20 * 1.0
    rows["y"] = 10 + 3 * rows["x"] + generator.normal(size=4000)
    parent, refit = train_regressor(project, rows[:3000]), train_regressor(project, rows)
    score = refit.score
    offsets = {
        None: lambda matrix: 0,
        "last day": lambda matrix: 20 * (matrix[:, 2] >= 200),
        "unseen": lambda matrix: 20 * (matrix[:, 0] == 50),
        "worse": lambda matrix: 3,
    }
    refit.score = lambda matrix: score(matrix) + offsets[fault](matrix)
    message = check_refit(refit, parent, rows[3000:], rows["y"].to_numpy()[3000:], "time", 50)
    assert message is None if expected is None else expected in message

"""Simulated rounds, each a table of labels and predictions put to `promotion.compare`."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from scipy.special import expit, softmax

import promotion

ARMS, ALPHA, DAYS = 8, 0.05, 28
BOUND_ALONE = {"min_days": 0}


@dataclass(frozen=True)
class Scenario:
    """`draw(rng)` gives the predictions, production's first, and the table's other columns.

    `limit` is the highest share of rounds that may promote, or for a winner, the lowest.
    """

    draw: Callable
    options: dict = field(default_factory=dict)
    limit: float = ALPHA

    def compare(self, rng, **changes):
        predictions, columns = self.draw(rng)
        options = {"task": "binary", "time": "day" if "day" in columns else None}
        if (history := columns.pop("history", None)) is not None:
            options["history"] = table(history, {})
        names = [f"p{model}" for model in range(len(predictions))]
        return promotion.compare(
            table(predictions, columns),
            label="y",
            production=names[0],
            challengers=names[1:],
            **options | self.options | changes,
        )

    def winners(self, rounds, seed, **changes):
        rng = np.random.default_rng(seed)
        return [self.compare(rng, **changes).winner for _ in range(rounds)]

    def promoted(self, rounds, seed, **changes):
        return np.mean([winner is not None for winner in self.winners(rounds, seed, **changes)])


def table(predictions, columns):
    cells = (list(model) if model.ndim == 2 else model for model in predictions)
    return pd.DataFrame({f"p{number}": model for number, model in enumerate(cells)} | columns)


def dates(rows):
    """That many rows on each day."""
    return pd.date_range("2026-03-01", periods=len(rows)).repeat(rows)


def luck(rng, rho, days=DAYS, models=ARMS + 1):
    """Each model's own AR(1) series, with standard deviation 1."""
    return lfilter([np.sqrt(1 - rho**2)], [1, -rho], rng.normal(size=(models, 60 + days)))[:, 60:]


def classifiers(errors, base=0.0, rows=100, days=10):
    """Models that see the true log odds through noise. `errors` and `base` may vary by day."""

    def draw(rng):
        sizes = np.asarray(errors(rng) if callable(errors) else errors, dtype=float)
        sizes = np.broadcast_to(sizes.reshape(len(sizes), -1), (len(sizes), days)).repeat(rows, 1)
        odds = rng.normal(np.broadcast_to(base, days).repeat(rows), 1.2)
        columns = {"y": (rng.random(len(odds)) < expit(odds)) * 1, "day": dates([rows] * days)}
        return expit(odds + sizes * rng.normal(size=sizes.shape)), columns

    return draw


def regressors(skill, rows=(100,) * DAYS, noise=0.5):
    """Models whose error on a day is 6 less their `skill` that day, give or take a little.

    So few rows say as much about a day as any number of noisy ones, and history vouches for them.
    """

    def draw(rng):
        errors = 6 - skill(rng).repeat(rows, axis=1)
        errors = np.abs(errors + rng.normal(0, noise, errors.shape))
        labels = rng.normal(0, 12, errors.shape[1])
        return labels + errors, {"y": labels, "day": dates(rows), "history": np.tile(errors, 16)}

    return draw


def lingering(rho, days=DAYS):
    return regressors(lambda rng: luck(rng, rho, days), (100,) * days)


def noisy_lingering(rho):
    """The noise of single rows is 40% of the variance of a day's mean."""
    return regressors(lambda rng: luck(rng, rho) / 4, noise=2.0)


def late_loss(rng):
    """Better by two standard deviations of a day for three weeks, then worse by one."""
    trend = np.sqrt(2) * np.where(np.arange(DAYS) < 21, 2.0, -1.0)
    return (luck(rng, 0.0) + np.outer(np.arange(ARMS + 1) > 0, trend)) / 2


def shuffled(draw):
    def mixed(rng):
        predictions, columns = draw(rng)
        order, history = rng.permutation(predictions.shape[1]), columns.pop("history", None)
        return predictions[:, order], {k: v[order] for k, v in columns.items()} | {
            "history": history
        }

    return mixed


def customers(each, count):
    """Ten rows of each customer, for whom `each(rng, customers)` gives predictions and a label."""

    def draw(rng):
        predictions, labels = each(rng, count)
        whose = rng.permutation(np.arange(count).repeat(10))
        return predictions[:, whose], {"y": labels[whose], "customer_id": whose}

    return draw


def equal_classifiers(rng, count):
    predictions, columns = classifiers(EQUAL, rows=count, days=1)(rng)
    return predictions, columns["y"]


def disasters(rng, count, arms=ARMS):
    """Challengers are 1 closer to the label on 99% of rows, and 99 further on the rest."""
    labels = rng.choice([0.0, 100.0], count)
    errors = np.where(rng.random((arms + 1, count)) < 0.01, 100.0, 0.0)
    errors[0] = 1.0
    return np.abs(labels - errors), labels


def rare_disasters(rows, history=0):
    def draw(rng):
        predictions, labels = disasters(rng, rows)
        return predictions, {
            "y": labels,
            "history": disasters(rng, history)[0] if history else None,
        }

    return draw


def rare_blunders(rng):
    """64 challengers gain 0.01 in Brier score on most rows, and lose 0.99 on one in a hundred."""
    labels = rng.integers(2, size=520)
    errors = np.where(rng.random((65, 520)) < 0.01, 1.0, 0.0)
    errors[0] = 0.1
    return np.abs(labels - errors), {"y": labels}


def over_predicting(lost, base=0.0, rows=12_000, weighted=False):
    """Production is exact. Without a share of the negatives, higher predictions look better."""

    def draw(rng):
        odds = rng.normal(base, 1.2, rows)
        labels = (rng.random(rows) < expit(odds)) * 1.0
        predictions = expit(odds + np.linspace(0, 0.35, ARMS + 1)[:, None].clip(0.25 * UPPER))
        gone = (labels == 0) & (rng.random(rows) < lost)
        days = dates([rows // DAYS + 1] * DAYS)[:rows]
        if not weighted:
            return predictions, {"y": np.where(gone, np.nan, labels), "day": days}
        columns = {"y": labels, "day": days, "w": np.where(labels, 1, 1 / (1 - lost))}
        return predictions[:, ~gone], {name: cells[~gone] for name, cells in columns.items()}

    return draw


def inverted(rng):
    predictions, columns = classifiers([0.1] + [0.6] * ARMS)(rng)
    return np.vstack([1 - predictions[0], predictions[1:]]), columns


def misordered(rng):
    """Production is exact, and gives low, mid, high where high, low, mid is expected."""
    odds = rng.normal(0, 1.5, (800, 3))
    labels = np.array(["high", "low", "mid"])[(odds + rng.gumbel(size=odds.shape)).argmax(axis=1)]
    others = softmax(odds + rng.normal(0, 0.5, (2, *odds.shape)), axis=2)
    return np.stack([softmax(odds, axis=1)[:, [1, 2, 0]], *others]), {"y": labels}


def in_logs(rng):
    level = rng.normal(5, 0.8, 1000)
    others = np.exp(level + rng.normal(0, 0.2, (ARMS, 1000)))
    return np.vstack([level, others]), {"y": np.exp(level + rng.normal(0, 0.2, 1000))}


def with_labels_lost(draw, share):
    def lossy(rng):
        predictions, columns = draw(rng)
        lost = rng.random(predictions.shape[1]) < share
        return predictions, columns | {"y": np.where(lost, np.nan, columns["y"])}

    return lossy


def with_one_outlier(rng):
    """A gain of a tenth of production's error, and one label that is a slip of the keyboard."""
    level = rng.gamma(2, 100, 12_000)
    errors = rng.normal(size=(ARMS + 1, 12_000)) * np.array([30, 15] + [30] * (ARMS - 1))[:, None]
    labels = level[:672] + rng.normal(0, 40, 672)
    labels[5] = 1e6
    columns = {"y": labels, "day": dates([24] * DAYS), "history": (level + errors)[:, 672:]}
    return (level + errors)[:, :672], columns


def with_a_thin_day(rng):
    predictions, columns = classifiers([1.0, 0.7] + [1.0] * (ARMS - 1), rows=500, days=14)(rng)
    return predictions[:, 495:], {name: cells[495:] for name, cells in columns.items()}


EQUAL = [0.6] * (ARMS + 1)
UPPER = (np.arange(ARMS + 1) > 0)[:, None]
REGRESSION = {"task": "regression"}
# Challengers start far ahead and end as far behind, while the base rate climbs.
SWAPPING = np.where(UPPER, np.linspace(0.2, 1.0, 10), np.linspace(1.0, 0.2, 10))
CLEARLY = classifiers([1.5, 0.2] + [1.5] * (ARMS - 1), rows=150, days=14)

# No challenger is better. Where the block test is waived, the bound has to hold alone.
NULL = {
    "equal arms": Scenario(classifiers(EQUAL), BOUND_ALONE),
    "slightly worse arms": Scenario(classifiers([0.6] + [0.62] * ARMS), BOUND_ALONE),
    "1% base rate": Scenario(classifiers(EQUAL, -5.3, rows=250), BOUND_ALONE),
    "drift": Scenario(classifiers(SWAPPING, np.linspace(-1, 1, 10)), BOUND_ALONE),
    "shared canary": Scenario(
        classifiers(EQUAL, rows=30), BOUND_ALONE | {"reward": "accuracy", "stages": ["canary"]}
    ),
    "repeat units": Scenario(
        customers(equal_classifiers, 300), BOUND_ALONE | {"unit": "customer_id"}
    ),
    "rare blunders, 64 arms": Scenario(rare_blunders, BOUND_ALONE | {"reward": "brier"}),
    "rare disasters": Scenario(rare_disasters(640), REGRESSION),
    "rare disasters, short traffic": Scenario(rare_disasters(200), REGRESSION),
    "rare disasters, short history": Scenario(rare_disasters(200, history=100), REGRESSION),
    "rare disasters, long history": Scenario(rare_disasters(200, history=5000), REGRESSION),
    "daily shocks": Scenario(
        classifiers(lambda rng: np.exp(0.6 * luck(rng, 0.0) - 0.5), rows=100, days=DAYS)
    ),
    "daily luck": Scenario(lingering(0.0), REGRESSION),
    "lingering luck, 0.3": Scenario(lingering(0.3), REGRESSION),
    "lingering luck, 0.5": Scenario(lingering(0.5), REGRESSION),
    "lingering luck, 0.7": Scenario(lingering(0.7), REGRESSION, limit=0.1),
    "lingering luck, 0.5, under as much noise": Scenario(noisy_lingering(0.5), REGRESSION),
    "lingering luck, 0.7, under as much noise": Scenario(noisy_lingering(0.7), REGRESSION, 0.1),
    "late loss": Scenario(regressors(late_loss), REGRESSION),
    "time unset, two days": Scenario(
        shuffled(regressors(lambda rng: luck(rng, 0.0, 2), (1000, 1000))),
        REGRESSION | {"time": None},
    ),
    "time unset, 28 days": Scenario(shuffled(lingering(0.0)), REGRESSION | {"time": None}),
    "unit unset": Scenario(customers(equal_classifiers, 300)),
    "unit unset, rare disasters": Scenario(customers(disasters, 300), REGRESSION),
    "negatives unlabelled": Scenario(over_predicting(0.3)),
    "negatives unlabelled, 3% base rate": Scenario(over_predicting(0.3, -4.0, 40_000)),
    "negatives downsampled": Scenario(over_predicting(0.8, weighted=True), {"weight": "w"}),
    "inverted incumbent": Scenario(inverted),
    "incumbent's classes in another order": Scenario(misordered, {"task": "multiclass"}),
    "incumbent in logs": Scenario(in_logs, REGRESSION),
}
# The first challenger is better.
WINNER = {
    "clear winner": Scenario(CLEARLY, limit=0.95),
    "clear winner, labels missing at random": Scenario(with_labels_lost(CLEARLY, 0.3), limit=0.95),
    "one day of five rows": Scenario(with_a_thin_day, limit=0.9),
    "regression with an outlying label": Scenario(with_one_outlier, REGRESSION, limit=0.9),
}

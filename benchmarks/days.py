"""The gate on real models over 28 real, consecutive days: how often it says yes, and falsely."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.stats import ttest_1samp

import promotion
from benchmarks.contests import best_models
from benchmarks.row import Row
from harness.sets import SETS, present
from promotion.arrays import Floats, Ints, sums_by
from promotion.online.bounds import Observations, Tally

ALPHA, ARMS, DAYS, SEEDS = 0.05, 8, 28, (100, 101, 102)
# For each set, over all its searches.
ROUNDS = 1002


@dataclass(frozen=True)
class Period:
    """Models' predictions, production's first, on days that none of them has trained on."""

    task: str
    predictions: Floats
    labels: Floats
    days: Ints
    history: Floats
    label_range: float

    @property
    def losses(self) -> Floats:
        errors = np.abs(self.labels - self.predictions)
        return errors if self.task == "regression" else -np.log1p(-errors)

    def among(self, models: Ints) -> Period:
        return replace(self, predictions=self.predictions[models], history=self.history[models])

    def levelled(self) -> Period:
        """Each model's loss on every row, scaled until their means over all days are the same."""
        losses = self.losses
        losses *= losses.mean(axis=1).min() / losses.mean(axis=1, keepdims=True)
        errors = losses if self.task == "regression" else -np.expm1(-losses)
        moved = self.labels + np.sign(self.predictions - self.labels) * errors
        return replace(self, predictions=moved)

    def starting(self, day: int) -> Period:
        rows = (self.days >= day) & (self.days < day + DAYS)
        cut = self.predictions[:, rows], self.labels[rows], self.days[rows] - day
        return Period(self.task, *cut, self.history, self.label_range)


def ours(period: Period) -> int | None:
    return promotion.compare(
        pd.DataFrame(period.predictions.T).assign(y=period.labels, day=period.days),
        task=period.task,
        label="y",
        production=0,
        challengers=range(1, ARMS + 1),
        time="day",
        history=pd.DataFrame(period.history.T) if period.task == "regression" else None,
    ).winner


def plain(period: Period) -> int | None:
    """The bound at the labels' whole range, and a t-test on daily means, both at alpha/K."""
    gains, scale = period.losses[0] - period.losses[1:], period.label_range
    lower = Tally.of(Observations.of(gains, -scale, scale), scale).interval(ALPHA / ARMS).lower
    counts = np.bincount(period.days)
    means = sums_by(period.days, gains)[:, counts > 0] / counts[counts > 0]
    proven = (lower > 0) & (ttest_1samp(means, 0, 1, alternative="greater").pvalue < ALPHA / ARMS)
    return 1 + int(np.where(proven, lower, -np.inf).argmax()) if proven.any() else None


def unseen_days(name: str, seed: int) -> Period:
    models, (history, *later) = best_models(name, seed)
    rows, time = pd.concat(later), SETS[name].time
    on_rows, on_history = (np.array([m.predict(part) for m in models]) for part in (rows, history))
    days = (rows[time] - rows[time].min().normalize()).dt.days.to_numpy()
    labels, spread = rows["y"].to_numpy(float), float(np.ptp(history["y"]))
    return Period(SETS[name].task, on_rows, labels, days, on_history, spread)


def outcomes(period: Period, seed: int) -> Floats:
    """Shape (rounds, 2, 2): levelled and not, whether we and the plain gate promote.

    Unlevelled, production is in the worse half, and only a model better over all days counts.
    """
    rng, found = np.random.default_rng(seed), []
    means = period.losses.mean(axis=1)
    for _ in range(ROUNDS // len(SEEDS)):
        drawn = rng.choice(len(means), ARMS + 1, replace=False)
        production = drawn[np.argsort(-means[drawn])[rng.integers(ARMS // 2)]]
        drawn = np.append(production, drawn[drawn != production])
        contest, start = period.among(drawn), rng.integers(period.days.max() - DAYS + 2)
        null, real = contest.levelled().starting(start), contest.starting(start)
        better = np.flatnonzero(means[drawn] < means[production])
        found.append([[gate(null) is not None, gate(real) in better] for gate in (ours, plain)])
    return np.swapaxes(found, 1, 2)


def measure(name: str, seed: int) -> Floats:
    return outcomes(unseen_days(name, seed), seed)


def rows() -> Iterator[Row]:
    for name in present("flights", "bike"):
        found = np.concatenate(Parallel(-1)(delayed(measure)(name, seed) for seed in SEEDS))
        (false, plain_false), power = found.mean(axis=0)
        note = f"the plain gate: {plain_false:.3f}"
        yield Row(f"real_days_false_promotions, {name}", false, ALPHA, target=1, note=note)
        yield Row(f"real_days_power, {name}", *power, 2 if name == "flights" else None, True)

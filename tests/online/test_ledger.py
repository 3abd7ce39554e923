from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from promotion.online.estimators import Draws, Responses
from promotion.online.guardrails import Breaker
from promotion.online.ledger import Batch, Ledger
from promotion.online.rewards import Accuracy, Feedback, LinearError, Truth

ERROR = LinearError(0, 1)


def batch_of(reward, predictions, labels, units=None, labelled=None, draws=None):
    count = len(labels)
    responses = Responses.of(reward, predictions, Truth(labels, np.arange(count)))
    labelled = np.ones(count, dtype=bool) if labelled is None else labelled
    return Batch(responses, np.arange(count) * 4 // count, labelled, units, draws)


@given(st.integers(0, 10_000))
def test_a_unit_counts_once_with_the_mean_of_its_labelled_requests(seed):
    rng = np.random.default_rng(seed)
    predictions, labels, labelled = rng.random((2, 200)), rng.random(200), rng.random(200) < 0.7
    units = pd.factorize(rng.zipf(1.5, 200))[0]
    ledger = Ledger.empty(1, ERROR, True).plus(
        batch_of(ERROR, predictions, labels, units, labelled), ERROR
    )
    gain = pd.Series(abs(predictions[0] - labels) - abs(predictions[1] - labels))[labelled]
    per_unit = gain.groupby(units[labelled]).mean()
    assert (ledger.tally.count[0], ledger.labelled) == (len(per_unit), len(per_unit))
    assert ledger.tally.mean[0] == pytest.approx(per_unit.mean())
    assert ledger.per_request.mean[0] == pytest.approx(gain.mean())
    assert ledger.blocks.sums.sum() == pytest.approx(per_unit.sum())


@given(st.integers(0, 10_000), st.integers(1, 199), st.booleans())
def test_the_evidence_does_not_depend_on_when_one_looks(seed, cut, paired):
    rng = np.random.default_rng(seed)
    whole = batch_of(
        ERROR, rng.random((3, 200)).round(1), rng.random(200), labelled=rng.random(200) < 0.8
    )
    served, chances = rng.integers(3, size=200), np.full((3, 200), 1 / 3)

    def after(*parts):
        ledger = Ledger.empty(2, ERROR, paired)
        for part in parts:
            ledger = ledger.plus(
                replace(whole[part], draws=Draws(served[part], chances[:, part])), ERROR
            )
        return np.hstack(
            [
                *ledger.tally.interval(0.05),
                *ledger.coverage.interval(0.05),
                ledger.blocks.totals.ravel(),
            ]
        )

    assert after(np.arange(cut), np.arange(cut, 200)) == pytest.approx(after(np.arange(200)))


def test_a_units_feedback_is_its_capped_total_and_is_not_shared():
    rng, clicks = np.random.default_rng(0), Feedback(0, 2)
    arms = rng.choice(2, 20_000, p=[0.8, 0.2])
    units = np.repeat(np.arange(20_000), np.where(arms, 5, 1))  # the challenger's users come back
    draws = Draws(arms[units], np.repeat([[0.8], [0.2]], len(units), axis=1))
    same = np.zeros((2, len(units)))
    ledger = Ledger.empty(1, clicks, False).plus(
        batch_of(clicks, same, np.ones(len(units)), units, draws=draws), clicks
    )
    lower, upper = ledger.tally.interval(0.05)
    assert 0.9 < lower[0] < 2 - 1 < upper[0] < 1.1
    assert ledger.per_request.mean[0] == pytest.approx(0)


def test_a_breaker_trips_on_a_burst_however_long_all_was_well():
    breaker = Breaker(normal=0.001, broken=0.05)
    assert not any(breaker.trips(1, 1000) for _ in range(10_000))
    assert [breaker.trips(1, 1) for _ in range(6)] == [False] * 5 + [True]


def test_a_canary_on_rare_disagreements_is_nearly_as_precise_as_shadow():
    """Where two flags differ, one is right half the time, however accurate both are elsewhere."""
    rng, count, reward = np.random.default_rng(0), 40_000, Accuracy(0.5)
    labels = (rng.random(count) < 0.3) * 1.0
    flags = np.where(rng.random((2, count)) < 0.05, 1 - labels, labels)
    draws = Draws(rng.integers(2, size=count), np.full((2, count), 0.5))
    batch = batch_of(reward, flags, labels, draws=draws)
    shadow, canary = (
        Ledger.empty(1, reward, paired).plus(batch, reward) for paired in (True, False)
    )
    assert canary.earned / canary.leverage == pytest.approx(0.5, abs=0.03)
    widths = [np.ptp(ledger.tally.interval(0.05)) for ledger in (shadow, canary)]
    assert widths[1] < 1.1 * widths[0]


def test_a_canarys_centre_takes_out_what_production_foresees_and_adds_no_bias():
    rng, reward = np.random.default_rng(0), Feedback(0, 1)
    chance = rng.beta(0.2, 0.2, 40_000)
    served, predictions = rng.integers(2, size=len(chance)), np.stack([chance, chance + 1])
    clicks = 1.0 * (rng.random(len(chance)) < chance * (1 - 0.1 * (served == 0)))
    draws, widths = Draws(served, np.full(predictions.shape, 0.5)), []
    for seen in predictions, predictions[:, rng.permutation(len(chance))]:
        whole = batch_of(reward, seen, clicks, draws=draws)
        ledger = Ledger.empty(1, reward, False).plus(whole, reward)
        (lower,), (upper,) = ledger.tally.interval(0.05)
        assert lower < 0.05 < upper
        widths.append(upper - lower)
    assert widths[0] < 0.75 * widths[1]

    halves = Ledger.empty(1, reward, False)
    for part in slice(100), slice(100, 700), slice(700, None):
        own = Draws(served[part], draws.chances[:, part])
        halves = halves.plus(replace(whole[part], draws=own), reward)
    assert halves.tally.total == pytest.approx(ledger.tally.total)

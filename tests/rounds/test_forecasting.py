import numpy as np
import pytest

from harness.project import weak
from promotion.online.bounds import Tally
from promotion.online.canary import rehearse
from promotion.online.estimators import Responses, paired
from promotion.online.forecast import Forecast
from promotion.online.ledger import Batch
from promotion.online.rewards import Accuracy, Truth


def sample(rows, seed):
    """A challenger that is right on 9% of rows where production is wrong, and wrong on 6%."""
    kind = np.random.default_rng(seed).choice(3, rows, p=[0.09, 0.06, 0.85])
    right = np.array([kind != 0, kind != 1]) * 1.0
    return Responses.of(
        Accuracy(), np.stack([1 - right, right], axis=1), Truth(np.ones(rows), np.arange(rows))
    )


@pytest.mark.parametrize("exposure", [None, 0.5])
def test_about_half_of_all_rounds_are_proven_within_the_forecast(exposure):
    rows = int(Forecast(sample(20_000, 0), Accuracy(), 0.05, 0.0, exposure).needed(0.03, arms=1))

    def proven(seed):
        responses = sample(rows, seed)
        tally = Tally.of(paired(responses), 1.0)
        if exposure:
            batch = Batch(responses, np.zeros(rows, int), np.ones(rows, bool))
            tally = rehearse(
                batch.parts(50), Accuracy(), np.array([True]), 0.05, -1, seed
            ).ledger.tally
        return tally.interval(0.05).lower[0] > 0

    assert 0.35 < np.mean([proven(seed) for seed in range(1, 31)]) < 0.85


def test_more_traffic_detects_smaller_gains_and_resolves_more_arms():
    forecast = Forecast(sample(5000, 0), Accuracy(), 0.05, 0.0, 0.5)
    gain = forecast.detectable(50_000, arms=8)
    assert forecast.detectable(200_000, arms=8) == pytest.approx(gain / 2, rel=0.2)
    assert forecast.resolvable(gain, 50_000, 128) == 8 < forecast.resolvable(gain, 60_000, 128)


@pytest.mark.parametrize("online", [{}, {"reward": "feedback", "decision": {"threshold": 0.5}}])
@pytest.mark.slow
def test_plan_reports_a_forecast_and_writes_nothing(project, online):
    project.setup(online={"traffic": "live"} | online).register(weak)
    before = project.snapshot()
    status, out = project.run("plan", "--rate", "1000", "--gain", "0.03")
    assert (status, out["stage"]) == (0, "canary" if online else "shadow")
    assert out["days"] == pytest.approx(max(7, out["requests"] / 1000) + 7, abs=0.01)
    assert 0 < out["detectable_gain"] < 0.05
    assert project.snapshot() == before

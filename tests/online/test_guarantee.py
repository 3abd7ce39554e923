import numpy as np
import pytest
from scipy.stats import binom

from harness.scenarios import ALPHA, BOUND_ALONE, NULL, WINNER
from promotion.online.bounds import Observations, Tally

# `make bench` runs 2,000 of each.
ROUNDS, FEW_ROUNDS = 200, 20
# Without their remedies these promote every time, so a few rounds tell.
ALWAYS = ("negatives", "incumbent")


@pytest.mark.parametrize("name", NULL)
@pytest.mark.slow
@pytest.mark.every_case
def test_false_promotions_stay_within_alpha(name):
    rounds, scenario = FEW_ROUNDS if any(word in name for word in ALWAYS) else ROUNDS, NULL[name]
    assert scenario.promoted(rounds, seed=1) <= binom.ppf(0.99, rounds, scenario.limit) / rounds


@pytest.mark.parametrize("name", WINNER)
@pytest.mark.slow
def test_a_better_candidate_is_promoted(name):
    scenario = WINNER[name]
    assert scenario.winners(100, seed=1).count("p1") >= binom.ppf(0.01, 100, scenario.limit)


@pytest.mark.parametrize(
    ("name", "removed"),
    [
        ("daily shocks", BOUND_ALONE),
        ("lingering luck, 0.5", BOUND_ALONE),
        ("late loss", BOUND_ALONE),
        ("time unset, two days", BOUND_ALONE),
        ("negatives downsampled", {"weight": None}),
    ],
)
def test_the_scenario_fools_a_gate_without_its_safeguard(name, removed):
    assert NULL[name].promoted(60, seed=1, **removed) > 2 * ALPHA


def test_the_bound_holds_at_every_look_and_has_little_to_spare():
    """Each of 4,000 arms is looked at 100 times, and counts if it was ever above its mean of 0."""
    rng, tally, fooled = np.random.default_rng(1), Tally.empty(4000, 1.0), False
    for _ in range(100):
        tally = tally.plus(Observations.of(rng.choice([-0.5, 0.5], (4000, 10)), -1.0, 1.0))
        fooled |= tally.interval(ALPHA).lower > 0
    assert ALPHA / 4 < fooled.mean() <= ALPHA

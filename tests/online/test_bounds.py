import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.special import logsumexp

from promotion.online.bounds import BETS, LOG_WEIGHTS, Observations, Tally


def observed(values, reach=1.0):
    values = np.atleast_2d(values).astype(float)
    reach = np.broadcast_to(reach, values.shape)
    return Observations.of(values, -reach, reach)


samples = st.lists(st.floats(-1, 1), min_size=1, max_size=200)


@given(samples)
def test_bounds_surround_the_mean(values):
    lower, upper = Tally.of(observed(values), 1.0).interval(0.01)
    assert lower[0] < np.mean(values) < upper[0]


@given(samples, st.integers(0, 200))
def test_batches_add_up_to_the_whole(values, cut):
    seen = observed(values, reach=3.0)
    parts = Tally.of(seen[:cut], 1.0) + Tally.of(seen[cut:], 1.0)
    assert np.allclose(parts.interval(0.05), Tally.of(seen, 1.0).interval(0.05))


@given(samples, st.floats(1e-6, 1e9))
def test_bounds_do_not_depend_on_the_unit_of_measure(values, unit):
    scaled = Tally.of(observed(np.multiply(values, unit), unit), unit).interval(0.05)
    assert np.allclose(np.divide(scaled, unit), Tally.of(observed(values), 1.0).interval(0.05))


def test_the_lower_bound_is_where_the_mixture_reaches_one_over_alpha():
    values = np.random.default_rng(0).uniform(-0.5, 0.7, 500)

    def excess(mean):
        wealth = np.log1p(np.outer(BETS, values)).sum(axis=1) - BETS * len(values) * mean
        return logsumexp(wealth + LOG_WEIGHTS) + np.log(0.01)

    assert Tally.of(observed(values), 1.0).interval(0.01).lower[0] == pytest.approx(
        brentq(excess, -1, 1)
    )


@given(st.floats(-50, -0.01), st.floats(0.01, 50), st.floats(0, 1))
def test_no_bet_expects_to_gain_whatever_the_range(low, high, chance):
    """The supermartingale property, on the two-point distributions that are its worst case."""
    ends = np.array([[low], [high]])
    wealth = Tally.of(Observations.of(ends, low, high), 1.0).gains
    mean = (1 - chance) * low + chance * high
    assert ([1 - chance, chance] @ np.exp(wealth - BETS * mean) <= 1 + 1e-9).all()


def test_one_row_with_a_wide_range_does_not_ruin_the_large_bets():
    values = np.random.default_rng(0).normal(0.05, 0.1, 400)
    reach = np.where(np.arange(400) == 0, 10.0, 1.0)
    assert Tally.of(observed(values, reach), 1.0).interval(0.01).lower[0] > 0


def test_a_loss_beyond_the_declared_range_counts_in_full():
    values = np.append(np.full(1000, 0.05), -100.0)
    assert Tally.of(observed(values), 1.0).interval(0.05).lower[0] < values.mean() < 0


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_arm_with_a_value_that_is_not_a_number_is_unbounded(bad):
    values = np.full((2, 100), 0.5)
    values[0, 3] = bad
    lower, upper = Tally.of(observed(values), 1.0).interval(0.05)
    assert (lower[0], upper[0]) == (-np.inf, np.inf)
    assert lower[1] > 0


def test_the_forecast_of_needed_observations_is_about_right():
    values = np.tile([0.5, -0.46], 100)
    needed = Tally.of(observed(values), 1.0).needed(0.01, 0.0)[0]
    proves = [
        Tally.of(observed(np.resize(values, int(share * needed))), 1.0).interval(0.01).lower[0] > 0
        for share in (0.7, 1.01)
    ]
    assert proves == [False, True]


def test_weights_set_what_the_mean_is_and_weight_zero_does_not_count():
    values, weights = np.tile([0.5, -0.5, np.nan], (1, 2000)), np.tile([0.3, 0.1, 0.0], 2000)
    tally = Tally.of(Observations.of(values, -1.0, 1.0, weights), 1.0)
    lower, upper = tally.interval(0.05)
    assert (tally.count[0], tally.mean[0]) == (4000, pytest.approx(0.25))
    assert 0.2 < lower[0] < 0.25 < upper[0] < 0.3

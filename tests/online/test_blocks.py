from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from harness.scenarios import luck
from promotion.online.blocks import Blocks, lingering, steady
from promotion.online.bounds import Observations, Tally
from promotion.online.gate import Evidence, Rules, Verdict, decide


def days(means):
    return Blocks.of(means, np.ones_like(means))


def gate(means, rules=Rules(0.05, 0.0, 7)):  # noqa: B008
    """On traffic so heavy that each day's mean is exact."""
    tally = Tally.of(Observations.of(means.repeat(2000, axis=1), -10.0, 10.0), 10.0)
    return decide(Evidence(tally, days(means), (None,) * len(means)), rules)


@given(st.integers(0, 10_000), st.integers(3, 9), st.floats(-0.5, 0.5))
def test_the_block_test_is_a_t_test_or_a_sign_flip_of_the_largest_t(seed, count, margin):
    rng = np.random.default_rng(seed)
    means = rng.normal(2, 1, count) + rng.normal(0, 0.4, (3, count))
    signs = np.array(list(product([1, -1], repeat=count)))
    flipped = stats.ttest_1samp(signs[:, None] * (means - margin), 0, axis=2).statistic
    t = flipped[0] / np.sqrt(lingering(days(means)))
    rare = (flipped.max(axis=1) >= t[:, None] - 1e-9).mean(axis=1) <= 0.05
    expected = (stats.t.sf(t, count - 1) < 0.05 / 3) | (rare & (t > 1))
    assert steady(days(means), margin, 0.05, 2).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("rho", "low", "high"), [(0, 0.03, 0.06), (0.5, 0.02, 0.06), (0.7, 0.02, 0.1)]
)
@pytest.mark.slow
def test_the_block_test_alone_spends_most_of_its_alpha_and_no_more(rho, low, high):
    rng = np.random.default_rng(1)
    skills = (luck(rng, rho) for _ in range(2000))
    assert low < np.mean([steady(days(s[1:] - s[0]), 0, 0.05, 7).any() for s in skills]) < high


def test_copies_of_one_candidate_cost_it_no_power():
    rng = np.random.default_rng(1)
    each = rng.normal(0.45, 1, (300, 1, 28))
    alone, copied = ([steady(days(m.repeat(n, 0)), 0, 0.05, 7)[0] for m in each] for n in (1, 8))
    assert np.mean(copied) == pytest.approx(np.mean(alone), abs=0.03)
    assert np.mean(alone) > 0.5


def test_a_quiet_day_has_little_say_and_a_busy_one_is_not_noise():
    weights = np.array([[5.0, *[1000, 1000, 1000, 1000, 1000, 200, 200] * 2]])
    means = np.append(-1.0, np.random.default_rng(0).normal(0.05, 0.01, 14))
    assert steady(Blocks.of(means * weights, weights), 0, 0.05, 7)[0]
    assert not steady(days(means[None]), 0, 0.05, 7)[0]


def test_a_leader_that_has_faded_is_not_promoted_and_neither_is_the_next_in_line():
    jitter = np.resize([1.0, -1.0], 28)
    fading, steady_one = np.where(np.arange(28) < 21, 1.0, -0.1) + jitter / 2, 0.7 + jitter / 10
    assert steady(days(fading[None]), 0, 0.05, 7)[0]
    assert gate(steady_one[None]).winner == 0
    assert gate(np.array([fading, steady_one])).verdicts == (Verdict.FADED, Verdict.OUTRANKED)


def test_days_since_the_last_look_can_stop_a_promotion_but_not_cause_one():
    good, rules = 1 + np.resize([0.1, -0.1], 14), Rules(0.05, 0.0, 7, looks=(7, 14, 21))
    assert gate(np.append(good, [0.9, 1.1])[None], rules).winner == 0
    assert gate(np.append(good, [-2, -2])[None], rules).verdicts == (Verdict.FADED,)
    assert gate(np.append([2, -1, 2, -1, 2, -1, 2], good[:6])[None], rules).winner is None

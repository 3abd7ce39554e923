"""The benchmarks' own statistics, on a population with a known answer."""

import numpy as np
import pytest

from benchmarks.abn import abn_test, half_width
from benchmarks.contests import Population, contests, levelled
from benchmarks.proofs import ALPHA, STAGES, looks, our_test, to_correct
from promotion.online.rewards import Accuracy, Truth


@pytest.fixture(scope="module")
def contest():
    """Five flags that are wrong on 10% to 18% of the requests."""
    rng = np.random.default_rng(0)
    labels = (rng.random(5000) < 0.5) * 1.0
    wrong = rng.random((5, 5000)) < np.linspace(0.1, 0.18, 5)[:, None]
    truth = Truth(labels, np.arange(5000))
    return next(contests([Population(Accuracy(0.5), np.abs(labels - wrong), truth)], rng))


def test_the_peers_bound_is_about_three_standard_errors_where_it_is_tuned():
    # By hand, at a = 0.025: Nρ² = 9.503, and 2 · 1.1052 · ln(1 + 3.2409 / a) = 10.770.
    assert half_width(1.0, 5000.0, 0.0125, 5000.0) == pytest.approx(10.770**0.5, abs=1e-3)


def test_production_is_the_second_worst_and_levelling_leaves_no_advantage(contest):
    assert np.argsort(contest.rewards.mean(axis=1))[1] == 0
    assert np.ptp(levelled(contest).rewards.mean(axis=1)) < 1e-12


def test_the_peer_keeps_its_alpha_and_finds_a_better_model(contest):
    rng, tuning = np.random.default_rng(1), np.array([5000.0])

    def requests(rewards):
        return np.array(
            [abn_test(rewards, looks(100_000), ALPHA, tuning, rng)[0] for _ in range(200)]
        )

    assert np.isfinite(requests(levelled(contest).rewards)).mean() <= ALPHA
    assert np.isfinite(requests(contest.rewards)).all()


@pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)
def test_each_of_our_stages_finds_a_better_model(contest, stage):
    assert (
        to_correct(contest, *our_test(contest, stage, 100_000, np.random.default_rng(2))) < 50_000
    )

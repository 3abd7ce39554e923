"""Evidence from clicked items, against sums over everything that could be served and clicked."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.clicking import CLICK_MODELS
from promotion.online.clicks import Lists
from promotion.online.estimators import Draws
from promotion.online.rewards import Truth

ROWS, K = 5, 3


def expected(scores, chances, grades, clicker, centre):
    """Each arm's mean observation on one query. Every possible one must be within its range."""
    total = 0.0
    for served, clicks in product(range(len(scores)), product([0.0, 1.0], repeat=K)):
        shown, clicks = np.argsort(-scores[served], kind="stable")[:K], np.array(clicks)
        each = clicker.chances(grades[shown])
        chance = np.where(clicks, each, 1 - each).prod()
        if clicker.cascade:
            chance = [1 - each.sum(), each @ clicks, 0, 0][int(clicks.sum())]
        truth = Truth(np.bincount(shown, clicks, ROWS), np.array([0]))
        draws = Draws(np.array([served]), chances[:, None])
        seen = Lists.of(scores, truth, draws.served, K).observed(draws, centre)
        assert (seen.low - 1e-9 <= seen.values).all()
        assert (seen.values <= seen.high + 1e-9).all()
        total += chances[served] * chance * seen.values[:, 0]
    return total


@given(st.integers(0, 10_000), st.sampled_from([*CLICK_MODELS.values()]))
def test_clicks_that_depend_on_position_alone_favour_nobody(seed, clicker):
    rng = np.random.default_rng(seed)
    given = rng.random((4, ROWS)), rng.dirichlet(np.ones(4)), np.ones(ROWS)
    assert expected(*given, clicker, rng.random((1, K))) == pytest.approx(0, abs=1e-12)


@given(st.integers(0, 10_000), st.integers(0, K - 1), st.sampled_from([*CLICK_MODELS.values()]))
def test_moving_the_better_of_two_items_up_wins_and_down_loses(seed, place, clicker):
    rng = np.random.default_rng(seed)
    production, grades = -np.arange(ROWS, dtype=float), rng.integers(3, size=ROWS)
    swapped = production.copy()
    swapped[[place, place + 1]] = production[[place + 1, place]]
    given = np.stack([production, swapped]), rng.dirichlet([1, 1]), grades
    (mean,) = expected(*given, clicker, rng.random((1, K))).round(12)
    assert np.sign(mean) == np.sign(grades[place + 1] - grades[place])

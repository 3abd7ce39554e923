from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from promotion.search import selection
from promotion.search.coverage import Coverage
from promotion.search.kernel import Kernel
from promotion.search.selection import dpp_mode, eci_subselection


def kernel_of(size, seed):
    points = np.random.default_rng(seed).random((size, 3))
    return Kernel(np.array([0.3, 0.6, 2.0]), 0.0, 0.0)(points, points)


def volume(kernel, chosen):
    return np.linalg.det(kernel[np.ix_(chosen, chosen)])


def brute_force(kernel, k, first):
    return max(volume(kernel, c) for c in combinations(range(len(kernel)), k) if first in c)


@given(st.integers(0, 10_000), st.integers(1, 6), st.integers(0, 9))
def test_the_dpp_mode_matches_brute_force(seed, k, first):
    kernel = kernel_of(10, seed)
    chosen = dpp_mode(kernel, k, first)
    assert chosen[0] == first
    assert volume(kernel, chosen) == pytest.approx(brute_force(kernel, k, first))


def test_greedy_with_swaps_comes_close_to_brute_force(monkeypatch):
    monkeypatch.setattr(selection, "EXACT_LIMIT", 0)
    kernels = [kernel_of(14, seed) for seed in range(20)]
    shares = [
        volume(kernel, dpp_mode(kernel, 5, 0)) / brute_force(kernel, 5, 0) for kernel in kernels
    ]
    assert np.mean(shares) > 0.95
    assert np.median(shares) == pytest.approx(1)


@pytest.mark.parametrize("size", [5, 200])
def test_coinciding_trials_still_give_distinct_candidates(size):
    assert len(set(dpp_mode(np.ones((size, size)), 8, 3))) == min(8, size)


def test_eci_subselection_takes_one_trial_from_each_cluster():
    points = np.array([[0.2, 0.2], [0.21, 0.2], [0.8, 0.8], [0.8, 0.81], [0.2, 0.8], [0.21, 0.8]])
    coverage = Coverage(lambda where: np.ones(len(where)), points[:0], 0.1)
    chosen = eci_subselection(points, 3, 1, coverage)
    assert chosen[0] == 1
    assert {index // 2 for index in chosen} == {0, 1, 2}

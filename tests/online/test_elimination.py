from math import log, sqrt

import numpy as np
import pytest

from promotion.online.elimination import HoeffdingBounds, eliminate


def as_printed(pull, arms, rounds, y0, eta):
    """Algorithm 2, line by line."""
    count, total = [0] * arms, [0.0] * arms
    lower, upper = [0.0] * arms, [1.0] * arms
    active, draws = list(range(arms)), []
    for _ in range(rounds):
        if not active:
            break
        drawn = max(active, key=lambda i: upper[i])
        draws.append(drawn)
        count[drawn] += 1
        total[drawn] += pull(drawn)
        for i in active:
            if count[i]:
                lower[i] = total[i] / count[i] - sqrt(log(count[i] ** 2 / eta) / (2 * count[i]))
                upper[i] = total[i] / count[i] + sqrt(log(count[i] ** 2 / eta) / (2 * count[i]))
        active = [i for i in range(arms) if upper[i] >= y0 and upper[i] >= max(lower)]
    return draws, active, max(range(arms), key=lambda i: count[i])


def bernoulli(means, seed):
    rng = np.random.default_rng(seed)
    return lambda arm: float(rng.random() < means[arm])


@pytest.mark.parametrize("seed", range(30))
def test_matches_the_pseudocode_draw_for_draw(seed):
    rng = np.random.default_rng(seed)
    means, y0, eta = rng.random(rng.integers(1, 9)), rng.random(), rng.choice([0.01, 0.5])
    ours = eliminate(HoeffdingBounds(bernoulli(means, seed), len(means), eta), range(1000), y0)
    assert (
        ours.draws.tolist(),
        np.flatnonzero(ours.active).tolist(),
        ours.most_drawn,
    ) == as_printed(bernoulli(means, seed), len(means), 1000, y0, eta)


def test_alone_it_would_keep_arms_that_are_all_below_the_baseline():
    means = [0.68, 0.67, 0.66, 0.65]
    assert eliminate(HoeffdingBounds(bernoulli(means, 0), 4, 0.01), range(4000), 0.70).active.any()

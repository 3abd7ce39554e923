"""The peers of the online stages: tests with GrowthBook's one-sided sequential bound.

Each gives, for each N* in `tunings`, the requests until it promotes, or infinity, and the winner.
`rewards`, shape (models, requests), is the population that requests are drawn from.
"""

import numpy as np

from promotion.arrays import Floats, Ints, Mask


def half_width(error: Floats, count: Floats, alpha: float, tuned_for: Floats) -> Floats:
    """`count` is of the observations of both arms, and `tuned_for` is N*."""
    a = 2 * alpha
    information = count * (-2 * np.log(a) + np.log(1 - 2 * np.log(a))) / tuned_for
    return error * np.sqrt(
        2 * (information + 1) / information * np.log(1 + np.sqrt(information + 1) / a)
    )


def abn_test(
    rewards: Floats,
    looks: Ints,
    alpha: float,
    tunings: Floats,
    rng: np.random.Generator,
    triggered: Mask | None = None,
) -> tuple[Floats, Ints]:
    """Traffic is split equally. Each arm's test counts only its `triggered` requests, if given."""
    models = len(rewards)
    counted = np.ones_like(rewards[1:]) if triggered is None else triggered * 1.0
    served = rng.multinomial(np.diff(looks, prepend=0), np.full(models, 1 / models)).T
    each = []
    for own, sizes in zip(rewards, served, strict=True):
        (values, *counts), seen = _drawn(np.vstack([own, counted]), sizes, rng)
        each.append([(counts * values**power) @ seen.T for power in range(3)])
    arms, sums = np.arange(models - 1), np.array(each)
    return first_proof(sums[arms + 1, :, arms].swapaxes(0, 1), sums[0], looks, alpha, tunings)


def paired_test(
    rewards: Floats, looks: Ints, alpha: float, tunings: Floats, rng: np.random.Generator
) -> tuple[Floats, Ints]:
    """The same bound on what our shadow sees: each arm's difference on every request."""
    gains, seen = _drawn(rewards[1:] - rewards[0], np.diff(looks, prepend=0), rng)
    sums = np.array([gains**power @ seen.T for power in range(3)])
    return first_proof(sums, None, looks, alpha, tunings)


def first_proof(
    arms: Floats, production: Floats | None, looks: Ints, alpha: float, tunings: Floats
) -> tuple[Floats, Ints]:
    """From running counts, sums and sums of squares, shape (3, arms, looks), of each side."""

    def summary(sums: Floats) -> Floats:
        count = np.maximum(sums[0], 2)
        mean = sums[1] / count
        return np.array([count, mean, (sums[2] / count - mean**2).clip(0) / (count - 1)])

    count, mean, variance = summary(arms)
    other, base, spread = (0, 0, 0) if production is None else summary(production)
    errors = np.sqrt(variance + spread)
    lower = (
        mean - base - half_width(errors, count + other, alpha / len(mean), tunings[:, None, None])
    )
    proven = ((lower > 0) & (errors > 0)).any(axis=1)
    first = proven.argmax(axis=1)
    winners = lower[np.arange(len(tunings)), :, first].argmax(axis=1)
    return np.where(proven.any(axis=1), looks[first], np.inf), winners


def _drawn(population: Floats, sizes: Ints, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """The population's distinct columns, and how often each has come by each look."""
    keys = np.random.default_rng(0).random(len(population)) @ population
    _, places, counts = np.unique(keys, return_index=True, return_counts=True)
    return population[:, places], rng.multinomial(sizes, counts / counts.sum()).cumsum(axis=0) * 1.0

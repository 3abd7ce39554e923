"""The offline and online strategies that the paper compares. Scores are maximised."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.stats import norm

from promotion.arrays import Floats
from promotion.online.elimination import Elimination, HoeffdingBounds, eliminate
from promotion.search.cas import STARTS, ConstraintActiveSearch
from promotion.search.coverage import sobol
from promotion.search.selection import dpp_mode
from promotion.search.surrogate import Surrogate

Objective = Callable[[Floats], float]


@dataclass(frozen=True)
class Searched:
    search: ConstraintActiveSearch
    points: Floats
    scores: Floats

    def satisfactory(self, at_least: int = 1) -> np.ndarray:
        return np.flatnonzero(self.scores >= self.search.threshold(self.scores, at_least))

    def staged(self, k: int) -> list[int]:
        """The product's choice: the best trial, and the DPP mode given it."""
        return self.search.select(self.points, self.scores, self.satisfactory(k), k)

    def dpp(self, k: int) -> list[int]:
        """The paper's choice: the DPP mode, or the best trial if none is satisfactory."""
        if not len(good := self.satisfactory()):
            return [int(self.scores.argmax())]
        kernel = self.search.posterior(self.points, self.scores, self.scores[good].min()).kernel
        matrix = kernel(self.points[good], self.points[good])
        modes = (dpp_mode(matrix, k, first) for first in range(len(good)))
        return good[max(modes, key=lambda mode: np.linalg.det(matrix[np.ix_(mode, mode)]))].tolist()


def cas(
    objective: Objective,
    dimensions: int,
    trials: int,
    seed: int,
    threshold: float | None = None,
    radius: float | None = None,
    ahead: int = 1,
) -> Searched:
    """Suggestions run `ahead` trials ahead of the results that they use."""
    search = ConstraintActiveSearch(dimensions, seed, threshold, radius)
    points, scores = np.empty((0, dimensions)), np.empty(0)
    for number in range(trials):
        known = max(0, number + 1 - ahead)
        point = search.suggest(points[:known], scores[:known], points[known:])
        points, scores = np.vstack([points, point]), np.append(scores, objective(point))
    return Searched(search, points, scores)


def bayesian_optimisation(
    objective: Objective, dimensions: int, trials: int, seed: int
) -> tuple[Floats, Floats]:
    """Expected improvement on the product's GP, over a Sobol pool that is then refined."""
    rng, surrogate = np.random.default_rng(seed), Surrogate(dimensions)
    points = sobol(dimensions, STARTS * dimensions, seed)
    scores = np.array([objective(point) for point in points])
    while len(points) < trials:
        posterior = surrogate.posterior(points, scores, scores.max())
        pool = (sobol(dimensions, 2048) + rng.random(dimensions)) % 1
        best = points[np.argsort(-scores)[:4]]
        for spread in (0.1, 0.03, 0.01):
            near = rng.choice(best, 512) + rng.normal(0, spread, (512, dimensions))
            pool = np.vstack([pool, near.clip(0, 1)])
            excess, deviation = posterior.excess(pool)
            improvement = excess * norm.cdf(excess / deviation) + deviation * norm.pdf(
                excess / deviation
            )
            pool = best = pool[np.argsort(-improvement)[:4]]
        points, scores = np.vstack([points, best[0]]), np.append(scores, objective(best[0]))
    return points, scores


def algorithm_2(
    means: Floats, rounds: int, y0: float, eta: float, rng: np.random.Generator, explore: int = 0
) -> Elimination:
    """On Bernoulli rewards, after `explore` draws spread evenly."""
    bounds = HoeffdingBounds(lambda arm: float(rng.random() < means[arm]), len(means), eta)
    for draw in range(explore):
        bounds.draw(draw % len(means), np.ones(len(means), dtype=bool))
    return eliminate(bounds, range(rounds - explore), y0)


def ucb(means: Floats, rounds: int, eta: float, rng: np.random.Generator) -> int:
    """The same bounds, with no threshold."""
    return algorithm_2(means, rounds, -np.inf, eta, rng).most_drawn

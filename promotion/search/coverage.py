"""Expected Coverage Increase (the paper's Appendix A), and where it is highest.

    ECI(x) = ∫ P(x' is satisfactory) dx'  over the x' in the cube that lie within r of x,
                                           but not within r of any trial

On a weighted pool of points this is a weighted cover, which needs no gradients.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import gamma, pi

import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

from promotion.arrays import Floats, Mask
from promotion.search.kernel import squared_distances

# Points in the first pool, and in each refinement of it.
POOL = 2048
# At each refinement, the number of centres still in the running.
RUNNERS = (16, 8, 4, 2, 1)
# The heaviest points get small balls of their own: how many, and how wide in radii.
HEAVY, NARROW = 16, 0.45


@dataclass(frozen=True)
class Coverage:
    """ECI, given P(satisfactory) and the points already `covered`, shape (n, d)."""

    probability: Callable[[Floats], Floats]
    covered: Floats
    radius: float

    def density(self, points: Floats) -> Floats:
        """The integrand at each of `points`."""
        density = np.zeros(len(points))
        free = np.flatnonzero(((points >= 0) & (points <= 1)).all(axis=1))
        free = free[~_within(self.covered, points[free], self.radius).any(axis=0)]
        density[free] = self.probability(points[free])
        return density

    def increase(self, centres: Floats, samples: int = 1024) -> Floats:
        """ECI at each centre as a share of its ball, by quasi-Monte Carlo."""
        ball = self.radius * unit_ball(centres.shape[1], samples)
        return np.array([self.density(centre + ball).mean() for centre in centres])

    def best(self, hints: Floats, rng: np.random.Generator) -> Floats:
        """A point of nearly maximal ECI. `hints` are the satisfactory trials.

        A fixed pool is sparse where little is left to cover. So it is refined, again and again,
        around the best centres so far and around the points that carry most of the weight.
        """
        pool = _Pool(self, rng)
        pool.refine(hints, 1.5 * self.radius)
        if not len(pool.points):
            # All is covered, or hopeless. The widest gap between trials is then the best bet.
            gaps = squared_distances(self.covered, pool.spread).min(axis=0)
            return np.asarray(pool.spread[(gaps * (self.probability(pool.spread) + 1e-9)).argmax()])

        centres = pool.points[:0]
        for count in RUNNERS:
            heavy = pool.heaviest(HEAVY)
            centres = pool.climb(np.concatenate([centres, heavy]))[:count]
            pool.refine(centres, 1.15 * self.radius)
            pool.refine(pool.heaviest(HEAVY), NARROW * self.radius)
        return np.asarray(pool.climb(centres)[0], dtype=np.float64)


class _Pool:
    """An importance sample of ECI's integrand, drawn from the whole cube and from chosen balls.

    A point's weight is the integrand over the number of draws per unit of volume there.
    """

    def __init__(self, coverage: Coverage, rng: np.random.Generator) -> None:
        self._coverage, self._rng = coverage, rng
        self._dimensions = dimensions = coverage.covered.shape[1]
        self.spread = (sobol(dimensions, POOL) + rng.random(dimensions)) % 1
        self.points: Floats = np.empty((0, dimensions), dtype=np.float32)
        self._density: Floats = np.empty(0)
        self._draws: Floats = np.empty(0)
        self._balls: list[tuple[Floats, float, float]] = []
        self._add(self.spread)

    def refine(self, centres: Floats, radius: float) -> None:
        dimensions, each = self._dimensions, max(1, POOL // len(centres))
        draws = each / ball_volume(dimensions, radius)
        self._balls.append((centres, radius, draws))
        self._draws = self._draws + draws * _within(centres, self.points, radius).sum(axis=0)
        rotation = np.linalg.qr(self._rng.normal(size=(dimensions, dimensions))).Q
        ball = unit_ball(dimensions, POOL)[: each * len(centres)] @ (radius * rotation)
        self._add(np.repeat(centres, each, axis=0) + ball)

    def heaviest(self, count: int) -> Floats:
        """Distinct points, drawn in proportion to their weight."""
        keys = np.log(self._weights()) + self._rng.gumbel(size=len(self._draws))
        return self.points[np.argsort(-keys)[:count]]

    def climb(self, centres: Floats) -> Floats:
        """Move each centre uphill, and return them with the best cover first."""
        radius, weights = self._coverage.radius, self._weights().astype(np.float32)
        for step in (0.3, 0.15, 0.08):
            # ECI's gradient is the pull of the points at the ball's edge.
            distances = squared_distances(centres, self.points)
            inside = distances < radius**2
            edge = (np.abs(distances - radius**2) < 0.4 * radius**2) * weights
            pull = edge @ self.points - edge.sum(axis=1, keepdims=True) * centres
            pull *= step * radius / (np.linalg.norm(pull, axis=1, keepdims=True) + 1e-30)
            moved = np.clip(centres + pull, 0, 1)
            before, after = inside @ weights, _within(moved, self.points, radius) @ weights
            centres = np.where((after > before)[:, None], moved, centres)
        return np.asarray(centres[np.argsort(-np.maximum(before, after), kind="stable")])

    def _weights(self) -> Floats:
        # A lone point of a sparse pool must not pass for more than a part of one ball.
        fewest = 16 / ball_volume(self._dimensions, self._coverage.radius)
        weights = self._density / np.maximum(self._draws, fewest)
        return np.asarray(weights / weights.max())

    def _add(self, points: Floats) -> None:
        points = points.astype(np.float32)
        density = self._coverage.density(points)
        matters = density > 1e-4 * max(density.max(), self._density.max(initial=1e-100))
        points = points[matters]
        draws = np.full(len(points), float(POOL))
        for centres, radius, extra in self._balls:
            draws += extra * _within(centres, points, radius).sum(axis=0)
        self.points = np.concatenate([self.points, points])
        self._density = np.concatenate([self._density, density[matters]])
        self._draws = np.concatenate([self._draws, draws])


@cache
def sobol(dimensions: int, count: int, seed: int = 0) -> Floats:
    """The first `count` points of a scrambled Sobol sequence in the unit cube."""
    points = qmc.Sobol(dimensions, rng=seed).random_base2((count - 1).bit_length())
    return np.asarray(points[:count])


@cache
def unit_ball(dimensions: int, count: int) -> Floats:
    """Quasi-random points, uniform in the unit ball."""
    cube = sobol(dimensions + 1, count)
    directions = ndtri(cube[:, 1:].clip(1e-9, 1 - 1e-9))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return np.asarray(directions * cube[:, :1] ** (1 / dimensions))


def _within(centres: Floats, points: Floats, radius: float) -> Mask:
    """Shape (centres, points)."""
    return squared_distances(centres.astype(points.dtype), points) < radius**2


def ball_volume(dimensions: int, radius: float) -> float:
    return float(pi ** (dimensions / 2) * radius**dimensions / gamma(dimensions / 2 + 1))

"""Constraint Active Search (the paper's Algorithm 3), one suggestion at a time.

Points lie in the unit cube. Scores are maximised, and NaN marks a trial that failed.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from threadpoolctl import ThreadpoolController

from promotion.arrays import Floats, Ints
from promotion.search.coverage import Coverage, ball_volume, sobol
from promotion.search.kernel import Kernel
from promotion.search.selection import dpp_mode, eci_subselection
from promotion.search.surrogate import FitKernel, Posterior, Surrogate, fit_here

# Appendix G.2: the coverage radius over √d, and the Sobol trials per dimension.
RADIUS = 0.15
STARTS = 2
# In five dimensions or fewer, a few balls of that radius would swallow the satisfactory region.
# So none may exceed this share of the cube, which gives the paper's own 0.08 in two.
LARGEST_BALL = 0.02
# Without a given τ, this share of the trials so far counts as satisfactory.
SATISFACTORY_SHARE = 0.2
# Once the satisfactory region is covered, ECI would send the rest of the budget to hopeless
# corners. So the ball's volume halves, up to HALVINGS times, when the best ECI falls below the
# first of these shares of a ball, and doubles back when it rises above the second.
SATURATED, ROOMY = 0.02, 0.25
HALVINGS = 8


class ConstraintActiveSearch:
    """Suggests trials that spread over the region where the score reaches `threshold`.

    A given `radius` is fixed, as in the paper. A given `kernel` spares learning the score's.
    """

    def __init__(
        self,
        dimensions: int,
        seed: int,
        threshold: float | None,
        radius: float | None = None,
        fit: FitKernel = fit_here,
        kernel: Kernel | None = None,
    ) -> None:
        largest = (LARGEST_BALL / ball_volume(dimensions, 1.0)) ** (1 / dimensions)
        self._full_radius = radius or min(RADIUS * dimensions**0.5, largest)
        self._halvings, self._most_halvings = 0, 0 if radius else HALVINGS
        self._dimensions, self._seed, self._given = dimensions, seed, threshold
        self.surrogate = Surrogate(dimensions, fit, kernel)
        self._others: dict[int, Surrogate] = defaultdict(lambda: Surrogate(dimensions, fit))
        self._threads = ThreadpoolController()

    @property
    def radius(self) -> float:
        return float(self._full_radius * 0.5 ** (self._halvings / self._dimensions))

    def threshold(self, scores: Floats, at_least: int = 1) -> float:
        """τ as given, or else following the trials, low enough for `at_least` of them."""
        if self._given is not None:
            return self._given
        ranked = np.sort(scores[np.isfinite(scores)])[::-1]
        count = max(at_least, round(SATISFACTORY_SHARE * len(ranked)))
        return float(ranked[:count][-1])

    def suggest(
        self, points: Floats, scores: Floats, pending: Floats, slacks: Sequence[Floats] = ()
    ) -> Floats:
        """The next trial, given the finished ones and the `pending` ones still in training.

        Each of `slacks` says by how much each trial meets one further constraint.
        """
        covered = np.concatenate([points, pending])
        number = len(covered)
        if number < STARTS * self._dimensions or np.isfinite(scores).sum() < 2:
            return np.asarray(sobol(self._dimensions, number + 1, self._seed)[number])
        usable = feasible(scores, slacks)
        usable = scores if np.isnan(usable).all() else usable
        # While nothing reaches a given τ, P(satisfactory) is about 0 everywhere and shows no way.
        aim = min(self.threshold(usable), float(np.nanmax(usable)))
        # These matrices are too small to gain from threads, and trials need the cores.
        with self._threads.limit(limits=1):
            coverage = Coverage(self.probability(points, scores, aim, slacks), covered, self.radius)
            best = coverage.best(points[usable >= aim], np.random.default_rng([self._seed, number]))
            increase = float(coverage.increase(best[None])[0])
        change = (increase < SATURATED) - (increase > ROOMY)
        self._halvings = min(max(self._halvings + change, 0), self._most_halvings)
        return best

    def select(
        self,
        points: Floats,
        scores: Floats,
        good: Ints,
        k: int,
        method: str = "dpp",
        slacks: Sequence[Floats] = (),
    ) -> list[int]:
        """Up to k diverse trials of the `good` ones, the best of which is always among them."""
        if len(good) > k:
            first, threshold = int(scores[good].argmax()), float(scores[good].min())
            if method == "dpp":
                kernel = self.posterior(points, scores, threshold).kernel
                good = good[dpp_mode(kernel(points[good], points[good]), k, first)]
            else:
                probability = self.probability(points, scores, threshold, slacks)
                good = good[
                    eci_subselection(
                        points[good], k, first, Coverage(probability, points[:0], self.radius)
                    )
                ]
        return sorted(good.tolist(), key=lambda index: -scores[index])

    def probability(
        self, points: Floats, scores: Floats, threshold: float, slacks: Sequence[Floats] = ()
    ) -> Callable[[Floats], Floats]:
        """P(satisfactory): a product, with one GP for the score and one for each constraint."""
        parts = [self.posterior(points, scores, threshold)]
        for index, slack in enumerate(slacks):
            aim = min(0.0, float(np.nanmax(slack)))
            parts.append(self._others[index].posterior(points, _tame(slack, aim), aim))
        return lambda where: np.prod([part(where) for part in parts], axis=0)

    def posterior(self, points: Floats, scores: Floats, threshold: float) -> Posterior:
        return self.surrogate.posterior(points, _tame(scores, threshold), threshold)


def lookahead(trials: int, workers: int) -> int:
    """How many trials may be pending: enough to keep workers busy, but few in a short search."""
    return max(workers, min(max(6, 2 * workers), trials // 10))


def feasible(scores: Floats, slacks: Sequence[Floats]) -> Floats:
    """The scores, with NaN for each trial that breaks a constraint."""
    return np.where(np.all([slack >= 0 for slack in slacks], axis=0), scores, np.nan)


def _tame(scores: Floats, threshold: float) -> Floats:
    """Raise failures and outliers to a floor, so that the GP models the differences near τ."""
    low, high = np.nanquantile(scores, [0.25, 0.75])
    fence = min(low, threshold) - 3 * (high - low)
    worst = np.nanmin(scores)
    floor = max(worst, fence) if high > low else worst
    failure = floor if floor < threshold else threshold - (np.nanstd(scores) or 1.0)
    return np.where(np.isnan(scores), failure, np.maximum(scores, floor))

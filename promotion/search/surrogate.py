"""The Gaussian process that models the offline score: constant mean, Matérn 5/2."""

import logging
from collections.abc import Callable

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.special import ndtr

from promotion.arrays import Floats
from promotion.errors import first_line
from promotion.search.kernel import Kernel

log = logging.getLogger(__name__)

# Hyperparameters are learned again once the trials have grown by this factor.
REFIT_GROWTH = 1.25


class Posterior:
    """P(score ≥ τ) anywhere in the cube, given a kernel and the trials.

    GPyTorch would give the same numbers. One factorisation here serves thousands of points at
    a fraction of its cost per call, in single precision.
    """

    def __init__(self, kernel: Kernel, points: Floats, scores: Floats, threshold: float) -> None:
        covariance = kernel(points, points) + kernel.noise * np.eye(len(points))
        whiten = solve_triangular(cholesky(covariance, lower=True), np.eye(len(points)), lower=True)
        self.kernel = kernel
        self._points = points.astype(np.float32)
        self._whiten = whiten.T.astype(np.float32)
        self._residuals = (whiten @ (_standardise(scores, scores) - kernel.mean)).astype(np.float32)
        self._threshold = float(_standardise(np.array(threshold), scores)) - kernel.mean

    def __call__(self, points: Floats) -> Floats:
        excess, deviation = self.excess(points)
        return np.asarray(ndtr(excess / deviation))

    def excess(self, points: Floats) -> tuple[Floats, Floats]:
        """The mean and standard deviation of score − τ, in standardised units."""
        features = self.kernel(points.astype(np.float32), self._points) @ self._whiten
        variance = np.maximum(1 - np.einsum("ij,ij->i", features, features), 1e-6)
        return (features @ self._residuals).astype(np.float64) - self._threshold, np.sqrt(variance)


# From points, standardised scores and the kernel to start at. See `fitting.fit_kernel`.
FitKernel = Callable[[Floats, Floats, Kernel], Kernel]


def fit_here(points: Floats, targets: Floats, start: Kernel) -> Kernel:
    from promotion.search.fitting import fit_kernel  # slow to import

    return fit_kernel(points, targets, start)


class Surrogate:
    """Learns the kernel with BoTorch, each fit starting from the last. A `given` one stays."""

    def __init__(
        self, dimensions: int, fit: FitKernel = fit_here, given: Kernel | None = None
    ) -> None:
        self.kernel = given or Kernel(np.full(dimensions, 0.5), mean=0.0, noise=0.01)
        self._fit, self._fitted_on = fit, np.inf if given else 0
        self.learned: Kernel | None = None

    def posterior(self, points: Floats, scores: Floats, threshold: float) -> Posterior:
        if len(points) >= REFIT_GROWTH * self._fitted_on and np.ptp(scores) > 0:
            self._fitted_on = len(points)
            try:
                targets = _standardise(scores, scores)
                self.kernel = self.learned = self._fit(points, targets, self.kernel)
            except (RuntimeError, ValueError) as error:
                log.warning("The GP fit failed, so its last kernel stays: %s", first_line(error))
        return Posterior(self.kernel, points, scores, threshold)


def _standardise(values: Floats, scores: Floats) -> Floats:
    return np.asarray((values - scores.mean()) / (scores.std() or 1.0))

"""ALExp as a canary's policy. It only shares out traffic; the gate still decides.

An action is an answer. Each model is an agent that always plays its own answer, and whose one
feature says whether it would have given the answer that was served. A Lasso of reward on those
features estimates what every agent would have earned, played or not.
"""

import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import softmax

from promotion.arrays import Floats, Ints, Mask

# η_t and λ_t, in units of the reward's standard deviation over √t.
SENSITIVITY, PENALTY = 2.0, 0.1


@dataclass(frozen=True)
class AlexpSums:
    """Sums over requests: the products of (1, features, reward), and which models agreed."""

    moments: Floats
    agreement: Floats

    @classmethod
    def empty(cls, models: int) -> Self:
        return cls(np.zeros((models + 2, models + 2)), np.zeros((models, models)))

    def plus(self, same: Mask, served: Ints, rewards: Floats, weights: Floats) -> Self:
        """Add requests. `same` has shape (models, models, requests)."""
        rows = np.vstack([np.ones(len(served)), same[:, served, np.arange(len(served))], rewards])
        agreement = np.einsum("jmr,r->jm", same, weights)
        return type(self)(self.moments + (rows * weights) @ rows.T, self.agreement + agreement)

    def weights(self, active: Mask) -> Floats:
        """q_j ∝ exp(η_t · t · r̂_j) over the active arms."""
        from sklearn.linear_model import lasso_path  # slow to import

        count = max(self.moments[0, 0], 1.0)
        means = self.moments[0, 1:] / count
        covariance = self.moments[1:, 1:] / count - np.outer(means, means)
        if not covariance[-1, -1] > 1e-12 * means[-1] ** 2:
            return np.asarray(active / active.sum())
        deviation = np.sqrt(covariance[-1, -1])
        # Any rows with this covariance have the same Lasso solution as the requests themselves.
        variances, axes = np.linalg.eigh(covariance)
        rows = (axes * np.sqrt(variances.clip(0) * len(covariance))).T
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            path = lasso_path(
                rows[:, :-1], rows[:, -1] / deviation, alphas=[PENALTY / np.sqrt(count)]
            )
        estimates = (path[1][:, 0] @ self.agreement / count)[1:]
        return np.asarray(
            softmax(np.where(active, SENSITIVITY * np.sqrt(count) * estimates, -np.inf))
        )

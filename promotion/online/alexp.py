"""ALExp: online model selection whose cost grows with the logarithm of the number of models.

From Kassraie, Emmenegger, Krause and Pacchiano, "Anytime Model Selection in Linear Bandits".
Each of M agents believes that the reward is linear in its own feature map. One agent acts at a
time, and a group Lasso over all the maps estimates what the others would have earned.

`features` has shape (M, actions, d): every map at every action. Pad narrower maps with zeros.

>>> actions = np.linspace(-1, 1, 21)
>>> features = np.stack([actions, actions**2])[..., None]
>>> learner = ALExp(features, np.random.default_rng(0))
>>> for _ in range(30):
...     action = learner.pull()
...     learner.update(action, actions[action])
>>> learner.weights.round(2).tolist()
[1.0, 0.0]
"""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from promotion.arrays import Floats, Ints
from promotion.errors import InputError


@dataclass(frozen=True)
class Schedules:
    """Anytime schedules, for rewards and features of about unit size."""

    gamma: float = 0.03
    eta: float = 3.0
    lam: float = 0.01

    def __post_init__(self) -> None:
        if not (self.gamma >= 0 and self.eta > 0 and self.lam > 0):
            raise InputError(f"gamma must be at least 0, and eta and lam above 0: {self}")

    def exploration(self, t: int) -> float:
        return float(min(1.0, self.gamma * t**-0.25))

    def sensitivity(self, t: int) -> float:
        return float(self.eta * t**-0.5)

    def penalty(self, t: int) -> float:
        return float(self.lam * t**-0.5)


def _maps(features: Floats) -> Floats:
    if len({np.shape(each) for each in features}) > 1:
        raise InputError("features must be maps of one shape; pad narrower maps with zeros")
    maps = np.asarray(features, dtype=float)
    if maps.ndim != 3 or not maps.size:
        raise InputError(f"features must have shape (maps, actions, d), not {maps.shape}")
    if not np.isfinite(maps).all():
        raise InputError("features must be finite")
    return maps


class Agents:
    """A ridge regression for each map, all updated together. With `optimism` 0 they are greedy."""

    def __init__(self, features: Floats, optimism: float = 1.0, ridge: float = 0.01) -> None:
        if not optimism >= 0:
            raise InputError(f"optimism must be at least 0, not {optimism}")
        models, _, width = features.shape
        self._features, self._optimism = features, optimism
        self._inverse = np.tile(np.eye(width) / ridge, (models, 1, 1))
        self._means = np.zeros(features.shape[:2])
        self._variances = np.square(features).sum(axis=2) / ridge
        self._ridge = ridge

    def choices(self) -> Ints:
        """Each agent's action: argmax of θᵀφ + optimism · √ridge · ‖φ‖ in the norm of V⁻¹."""
        bonus = self._optimism * np.sqrt(self._ridge * np.maximum(self._variances, 0))
        return np.asarray((self._means + bonus).argmax(axis=1))

    def update(self, action: int, reward: float) -> None:
        """By Sherman and Morrison's formula, so that nothing is ever inverted."""
        gain = self._inverse @ self._features[:, action, :, None]
        reach = (self._features @ gain)[..., 0]
        shrink = 1 / (1 + reach[:, [action]])
        self._means += reach * shrink * (reward - self._means[:, [action]])
        self._variances -= np.square(reach) * shrink
        self._inverse -= gain * gain.transpose(0, 2, 1) * shrink[..., None]


class GroupLasso:
    """argmin ‖y − Φθ‖² / 2t + λ Σ_j ‖θ_j‖, each time starting from the last solution."""

    def __init__(self, features: Floats) -> None:
        try:
            import celer
        except ImportError:
            raise InputError("ALExp needs the package's `alexp` extra") from None
        models, actions, width = features.shape
        self._design = features.transpose(1, 0, 2).reshape(actions, models * width)
        self._solver = celer.GroupLasso(
            width, tol=1e-3, max_iter=5, max_epochs=200, fit_intercept=False, warm_start=True
        )
        self._actions: list[int] = []
        self._rewards: list[float] = []

    def add(self, action: int, reward: float) -> None:
        if not isinstance(action, int | np.integer) or not 0 <= action < len(self._design):
            raise InputError(f"action {action} is not an index from 0 to {len(self._design) - 1}")
        if reward is None or not np.isfinite(reward):
            raise InputError(f"the reward must be finite, not {reward}")
        self._actions.append(action)
        self._rewards.append(reward)

    def estimate(self, penalty: float) -> Floats:
        """The reward of every action."""
        self._solver.alpha = penalty
        # The next fit carries on from this one, so none has to converge.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            self._solver.fit(self._design[self._actions], np.array(self._rewards))
        return np.asarray(self._design @ self._solver.coef_)


class ALExp:
    """The talk's Algorithm 1. Call `pull`, then `update` with the reward."""

    def __init__(
        self,
        features: Floats,
        rng: np.random.Generator | int,
        schedules: Schedules | None = None,
        optimism: float = 2.0,
    ) -> None:
        features = _maps(features)
        self._agents, self._lasso = Agents(features, optimism), GroupLasso(features)
        self._rng, self._schedules = np.random.default_rng(rng), schedules or Schedules()
        self._actions = features.shape[1]
        self._choices = self._agents.choices()
        self._totals = np.zeros(len(features))
        self._steps = 0

    @property
    def weights(self) -> Floats:
        """q_j ∝ exp(η_t Σ_s r̂_sj), the chance that agent j acts next."""
        return np.asarray(softmax(self._schedules.sensitivity(max(self._steps, 1)) * self._totals))

    def pull(self) -> int:
        if self._rng.random() < self._schedules.exploration(self._steps + 1):
            return int(self._rng.integers(self._actions))
        return int(self._rng.choice(self._choices, p=self.weights))

    def update(self, action: int, reward: float) -> None:
        self._lasso.add(action, reward)  # first, since it refuses bad input
        self._agents.update(action, reward)
        self._steps += 1
        self._choices = self._agents.choices()
        self._totals += self._lasso.estimate(self._schedules.penalty(self._steps))[self._choices]


class ExploreThenCommit:
    """Act at random for `explore` steps, and ever after take the group Lasso's best action."""

    def __init__(
        self, features: Floats, rng: np.random.Generator | int, explore: int, penalty: float = 0.002
    ) -> None:
        if explore < 1:
            raise InputError(f"explore must be at least one step, not {explore}")
        features = _maps(features)
        self._lasso, self._actions = GroupLasso(features), features.shape[1]
        self._rng = np.random.default_rng(rng)
        self._left, self._penalty, self._best = explore, penalty, 0

    def pull(self) -> int:
        return int(self._rng.integers(self._actions)) if self._left else self._best

    def update(self, action: int, reward: float) -> None:
        if self._left:
            self._lasso.add(action, reward)
            self._left -= 1
            self._best = int(self._lasso.estimate(self._penalty).argmax())

"""Unbiased observations of each arm's advantage over the baseline, which is model 0."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import stdtrit

from promotion.arrays import Floats, Ints, Mask, ratio, sums_by
from promotion.online.bounds import Observations
from promotion.online.rewards import Reward, Truth

# Of the per-request bound, however few units carry the requests.
MIN_DEGREES_OF_FREEDOM = 4


@dataclass(frozen=True)
class Responses:
    """What every model answered, and what serving that answer earns: (models, requests).

    Known beforehand: `least` and `most` bound each reward, and `low` and `high`, which lack the
    baseline's row, bound each arm's reward minus the baseline's. `hints`, of one row, sums up the
    baseline's prediction, which tells something of how easy a request is.
    """

    answers: Floats
    rewards: Floats
    least: Floats
    most: Floats
    low: Floats
    high: Floats
    hints: Floats

    @classmethod
    def of(cls, reward: Reward, predictions: Floats, truth: Truth) -> Self:
        earned = reward.earned(predictions, truth)
        least, most = (np.broadcast_to(end, earned.shape) for end in reward.limits(predictions))
        low, high = (np.broadcast_to(end, earned[1:].shape) for end in reward.spread(predictions))
        hints = _hints(predictions[0], truth)[None]
        return cls(reward.answers(predictions, truth), earned, least, most, low, high, hints)

    def __len__(self) -> int:
        return int(self.rewards.shape[1])

    def __getitem__(self, requests: Ints | slice) -> Self:
        return type(self)(*(array[:, requests] for array in vars(self).values()))

    def alike(self) -> Mask:
        """Which models gave the same answer: (models, models, requests)."""
        itself = np.eye(len(self.answers), dtype=bool)[..., None]  # NaN is not equal to itself
        return np.asarray((self.answers[:, None] == self.answers[None]) | itself)

    def unshared(self, rewards: Floats) -> Self:
        """With these served `rewards`, and no two models' answers alike."""
        answers = np.arange(len(self.rewards), dtype=float)[:, None]
        answers, rewards = np.broadcast_arrays(answers, rewards)
        return replace(self, answers=answers, rewards=rewards)


@dataclass(frozen=True)
class Draws:
    """The model that served each request, and the chance that each had: (models, requests)."""

    served: Ints
    chances: Floats

    @property
    def precision(self) -> Floats:
        """p_k p_0 / (p_k + p_0), for each arm and request."""
        return ratio(self.chances[1:] * self.chances[0], self.chances[1:] + self.chances[0])


def _hints(predictions: Floats, truth: Truth) -> Floats:
    """The positive class's probability, or else a request's highest probability or score."""
    if predictions.ndim == 2:
        return np.asarray(predictions[1] if len(predictions) == 2 else predictions.max(axis=0))
    by_row = len(truth.starts) == len(predictions)
    return predictions if by_row else np.maximum.reduceat(predictions, truth.starts)


def paired(responses: Responses) -> Observations:
    """The advantages in shadow, where every model is scored against the same label."""
    differences = responses.rewards[1:] - responses.rewards[0]
    return Observations.of(differences, responses.low, responses.high)


def shared(responses: Responses, draws: Draws, centre: Floats | float) -> Observations:
    """In a canary, the served reward belongs to every model that gave the served answer.

        D_k = (reward − c) · (1[answer_k = served] − 1[answer_0 = served]) / π

    π is the chance that this answer would be served. It and c, the `centre`, must not depend on
    this request's draw. Only the reward of the served model is read.

    Requests are weighted by their precision. Unweighted, the wide ranges
    of a ramp's first step would swamp all that comes after. An arm with p_k = 0 sees nothing.
    """
    served, chances, requests = draws.served, draws.chances, np.arange(len(responses))
    same = responses.alike()
    inverse = ratio(1.0, np.einsum("mr,kmr->kr", chances, same))
    differs = ~same[0, 1:]

    surprise = responses.rewards[served, requests] - centre
    credit: Floats = np.where(same[:, served, requests], inverse * surprise, 0.0)
    least: Floats = inverse * np.minimum(responses.least - centre, 0.0)
    most: Floats = inverse * np.maximum(responses.most - centre, 0.0)
    # Nested in one call, these overloads take mypy several minutes.
    lowest: Floats = np.minimum(least[1:], -most[0])
    highest: Floats = np.maximum(most[1:], -least[0])
    values: Floats = np.where(differs, credit[1:] - credit[0], 0.0)
    low: Floats = np.where(differs, lowest, 0.0)
    high: Floats = np.where(differs, highest, 0.0)
    return Observations(values, low, high, draws.precision)


def leverage(responses: Responses, draws: Draws) -> Floats:
    """Σ_k (weight · ∂D_k/∂c)², for each request.

    The mean reward under these weights is the c that gives `shared` the least variance. Requests
    on which all models agree, often the easy ones, have no say in it.
    """
    served = responses.answers[draws.served, np.arange(len(responses))]
    agrees = responses.answers == served
    slopes = ratio(
        draws.precision * (agrees[1:] != agrees[0]), (draws.chances * agrees).sum(axis=0)
    )
    return np.asarray(np.square(slopes).sum(axis=0))


@dataclass(frozen=True)
class PerRequest:
    """The advantage per request, where units are what is independent: a ratio of sums over units.

    It keeps sums of R, N, R², RN and N² over units with total reward R from N requests.
    `moments` has shape (5, 2, arms): for each arm, and for the baseline it is compared with.
    `request_moments` has the same sums over single requests; an older checkpoint lacks them.
    """

    moments: Floats
    request_moments: Floats | None = None

    @classmethod
    def of(cls, totals: Floats, counts: Floats, units: Ints) -> Self:
        """Sum up requests, from arrays of shape (2, arms, requests) and each request's unit."""
        unit_totals = np.array([sums_by(units, side) for side in totals])
        unit_counts = np.array([sums_by(units, side) for side in counts])
        return cls(_sum_moments(unit_totals, unit_counts), _sum_moments(totals, counts))

    def __add__(self, other: Self) -> Self:
        terms = [term for term in (self.request_moments, other.request_moments) if term is not None]
        return type(self)(self.moments + other.moments, np.sum(terms, axis=0) if terms else None)

    @property
    def mean(self) -> Floats:
        own, baseline = ratio(self.moments[0], self.moments[1])
        return np.asarray(np.where(self.moments[1, 0] > 0, own - baseline, np.nan))

    def upper(self, alpha: float) -> Floats:
        """By the delta method, with errors clustered by unit.

        A dominant unit has a residual near 0, so the clustered variance is then far too small.
        The variance of independent requests is its floor, and Student's t allows for the
        effective number of units, (ΣN)² / ΣN².
        """
        variance = _compute_ratio_variance(self.moments)
        if self.request_moments is not None:
            variance = np.maximum(variance, _compute_ratio_variance(self.request_moments))
        effective_unit_count = ratio(self.moments[1, 0] ** 2, self.moments[4, 0])
        degrees_of_freedom = np.maximum(effective_unit_count - 1, MIN_DEGREES_OF_FREEDOM)
        return np.asarray(self.mean - stdtrit(degrees_of_freedom, alpha) * np.sqrt(variance))


def _sum_moments(totals: Floats, counts: Floats) -> Floats:
    terms = totals, counts, totals**2, totals * counts, counts**2
    return np.array([term.sum(axis=-1) for term in terms])


def _compute_ratio_variance(moments: Floats) -> Floats:
    totals, counts, squares, products, count_squares = moments
    means = ratio(totals, counts)
    variance = ratio(squares - 2 * means * products + means**2 * count_squares, counts**2)
    return np.asarray(variance.sum(axis=0).clip(0))

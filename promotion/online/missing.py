"""Whether the requests that never got a label could be hiding a worse model.

Leaving them out is harmless only if labels go missing by chance. When they do not, as when slow
outcomes miss their window, a model that leans towards the outcomes that do arrive looks better
than it is. The outcomes are unknown, but every model's predictions are not, and stand in for them.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import ndtri

from promotion.arrays import Floats, Ints, Mask, ratio, sums_by
from promotion.online.bounds import Tally
from promotion.online.rewards import Reward, Truth

# The chance that labels which are missing at random are taken to depend on the predictions.
FALSE_ALARMS = 0.002
# A winner is in doubt if missing labels could explain this share of its advantage.
EXPLAINED = 0.5
# Each arm has this many signals, in this order. After all arms' come production's own outputs.
GAIN, WORST, MIDDLE, GAP, DISTANCE = range(SIGNALS := 5)


@dataclass(frozen=True)
class Missing:
    """Sums of 1, y, s, s² and y·s, for each signal s, by day and by whether there is a label y.

    `moments` has shape (5, signals, 2 · days). Requests are compared within their day, so a day
    that has no labels yet raises no doubt. `unscored` requests have neither label nor prediction,
    and `problem` says why.
    """

    moments: Floats | None = None
    unscored: int = 0
    problem: str = ""
    plain: bool = False  # whether y is the outcome, as one number

    def plus(
        self,
        reward: Reward,
        predictions: Floats,
        truth: Truth,
        gains: Floats | float,
        labelled: Mask,
        days: Ints,
    ) -> Self:
        """Add requests.

        `gains` are the arms' advantages. Only a `labelled` request's are read.
        """
        signals = _signals(reward, predictions, truth, np.where(labelled, gains, 0.0))
        # With several rows to a request or several classes, no one number is the outcome.
        plain = len(truth.labels) == len(days) and predictions.shape[1:-1] in ((), (2,))
        outcomes = (truth.labels * labelled if plain else np.zeros(len(days)))[None]
        size = max(2 * int(days.max()) + 2, 0 if self.moments is None else self.moments.shape[2])
        terms = np.ones_like(outcomes), outcomes, signals, signals**2, outcomes * signals
        sums = [sums_by(2 * days + labelled, term, size) for term in terms]
        moments = np.array(np.broadcast_arrays(*sums))
        if self.moments is not None:
            moments[..., : self.moments.shape[2]] += self.moments
        return replace(self, moments=moments, plain=plain)

    def without_scores(self, requests: int, problem: str) -> Self:
        return replace(self, unscored=self.unscored + requests, problem=self.problem or problem)

    def doubts(self, tally: Tally, alpha: float, margin: float) -> tuple[str | None, ...]:
        """Why each arm's advantage cannot be trusted, worded to follow "but".

        There is no doubt about an arm that would clear the margin even if every missing label
        were the worst for it.
        """
        arms, worst = len(tally.count), tally.scale + tally.unseen
        if self.moments is None:
            return ()
        lacking, given = self.moments[..., 0::2], self.moments[..., 1::2]
        days = given[0, 0] > 0
        lacking, given = lacking[..., days], given[..., days]
        absent, present = lacking[0, 0].sum() + self.unscored, given[0, 0].sum()
        if not absent or not present:
            return ()
        loss = _of(WORST, lacking[2].sum(axis=1), arms) - self.unscored * worst
        safe = (present * tally.interval(alpha).lower + loss) / (present + absent) > margin
        dependent, bias = _dependence(lacking, given, arms)

        share = f"{100 * absent / (present + absent):.2g}% of requests have no label"

        def doubt(arm: int) -> str | None:
            if safe[arm]:
                return None
            if self.unscored:
                count, check = f"{self.unscored:,}", "to check that they are like the rest"
                return f"{share}, and {count} of those cannot be scored {check} ({self.problem})"
            if dependent[arm]:
                return f"{share}, and which ones are missing depends on the predictions"
            if self.plain and bias[arm] > EXPLAINED * (tally.mean[arm] - margin):
                return f"{share}, and one outcome going missing more often could explain that"
            return None

        return tuple(map(doubt, range(arms)))


def _dependence(lacking: Floats, given: Floats, arms: int) -> tuple[Mask, Floats]:
    """Whether having a label goes with an arm's predictions, and how far that may flatter it.

    Suppose that the chance of a label L rises with the outcome y at the rate δ. A prediction p
    then has cov(L, p) = δ · cov(y, p), and the mean gain d of labelled requests is too high by
    δ · cov(y, d) / mean(L). The second result takes δ at two standard errors from its estimate.
    """
    count, _, total, squares, _ = lacking + given
    coverage = given[0] / count
    together = (given[2] - coverage * total).sum(axis=1)
    scatter = (squares - total**2 / count).clip(1e-12 * squares)
    error = np.sqrt((coverage * (1 - coverage) * scatter).sum(axis=1))
    z, outputs = np.abs(ratio(together, error)), len(error) - SIGNALS * arms
    own = np.max([_of(signal, z, arms) for signal in (MIDDLE, GAP, DISTANCE)], axis=0)
    dependent = np.maximum(own, z[-outputs:].max()) > -ndtri(FALSE_ALARMS / 2 / (outputs + 3))

    with_outcome = (given[4] - given[1] * given[2] / given[0]).sum(axis=1)
    informative = _of(MIDDLE, with_outcome, arms)
    leverage = ratio(_of(GAIN, with_outcome, arms) * informative, informative**2)
    bias = leverage * _of(MIDDLE, together, arms) + 2 * np.abs(leverage) * _of(MIDDLE, error, arms)
    # Labels with one value, or predictions that ignore them, can rule nothing out.
    blind = np.abs(informative) <= 1e-9 * np.abs(_of(MIDDLE, given[4].sum(axis=1), arms))
    return dependent, np.where(blind, np.inf, bias / given[0, 0].sum())


def _signals(reward: Reward, predictions: Floats, truth: Truth, gains: Floats) -> Floats:
    """What the predictions say of each request.

    Shape (signals, requests). A query has the mean of its rows' predictions.
    """
    outputs = predictions[:, 1:] if predictions.ndim == 3 else predictions[:, None]
    if len(truth.starts) < outputs.shape[2]:
        sizes = np.diff(truth.starts, append=outputs.shape[2])
        outputs = np.add.reduceat(outputs, truth.starts, axis=2) / sizes
    answers, gaps = reward.answers(predictions, truth), outputs[1:] - outputs[0]
    worst = np.where(answers[1:] == answers[0], 0.0, reward.spread(predictions)[0])
    each = gains, worst, outputs[0, -1] + gaps[:, -1] / 2, gaps[:, -1], np.abs(gaps).sum(axis=1)
    signals = np.vstack([*np.broadcast_arrays(*each), outputs[0]])
    return np.where(np.isfinite(signals), signals, 0.0)


def _of(signal: int, values: Floats, arms: int) -> Floats:
    return values[signal * arms : (signal + 1) * arms]

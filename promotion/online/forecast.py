"""How much traffic a proof will take, forecast from responses like those to come."""

from bisect import bisect_right
from dataclasses import dataclass, replace

import numpy as np

from promotion.arrays import Floats
from promotion.online.bounds import Observations
from promotion.online.canary import allocate, favour
from promotion.online.estimators import Draws, Responses, leverage, paired, shared
from promotion.online.ledger import Ledger
from promotion.online.rewards import Reward


@dataclass(frozen=True)
class Forecast:
    """How much traffic a proof takes.

    `responses` has the baseline and one typical arm. No `exposure` means shadow.
    """

    responses: Responses
    reward: Reward
    alpha: float
    margin: float
    exposure: float | None

    def needed(self, gain: float, arms: int) -> float:
        """About the median number of observations that prove a true advantage of `gain`."""
        shifted, empty = [], Ledger.empty(1, self.reward, paired=self.exposure is None).tally
        for chance, seen in self._outcomes(arms):
            values = seen.values + gain - float(paired(self.responses).values.mean())
            shifted.append((chance, empty.plus(replace(seen, values=values))))
        gains: Floats = np.sum([chance * tally.gains for chance, tally in shifted], axis=0)
        return float(replace(shifted[0][1], gains=gains).needed(self.alpha / arms, self.margin)[0])

    def detectable(self, observations: float, arms: int) -> float:
        """The smallest advantage that this many observations would prove."""
        low, high = 1e-7 * self.reward.scale, 10 * self.reward.scale
        if self.needed(self.margin + high, arms) > observations:
            return float("inf")
        for _ in range(14):
            middle = float(np.sqrt(low * high))
            enough = self.needed(self.margin + middle, arms) <= observations
            low, high = (low, middle) if enough else (middle, high)
        return self.margin + high

    def resolvable(self, gain: float, observations: float, most: int) -> int:
        """The most arms, up to `most`, among which that advantage would still be proven."""
        return bisect_right(
            range(1, most + 1), observations, key=lambda arms: self.needed(gain, arms)
        )

    def _outcomes(self, arms: int) -> list[tuple[float, Observations]]:
        """What could be observed on these requests, with the chance of each."""
        if self.exposure is None:
            return [(1.0, paired(self.responses))]
        # The best arm usually leads. Other arms are taken to share nothing with these two.
        active, count = np.ones(arms, dtype=bool), len(self.responses)
        own = float(allocate(favour(None, 0, active), active, self.exposure)[1])
        chances = np.repeat([[1 - self.exposure], [own]], count, axis=1)
        draws = [Draws(np.full(count, model), chances) for model in (0, 1)]
        says = np.array([leverage(self.responses, each) for each in draws]) * chances
        centre = float(np.average(self.responses.rewards, weights=says + 1e-300))
        baseline, arm = (shared(self.responses, each, centre) for each in draws)
        neither = replace(arm, values=np.zeros_like(arm.values))
        return [(1 - self.exposure, baseline), (own, arm), (self.exposure - own, neither)]

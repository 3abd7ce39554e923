"""A canary's centre: what a request was expected to earn, judging by the requests before it.

Subtracting it leaves the estimate unbiased, and takes out the luck of easy and hard requests.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from promotion.arrays import Floats, Mask, ratio

# So many requests' hints set the edges of the bins.
FIRST, BINS = 256, 16
# A bin's own mean counts as much as the overall one once it rests on this many requests.
TRUST = 10


@dataclass(frozen=True)
class Centres:
    """Mean rewards, in bins of production's own prediction, which is a request's `hint`.

    `sums` has each bin's weighted rewards, its weights, and how many of those are above 0.
    """

    first: Floats = field(default_factory=lambda: np.empty(0))
    sums: Floats = field(default_factory=lambda: np.zeros((3, BINS)))

    def following(
        self, hints: Floats, earned: Floats, weights: Floats, overall: Floats
    ) -> tuple[Self, Floats]:
        """These centres after some requests, and each one's own. `earned` is already weighted."""
        unbinned = FIRST - len(self.first)
        first = np.append(self.first, np.nan_to_num(hints[:unbinned]))
        bins = np.searchsorted(np.quantile(first, np.arange(1, BINS) / BINS), hints)
        bins[:unbinned] = -1
        terms, sums, centre = (
            np.array([earned, weights, weights > 0]),
            self.sums.copy(),
            overall.copy(),
        )
        for bin in np.unique(bins[unbinned:]):
            own = np.flatnonzero(bins == bin)
            running = np.column_stack([sums[:, bin], terms[:, own]]).cumsum(axis=1)
            (total, weight, count), sums[:, bin] = running[:, :-1], running[:, -1]
            centre[own] += count / (count + TRUST) * (ratio(total, weight) - overall[own])
        return type(self)(first, sums), centre


def running_mean(values: Floats, weights: Floats | Mask, total: float, weight: float) -> Floats:
    """For each value, the mean of all before it, which cannot depend on its own draw."""
    return ratio(np.append(total, values[:-1]).cumsum(), np.append(weight, weights[:-1]).cumsum())

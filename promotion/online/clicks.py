"""A canary's evidence from the items that were clicked in the list that it served.

Two rankers mostly show the same items in another order, so their clicks per query hardly differ.
This compares them position by position instead. With w = 1/rank, an item's worth to arm k is
δ = w under k, less w under the baseline. At position j, where k has item a and the baseline b:

    D_k = Σ_j (δ(a) − δ(b)) · (click_j − c_j) · (1[shown_j = a] − 1[shown_j = b]) / π_j

π_j is the chance that this item would be shown at j, and the centre c_j is fixed beforehand. Each
term's mean is the difference between two items' click rates *at one position*. So no model of
position is needed, and clicks that depend on position alone give every arm 0.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from promotion.arrays import Floats, Ints, ratio
from promotion.online.bounds import Observations
from promotion.online.estimators import Draws
from promotion.online.rewards import Truth


@dataclass(frozen=True)
class Lists:
    """Every model's list for each query, and the clicks on the list that was served.

    `items`, shape (models, queries, k), has the row at each position, or −1 past a query's end.
    `gaps`, shape (arms, queries, k), is δ(a) − δ(b). `clicks` has shape (queries, k).
    """

    items: Ints
    gaps: Floats
    clicks: Floats

    @classmethod
    def of(cls, scores: Floats, truth: Truth, served: Ints, k: int) -> Self:
        """From `scores` (models, rows), and a label of 1 for each row that was clicked."""
        models, rows = scores.shape
        query = np.repeat(np.arange(len(truth.starts)), np.diff(truth.starts, append=rows))
        position = np.arange(rows) - truth.starts[query]
        top = position < k
        items = np.full((models, len(truth.starts), min(k, position.max() + 1)), -1)
        worth = np.zeros((models, rows + 1))  # the last is that of no row
        for model, own in enumerate(scores):
            order = np.lexsort((-own, query))[top]  # a tie goes to the earlier row
            items[model, query[top], position[top]] = order
            worth[model, order] = 1 / (position[top] + 1)
        gaps = [
            (w - worth[0])[own] - (w - worth[0])[items[0]]
            for w, own in zip(worth, items, strict=True)
        ]
        shown = items[served, np.arange(len(served))]
        return cls(items, np.array(gaps[1:]), np.append(truth.labels, 0.0)[shown])

    def observed(self, draws: Draws, centre: Floats) -> Observations:
        """Each arm's D, and the range that it was known to lie in. `centre` is as `clicks`."""
        queries = np.arange(len(draws.served))
        values, low, high = np.zeros((3, *self.gaps.shape[:2]))
        for model, own in enumerate(self.items):  # what serving it would give
            alike = self.items == own
            chance = np.einsum("mq,mqk->qk", draws.chances, alike)
            slopes = self.gaps * (1.0 * alike[1:] - alike[0]) * ratio(1.0, chance)
            rest, possible = (slopes * centre).sum(axis=-1), draws.chances[model] > 0
            low = np.minimum(low, (slopes.clip(max=0).sum(axis=-1) - rest) * possible)
            high = np.maximum(high, (slopes.clip(min=0).sum(axis=-1) - rest) * possible)
            its = queries[draws.served == model]
            values[:, its] = (slopes[:, its] * self.clicks[its]).sum(axis=-1) - rest[:, its]
        return Observations(values, low, high, draws.precision)

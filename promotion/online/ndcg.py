"""NDCG@k for many queries at once. A query's rows are adjacent, and `starts` locates them."""

import numpy as np

from promotion.arrays import Floats, Ints


def exposure(scores: Floats, starts: Ints, k: int) -> Floats:
    """The discount 1 / log2(rank + 1) that each row gets, or 0 below rank k.

    Tied rows share their discounts evenly, as a random order would on average. So a constant
    score earns nothing from a file that happens to list the relevant rows first.
    """
    query = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(scores)))
    order = np.lexsort((-scores, query))
    rank = np.arange(len(scores)) - starts[query]
    discount = np.where(rank < k, 1 / np.log2(rank + 2), 0.0)
    ranked = scores[order]
    tie = np.cumsum((rank == 0) | (ranked != np.roll(ranked, 1))) - 1
    shared = np.empty(len(scores))
    shared[order] = (np.bincount(tie, discount) / np.bincount(tie))[tie]
    return np.where(np.isfinite(scores), shared, np.nan)


def ndcg(scores: Floats, relevance: Floats, starts: Ints, k: int) -> Floats:
    """NDCG@k with gain 2^relevance − 1; 0 for a query with nothing relevant.

    `scores` has shape (models, rows), and the result (models, queries).
    """
    gain = np.exp2(relevance) - 1
    ideal, *earned = (
        np.add.reduceat(gain * exposure(ranking, starts, k), starts) for ranking in (gain, *scores)
    )
    return np.asarray(np.array(earned) / np.where(ideal > 0, ideal, 1.0))

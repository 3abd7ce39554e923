"""Choosing K diverse trials from the satisfactory ones (the paper's Appendix B).

Both methods return indices, and always begin with `first`, the best trial offline.
"""

from dataclasses import replace
from itertools import combinations
from math import comb

import numpy as np

from promotion.arrays import Floats
from promotion.search.coverage import Coverage

# Determinants worth enumerating: about a tenth of a second.
EXACT_LIMIT = 100_000
# Keeps determinants comparable when trials coincide.
JITTER = 1e-9


def dpp_mode(kernel: Floats, k: int, first: int) -> list[int]:
    """The k indices, `first` among them, that maximise det(kernel[chosen, chosen]).

    Exact while that is cheap. Beyond, a greedy choice is improved until no swap helps.
    """
    size = len(kernel)
    k = min(k, size)
    kernel = kernel + JITTER * np.eye(size)
    if comb(size - 1, k - 1) * k**2 <= EXACT_LIMIT * 8**2:
        others = [index for index in range(size) if index != first]
        subsets = np.array([(first, *rest) for rest in combinations(others, k - 1)])
        volumes = np.linalg.slogdet(kernel[subsets[:, :, None], subsets[:, None, :]]).logabsdet
        return [int(index) for index in subsets[volumes.argmax()]]

    chosen = [first]
    while len(chosen) < k:
        chosen.append(int(_gains(kernel, chosen).argmax()))
    improved = True
    while improved:
        improved = False
        for slot in range(1, k):
            gains = _gains(kernel, chosen[:slot] + chosen[slot + 1 :])
            if gains.max() > gains[chosen[slot]] + JITTER:
                chosen[slot], improved = int(gains.argmax()), True
    return chosen


def eci_subselection(points: Floats, k: int, first: int, coverage: Coverage) -> list[int]:
    """Add, one by one, the trial that covers most of what the chosen ones leave uncovered."""
    chosen = [first]
    while len(chosen) < min(k, len(points)):
        gains = replace(coverage, covered=points[chosen]).increase(points)
        gains[chosen] = -np.inf
        chosen.append(int(gains.argmax()))
    return chosen


def _gains(kernel: Floats, chosen: list[int]) -> Floats:
    """The factor by which each index would grow the determinant: its variance given `chosen`."""
    across = kernel[chosen]
    gains = kernel.diagonal() - (across * np.linalg.solve(across[:, chosen], across)).sum(axis=0)
    gains[chosen] = -np.inf
    return np.asarray(gains)

"""Simulated users, who click on a ranked list. The product is told nothing of them."""

from dataclasses import dataclass

import numpy as np

# The chance of a click on an item that is looked at, by its grade. The last is for no item.
ATTRACTION = np.array([0.05, 0.5, 0.95, 0.0])


@dataclass(frozen=True)
class Clicker:
    """Looks at position j with chance 1/j; or in a `cascade`, reads down until the first click."""

    cascade: bool

    def chances(self, grades):
        attraction = ATTRACTION[grades.astype(int)]
        if not self.cascade:
            return attraction / np.arange(1, grades.shape[-1] + 1)
        return attraction * np.cumprod(1 - attraction, axis=-1) / (1 - attraction)

    def clicks(self, grades, rng):
        if not self.cascade:
            return 1.0 * (rng.random(grades.shape) < self.chances(grades))
        liked = rng.random(grades.shape) < ATTRACTION[grades.astype(int)]
        return 1.0 * (liked & (liked.cumsum(axis=-1) == 1))


CLICK_MODELS = {"position": Clicker(cascade=False), "cascade": Clicker(cascade=True)}

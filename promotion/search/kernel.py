"""The Gaussian process's kernel: Matérn 5/2, with a length for each axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from promotion.arrays import Floats


@dataclass(frozen=True)
class Kernel:
    """What the fit learned, for scores standardised to mean 0 and variance 1."""

    lengthscales: Floats
    mean: float
    noise: float

    @classmethod
    def of(cls, numbers: Sequence[float]) -> Self:
        return cls(np.array(numbers[:-2]), *numbers[-2:])

    @property
    def numbers(self) -> tuple[float, ...]:
        """The lengths, the mean and the noise, to be stored."""
        return (*self.lengthscales.tolist(), self.mean, self.noise)

    def __call__(self, left: Floats, right: Floats) -> Floats:
        """k(a, b) = (1 + s + s²/3) · exp(−s), where s = √5 · ‖(a − b) / lengthscales‖."""
        stretch = (np.sqrt(5) / self.lengthscales).astype(left.dtype)
        squares = squared_distances((left - 0.5) * stretch, (right - 0.5) * stretch)
        distance = np.sqrt(squares)
        return np.asarray((1 + distance + squares / 3) * np.exp(-distance))


def squared_distances(left: Floats, right: Floats) -> Floats:
    squares: Floats = left @ (-2 * right.T)
    squares += np.einsum("ij,ij->i", left, left)[:, None]
    squares += np.einsum("ij,ij->i", right, right)
    return np.maximum(squares, 0, out=squares)

"""The search space, as a map from the unit cube to hyperparameters."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from promotion.arrays import Floats
from promotion.config import Choice, Dimension, Range, Value

# A log scale cannot start at 0, as Table 6's lambda does. Such a range gets this many decades
# below its top, shifted so that it reaches 0 exactly.
DECADES_FROM_ZERO = 3


@dataclass(frozen=True)
class Trial:
    """One point of the cube, its parameters, and once it is trained, how it did.

    `offline` is NaN if it failed, and `run_id` names its run once it is logged.
    """

    number: int
    point: tuple[float, ...]
    parameters: Mapping[str, Value]
    offline: float = float("nan")
    measures: Mapping[str, float] = field(default_factory=dict)
    error: str | None = None
    run_id: str = ""


@dataclass(frozen=True)
class Space:
    """Parameters by name. Each range or choice is one axis of the cube, in order of name."""

    parameters: Mapping[str, Dimension]

    @property
    def axes(self) -> dict[str, Range | Choice]:
        return {
            name: parameter
            for name, parameter in sorted(self.parameters.items())
            if isinstance(parameter, Range | Choice)
        }

    def decode(self, point: Floats) -> dict[str, Value]:
        fixed = {n: p for n, p in self.parameters.items() if not isinstance(p, Range | Choice)}
        positions = zip(self.axes.items(), point[: len(self.axes)].tolist(), strict=True)
        return fixed | {name: _value(axis, position) for (name, axis), position in positions}


def _value(axis: Range | Choice, position: float) -> Value:
    if isinstance(axis, Choice):
        return axis.choices[min(int(position * len(axis.choices)), len(axis.choices) - 1)]
    # An integer n owns [n, n + 1), so that the ends are as likely as their neighbours.
    low, high = axis.low, axis.high + axis.integer
    if axis.log:
        shift = 0.0 if low > 0 else high * 10.0**-DECADES_FROM_ZERO
        value = (low + shift) * ((high + shift) / (low + shift)) ** position - shift
    else:
        value = low + position * (high - low)
    value = min(max(value, axis.low), axis.high)
    return int(np.floor(value)) if axis.integer else value

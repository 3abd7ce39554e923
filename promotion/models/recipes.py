"""What the search varies besides XGBoost's parameters: a model's sight, memory and label."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from promotion.arrays import Floats
from promotion.config import Choice, Config, Dimension, Range, Value
from promotion.data.schema import Schema
from promotion.errors import InputError
from promotion.models.packaged import SCALES
from promotion.models.tasks import objective, search_space
from promotion.online.rewards import usual_range

# A label counts as no further outside the labels' usual range than this many times its width.
WILD = 3

Parameters = dict[str, Value]


@dataclass(frozen=True)
class Habits:
    """The parameters of a recipe that are ours to apply.

    A row's weight halves with each `half_life`, a share of the training rows, that is newer than
    it; 0 forgets nothing. The model sees the time in `time_steps` stretches of equally many rows:
    few show it a trend, many also the latest days' luck, and 1 nothing. With a `label_scale` other
    than "plain", the model is trained on the label on that scale, under squared error.
    """

    half_life: float = 0.0
    time_steps: int = 256
    calendar: bool = True
    label_scale: str = "plain"

    @classmethod
    def split(cls, parameters: Parameters) -> tuple[Self, Parameters]:
        """These, and the rest, which are XGBoost's."""
        ours, rest = dict(vars(cls())), dict(parameters)
        for name, default in ours.items():
            given = rest.pop(name, default)
            if isinstance(given, str) != isinstance(default, str) or _out_of_range(given):
                known = " or ".join(SCALES) if isinstance(default, str) else f"one like {default}"
                raise InputError(f"search.space.{name} cannot be {given}; write {known.lower()}")
            ours[name] = given
        return cls(**ours), rest

    def targets(self, labels: Floats) -> Floats:
        """The labels as XGBoost gets them. Under squared error, one typo would spoil every tree."""
        if self.label_scale == "plain":
            return labels
        low, high = usual_range(labels)
        slack = WILD * (high - low)
        return np.asarray(SCALES[self.label_scale][0](labels.clip(low - slack, high + slack)))

    def weights(self, requests: int) -> Floats:
        """For that many requests, in time order."""
        age = np.linspace(1, 0, requests)
        return np.asarray(0.5 ** (age / self.half_life) if self.half_life else np.ones(requests))

    def coarse(self, times: Floats) -> Floats:
        """Each time as the start of its step. Later times then fall in the last step."""
        steps = int(np.clip(self.time_steps, 1, len(times)))
        starts = np.sort(times)[np.arange(steps) * len(times) // steps]
        return starts[np.searchsorted(starts, times, "right") - 1]


def recipe_space(config: Config, schema: Schema) -> dict[str, Dimension]:
    """XGBoost's space, with each of our own axes that can make a difference here.

    One period of validation would favour a short memory by luck, so only rolling rounds, which
    score trials on several, vary it.
    """
    axes: dict[str, Dimension] = {}
    if config.rolling:
        axes["half_life"] = Range(low=0.5, high=8, log=True)
        axes["time_steps"] = Choice(choices=(3, 12, 256))
    if schema.calendar:
        axes["calendar"] = Choice(choices=(False, True))
    if objective(config, None)["objective"] == "reg:absoluteerror":
        axes["label_scale"] = Choice(choices=tuple(SCALES))
    elif "label_scale" in config.search.space:
        raise InputError("search.space.label_scale applies to regression under absolute error")
    return axes | search_space(config)


def _out_of_range(value: Value) -> bool:
    return value not in SCALES if isinstance(value, str) else value < 0

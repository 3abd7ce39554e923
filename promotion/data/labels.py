"""Labels: class names however they are spelled, quantities, and relevance grades."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from promotion.arrays import Floats
from promotion.config import Config, Task
from promotion.data.columns import Column
from promotion.errors import InputError, did_you_mean, quoted

MAX_CLASSES = 256
# XGBoost's limit, since the gain is 2^relevance − 1.
MAX_RELEVANCE = 31
MAX_LABEL = 1e30
AFFIRMATIVE = ("yes", "y", "true", "t", "positive", "pos")


@dataclass(frozen=True)
class Classes:
    """Class names in the order of the model's outputs. For binary: negative, then positive."""

    names: tuple[str, ...]

    @classmethod
    def learn(cls, labels: pd.Series[str], config: Config, file: str) -> Classes:
        spellings: dict[str, str] = {}
        for name in labels.value_counts().index[: 10 * MAX_CLASSES]:
            spellings.setdefault(class_key(name), name)
        numeric = all(_number(key) is not None for key in spellings)
        names = sorted(spellings, key=float) if numeric else sorted(spellings.values())
        where = f'{file}, column "{labels.name}"'
        if len(names) > (2 if config.task == "binary" else MAX_CLASSES):
            raise InputError(
                f"{where} has {labels.nunique():,} values ({_some(names)}), too many for a "
                f"{config.task} task; check label and task"
            )
        if config.task == "binary" and len(names) == 2:
            positive = _positive(names, numeric, config, where)
            names.sort(key=lambda name: name == positive)
        return cls(tuple(names))

    @property
    def positive_sorts_first(self) -> bool:
        negative, positive = map(_number, self.names)
        if negative is None or positive is None:
            return self.names[1] < self.names[0]
        return positive < negative

    def including(self, labels: pd.Series[str]) -> Classes:
        """Return these classes, followed by any others that `labels` has."""
        spellings = {class_key(name): name for name in self.names}
        for name in labels.unique():
            spellings.setdefault(class_key(name), name)
        return Classes(tuple(spellings.values()))

    def index(self, name: object) -> int | None:
        keys = [class_key(known) for known in self.names]
        return keys.index(class_key(name)) if class_key(name) in keys else None

    def encode(self, labels: pd.Series[str]) -> Floats:
        codes, distinct = pd.factorize(labels)
        return np.array([self.index(name) for name in distinct], dtype=float)[codes]


def read_labels(column: Column, task: Task, spelling: str | None = None) -> pd.Series:
    """Read labels as text for classifiers, or else as numbers. A row without one has a gap."""
    if task in ("binary", "multiclass"):
        return pd.Series(column.text().to_pandas(), name=column.name)
    labels = column.numbers(f"a {task} label must be one", spelling)
    known = labels[~np.isnan(labels)]
    if (np.abs(known) > MAX_LABEL).any():
        raise column.error("a label is infinite, or too large to train on")
    if task == "ranking" and len(odd := known[~np.isin(known, np.arange(MAX_RELEVANCE + 1))]):
        raise column.error(f"relevance is a whole number from 0 to {MAX_RELEVANCE}, not {odd[0]:g}")
    return pd.Series(labels, name=column.name)


def class_key(name: object) -> str:
    """Give one spelling to Yes and yes, or to 1, +1 and 1.0."""
    text = str(name).strip().casefold()
    number = _number(text)
    return text if number is None else repr(number).removesuffix(".0")


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _positive(names: list[str], numeric: bool, config: Config, where: str) -> str:
    if config.positive is not None:
        wanted = [name for name in names if class_key(name) == class_key(config.positive)]
        if not wanted:
            hint = did_you_mean(str(config.positive), names)
            raise InputError(f'{where} has {_some(names)}, but no "{config.positive}"{hint}')
        return wanted[0]
    likely = names[1:] if numeric else [n for n in names if class_key(n) in AFFIRMATIVE]
    if len(likely) != 1:
        raise InputError(f"{where} has {_some(names)}; set positive to the one to predict")
    return likely[0]


def _some(names: list[str]) -> str:
    return quoted([name[:30] for name in names], most=5)

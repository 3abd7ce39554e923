"""The values that columns are known to take: features' categories, and segments of traffic.

Both are learned once in a round, and used for every row after that.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from promotion.arrays import Ints
from promotion.data.cells import MISSING_FEATURE, Kind, value_of
from promotion.data.labels import class_key

# Rarer values than these count as unseen: a tree could only memorise them.
MAX_CATEGORIES = 1000
MIN_CATEGORY_ROWS = 2
# The most spellings that are read to find those.
MAX_SPELLINGS = 20 * MAX_CATEGORIES
# A column's most common values each make a segment, and all others one more.
MOST_VALUES = 50
LONGEST_VALUE = 200


@dataclass(frozen=True)
class Feature:
    """One input of a model. If it has `categories`, a value's code is its position there."""

    name: str
    kind: Kind
    categories: tuple[str, ...] | None


@dataclass(frozen=True)
class Schema:
    """A model's features in order, and the texts that count as a missing value.

    `calendar` names the parts of dates that are inputs too, such as ("ordered", "weekday").
    With `encodes_unseen`, a value outside `categories` has the code `len(categories)`; without
    it, as in models before format 3, such a value is a null.
    """

    features: tuple[Feature, ...]
    calendar: tuple[tuple[str, str], ...] = ()
    missing: tuple[str, ...] = MISSING_FEATURE
    encodes_unseen: bool = True


def learn_schema(parts: Sequence[pd.DataFrame], kinds: Mapping[str, Kind]) -> Schema:
    categorical = (name for name, kind in kinds.items() if kind.name == "category")
    known = {name: _categories([part[name] for part in parts]) for name in categorical}
    features = tuple(Feature(name, kind, known.get(name)) for name, kind in kinds.items())
    dates = {
        n: pd.concat([p[n] for p in parts]) for n, kind in kinds.items() if kind.name == "date"
    }
    calendar = tuple((name, part) for name, days in dates.items() for part in _cycles(days))
    return Schema(features, calendar)


def _cycles(days: pd.Series) -> tuple[str, ...]:
    """The parts of a date worth knowing. Within one year, the last two only single out odd days."""
    whole_year = days.max() - days.min() >= 365
    return ("weekday", "time of day", *("day of the month", "day of the year") * bool(whole_year))


def _categories(columns: list[pd.Series]) -> tuple[str, ...]:
    """Pick the common values, each in its commonest spelling: 1 and 1.0 are one."""
    counts = sum((Counter(c.value_counts(sort=False).to_dict()) for c in columns), Counter())
    spellings: dict[Hashable, str] = {}
    merged: Counter[str] = Counter()
    for text, count in counts.most_common(MAX_SPELLINGS):
        merged[spellings.setdefault(value_of(str(text)), str(text))] += count
    common = merged.most_common(MAX_CATEGORIES)
    return tuple(sorted(name for name, count in common if count >= MIN_CATEGORY_ROWS))


@dataclass(frozen=True)
class Segments:
    """Parts of traffic in each of which a winner must not be worse: each column's `values`."""

    values: Mapping[str, tuple[str, ...]]

    @classmethod
    def learn(cls, columns: Mapping[str, pd.Categorical]) -> Segments:
        values = {}
        for name, cells in columns.items():
            common = cells.value_counts().nlargest(MOST_VALUES).index
            spellings = {class_key(v): v for v in reversed(common) if len(v) <= LONGEST_VALUE}
            values[name] = tuple(sorted(spellings.values()))
        return cls(values)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(
            f"{column} is {value}"
            for column, values in self.values.items()
            for value in (*(f'"{value}"' for value in values), "anything else")
        )

    def encode(self, columns: Sequence[Any]) -> Ints:
        """Number each request's segment, across all columns. The shape is (columns, requests)."""
        encoded, first = [], 0
        for known, cells in zip(self._codes, columns, strict=True):
            codes, distinct = pd.factorize(pd.Series(cells).astype("str"))
            places = [known.get(class_key(value), len(known)) for value in distinct]
            encoded.append(first + np.array([*places, len(known)], dtype=np.int16)[codes])
            first += len(known) + 1
        return np.array(encoded)

    @cached_property
    def _codes(self) -> list[dict[str, int]]:
        return [{class_key(v): i for i, v in enumerate(values)} for values in self.values.values()]

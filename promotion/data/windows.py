"""Cutting one growing table in time, for rolling rounds: history, then the rows that are new."""

from dataclasses import dataclass
from typing import NamedTuple, Self, SupportsFloat

import numpy as np
import pandas as pd

from promotion.arrays import Floats, Mask
from promotion.config import DAY, Config
from promotion.data.columns import show_time
from promotion.data.invalid_values import InvalidValues, check_role_columns
from promotion.data.rows import has_label
from promotion.data.tables import Table
from promotion.errors import InputError

# The times after the first, up to and including the second.
Span = tuple[float, float]

# The first round tests on this share of the rows, or on more to cover `min_days`, up to a half.
FIRST_SHARE = 0.2
FEWEST_ROWS = 50
# Without dates there are no days to count, so a round waits for the table to grow by this share.
UNDATED_SHARE = 0.02


class ColumnMask(NamedTuple):
    """A feature that counts as null in the rows after `after`, up to and including `until`."""

    column: str
    after: float
    until: float


@dataclass(frozen=True)
class Window:
    """History is the rows up to `after`, but for those `left_out`. New rows run on to `until`.

    `ignored_columns` are no features. One that the table lacks is added as nulls, since the model
    in production takes it.
    """

    after: float
    until: float
    left_out: tuple[Span, ...] = ()
    masks: tuple[ColumnMask, ...] = ()
    ignored_columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class Timeline:
    """A table with each row's time. A query's rows all have the time of its first.

    A row with an invalid value in a role column has the time NaN, so it is in no span.
    `invalid_values` reports those rows.
    """

    config: Config
    table: Table
    times: Floats
    dated: bool
    labelled: Mask
    invalid_values: tuple[InvalidValues, ...]

    @classmethod
    def of(cls, table: Table, config: Config) -> Self:
        """Raises InputError if no row has a label, or a file has too many invalid values."""
        is_valid, invalid_values = check_role_columns(table, config)
        valid_table = table if is_valid.all() else table[is_valid]
        labelled = np.zeros(len(is_valid), dtype=bool)
        labelled[is_valid] = has_label(valid_table, config)
        if not labelled.any():
            raise InputError(f'{table.name}, column "{config.label}": no row has a label')
        column = valid_table.column(str(config.data.time))
        valid_times = column.times()
        if config.data.label_delay and not valid_times.dated:
            raise column.error("it holds no dates, so data.label_delay cannot be applied")
        times = np.full(len(is_valid), np.nan)
        times[is_valid] = valid_times.values
        if config.data.group:
            queries = table.column(config.data.group, "set data.group").text().to_pandas()
            query_times = pd.Series(times).groupby(queries, dropna=False).transform("min")
            times = np.where(is_valid, query_times, np.nan)
        return cls(config, table, times, valid_times.dated, labelled, invalid_values)

    def next_window(self, seen: float | None, trained: float, now: float) -> Window | str:
        """The rows that are new, or if they are too few, a sentence that says so.

        Earlier rounds have `seen` the rows up to that time, and production `trained` on some.
        """
        times = np.sort(self.times[self.labelled & (self.times <= self._horizon(now))])
        future_count = self.count_future_rows(now)
        if future_count == self.labelled.sum():
            return f'Every labelled row has a date in the future, in "{self.config.data.time}".'
        if not len(times):
            return "Every labelled row is younger than data.label_delay."
        after = max(trained, self._first_cut(times) if seen is None else seen)
        old, new = np.split(times, [np.searchsorted(times, after, "right")])
        if not len(old):
            return f"No row is older than {self.show(new[0])}, so there is nothing to train on."
        said = f"{len(new):,} labelled rows have come since {self.show(old[-1])}"
        if blank := int((~self.labelled & (self.times > after)).sum()):
            said += f', and {blank:,} without a label in "{self.config.label}"'
        if future_count:
            said += f", apart from {future_count:,} that are dated in the future"
        needed = self.config.online.min_days
        fewest = FEWEST_ROWS if self.dated or not needed else UNDATED_SHARE * len(times)
        if len(new) < (fewest := max(FEWEST_ROWS, round(fewest))):
            return f"{said}; a round needs {fewest:,}" + f", over {needed} days" * self.dated + "."
        if self.dated and (days := _days_covered(new, times)) < needed:
            return f"{said}. They cover {days} of the {needed} days that a round needs (min_days)."
        return Window(after, float(new[-1]))

    def count_future_rows(self, now: float) -> int:
        """Count the labelled rows dated after `now`, by more than any time zone explains."""
        return int((self.labelled & (self.times > now + DAY)).sum()) if self.dated else 0

    def blank(self, span: Span) -> Mask:
        """The span's rows without a label. A day with no labels at all is left aside, unread."""
        within = is_within(self.times, span)
        if not len(known := self.times[within & self.labelled]):
            return within & self.labelled
        within &= (self.times >= known.min()) & (self.times <= known.max())
        return (
            within & ~self.labelled & (np.isin(self.times // DAY, known // DAY) | (not self.dated))
        )

    def show(self, time: SupportsFloat) -> str:
        return show_time(float(time), self.dated)

    def _horizon(self, now: float) -> float:
        """The last time whose labels are final. It never passes `now`.

        A label's age counts up to the newest row, since the table may be an old export.
        """
        is_past = self.times <= (now if self.dated else np.inf)
        newest = float(self.times[is_past].max(initial=-np.inf))
        return newest - (self.config.data.label_delay or 0.0)

    def _first_cut(self, times: Floats) -> float:
        start = times[int((1 - FIRST_SHARE) * len(times))]
        if self.dated:
            covering = (times[-1] // DAY - self.config.online.min_days + 1) * DAY
            start = max(min(start, covering), times[len(times) // 2])
        earlier = times[times < start]
        return float(earlier[-1] if len(earlier) else times[0])


def is_within(times: Floats, span: Span) -> Mask:
    return (times > span[0]) & (times <= span[1])


def get_time_step(times: Floats) -> float:
    """Return the median number of seconds between consecutive days that have rows."""
    days = np.unique(times // DAY)
    return DAY * float(np.median(np.diff(days))) if len(days) > 1 else DAY


def _days_covered(new: Floats, times: Floats) -> int:
    """From the first day to the last, where a row of a monthly table stands for its month."""
    return int(new[-1] // DAY - new[0] // DAY + get_time_step(times) / DAY)

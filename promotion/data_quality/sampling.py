"""Reference rows and new rows, cut into windows of whole time values and sampled.

A check compares the change between nearby windows of new rows with the largest such change among
the reference windows. Seasons and trends are in the reference, so they raise no alert. Nothing here
depends on the order of the rows in the source.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from promotion.arrays import Floats, Ints, Mask
from promotion.config import DAY
from promotion.data.parsed_rows import ParsedRows

WEEK = 7 * DAY
TARGET_NEW_WINDOW_COUNT = 5
TARGET_REFERENCE_WINDOW_COUNT = 6
MIN_REFERENCE_WINDOW_COUNT = 3
MAX_REFERENCE_WINDOW_COUNT = 80
MIN_REFERENCE_ROW_COUNT = 300
MIN_WINDOW_ROW_COUNT = 200
MAX_WINDOW_ROW_COUNT = 1500
# A change that begins inside a window is complete two windows later.
MAX_LAG = 2


class Change(NamedTuple):
    """The largest change of a statistic into a new window, and the largest within the reference."""

    size: float
    reference_size: float
    earlier_window: int
    later_window: int


@dataclass(frozen=True)
class WindowedSample:
    """A sample of each window's rows, in time order. The first `reference_count` are reference.

    Attributes:
        row_indices: Each sampled row's index in the parsed rows.
        windows: Each sampled row's window.
        times: Each sampled row's time.
        starts: The last time before each window.
        volumes: Each window's rows per week, day or time value, before sampling.
        gap: The number of windows that would fit between the reference and the new rows.
    """

    row_indices: Ints
    windows: Ints
    times: Floats
    starts: Floats
    volumes: Floats
    reference_count: int
    gap: int

    @classmethod
    def from_rows(cls, parsed: ParsedRows, is_reference: Mask, is_new: Mask) -> Self | None:
        """Return None if there are too few rows to compare."""
        reference = _sort_rows(parsed, is_reference)
        new = _sort_rows(parsed, is_new)
        if len(reference) < MIN_REFERENCE_ROW_COUNT or not len(new):
            return None
        reference_times = parsed.times[reference]
        new_times = parsed.times[new]
        size = max(len(new) // TARGET_NEW_WINDOW_COUNT, MIN_WINDOW_ROW_COUNT)
        size = min(size, len(reference) // TARGET_REFERENCE_WINDOW_COUNT)
        unit = _choose_time_unit(reference_times, new_times) if parsed.timeline.dated else None
        reference_windows, reference_volumes = _cut_windows(reference_times, unit, size)
        new_windows, new_volumes = _cut_windows(new_times, unit, size)
        skipped_count = max(len(reference_volumes) - MAX_REFERENCE_WINDOW_COUNT, 0)
        reference_count = len(reference_volumes) - skipped_count
        if reference_count < MIN_REFERENCE_WINDOW_COUNT:
            return None
        is_recent = reference_windows >= skipped_count
        reference_times = reference_times[is_recent]
        row_indices = np.append(reference[is_recent], new)
        windows = np.append(
            reference_windows[is_recent] - skipped_count, new_windows + reference_count
        )
        times = parsed.times[row_indices]
        row_counts = np.bincount(windows)
        starts = np.append(-np.inf, times[row_counts.cumsum()[:-1] - 1])
        window_duration = np.ptp(reference_times) / reference_count
        gap = round((new_times[0] - reference_times[-1]) / window_duration - 0.5)
        draws = np.random.default_rng(0).random(len(windows))
        is_sampled = draws < MAX_WINDOW_ROW_COUNT / row_counts[windows]
        return cls(
            row_indices[is_sampled],
            windows[is_sampled],
            times[is_sampled],
            starts,
            np.append(reference_volumes[skipped_count:], new_volumes),
            reference_count,
            max(gap, 0),
        )

    @property
    def window_count(self) -> int:
        return len(self.volumes)

    @property
    def is_reference(self) -> Mask:
        return self.windows < self.reference_count

    def select(self, values: pd.Series) -> pd.Series:
        """Return the sampled rows of a column of the parsed rows."""
        return values.iloc[self.row_indices].reset_index(drop=True)

    def count_codes(self, codes: Ints) -> Ints:
        """Count rows by window and code, as (windows, codes). The code −1 is left out."""
        code_count = max(int(codes.max()), 0) + 1
        keys = (self.windows * code_count + codes)[codes >= 0]
        return np.bincount(keys, minlength=self.window_count * code_count).reshape(-1, code_count)

    def compute_quantiles(self, values: Floats, levels: list[float], min_count: int) -> Floats:
        """Return (windows, levels), with NaN for a window with under `min_count` numbers."""
        quantiles = np.full((self.window_count, len(levels)), np.nan)
        boundaries = np.flatnonzero(np.diff(self.windows)) + 1
        for window, window_values in enumerate(np.split(values, boundaries)):
            numbers = window_values[~np.isnan(window_values)]
            if len(numbers) >= min_count:
                quantiles[window] = np.quantile(numbers, levels)
        return quantiles

    def find_largest_change(self, distances: Floats) -> Change:
        """Find the largest of `distances[later, earlier]` between nearby windows.

        Reference windows may be further apart by `gap`, as the new rows are from the reference.
        """
        distances = np.nan_to_num(distances)
        lags = np.subtract.outer(np.arange(self.window_count), np.arange(self.window_count))
        within_reference = np.where((lags > 0) & (lags <= MAX_LAG + self.gap), distances, 0)
        into_new = np.where((lags > 0) & (lags <= MAX_LAG), distances, -1)[self.reference_count :]
        later, earlier = np.unravel_index(into_new.argmax(), into_new.shape)
        return Change(
            float(into_new.max()),
            float(within_reference[: self.reference_count].max()),
            int(earlier),
            self.reference_count + int(later),
        )


def compute_distances(statistics: Floats) -> Floats:
    """Return the Chebyshev distance between each two windows' rows of `statistics`."""
    return np.asarray(np.abs(statistics[:, None] - statistics[None]).max(axis=-1))


def _sort_rows(parsed: ParsedRows, is_selected: Mask) -> Ints:
    indices = np.flatnonzero(is_selected)
    return indices[np.lexsort((parsed.row_hashes[indices], parsed.times[indices]))]


def _choose_time_unit(reference_times: Floats, new_times: Floats) -> float | None:
    """Use whole weeks where the rows span enough of them, else days, else single time values."""
    for unit in (WEEK, DAY):
        has_reference = np.ptp(reference_times) + DAY >= TARGET_REFERENCE_WINDOW_COUNT * unit
        if has_reference and np.ptp(new_times // DAY) * DAY + DAY >= unit:
            return unit
    return None


def _cut_windows(times: Floats, unit: float | None, size: int) -> tuple[Ints, Floats]:
    """Cut sorted `times` into windows of whole units with about `size` rows, from the end.

    Returns:
        Each row's window, and each window's rows per unit.
    """
    keys = times
    if unit:
        ages = (times[-1] // DAY - times // DAY) * DAY
        # An incomplete unit at the start joins the one after it.
        keys = -np.minimum(ages // unit, max((ages[0] + DAY) // unit - 1, 0))
    unit_starts = np.unique(keys, return_index=True)[1]
    first_units = [len(unit_starts)]
    end = len(times)
    while end > 0:
        first_unit = int(np.searchsorted(unit_starts, end - 0.75 * size, "right")) - 1
        if first_unit < 0 or unit_starts[first_unit] < size / 2:
            first_unit = 0
        first_units.append(first_unit)
        end = int(unit_starts[first_unit])
    first_units.reverse()
    row_counts = np.diff(np.append(unit_starts, len(times))[first_units])
    return np.arange(len(row_counts)).repeat(row_counts), row_counts / np.diff(first_units)

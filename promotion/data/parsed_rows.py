"""A rolling table's labelled rows, parsed once, without invalid values and duplicates."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from promotion.arrays import Floats, Ints
from promotion.data.canonical import canonicalize_feature, canonicalize_labels, hash_rows
from promotion.data.duplicates import find_duplicates
from promotion.data.invalid_values import InvalidValues, check_feature_columns
from promotion.data.rows import Rows, in_order, read_unordered_rows
from promotion.data.windows import Timeline, Window, is_within
from promotion.errors import InputError


@dataclass(frozen=True)
class ParsedRows:
    """The labelled rows up to a window's end.

    `rows`, `times`, `features`, `labels` and `row_hashes` are aligned. The last three hold
    canonical values, and `features` lacks the time column. `duplicate_times` has the time of each
    row that was dropped as a duplicate.
    """

    timeline: Timeline
    rows: Rows
    times: Floats
    features: pd.DataFrame
    labels: pd.Series
    row_hashes: Ints
    invalid_values: tuple[InvalidValues, ...]
    duplicate_times: Floats

    def split(self, window: Window) -> tuple[Rows, Rows]:
        """Return the window's history and its new rows, in time order, with its masks applied."""
        kinds = {n: kind for n, kind in self.rows.kinds.items() if n not in window.ignored_columns}
        rows = replace(self.rows, kinds=kinds, features=self.rows.features[list(kinds)])
        for column, after, until in window.masks:
            if column in kinds:
                rows = rows.mask_feature(column, is_within(self.times, (after, until)))
        is_history = self.times <= window.after
        for held_span in window.left_out:
            is_history &= ~is_within(self.times, held_span)
        if not is_history.any():
            raise _make_no_history_error(self.timeline, window)
        is_new = is_within(self.times, (window.after, window.until))
        return in_order(rows[is_history]), in_order(rows[is_new])


def parse_rows(timeline: Timeline, window: Window) -> ParsedRows:
    """Parse the labelled rows up to `window.until`. History decides each column's type.

    Raises:
        InputError: History has no labelled row, or a file has too many invalid values.
    """
    config = timeline.config.with_ignored_columns(window.ignored_columns)
    table = timeline.table.with_null_columns(window.ignored_columns)
    is_used = timeline.labelled & (timeline.times <= window.until)
    is_history = is_used & (timeline.times <= window.after)
    is_valid, invalid_values = check_feature_columns(table, config, is_history, is_used)
    is_history &= is_valid
    is_new = is_used & is_valid & ~is_history
    history = read_unordered_rows(table[is_history], config)
    if not history:
        raise _make_no_history_error(timeline, window)
    new_rows = read_unordered_rows(table[is_new], config, history)
    rows = Rows.join([history, new_rows] if new_rows else [history])
    times = np.append(timeline.times[is_history], timeline.times[is_new])

    time_name = table.column(str(config.data.time)).name
    columns = {n: canonicalize_feature(rows.features[n]) for n in rows.kinds if n != time_name}
    labels = canonicalize_labels(rows.labels)
    keys = _read_keys(rows, config.data.id)
    assert rows.times
    row_times = pd.Series(rows.times.values, name=time_name)
    row_hashes = hash_rows([*columns.values(), labels, row_times, *keys.values()])
    has_id = np.asarray(keys["id"].notna()) if "id" in keys else np.zeros(len(rows), dtype=bool)
    is_unique = ~find_duplicates(row_hashes, times, has_id)
    return ParsedRows(
        replace(timeline, table=table),
        rows[is_unique],
        times[is_unique],
        pd.DataFrame(columns, copy=False)[is_unique].reset_index(drop=True),
        labels[is_unique].reset_index(drop=True),
        row_hashes[is_unique],
        timeline.invalid_values + invalid_values,
        times[~is_unique],
    )


def _read_keys(rows: Rows, id_name: str | None) -> dict[str, pd.Series]:
    """Return the id, unit and query columns that `rows` have. Their text is compared exactly."""
    keys = {"unit": rows.units, "query": rows.queries}
    if id_name and rows.table.find(id_name):
        ids = pd.Series(rows.table.column(id_name).text().to_pandas(), name=id_name)
        keys["id"] = ids.str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)
    return {role: values for role, values in keys.items() if values is not None}


def _make_no_history_error(timeline: Timeline, window: Window) -> InputError:
    cutoff = timeline.show(window.after)
    return InputError(f"{timeline.table.name} has no labelled row to train on, up to {cutoff}")

"""Columns that a rolling table has gained or lost, against those that production takes."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from promotion.arrays import Mask
from promotion.data.cells import MISSING_FEATURE
from promotion.data.rows import list_feature_names
from promotion.data.windows import Timeline, Window, is_within

# An added column has history once it is filled in this many times the new rows, or in half of
# history.
MIN_HISTORY_PERIOD_COUNT = 1.75
MIN_HISTORY_ROW_COUNT = 200


@dataclass(frozen=True)
class SchemaChanges:
    """How the table's columns differ from those that a refresh may use.

    Attributes:
        ignored: The columns that are no features in this round.
        added: Those of `ignored` that the new rows fill.
        learnable: Those of `added` that vary and have history, each with its rows of history.
        dropped: The features that the table, or the file of its newest row, lacks.
    """

    ignored: tuple[str, ...]
    added: tuple[str, ...]
    learnable: dict[str, int]
    dropped: tuple[str, ...]


def find_schema_changes(
    timeline: Timeline, window: Window, model_columns: Collection[str] | None
) -> SchemaChanges:
    """Compare the table with `model_columns`, which a refresh must keep to.

    If that is None, the round is no refresh, and uses every column that history fills.
    """
    table = timeline.table
    is_history = timeline.labelled & (timeline.times <= window.after)
    is_new = timeline.labelled & is_within(timeline.times, (window.after, window.until))
    feature_names = list_feature_names(table, timeline.config)

    def find_filled_rows(name: str) -> Mask:
        column = table.column(name)
        if column.cells.type.num_fields:
            return np.asarray(column.cells.is_valid())
        return np.asarray(column.text(MISSING_FEATURE).is_valid())

    if model_columns is None:
        null_counts = {name: table.cells[name].null_count for name in feature_names}
        nullable = (name for name in feature_names if null_counts[name] >= is_history.sum())
        ignored = [name for name in nullable if not find_filled_rows(name)[is_history].any()]
        absent = []
    else:
        known = {table.find(name) for name in model_columns}
        ignored = [name for name in feature_names if name not in known]
        absent = [name for name in model_columns if not table.find(name)]
    added = [name for name in ignored if find_filled_rows(name)[is_new].any()]
    min_row_count = min(MIN_HISTORY_PERIOD_COUNT * is_new.sum(), is_history.sum() / 2)
    learnable = {}
    for name in added:
        is_filled = find_filled_rows(name) & is_history
        first_time = timeline.times[is_filled].min(initial=np.inf)
        is_covered = is_history & (timeline.times >= first_time)
        column = table[is_covered].column(name)
        has_history = is_covered.sum() >= max(min_row_count, MIN_HISTORY_ROW_COUNT)
        if has_history and not column.is_nested() and len(column.text().unique()) > 1:
            learnable[name] = int(is_covered.sum())
    is_newest = timeline.times == window.until
    absent_in_newest = (name for name, rows in table.absent_rows.items() if rows[is_newest].any())
    dropped = [name for name in absent_in_newest if name in feature_names and name not in ignored]
    return SchemaChanges((*ignored, *absent), tuple(added), learnable, (*dropped, *absent))

"""Rows of a rolling table that have an invalid value. A few are excluded, and more are an error."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa

from promotion.arrays import Floats, Mask
from promotion.config import Config
from promotion.data.cells import MISSING_FEATURE
from promotion.data.columns import Column, is_numeric_time
from promotion.data.labels import MAX_LABEL, MAX_RELEVANCE, class_key
from promotion.data.rows import MISSING_ID, list_feature_names
from promotion.data.tables import Origin, Table
from promotion.errors import InputError

# Of a file's rows.
MAX_INVALID_SHARE = 0.01
# A column is numeric, or holds dates, if at most this share of history's values says otherwise.
MAX_STRAY_SHARE = 0.001
TYPE_SAMPLE_SIZE = 200


@dataclass(frozen=True)
class InvalidValues:
    """The excluded rows of one column. `example` gives the file, line and value of the last."""

    column: str
    row_count: int
    example: str


@dataclass(frozen=True)
class _Violation:
    """The rows whose value in `column` is not the `expected` kind of value."""

    column: Column
    expected: str
    is_invalid: Mask
    advice: str = "correct the file"


def check_role_columns(table: Table, config: Config) -> tuple[Mask, tuple[InvalidValues, ...]]:
    """Check the time, label, unit, query and weight.

    Returns:
        Which rows are valid, and a report of the others that have a label.

    Raises:
        InputError: Over `MAX_INVALID_SHARE` of a file's rows are invalid.
    """

    def get_column(key: str, name: str | None) -> Column:
        return table.column(str(name), f"set {key} in {config.path.name}")

    if not config.label:
        raise InputError(f"set label in {config.path.name} to the column to predict")
    label = get_column("label", config.label)
    is_labelled = np.asarray(label.text().is_valid())
    if config.task not in ("binary", "multiclass"):
        is_labelled = np.asarray(label.text(MISSING_FEATURE).is_valid())
    time_violation = _check_times(get_column("data.time", config.data.time))
    violations = [time_violation, _check_labels(label, config)]
    for key, name in (("data.unit", config.data.unit), ("data.group", config.data.group)):
        if name:
            ids = get_column(key, name)
            violations.append(_Violation(ids, "an id", np.asarray(ids.text(MISSING_ID).is_null())))
    if config.data.weight:
        weights = get_column("data.weight", config.data.weight)
        numbers = _read_valid_numbers(weights)
        is_valid_weight = np.isfinite(numbers) & (numbers >= 0)
        violations.append(_Violation(weights, "a weight of 0 or more", ~is_valid_weight))
    is_valid, reports = _exclude_rows(table, violations, is_labelled)
    return is_valid & ~time_violation.is_invalid, reports


def check_feature_columns(
    table: Table, config: Config, is_history: Mask, is_used: Mask
) -> tuple[Mask, tuple[InvalidValues, ...]]:
    """As `check_role_columns`, for the features of the rows `is_used`. History sets their types."""
    return _exclude_rows(table, _check_features(table, config, is_history), is_used)


def drop_stray_rows(table: Table) -> Table:
    """Drop the few rows that would hide a column's type, before any column has a role.

    A date column's nulls count too, since it may be the time.
    """
    is_stray = np.zeros(len(table.cells), dtype=bool)
    for name in table.cells.column_names:
        column = table.column(name)
        if not (
            pa.types.is_string(column.cells.type)
            or pa.types.is_timestamp(column.cells.type)
            or pa.types.is_date(column.cells.type)
        ):
            continue
        sample = _sample_values(column)
        if not len(sample.cells):
            continue
        if pa.types.is_string(column.cells.type) and sample.find_invalid_numbers().mean() < 0.5:
            is_invalid = column.find_invalid_numbers()
        elif sample.find_invalid_dates().mean() < 0.5:
            is_invalid = _check_times(column).is_invalid
        else:
            continue
        if is_invalid.mean() <= MAX_INVALID_SHARE:
            is_stray |= is_invalid
    return table[~is_stray] if is_stray.any() else table


def _sample_values(column: Column) -> Column:
    values = column.text(MISSING_FEATURE).drop_null()
    return replace(column, cells=values[:: len(values) // TYPE_SAMPLE_SIZE + 1])


def _check_times(column: Column) -> _Violation:
    is_null = np.asarray(column.text(MISSING_FEATURE).is_null())
    samples = _sample_values(column).cells.to_pylist()
    if 2 * sum(map(is_numeric_time, samples)) > len(samples):
        return _Violation(column, "a number", ~np.isfinite(_read_valid_numbers(column)))
    return _Violation(column, "a date such as 2024-12-31", is_null | column.find_invalid_dates())


def _check_labels(column: Column, config: Config) -> _Violation:
    if config.task == "multiclass":
        return _Violation(column, "a class", np.zeros(len(column.cells), dtype=bool))
    if config.task == "binary":
        keys = pd.Series(column.text().dictionary_encode().to_pandas()).map(class_key, "ignore")
        classes = keys.value_counts().index[:2]
        expected = " or ".join(f'"{name[:30]}"' for name in sorted(classes))
        is_invalid = np.asarray(keys.notna() & ~keys.isin(classes))
        return _Violation(column, expected, is_invalid, "correct the file, or label and task")
    numbers = _read_valid_numbers(column)
    is_present = np.asarray(column.text(MISSING_FEATURE).is_valid())
    if config.task == "ranking":
        is_relevance = np.isin(numbers, np.arange(MAX_RELEVANCE + 1))
        expected = f"a whole number from 0 to {MAX_RELEVANCE}"
        return _Violation(column, expected, is_present & ~is_relevance)
    return _Violation(column, "a finite number", is_present & ~(np.abs(numbers) <= MAX_LABEL))


def _check_features(table: Table, config: Config, is_history: Mask) -> Iterator[_Violation]:
    categorical = {table.find(name) for name in config.data.categorical}
    advice = "correct the file, or list the column in data.categorical"
    max_stray_count = max(1, MAX_STRAY_SHARE * is_history.sum())
    for name in list_feature_names(table, config):
        column = table.column(name)
        if name in categorical or not pa.types.is_string(column.cells.type):
            continue
        history = replace(column, cells=column.cells.filter(is_history))
        sample = _sample_values(history)
        for expected, find_invalid, has_type in (
            ("a number", Column.find_invalid_numbers, Column.is_numeric),
            ("a date", Column.find_invalid_dates, Column.is_dates),
        ):
            if not len(sample.cells) or find_invalid(sample).mean() > 0.5:
                continue
            is_invalid = find_invalid(column)
            if not is_invalid.any():
                break
            valid_history = replace(column, cells=column.cells.filter(is_history & ~is_invalid))
            has_few_strays = (is_invalid & is_history).sum() <= max_stray_count
            if has_type(valid_history if has_few_strays else history):
                yield _Violation(column, expected, is_invalid, advice)
            break


def _read_valid_numbers(column: Column) -> Floats:
    """Read a column as floats, with NaN for each null and each invalid value."""
    is_valid = ~column.find_invalid_numbers()
    numbers = np.full(len(is_valid), np.nan)
    numbers[is_valid] = replace(column, cells=column.cells.filter(is_valid)).numbers("correct it")
    return numbers


def _exclude_rows(
    table: Table, violations: Iterable[_Violation], is_used: Mask
) -> tuple[Mask, tuple[InvalidValues, ...]]:
    origins = table.origins or (Origin(table.name, len(table.cells)),)
    row_counts = np.array([origin.row_count for origin in origins])
    ends = row_counts.cumsum()
    is_valid = np.ones(len(table.cells), dtype=bool)
    reports = []
    for violation in violations:
        row_indices = np.flatnonzero(violation.is_invalid & is_used)
        if not len(row_indices):
            continue
        origin_indices = np.searchsorted(ends, row_indices, "right")
        invalid_counts = np.bincount(origin_indices, minlength=len(origins))
        is_excessive = (invalid_counts > MAX_INVALID_SHARE * row_counts)[origin_indices]
        example_index = int(is_excessive.argmax()) if is_excessive.any() else -1
        origin_index = origin_indices[example_index]
        origin = origins[origin_index]
        first_row_index = int(ends[origin_index]) - origin.row_count
        example = _describe_value(
            table, violation, int(row_indices[example_index]), origin, first_row_index
        )
        if is_excessive.any():
            raise InputError(
                f"{example}. That applies to {invalid_counts[origin_index]:,} of its "
                f"{origin.row_count:,} rows, and at most {MAX_INVALID_SHARE:.0%} may be excluded; "
                f"{violation.advice}"
            )
        is_valid[row_indices] = False
        reports.append(InvalidValues(violation.column.name, len(row_indices), example))
    return is_valid, tuple(reports)


def _describe_value(
    table: Table, violation: _Violation, row_index: int, origin: Origin, first_row_index: int
) -> str:
    """Name the file, the line or row, the column and the value."""
    name = violation.column.name
    if name in table.absent_rows and table.absent_rows[name][row_index]:
        return f'{origin.name} has no column "{name}"'
    text_columns = (cells for cells in table.cells.columns if pa.types.is_string(cells.type))
    values = [cells[row_index].as_py() for cells in text_columns if cells[row_index].is_valid]
    local_index = row_index - first_row_index
    line_number = origin.find_line(local_index, values) if origin.find_line else None
    location = f"line {line_number}" if line_number else f"row {local_index + 1}"
    value = replace(violation.column, cells=violation.column.cells[row_index : row_index + 1])
    text = value.text(missing=("",))[0].as_py()
    actual = f'"{text[:60]}"' if text else "an empty value"
    return (
        f'{origin.name}, {location}, column "{name}": expected {violation.expected}, got {actual}'
    )

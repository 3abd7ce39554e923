"""Invalid values, duplicates, and the independence of validation from how rows are stored."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from promotion.data.duplicates import find_duplicates
from promotion.data.sources import find_sources
from promotion.data.windows import Timeline, Window
from promotion.data_quality.validation import validate_rows
from promotion.errors import InputError
from tests.data_quality.validating import (
    get_span,
    list_messages,
    make_config,
    make_months,
    validate,
)
from tests.rolling import flipped, month


def validate_directory(directory, task="binary", **data):
    config = make_config(task, train=str(directory), **data)
    timeline = Timeline.of(find_sources(config).history.table(), config)
    return validate_rows(timeline, Window(*get_span(4)), np.inf)


def write_months(directory, months):
    for index, frame in enumerate(months):
        frame.to_csv(directory / f"{index}.csv", index=False)


def make_months_with_roles(task):
    return [
        frame.assign(customer=frame.index % 200, weight=1.5, opened=frame["day"]).astype(object)
        for frame in make_months(5, task)
    ]


@pytest.mark.parametrize("month_index", [1, 4])
@pytest.mark.parametrize(
    ("task", "column", "value"),
    [
        ("binary", "day", ""),
        ("binary", "day", "2024-13-45"),
        ("binary", "day", "pending"),
        ("binary", "y", "maybe"),
        ("regression", "y", "#VALUE!"),
        ("regression", "y", "inf"),
        ("binary", "spend", "n.a."),
        ("binary", "spend", "1,5"),
        ("binary", "visits", "unknown"),
        ("binary", "opened", "soon"),
        ("binary", "customer", ""),
        ("binary", "weight", "-1"),
    ],
)
def test_a_few_invalid_values_are_excluded_and_more_are_refused(
    tmp_path, task, column, value, month_index
):
    months = make_months_with_roles(task)
    months[month_index].loc[[0, 500], column] = value
    write_months(tmp_path, months)
    report, parsed = validate_directory(tmp_path, task, unit="customer", weight="weight")
    (finding,) = report.findings
    assert finding.alert.column == column
    assert f'{month_index}.csv, line 502, column "{column}"' in finding.alert.message
    assert len(parsed.rows) == 4498
    assert [parsed.rows.kinds[name].name for name in ("visits", "opened")] == ["number", "date"]

    months[4].loc[100:110, column] = value
    write_months(tmp_path, months)
    with pytest.raises(InputError, match=rf'4\.csv, line \d+, column "{column}".*of its 900 rows'):
        validate_directory(tmp_path, task, unit="customer", weight="weight")


def test_the_line_number_counts_a_title_and_blank_lines(tmp_path):
    months = make_months_with_roles("binary")
    months[2].loc[10, "day"] = ""
    write_months(tmp_path, months)
    lines = (tmp_path / "2.csv").read_text().splitlines()
    (tmp_path / "2.csv").write_text("\n".join(["Export", *lines[:5], "", "", *lines[5:]]))
    assert "2.csv, line 15," in list_messages(validate_directory(tmp_path)[0])[0]


def test_a_file_without_the_time_column_is_named(tmp_path):
    months = make_months(5)
    write_months(tmp_path, [*months[:4], months[4].rename(columns={"day": "date"})])
    with pytest.raises(InputError, match=r'4\.csv has no column "day"'):
        validate_directory(tmp_path)


def test_codes_that_are_mostly_digits_are_categories():
    codes = np.array([*map(str, range(10_000, 10_095)), "85123A", "85123B", "15056N", "C2", "79A"])
    months = [frame.assign(item=np.resize(codes, 900)) for frame in make_months(5)]
    report, parsed = validate(months)
    assert (parsed.rows.kinds["item"].name, list_messages(report)) == ("category", [])


@pytest.mark.parametrize(
    ("repeat_rows", "duplicate_count"),
    [
        (lambda f: pd.concat([f, f]), 900),
        (lambda f: pd.concat([f, f, f]).sample(frac=1, random_state=0), 1800),
        (lambda f: pd.concat([f, f[100:150]]), 50),
        (
            lambda f: pd.concat(
                [f, f.assign(city=f["city"].str.upper(), visits=f["visits"] * 1.0)]
            ),
            900,
        ),
    ],
)
def test_a_repeated_load_counts_once_and_holds_nothing(repeat_rows, duplicate_count):
    months = make_months(5)
    for index in (1, 4):
        report, parsed = validate(
            [*months[:index], repeat_rows(months[index]), *months[index + 1 :]]
        )
        assert (len(parsed.rows), report.anomalies) == (4500, ())
        assert list_messages(report)[0].startswith(f"{duplicate_count:,} rows from")


@pytest.mark.parametrize("has_id", [False, True])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_equal_rows_of_a_table_with_few_values_are_no_duplicates(has_id, is_sorted):
    months = [month(index, rows=9000).drop(columns="spend") for index in range(5)]
    table = pd.concat(months, ignore_index=True)
    if is_sorted:
        table = table.sort_values(list(table))
    roles = {"id": "number"} if has_id else {}
    table = table.assign(number=table.index) if has_id else table
    report, parsed = validate([table], new_index=4, **roles)
    assert (len(parsed.rows), list_messages(report)) == (45_000, [])


def test_with_an_id_a_single_repeat_is_a_duplicate_and_another_id_is_not():
    table = pd.concat(make_months(5), ignore_index=True).reset_index(names="number")
    renumbered = table[-900:].assign(number=lambda frame: frame["number"] + 900)
    _, parsed = validate([table, table[7:8], renumbered], new_index=4, id="number")
    assert (len(parsed.rows), len(parsed.duplicate_times)) == (5400, 1)


@given(st.lists(st.integers(0, 50), min_size=1, max_size=300), st.integers(0, 2**32))
def test_every_distinct_row_keeps_a_copy(values, seed):
    values = np.array(values * 2, dtype=np.uint64)
    has_id = np.random.default_rng(seed).random(51)[values] < 0.2
    is_duplicate = find_duplicates(pd.util.hash_array(values), values // 10 * 1.0, has_id)
    assert set(values[~is_duplicate]) == set(values)


FAULTS = {
    "none": lambda frame: frame,
    "flipped": flipped,
    "rescaled": lambda frame: frame.assign(spend=frame["spend"] * 100),
    "marginal shift": lambda frame: frame.assign(spend=frame["spend"] + 1.4),
    "recoded": lambda frame: frame.assign(store=frame["store"] + 100),
    "loaded twice": lambda frame: pd.concat([frame, frame]),
}
FORMATS = {
    "plain": lambda frame: frame,
    "float codes": lambda frame: frame.astype({"store": float, "visits": float}),
    "upper case": lambda frame: frame.assign(
        city=frame["city"].str.upper(), y=frame["y"].str.upper()
    ),
    "slashes": lambda frame: frame.assign(day=frame["day"].dt.strftime("%Y/%m/%d")),
    "reversed columns": lambda frame: frame[frame.columns[::-1]],
}


def summarize_validation(files):
    with tempfile.TemporaryDirectory() as name:
        for index, (frame, is_parquet) in enumerate(files):
            if is_parquet:
                frame.to_parquet(Path(name, f"{index}.parquet"), index=False)
            else:
                frame.to_csv(Path(name, f"{index}.csv"), index=False)
        report, parsed = validate_directory(name, categorical=["store"])
    return report.window, report.anomalies, report.findings, sorted(parsed.row_hashes)


@settings(max_examples=25)
@given(
    st.sampled_from(list(FAULTS)),
    st.sampled_from([None, "city", "spend", "y"]),
    st.lists(st.tuples(st.sampled_from(list(FORMATS)), st.booleans()), min_size=1, max_size=4),
    st.integers(0, 2**32),
)
def test_validation_ignores_row_order_file_boundaries_and_formats(fault, sort_key, formats, seed):
    months = [frame.assign(store=11 + frame.index % 7) for frame in make_months(5)]
    table = pd.concat([*months[:4], FAULTS[fault](months[4])])
    expected = summarize_validation([(table, True)])
    assert bool(expected[2]) == (fault != "none") or fault == "marginal shift"

    generator = np.random.default_rng(seed)
    table = table.iloc[generator.permutation(len(table))]
    table = table.sort_values(sort_key) if sort_key else table
    cuts = [0, *np.sort(generator.integers(1, len(table), len(formats) - 1)), len(table)]
    files = [
        (FORMATS[name](table[start:end]), is_parquet)
        for (name, is_parquet), start, end in zip(formats, cuts, cuts[1:], strict=False)
    ]
    assert summarize_validation(files) == expected

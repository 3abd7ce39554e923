import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from promotion.data.columns import Column
from promotion.errors import InputError


def column(*cells):
    return Column("file.csv", "x", pa.chunked_array([list(cells)]))


@given(st.lists(st.floats(allow_nan=False), min_size=1))
def test_any_float_survives_being_text(values):
    cells = column(*map(repr, values))
    assert cells.is_numeric()
    assert cells.numbers("").tolist() == values


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "NA", " 2.5 ", "", "NULL", "+3"], [1, np.nan, 2.5, np.nan, np.nan, 3]),
        (["TRUE", "false"], [1, 0]),
        (["1,5", "1.234,25", "7"], [1.5, 1234.25, 7]),
        (["0,125", "3,250"], [0.125, 3.25]),
        (["1,234.5", "1,000"], [1234.5, 1000]),
    ],
)
def test_numbers_as_people_write_them(cells, expected):
    assert column(*cells).is_numeric()
    assert np.array_equal(column(*cells).numbers(""), expected, equal_nan=True)


@pytest.mark.parametrize(
    "dress", ["${:,.2f}", "{:,.1f} €", "{}%", "({:.1f})", "{:.1f}-", "{:_.1f}"]
)
def test_numbers_as_spreadsheets_dress_them(dress):
    values = np.arange(30) * 123_456.5
    cells = column(*(dress.format(value).replace("_", " ") for value in values))
    assert cells.is_numeric()
    assert cells.numbers("").tolist() == (-values if dress[-1] in ")-" else values).tolist()


def test_a_comma_that_could_mean_two_things_is_refused():
    with pytest.raises(InputError, match='"1,234" could mark decimals or thousands'):
        column("1,234", "12").numbers("")


@pytest.mark.parametrize("cells", [["01234", "10115"], ["1", "2", "3+"], ["a", "b"]])
def test_codes_and_words_are_categories(cells):
    assert not column(*cells).is_numeric()


def test_a_stray_word_does_not_turn_numbers_into_categories():
    cells = column(*map(str, range(100)), "?")
    assert cells.is_numeric()
    with pytest.raises(InputError, match=r'file.csv, column "x": "\?" is not a number'):
        cells.numbers("")


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d",
        "%d/%m/%Y",
        "%m/%d/%Y %H:%M",
        "%d.%m.%Y",
        "%Y%m%d",
        "%m/%d/%Y %I:%M %p",
        "%d-%b-%y",
        "%m/%d/%y",
        "%d %b %Y",
        "%Y/%m/%d",
        "%s",
    ],
)
def test_dates_in_any_one_spelling(spelling):
    days = pd.date_range("2024-03-01", periods=40, tz="UTC")
    seconds = [day.timestamp() for day in days]
    cells = [f"{s:.0f}" for s in seconds] if spelling == "%s" else days.strftime(spelling)
    times = column(*cells).times()
    assert times.dated
    assert times.values.tolist() == seconds


def test_small_numbers_give_an_order_but_no_days():
    assert not column("1", "2", "3").times().dated


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2024", "03/04/2024"], "day or the month first"),
        (["2024-01-02", "soon"], 'cannot read "soon"'),
        (["2024-01-02", ""], "1 rows have no time"),
    ],
)
def test_a_doubtful_time_is_refused(cells, message):
    with pytest.raises(InputError, match=message):
        column(*cells).times()


LONG, UNIX = 1_234_567_890_123_456_701, 1_715_817_600


def repeated(values):
    return np.random.default_rng(0).permutation(np.repeat(values, 8)).tolist()


@pytest.mark.parametrize("form", [int, str])
@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (repeated(LONG + np.arange(6)), "category"),
        (sorted(repeated(LONG + np.arange(50))), "category"),
        (repeated([LONG + n % 3 + n // 3 * 10**16 for n in range(90)]), "category"),
        (repeated(1_000_000_001 + np.arange(500)), "category"),
        (repeated(40_000_001 + np.arange(6)), "category"),
        (repeated(np.arange(6)), "number"),
        ([LONG + n for n in range(50)], "number"),
        (repeated(UNIX + 10 * np.arange(900)), "number"),
        (repeated([1000 * (UNIX + n % 2 + n // 2 * 86_400) for n in range(10)]), "number"),
        (sorted(repeated(UNIX + np.arange(600))), "number"),
        (repeated(20_240_501 + np.arange(15)), "number"),
        (repeated([19_999_999, *range(20_000_000, 50_000_000, 10**6)]), "number"),
        (sorted(repeated(90_000_000 + np.arange(300))), "number"),
        (repeated(90_000_000 + np.arange(3000)), "number"),
    ],
)
def test_codes_that_32_bits_would_merge_are_categories_and_quantities_are_not(values, kind, form):
    assert column(*map(form, values), None).kind().name == kind


def test_whole_floats_may_be_codes_and_two_spellings_of_a_number_are_not():
    assert column(*repeated(7e12 + np.arange(6))).kind().name == "category"
    assert column(*repeated(["50000000", "50000000.0", "7"])).kind().name == "number"


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,234", "7", "2,5", "10.5"], '"10.5" and "2,5" mix decimal points and decimal commas'),
        (["01/02/2024", "25/02/2024", "03/14/2024"], '"25/02/2024" and "03/14/2024" mix dates'),
    ],
)
def test_mixed_spellings_are_shown_side_by_side(cells, message):
    with pytest.raises(InputError, match=message):
        column(*cells).read(column(*cells).kind())
    with pytest.raises(InputError, match=message):
        column(*cells).read(column(*cells[:-1]).kind())

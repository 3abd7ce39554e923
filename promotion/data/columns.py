"""One column of a table: what kind of cells it holds, judged on all of them, and their values."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from promotion.arrays import Floats, Mask
from promotion.data import cells
from promotion.data.cells import (
    DAY,
    GROUPED,
    ISO,
    MISSING,
    MISSING_FEATURE,
    NUMBER,
    SENTINELS,
    STYLES,
    Kind,
    seconds,
)
from promotion.errors import InputError

# With more distinct numbers than this, and nine for each other value, text is a slip.
FEW_CODES = 20
# Among numbers that never reach this, 2.000 is more likely 2 than 2000.
LARGE = 100
FORMAT_SAMPLE_COUNT = 9
# Digits and letters, but not a number with an exponent.
ALPHANUMERIC_CODE = r"(?i)^(\d+-?[a-df-z][\w-]*|\d+e|[a-z]+-?\d[\w-]*)$"
MIN_CODE_COUNT = 3
MIN_CODE_SHARE = 0.005
WHOLE = r"^[-+]?\d{1,30}(\.0*|(\.\d+)?e\+1\d)?$"
COMPACT_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d\d){0,3}(\.0)?$"
# pandas guesses neither short years, nor every twelve-hour time, nor Oracle's.
UNGUESSED_DATES = (
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d/%m/%y",
    "%m/%d/%y",
    "%d-%b-%y",
    "%d %b %y",
    "%b %d %Y",
)
CLOCKS = (
    *("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p", " %I:%M%p"),
    *(" %I.%M.%S %p", " %I.%M.%S.%f %p", " %H.%M.%S", " %H.%M.%S.%f"),
)
DATE = (
    r"(?i)^((19|20)\d{6}T\d{4}|\d{4}[-/.]\d\d?[-/.]\d\d?($|[ T]|-\d\d\.)"
    r"|(\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    r"|\d\d?[ -][a-z]{3,9}[ -]\d{2,4}|[a-z]{3,9} \d\d?, \d{4})($|[ T]))"
)


@dataclass(frozen=True)
class Times:
    """Each row's time: seconds since 1970 or, when not `dated`, numbers that only give an order."""

    values: Floats
    dated: bool
    format: str | None = None


def show_time(time: float, dated: bool) -> str:
    if not dated:
        return f"{time:.12g}"
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M}".removesuffix(" 00:00")


def is_numeric_time(text: str) -> bool:
    """Whether a time is written as a number, other than a compact date such as 20240516."""
    is_number = re.fullmatch(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", text)
    return bool(is_number) and not re.fullmatch(r"(19|20)\d{6}(\d{6})?", text)


@dataclass(frozen=True)
class Column:
    """One column's cells as they were read, with the names that its errors need."""

    file: str
    name: str
    cells: pa.ChunkedArray

    def error(self, problem: str) -> InputError:
        return InputError(f'{self.file}, column "{self.name}": {problem}')

    def text(self, missing: tuple[str, ...] = MISSING) -> pa.ChunkedArray:
        """Return the cells as trimmed text, with null for a missing value."""
        try:
            text = pc.utf8_trim_whitespace(self.cells.cast(pa.string()))
        except pa.ArrowException:
            raise self.error(f"{self.cells.type} cannot be used; add it to data.ignore") from None
        return pc.if_else(pc.is_in(text, pa.array(missing)), None, text)

    def distinct(self, missing: tuple[str, ...] = MISSING) -> pa.Array:
        return self.text(missing).unique().drop_null()

    def kind(self, categorical: bool = False) -> Kind:
        if self.is_nested():
            raise self.error("it holds lists or objects; flatten it, or add it to data.ignore")
        if pa.types.is_duration(self.cells.type) or pa.types.is_time(self.cells.type):
            return Kind("duration")
        if categorical:
            return Kind("category")
        if self.is_numeric():
            return Kind("category") if self._has_long_codes() else Kind("number", self.spelling())
        if not self.is_dates():
            return Kind("category")
        return Kind("date", ISO if self._typed_as_date() else self._dates(None)[1])

    def read(self, kind: Kind, advice: str = "") -> pd.Series:
        """Read the cells as floats, or as categories. `advice` ends the error for a bad cell."""
        if kind.name == "category":
            return pd.Series(self.text(MISSING_FEATURE).dictionary_encode().to_pandas())
        try:
            return pd.Series(kind.read(self.cells.to_pandas(date_as_object=False)), copy=False)
        except ValueError as problem:
            advice = advice or "correct it, or list the column in data.categorical"
            raise self.error(f"{problem}" + f"; {advice}" * ("; " not in str(problem))) from None

    def numbers(self, advice: str, spelling: str | None = None) -> Floats:
        """Read the cells as floats, with NaN for a gap. History's `spelling` settles any doubt."""
        return np.asarray(self.read(Kind("number", spelling or self.spelling()), advice))

    def is_numeric(self, codes: bool = True) -> bool:
        """Whether this holds quantities, judged on the whole column. Leading zeros mark `codes`."""
        if self._typed_as_number():
            return True
        if pa.types.is_temporal(self.cells.type):
            return False
        distinct = self.distinct(MISSING_FEATURE)
        if codes and pc.any(pc.match_substring_regex(distinct, r"^0\d+$")).as_py():
            return False
        if codes and self._has_alphanumeric_codes(distinct):
            return False
        if len(distinct) > FEW_CODES:  # else "5+" and "(1)" may well be names
            distinct = pc.replace_substring_regex(_undressed(distinct), r" [a-zA-Z]{1,4}$", "")
        pattern = "|".join([NUMBER, *STYLES.values()])
        numbers = pc.sum(pc.match_substring_regex(distinct, pattern)).as_py() or 0
        others = len(distinct) - numbers
        return numbers >= 9 * others and numbers > (FEW_CODES if others else 0)

    def spelling(self) -> str | None:
        """How this column's numbers write decimals, if they show it."""
        if self._typed_as_number():
            return None
        marks, distinct = self._marks()
        if marks != [","]:
            return "." if marks == ["."] else None
        large = np.abs(cells.numbers(distinct.to_pylist(), GROUPED)).max() >= LARGE
        return GROUPED if large else ","

    def may_group_by_points(self) -> bool:
        """Whether it has numbers such as 2.000, and none that says what that means."""
        if self._typed_as_number():
            return False
        marks, distinct = self._marks()
        return len(marks) == 2 and bool(pc.any(pc.match_substring(distinct, ".")).as_py())

    def is_nested(self) -> bool:
        """Whether it holds lists or objects, as a type or as JSON."""
        if self.cells.type.num_fields:
            return True
        first = replace(self, cells=self.cells[:100]).text().drop_null()
        return _all_match(first, r'^(\{".*\}|\[(".*")?\]|\{\})$')

    def is_dates(self) -> bool:
        if self._typed_as_date():
            return True
        distinct = self.distinct(MISSING_FEATURE)
        distinct = distinct.filter(pc.invert(pc.is_in(distinct, pa.array(cells.SENTINELS))))
        return _all_match(distinct, DATE)

    def times(self, known: Times | None = None) -> Times:
        text = self.cells if self._typed_as_date() or self._typed_as_number() else self.text()
        if text.null_count:
            raise self.error(f"{text.null_count:,} rows have no time; fill them in or remove them")
        first = str(text[0].cast(pa.string()))
        if self._typed_as_date():
            times = Times(np.asarray(self.read(Kind("date")) * DAY).round(6), dated=True)
        elif is_numeric_time(first):
            times = _unix_or_order(self.numbers("times must be all dates or all numbers"))
        else:
            seconds, format = self._dates(known.format if known else None)
            times = Times(seconds, dated=True, format=format)
        if not np.isfinite(times.values).all():
            raise self.error("some rows have no time; fill them in or remove them")
        return times

    def find_invalid_numbers(self) -> Mask:
        """Mark the values that are neither null nor a number in the column's main decimal style."""
        if self._typed_as_number():
            return np.zeros(len(self.cells), dtype=bool)
        text = self.text(MISSING_FEATURE)
        with suppress(pa.ArrowInvalid):
            text.cast(pa.float64())
            return np.zeros(len(text), dtype=bool)
        distinct = text.unique().drop_null()
        plain = _undressed(distinct)
        masks = []
        for pattern in (f"{NUMBER}|{STYLES['.']}", STYLES[","]):
            invalid = distinct.filter(pc.invert(pc.match_substring_regex(plain, pattern)))
            masks.append(np.asarray(pc.is_in(text, invalid)))
        return min(masks, key=np.count_nonzero)

    def find_invalid_dates(self) -> Mask:
        """Mark the values that are neither null nor a date in any of the column's formats."""
        if self._typed_as_date():
            return np.zeros(len(self.cells), dtype=bool)
        text = self.text(MISSING_FEATURE)
        invalid = pd.Index(text.unique().drop_null().to_pandas())
        samples = text.drop_null()[:: len(text) // FORMAT_SAMPLE_COUNT + 1].to_pylist()
        forms = {form: None for sample in samples for form in _guesses([sample])}
        for form in (ISO, *forms):
            parsed = pd.to_datetime(invalid, format=form, utc=True, errors="coerce")
            invalid = invalid[parsed.isna()]
        unparseable = [value for value in invalid if not _is_date(value)]
        return np.asarray(pc.is_in(text, pa.array(unparseable, pa.string())))

    def _has_alphanumeric_codes(self, distinct: pa.Array) -> bool:
        """Whether codes such as 85123A are too common among its whole numbers to be typos."""
        codes = distinct.filter(pc.match_substring_regex(distinct, ALPHANUMERIC_CODE))
        if len(codes) < MIN_CODE_COUNT:
            return False
        has_fractions = pc.any(pc.match_substring_regex(distinct, r"^\d+[.,]\d*[1-9]$")).as_py()
        code_row_count = pc.sum(pc.is_in(self.text(), codes)).as_py()
        return bool(not has_fractions and code_row_count > MIN_CODE_SHARE * len(self.cells))

    def _has_long_codes(self) -> bool:
        """Whether these are repeating whole numbers that 32 bits would merge, and no quantity."""
        if self._typed_as_number() and not (np.abs(self.numbers("")) > 2**24).any():
            return False
        distinct = (text := self.text(MISSING_FEATURE).drop_null()).unique()
        if len(text) < 3 * len(distinct) or not _all_match(distinct, WHOLE):
            return False
        values = np.sort(np.array([*{*map(cells.value_of, distinct.to_pylist())}], dtype=float))
        if (levels := len(np.unique(values.astype(np.float32)))) > 0.9 * len(values):
            return False
        times = _unix_or_order(values)
        spread = np.ptp(times.values) >= 3600 and np.median(np.diff(times.values)) > 1e-4
        rising = len(values) > FEW_CODES and (np.diff(text.cast(pa.float64())) >= 0).all()
        # Enough is left of a counter's or an amount's order to be of use.
        ordered = (rising and levels > 2) or (len(values) > 1000 and levels > FEW_CODES)
        return not (ordered or (times.dated and spread) or _all_match(distinct, COMPACT_DATE))

    def _typed_as_date(self) -> bool:
        return bool(pa.types.is_timestamp(self.cells.type) or pa.types.is_date(self.cells.type))

    def _typed_as_number(self) -> bool:
        checks = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
        return any(check(self.cells.type) for check in checks)

    def _marks(self) -> tuple[list[str], pa.Array]:
        distinct = _undressed(self.distinct(MISSING_FEATURE))
        return [mark for mark, style in STYLES.items() if _all_match(distinct, style)], distinct

    def _dates(self, known: str | None) -> tuple[Floats, str]:
        codes, distinct = self.text(MISSING_FEATURE).to_pandas().factorize()
        try:
            seconds, form = read_dates(distinct.tolist(), known)
        except ValueError as problem:
            raise self.error(str(problem)) from None
        return np.append(seconds, np.nan)[codes], form


def _all_match(text: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(text, pattern)).as_py())


def _is_date(text: str) -> bool:
    try:
        seconds([text], None)
    except ValueError:
        return False
    return True


def _unix_or_order(numbers: Floats) -> Times:
    for per_second in (1, 1e3, 1e6, 1e9):
        if 3e8 < numbers.min() / per_second <= numbers.max() / per_second < 5e9:
            return Times(numbers / per_second, dated=True)
    return Times(numbers, dated=False)


def _undressed(text: pa.Array) -> pa.Array:
    for pattern, plain in cells.DRESSING:
        text = pc.replace_substring_regex(text, pattern, plain)
    return text


def read_dates(distinct: Sequence[str], known: str | None) -> tuple[Floats, str]:
    """Find the one format that fits all dates, and their seconds since 1970. Raises ValueError."""
    try:
        return seconds(distinct, known), known or ISO
    except ValueError as error:
        problem = error
    readings = {}
    for form in _guesses([text for text in distinct if text not in SENTINELS]):
        try:
            readings[form] = seconds(distinct, form)
        except ValueError as error:
            problem = error
    if not readings:
        raise problem
    form, values = readings.popitem()
    for other in readings.values():
        if len(differing := np.flatnonzero(np.abs(other - values) > 0)):
            cell = distinct[int(differing[0])]
            raise ValueError(f'"{cell}" could put the day or the month first; write 2024-12-31')
    return values, form


def _guesses(texts: Sequence[str]) -> list[str]:
    samples = [texts[0], texts[len(texts) // 2], texts[-1]]
    with warnings.catch_warnings(action="ignore"):
        guesses = {guess_datetime_format(*pair) for pair in product(samples, (False, True))}
    for form in map("".join, product(UNGUESSED_DATES, CLOCKS)):
        with suppress(ValueError):
            datetime.strptime(samples[0], form)
            guesses.add(form)
    # Nobody writes year, day, month.
    return [form for form in sorted(filter(None, guesses)) if not re.match(r"%Y\W?%d", form)]

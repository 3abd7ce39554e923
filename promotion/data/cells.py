"""What a cell means. Training, shadow and the packaged model all read cells here, and only here.

A cell may be text from a file, a typed value from Parquet, or whatever a caller's CSV or JSON
reader made of either. All of those forms must give the same value.

This file ships inside every packaged model, so it imports nothing of this project.
"""

import re
import unicodedata
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from typing import Any, Literal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Values = NDArray[np.float64]

DAY = 86_400.0
ISO = "ISO8601"
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N")
# pandas reads these as gaps too. In a label they may name a class, so only features follow it.
MISSING_FEATURE = (
    *MISSING,
    *("None", "NaT", "-NaN", "-nan", "#NA", "#N/A N/A", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
)

NUMBER = r"(?i)^([-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)|true|false)$"
# The two ways to write a number with commas, by their decimal marks.
STYLES = {
    ".": r"^[-+]?([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d+)?$",
    ",": r"^[-+]?([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d+)?([eE][-+]?\d+)?$",
}
# The spelling of a column with decimal commas and numbers large enough for 2.000 to be 2000.
GROUPED = ".,"
# What spreadsheets put around a number, and what takes its place. Spaces go twice, for millions.
DRESSING = (
    (r"[$€£¥%]", ""),
    *[("(\\d)[ \u00a0\u202f'](\\d{3})", r"\1\2")] * 2,
    ("^[\\s\u00a0]+|[\\s\u00a0]+$", ""),
    (r"^\(([\d., ]+)\)$|^([\d.,]+)-$|^−(.*)", r"-\1\2\3"),
)
YEAR_FIRST = re.compile(
    r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)"
    r"(?:[ T-]+(\d\d?)[:.](\d\d)(?:[:.](\d\d(?:[.,]\d+)?))? ?([AP]M\b)?)?"
    r" ?(?:Z|UTC|GMT)?(?:([-+])(\d\d?):?(\d\d)?)? ?\[?([A-Za-z_]+/[\w/+-]+)?\]?",
    re.IGNORECASE | re.ASCII,
)
DAY_FIRST = re.compile(r"(1[3-9]|2\d|3[01])[-/.](0?[1-9]|1[0-2])[-/.]")
MONTH_FIRST = re.compile(r"(0?[1-9]|1[0-2])[-/.](1[3-9]|2\d|3[01])[-/.]")
# Databases' dates that are none: MySQL's gap, and PostgreSQL's open ends.
SENTINELS = {
    "0000-00-00": np.nan,
    "0000-00-00 00:00:00": np.nan,
    "infinity": datetime(9999, 12, 31, tzinfo=UTC).timestamp(),
    "-infinity": datetime(1, 1, 1, tzinfo=UTC).timestamp(),
}
# From this many values on, pandas reads a column of dates faster than Python reads its cells.
MANY = 200
EXACT_IN_A_FLOAT = 2**53

_is_plain = re.compile(NUMBER, re.ASCII).match
_is_count = re.compile(r"-?\d+(\.\d+)?([eE]\+?\d+)?", re.ASCII).fullmatch
_is_doubtful = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII).fullmatch


@dataclass(frozen=True)
class Kind:
    """What a column holds. `spelling` is history's date format, or how it wrote decimals."""

    name: Literal["number", "category", "date", "duration"]
    spelling: str | None = None

    def read(self, column: "pd.Series", missing: Collection[str] = MISSING_FEATURE) -> Values:
        """Read a column as numbers, days since 1970 or seconds; a gap is NaN. Raises ValueError."""
        if self.name == "number" and column.dtype.kind in "biuf":
            return np.asarray(column.to_numpy(dtype=np.float64, na_value=np.nan))
        if self.name == "date" and column.dtype.kind == "M":
            return np.asarray(_since_1970(pd.DatetimeIndex(column)) / DAY)
        if self.name == "number" and self.spelling != GROUPED and column.dtype == "str":
            with suppress(ValueError, ImportError):  # plain numbers, which Arrow reads at once
                plain = column.astype("float64[pyarrow]")
                return np.asarray(plain.to_numpy(np.float64, na_value=np.nan), dtype=np.float64)
        codes, distinct = pd.factorize(column)  # a null has code -1, the last entry
        return np.append(self.values(distinct.tolist(), missing), np.nan)[codes]

    def values(self, cells: Sequence[Any], missing: Collection[str] = MISSING_FEATURE) -> Values:
        """Read a list of cells, as `read` does a column."""
        texts = [text_of(cell) for cell in cells]
        known = [place for place, text in enumerate(texts) if text and text not in missing]
        values = np.full(len(cells), np.nan)
        if self.name == "duration":
            values[known] = [_duration(cells[place]) for place in known]
            return values
        written = [place for place in known if isinstance(cells[place], str | bytes)]
        if self.name == "date":
            written = [place for place in written if not _is_count(texts[place])]
        typed = sorted({*known} - {*written})
        if self.name == "number":
            values[written] = numbers([texts[place] for place in written], self.spelling)
            values[typed] = numbers([texts[place] for place in typed], None)
        else:
            values[written] = seconds([texts[place] for place in written], self.spelling) / DAY
            values[typed] = [_day(texts[place], self.spelling) for place in typed]
        return values


class Codes:
    """A lookup from a cell to the code of its category: NaN for a null, else `unseen_code`.

    Callers' readers turn 007 into 7, and 1 into 1.0, so cells of the same `value` are one
    category. Failing that, letter case and spacing may differ.
    """

    def __init__(
        self, categories: Sequence[str], missing: Collection[str], unseen_code: float = np.nan
    ) -> None:
        self._unseen_code = unseen_code
        self.exact = {name: code for code, name in enumerate(categories)}
        self._missing = missing
        self._alike: dict[Hashable, int] = {}
        self._alike |= {("folded", fold_text(name)): code for name, code in self.exact.items()}
        self._alike |= {value_of(name): code for name, code in self.exact.items()}
        self._rounded: dict[float, list[int]] = {}
        for value, code in self._alike.items():
            if isinstance(value, int) and abs(value) >= EXACT_IN_A_FLOAT:
                self._rounded.setdefault(float(value), []).append(code)

    def of(self, cell: Any) -> float:
        if (text := text_of(cell)) in self.exact:
            return self.exact[text]
        if not text or text in self._missing:
            return np.nan
        value = value_of(text)
        if isinstance(value, float) and (codes := self._rounded.get(value)):
            if len(codes) > 1:
                raise ValueError(f"{text} has lost digits as a float; send text or an integer")
            return codes[0]
        code = self._alike.get(value)
        if code is not None:
            return code
        return self._alike.get(("folded", fold_text(text)), self._unseen_code)


def text_of(cell: Any) -> str:
    """Return a cell as trimmed text, which is empty for a null."""
    if isinstance(cell, bytes):
        cell = cell.decode()
    if isinstance(cell, str):
        return cell.strip()
    return "" if cell is None or cell is pd.NA or cell != cell else str(cell)


def value_of(text: str) -> Hashable:
    """Reduce a category to what every reader keeps: its number, its moment, or else its text."""
    if whole := re.fullmatch(r"([-+]?[0-9]{1,100})(\.0*)?", text):
        return int(whole[1])
    if _is_plain(text):
        number = _plain(text)
        # A fraction may have been through 32 bits.
        return float(np.float32(number)) if abs(number) < 2**24 else number
    with suppress(ValueError):
        return ("moment", _year_first(text))
    return text


def fold_text(text: str) -> str:
    """Remove differences of letter case, spacing and Unicode normalization form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def undressed(text: str) -> str:
    if not re.fullmatch(r"-?[0-9.,]+", text):
        for pattern, plain in DRESSING:
            text = re.sub(pattern, plain, text)
    return text


def marks_of(texts: Sequence[str]) -> list[str]:
    """List the decimal marks under which all of these numbers make sense."""
    fits = {mark: re.compile(style, re.ASCII).match for mark, style in STYLES.items()}
    return [
        mark
        for mark, fit in fits.items()
        if all(fit(text) or (mark == "." and _is_plain(text)) for text in texts)
    ]


def numbers(texts: Sequence[str], spelling: str | None) -> list[float]:
    """Read texts as numbers. If their decimal mark is in doubt, history's `spelling` decides."""
    if spelling != GROUPED and all(map(_is_plain, texts)):
        return [*map(_plain, texts)]
    texts = [*map(undressed, texts)]
    marks = marks_of(texts)
    with_comma = next((text for text in texts if "," in text), None)
    # What a cell such as 2.125 means alone, by its separator. Its neighbours must not change that.
    alone = {".": "," if spelling == GROUPED else ".", ",": spelling and spelling[-1]}
    if len(marks) == 2 and (usual := alone["," if with_comma else "."]):
        marks = [usual]
    for text in filter(_is_doubtful, texts):
        if len(marks) == 1 and alone[text[-4]] not in (None, *marks):
            raise ValueError(f'"{text}" is ambiguous among its neighbours; spell all as in history')
    if marks == [","]:
        return [float(text.replace(".", "").replace(",", ".")) for text in texts]
    if marks == ["."]:
        return [_plain(text.replace(",", "")) for text in texts]
    if word := next((text for text in texts if not marks_of([text])), None):
        raise ValueError(f'"{word[:60]}" is not a number')
    if not marks:
        point, comma = (next(t for t in texts if marks_of([t]) == [mark]) for mark in STYLES)
        raise ValueError(f'"{point}" and "{comma}" mix decimal points and decimal commas; use one')
    raise ValueError(
        f'the comma in "{with_comma}" could mark decimals or thousands; '
        "write numbers with a decimal point and no thousands separator"
    )


def seconds(texts: Sequence[str], form: str | None) -> Values:
    """Read dates with the year first, or in history's `form`, as seconds since 1970 in UTC."""
    values: Values = np.full(len(texts), np.nan)
    if len(texts) >= MANY:
        given = pd.Index(list(texts), dtype="str")
        values = _since_1970(pd.to_datetime(given, format=form or ISO, utc=True, errors="coerce"))
    day, month = (next(filter(order.match, texts), "") for order in (DAY_FIRST, MONTH_FIRST))
    if day and month:
        raise ValueError(f'"{day}" and "{month}" mix dates with day and month first; use one order')
    for place in np.flatnonzero(np.isnan(values)).tolist():
        values[place] = _moment(texts[place], form)
    return values


def _plain(text: str) -> float:
    return float({"true": "1", "false": "0"}.get(text.lower(), text))


def _since_1970(moments: pd.DatetimeIndex) -> Values:
    ticks = (moments.tz_convert(None) if moments.tz else moments).to_numpy()
    # Nanoseconds would overflow at a warehouse's 9999-12-31.
    return np.where(np.isnat(ticks), np.nan, ticks.astype("M8[us]").astype(np.int64) / 1e6)


def _moment(text: str, form: str | None) -> float:
    if text in SENTINELS:
        return SENTINELS[text]
    if form not in (None, ISO):
        with suppress(ValueError):
            return _timestamp(datetime.strptime(text, str(form)))
    with suppress(ValueError):
        return _timestamp(datetime.fromisoformat(text))
    with suppress(ValueError):
        return _year_first(text)
    raise ValueError(f'cannot read "{text[:60]}" as a time; write 2024-12-31 23:59')


def _year_first(text: str) -> float:
    """Read the near relations of ISO 8601 that warehouses export, such as 2024/5/16 9:30 UTC."""
    if not (found := YEAR_FIRST.fullmatch(text)):
        raise ValueError(text)
    year, month, day, hour, minute, second, half, sign, hours, minutes, place = found.groups("")
    clock = int(hour or 0) % 12 + 12 * (half.upper() == "PM") if half else int(hour or 0)
    moment = datetime(int(year), int(month), int(day), clock, int(minute or 0))
    if place and not sign:
        try:
            moment = moment.replace(tzinfo=ZoneInfo(place))
        except (KeyError, OSError):
            raise ValueError(text) from None
    offset = int(f"{sign}1") * (3600 * int(hours or 0) + 60 * int(minutes or 0))
    return _timestamp(moment) + float(second.replace(",", ".") or 0) - offset


def _timestamp(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _day(text: str, form: str | None) -> float:
    """Read a cell as days since 1970. A large number is milliseconds, as in pandas' JSON."""
    size = abs(float(text)) if _is_count(text) else np.nan
    # Microseconds would lie past the year 9999, and 20240516093000 is no day in 2611.
    if size == 0 or (1e11 <= size < 2.6e14 and not 1.9e13 < size < 2.1e13):
        return float(text) / 1000 / DAY
    return _moment(text.removesuffix(".0"), form) / DAY


def _duration(cell: Any) -> float:
    """Read a duration as seconds. A time of day is the time since midnight."""
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    if isinstance(cell, str | time | np.timedelta64) and not _is_plain(text := text_of(cell)):
        with suppress(ValueError):
            return float(pd.Timedelta(text).total_seconds())
    raise ValueError(f'"{str(cell)[:60]}" is not a duration; write "3 days 04:30:00" or P3DT4H30M')

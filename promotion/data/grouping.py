"""Finding the columns that group rows by day or by customer, though the config gives them no role.

Rows of one day, or of one customer, are not independent evidence. Such a column only adds a test
that a winner must pass, so a wrong guess can cost a promotion but cannot cause one.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from promotion.arrays import Floats, Ints
from promotion.config import DAY, Config
from promotion.data.columns import Column
from promotion.data.overlap import hashes
from promotion.data.rows import Rows
from promotion.errors import InputError
from promotion.online.blocks import BUCKETS, Kind

TIME = re.compile(r"(?i)(.*[ _])?(time|timestamp|ts|date|datetime|day|at)")
NOT_NOW = re.compile(
    r"(?i)birth|dob|sign|join|regist|start|since|open|first|last|expir|due|end|valid|until"
)
BOOKKEEPING = re.compile(r"(?i)export|extract|load|ingest|updat|modif")
DAY_NUMBER = re.compile(r"(?i)day([ _]?(no|num|number|index|id|of[ _]?(year|month)))?|date|d[st]")
ID = re.compile(r"(?i:(.*[ _.-])?(id|uuid|guid|key))|.*[a-z]I[dD]")
_PEOPLE = "user|cust|customer|member|patient|visitor|player|subscriber|household|student|person"
UNIT = re.compile(
    rf"(?i)(.*[ _.])?(({_PEOPLE}|uid|email)|({_PEOPLE}|client|account|acct|device|session)"
    r"[ _]?(id|no|number|key|uuid|hash))"
)
# With fewer values than this, an id names a kind of thing, such as a region or a plan.
FEW_IDS = 20
# Text under any name is an id if it has this many values, with at most this many rows to each.
MANY_IDS, ROWS_PER_ID = 100, 100
# A date that is not named as a time and spans more days than this is not when a row came.
MANY_DAYS = 400
MOST_CLUES, GLANCE = 3, 200


@dataclass(frozen=True)
class Clue:
    """A column that may say which day, unit or other id a row belongs to."""

    column: str
    kind: Kind

    @property
    def named(self) -> bool:
        return bool(UNIT.fullmatch(self.column) or ID.fullmatch(self.column))

    def keys(self, rows: Rows) -> Floats:
        """Return each row's day, or a hash of its id; NaN where it has none."""
        if not rows.table.find(self.column):
            return np.full(len(rows), np.nan)
        column = rows.table.column(self.column)
        if self.kind == "days":
            return _days(column, rows)
        text = column.text()
        keys = hashes(text.dictionary_encode().to_pandas()) >> 12  # which a float holds exactly
        return np.where(text.is_valid(), keys, np.nan)


def find_clues(rows: Rows, config: Config, history: Rows | None = None) -> list[Clue]:
    """Find the columns that may be a time or a repeating id, judging by the first of the rows."""
    data, table = config.data, rows.table
    roles = rows.labels.name, data.time, data.group, data.weight, *config.logged_columns
    taken = {table.find(str(name)) for name in roles if name}
    flat = (field.name for field in table.cells.schema if not field.type.num_fields)
    times, ids = [], []
    for column in (table.column(name) for name in flat if name not in taken):
        with suppress(InputError):  # a column of bytes, say
            if _may_be_dates(column):
                if not (rows.times and rows.times.dated) and _is_the_time(column, rows, history):
                    times.append(Clue(column.name, "days"))
            elif not data.unit and _is_id(column, rows):
                ids.append(Clue(column.name, "units" if UNIT.fullmatch(column.name) else "ids"))
    ids.sort(key=lambda clue: (clue.kind != "units", not clue.named))
    return times[:MOST_CLUES] + ids[:MOST_CLUES]


def confirmed(keys: dict[Clue, Floats]) -> dict[Clue, Ints]:
    """Keep the clues that hold over all requests' keys, and give each request's block by each."""
    blocks: dict[Clue, Ints] = {}
    for clue, values in keys.items():
        numbers, distinct = pd.factorize(values, sort=clue.kind == "days")
        known = int((numbers >= 0).sum())
        if clue.kind == "days":
            blocks[clue] = numbers.astype(np.int32)
        elif len(distinct) < known and (clue.named or known <= ROWS_PER_ID * len(distinct)):
            # A request without an id is taken to be a stranger's.
            own = np.where(numbers >= 0, values, np.arange(len(values)))
            blocks[clue] = (own % BUCKETS).astype(np.int16)
    # Beside a column that shows several days, one that shows a single day is not the time.
    several = any(clue.kind == "days" and days.max() > 0 for clue, days in blocks.items())
    return {c: b for c, b in blocks.items() if c.kind != "days" or b.max() > 0 or not several}


def repeating_id(rows: Rows, config: Config) -> dict[str, Any]:
    """Find the one column, with its kind, that most plainly holds an id which repeats."""
    ids = [clue for clue in find_clues(rows, config) if clue.kind != "days"]
    found = list(confirmed({clue: clue.keys(rows)[rows.starts] for clue in ids}))
    return {clue.column: clue.kind for clue in found[:1]}


def _may_be_dates(column: Column) -> bool:
    if TIME.fullmatch(column.name) or DAY_NUMBER.fullmatch(column.name):
        return True
    kind = column.cells.type
    if pa.types.is_floating(kind) or pa.types.is_integer(kind):
        return False
    return replace(column, cells=column.cells[:GLANCE]).is_dates()


def _is_the_time(column: Column, rows: Rows, history: Rows | None) -> bool:
    days = _days(column, rows)
    if np.isnan(days).mean() > 0.1:
        return False
    days = days[~np.isnan(days)]
    count = len(pd.unique(days))
    if count > 1 and ((np.diff(days) >= 0).all() or (np.diff(days) <= 0).all()):
        return True
    weekdays = count == 7 and days.max() <= 7
    if weekdays or NOT_NOW.search(column.name) or BOOKKEEPING.search(column.name):
        return False
    if TIME.fullmatch(column.name) or DAY_NUMBER.fullmatch(column.name):
        return True
    # Any other date must act like the time: keep to a short span, and move on from history's.
    if history and history.table.find(column.name):
        earlier = _days(history.table.column(column.name), history)
        if not np.quantile(days, 0.1) > np.quantile(np.nan_to_num(earlier), 0.5):
            return False
    return bool(np.ptp(days) <= MANY_DAYS)


def _days(column: Column, rows: Rows) -> Floats:
    """Number each row's day, in their order; NaN for a cell that names no day."""
    if column.name in rows.kinds and rows.kinds[column.name].name == "date":
        return np.asarray(np.floor(rows.features[column.name].to_numpy()))
    days, known = np.full(len(rows), np.nan), np.asarray(column.text().is_valid())
    if not known.any():
        return days
    filled = replace(column, cells=column.cells.filter(known))
    try:
        times = filled.times()
    except InputError:  # a stray word, or day and month in doubt: either reading groups rows alike
        if filled.is_numeric() or not replace(filled, cells=filled.cells[:1]).is_dates():
            return days
        dates = pd.to_datetime(filled.text().to_pandas(), format="mixed", errors="coerce", utc=True)
        days[known] = (dates - pd.Timestamp(0, tz="UTC")).dt.days
        return days
    if times.dated and times.values.min() > 0:  # a time of day alone is read as in 1900
        days[known] = times.values // DAY
    elif DAY_NUMBER.fullmatch(column.name) and not (times.values % 1).any():
        days[known] = times.values
        for name, length in ("month", 31), ("year", 372):
            if rows.table.find(name) and (larger := rows.table.column(name)).is_numeric():
                days += length * larger.numbers("")
    return days


def _is_id(column: Column, rows: Rows) -> bool:
    named = Clue(column.name, "ids").named
    kind = rows.kinds.get(column.name)
    glance = replace(column, cells=column.cells[:GLANCE])
    if not named and ((kind and kind.name != "category") or glance.is_numeric()):
        return False
    numbers, distinct = pd.factorize(column.text().dictionary_encode().to_pandas())
    # An id that changes within a query belongs to its rows, and only queries are evidence.
    whole = (numbers == numbers[rows.starts][rows.requests]).all()
    return bool(whole) and len(distinct) >= (FEW_IDS if named else MANY_IDS)

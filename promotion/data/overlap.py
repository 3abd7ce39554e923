"""Checks that traffic is new: that it overlaps neither history nor an earlier round's traffic.

Rows that history holds would favour whichever model memorised them.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from promotion.arrays import Floats, Ints, Mask
from promotion.config import Config
from promotion.data.cells import Codes
from promotion.data.columns import Times, show_time
from promotion.data.labels import class_key
from promotion.data.rows import Rows
from promotion.data.tables import Table
from promotion.errors import InputError, quoted

ROW_ID = re.compile(r"((row|record|event|request|transaction)[ _-]?)?(id|uuid)", re.IGNORECASE)
# The smallest of a set of hashes are a fair sample of it, and the same rows in any set they are in.
MARKS = 1 << 17
NO_MARKS = np.empty(0, dtype=np.uint64)
# Equal rows are copies if chance would make this many of their labels differ, and ten more for
# each that does.
MANY_COPIES = 15


class Audit:
    """A check of traffic against history, which is given traffic a batch at a time."""

    def __init__(self, train: Rows, validation: Rows, config: Config) -> None:
        self.train, self._history, self._config = train, (train, validation), config
        contents = np.concatenate([content(train), content(validation)])
        held, counts = np.unique(contents, return_counts=True)
        # By Good and Turing's estimate, this is the chance that a new row happens to match one
        # that history holds exactly once. Ordinary duplicates stay near it.
        self._chance = 2 * (counts == 2).sum() / counts.sum()
        self._unique = pd.Index(held[counts == 1])
        self._copied = np.zeros(len(self._unique), dtype=bool)
        self._ids = self._row_ids()
        self._filled = pd.Series(False, index=train.features.columns)
        categories = (name for name, kind in train.kinds.items() if kind.name == "category")
        self._values = {name: Counter[Any]() for name in filter(self._is_steady, categories)}
        self._rows, self._name = 0, ""

    def add(self, traffic: Rows, contents: Ints) -> None:
        if self._config.rolling:
            return  # a rolling round validates its own rows: an error would block later ones
        if traffic.times and not self._config.data.holdout:
            self._refuse_earlier(traffic.table.name, traffic.times)
        self._refuse_known_ids(traffic)
        places = self._unique.get_indexer(pd.Index(contents))
        self._copied[places[places >= 0]] = True
        self._filled |= traffic.features.notna().any()
        for name, counts in self._values.items():
            counts += Counter(traffic.features[name].value_counts().to_dict())
        self._rows, self._name = self._rows + len(traffic), traffic.table.name

    def finish(self) -> None:
        # A feature that stops arriving is a broken export, not a missing value.
        for name, usual in self.train.features.isna().mean()[~self._filled].items():
            if usual < 0.95 and usual**self._rows < 1e-6:
                raise InputError(
                    f'{self._name}, column "{name}": it is empty in all traffic, but '
                    f"{1 - usual:.0%} of history has it; fill it in, or add it to data.ignore"
                )
        for name, counts in self._values.items():
            known = [text for r in self._history for text in r.features[name].dropna().unique()]
            where, codes = f'{self._name}, column "{name}"', Codes(known, ())
            try:
                new = [text for text, _ in counts.most_common() if np.isnan(codes.of(text))]
            except ValueError as problem:
                raise InputError(f"{where}: {problem}") from None
            if (count := sum(counts[text] for text in new)) >= max(20, 0.95 * counts.total()):
                raise InputError(
                    f"{where}: {count / counts.total():.0%} of its values are not in history, such "
                    f'as {quoted(new, 3)}; write them like "{known[0]}", or add it to data.ignore'
                )
        copied = int(self._copied.sum())
        if copied > 3 * self._chance * self._rows + max(10, min(self._rows, len(self.train)) / 100):
            files = " or ".join(dict.fromkeys(rows.table.name for rows in self._history))
            raise InputError(
                f"{copied:,} of the {self._rows:,} traffic rows in {self._name} overlap the "
                f"history in {files}; traffic must be rows that no model has seen"
            )

    def repeats(self, hashes: Ints) -> Mask:
        """Mark the rows that were exported or sampled twice, given all traffic's `whole` hashes.

        Rows also repeat by chance, about as often as two rows of history agree.
        """
        repeated, train = pd.Index(hashes).duplicated(), self.train
        if repeated.sum() > max(10, len(hashes) / 100):
            counts = np.unique(whole(train, content(train)), return_counts=True)[1]
            agreeing = (counts @ (counts - 1.0) / 2 + 1) / len(train) ** 2
            if repeated.sum() > 3 * agreeing * len(hashes) ** 2:
                return repeated
        return np.zeros_like(repeated)

    def _is_steady(self, name: str) -> bool:
        """Whether a category's values in history's later half are mostly known to its earlier."""
        cells = pd.concat([rows.features[name] for rows in self._history])
        if times := [rows.times.values for rows in self._history if rows.times]:
            cells = cells.iloc[np.argsort(np.concatenate(times), kind="stable")]
        earlier, later = np.array_split(codes := pd.factorize(cells.dropna())[0], 2)
        return bool(codes.any() and np.isin(later, earlier).mean() > 0.5)

    def _refuse_earlier(self, name: str, times: Times) -> None:
        for file, known in ((rows.table.name, rows.times) for rows in self._history if rows.times):
            if times.dated != known.dated and known is self.train.times:
                raise InputError(
                    f'"{self._config.data.time}" holds dates in one of {name} and {file}, and '
                    "numbers in the other; write dates in both"
                )
            if (start := float(times.values.min())) < (end := float(known.values.max())):
                raise InputError(
                    f"{name} starts at {show_time(start, times.dated)}, before {file} ends at "
                    f"{show_time(end, known.dated)}; traffic must be newer than history"
                )

    def _row_ids(self) -> dict[str, pa.Array]:
        """Collect history's ids: from data.id, and ignored columns named and filled like an id."""
        data, ids = self._config.data, {}
        for name in filter(None, (data.id, *filter(ROW_ID.fullmatch, data.ignore))):
            texts = [r.table.column(name).text() for r in self._history if r.table.find(name)]
            cells = pa.chunked_array(
                [chunk for text in texts for chunk in text.chunks], pa.string()
            )
            distinct = cells.unique().drop_null()
            if len(distinct) and (name == data.id or len(distinct) == len(cells)):
                ids[name] = distinct
        return ids

    def _refuse_known_ids(self, traffic: Rows) -> None:
        for name, known in tuple(self._ids.items()):
            if not traffic.table.find(name):
                continue
            column = traffic.table.column(name)
            seen = column.text().filter(pc.is_in(column.text(), known))
            numbered = pc.any(pc.is_in(seen, pa.array(["0", "1"]))).as_py()
            if numbered and name != self._config.data.id:
                del self._ids[name]  # each file numbers its own rows
            elif len(seen):
                raise column.error(
                    f'{len(seen):,} ids overlap the history, such as "{seen[0]}"; traffic must be '
                    "rows that no model has seen. Ignore a column of mere row numbers"
                )


class LoneAudit:
    """The check of traffic that has no history to be compared with: it can only repeat itself."""

    train = None

    def __init__(self) -> None:
        self._hashes: list[tuple[Ints, Ints]] = []

    def add(self, traffic: Rows, contents: Ints) -> None:
        self._hashes.append(row_and_label_hashes(traffic.table, str(traffic.labels.name)))

    def finish(self) -> None:
        pass

    def repeats(self, hashes: Ints) -> Mask:
        rows, labels = map(np.concatenate, zip(*self._hashes, strict=True))
        self._hashes.clear()
        return copies(rows, labels)


def row_and_label_hashes(table: Table, label: str) -> tuple[Ints, Ints]:
    """Hash each row without its label, and each label."""
    names = [f.name for f in table.cells.schema if f.name != label and not f.type.num_fields]
    rows = table.cells.select(names).to_pandas(ignore_metadata=True, date_as_object=False)
    labels = hashes(table.column(label).text().dictionary_encode().to_pandas())
    return hashes(rows), labels.astype(np.uint16)


def copies(rows: Ints, labels: Ints) -> Mask:
    """Mark the rows that a join has multiplied, from `row_and_label_hashes`.

    Rows also agree by chance, where columns have few values. But then their labels differ.
    """
    ordered, repeated = np.sort(rows), np.zeros(len(rows), dtype=bool)
    twins = np.flatnonzero(pd.Index(rows).isin(ordered[1:][ordered[1:] == ordered[:-1]]))
    own, drawn = labels[twins], np.random.default_rng(0).choice(labels, len(twins))
    rows = rows[twins]
    mixed, by_chance = (len(pd.unique(rows ^ each)) - len(pd.unique(rows)) for each in (own, drawn))
    repeated[twins] = pd.Index(rows ^ own).duplicated() & (by_chance >= MANY_COPIES + 10 * mixed)
    return repeated


def content(rows: Rows) -> Ints:
    """Hash each row's features and label, and its time if it has a unit, which may return."""
    codes, distinct = pd.factorize(rows.labels)
    if distinct.dtype.kind != "f":
        distinct = distinct.map(class_key)
    columns: list[Ints] = [pd.util.hash_array(distinct.to_numpy())[codes]]
    for _, column in rows.features.items():
        # Single precision, so that a copy which passed through another format still matches.
        plain = column.clip(-1e38, 1e38).astype(np.float32) if column.dtype.kind == "f" else column
        columns.append(hashes(plain))
    if rows.times and rows.units is not None:
        columns.append(pd.util.hash_array(rows.times.values))
    return _combine(columns)


def whole(rows: Rows, contents: Ints) -> Ints:
    """Hash each row's `contents` with its ids, its time and all else that the file has."""
    cells = rows.table.cells
    others = sorted(
        f.name for f in cells.schema if f.name not in rows.kinds and not f.type.num_fields
    )
    return _combine([contents, *(hashes(cells[name].to_pandas()) for name in others)])


def hashes(column: pd.Series | pd.DataFrame) -> Ints:
    return np.asarray(pd.util.hash_pandas_object(column, index=False))


def _combine(columns: list[Ints]) -> Ints:
    return reduce(lambda total, column: total * np.uint64(1_000_003) ^ column, columns)


@dataclass(frozen=True)
class Footprint:
    """A sample of a round's traffic, by which a later round tells how much of its own is new.

    It has the rows' `times` or, where they have no dates, their smallest hashes, the `marks`.
    """

    times: Floats
    marks: Ints

    @classmethod
    def of(cls, times: Floats | None, hashes: Ints) -> Self:
        """Sample the traffic's times, or else its hashes. Both are given in time order."""
        if times is not None:
            places = np.linspace(0, len(times) - 1, min(len(times), MARKS)).round().astype(int)
            return cls(times[places], NO_MARKS)
        # A row that has a twin by chance is told from it by the 31 rows before it.
        runs = hashes
        for shift in (1, 2, 4, 8, 16):
            runs = pd.util.hash_array(runs) ^ np.roll(runs, shift)
        marks = np.where(pd.Index(hashes).duplicated(keep=False), runs, hashes)
        return cls(np.empty(0), np.unique(np.partition(marks, min(MARKS, len(marks)) - 1)[:MARKS]))

    @property
    def span(self) -> tuple[float, float] | None:
        return (float(self.times[0]), float(self.times[-1])) if len(self.times) else None

    def joined(self, marks: Ints) -> Ints:
        """Merge the marks of these rows with those of others."""
        return np.union1d(self.marks, marks)[:MARKS]

    def new_share(self, spans: Iterable[tuple[float, float]], marks: Ints) -> float:
        """Estimate the share of these rows that lie in none of the `spans`, or not in `marks`."""
        if len(self.times):
            new = np.ones(len(self.times), dtype=bool)
            for first, last in spans:
                new &= (self.times < first) | (self.times > last)
        else:
            known = self.marks[self.marks <= marks[-1]] if len(marks) == MARKS else self.marks
            new = ~np.isin(known, marks)
        return float(new.mean()) if len(new) else 1.0

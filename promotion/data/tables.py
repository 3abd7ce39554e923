"""A table of named columns, as a source gives it."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pyarrow as pa

from promotion.arrays import Ints, Mask
from promotion.data.columns import Column
from promotion.errors import InputError, did_you_mean

SVMLIGHT_LABEL, SVMLIGHT_QUERY = "label", "qid"
UNTYPED = pa.string(), pa.null()


@dataclass(frozen=True)
class Origin:
    """Consecutive rows of a table that came from one file or query.

    `find_line` maps a row's index and text values to its line number, if the part has lines.
    """

    name: str
    row_count: int
    find_line: Callable[[int, Sequence[str]], int | None] | None = None


@dataclass(frozen=True)
class Table:
    """Named columns of cells as they were read, from a `text` source or a typed one.

    In a `sparse` (SVMlight) table an absent feature is 0. `partial` has the columns that were
    left out because only some of its files have them, each with a file that does not.
    Only a source's whole table has `origins`. `absent_rows` then marks, for each column that was
    filled with nulls, the rows of the files that lack it.
    """

    name: str
    cells: pa.Table
    sparse: bool = False
    text: bool = False
    partial: Mapping[str, str] = field(default_factory=dict)
    origins: tuple[Origin, ...] = ()
    absent_rows: Mapping[str, Mask] = field(default_factory=dict)

    @classmethod
    def join(cls, name: str, tables: Sequence[Self]) -> Self:
        """Stack tables into one. Their columns may come in any order."""
        widest = max(tables, key=lambda table: table.cells.num_columns)
        partial = {column: file for table in tables for column, file in table.partial.items()}
        others = {n: None for t in tables for n in t.cells.column_names if not widest.find(n)}
        columns, text = {}, any(table.text for table in tables)
        for column in (*widest.cells.column_names, *others):
            if lacking := [t.name for t in tables if not (t.sparse or t.find(column))]:
                partial.setdefault(column, lacking[0])
            else:
                parts = [table.column(column, "add it").cells for table in tables]
                columns[column] = joined = _join(parts)
                text |= joined.type == pa.string() and any(p.type not in UNTYPED for p in parts)
        if not columns:
            raise InputError(f"the files of {name} have no column in common")
        return cls(name, pa.table(columns), widest.sparse, text, partial)

    def __getitem__(self, index: Ints | Mask) -> Self:
        cells = self.cells.filter(index) if index.dtype == bool else self.cells.take(index)
        return replace(self, cells=cells, origins=(), absent_rows={})

    def with_null_columns(self, names: Sequence[str]) -> Self:
        """Add a column of nulls for each of `names` that the table lacks."""
        cells = self.cells
        for name in names:
            if not (self.sparse or self.find(name)):
                cells = cells.append_column(name, pa.nulls(len(cells)))
        return replace(self, cells=cells)

    @property
    def size(self) -> int:
        return len(self.cells) * int(self.cells.num_columns)

    def find(self, name: str) -> str | None:
        """Find the table's spelling of `name`, which may differ in letter case or be a position."""
        if self.cells.schema.get_field_index(name) >= 0:
            return name
        spellings = name.strip().casefold(), f"column{name}"
        alike = [other for other in self.cells.column_names if other.casefold() in spellings]
        return alike[0] if len(alike) == 1 else None

    def lacking(self, name: str) -> str | None:
        """Name a file that does not have this column, if others do."""
        return next((f for c, f in self.partial.items() if c.casefold() == name.casefold()), None)

    def column(self, name: str, advice: str = "") -> Column:
        if (found := self.find(name)) is not None:
            return Column(self.name, found, self.cells[found])
        if self.sparse and re.fullmatch(r"f\d+", name):
            return Column(self.name, name, pa.chunked_array([np.zeros(len(self.cells))]))
        if file := self.lacking(name):
            raise InputError(f'{file} has no column "{name}"; {advice}')
        hint = did_you_mean(name, self.cells.column_names)
        if self.cells.column_names[0] == "column1":
            hint = " (it seems to have no header, so its columns are column1, column2, …)"
        raise InputError(f'{self.name} has no column "{name}"{hint}; {advice}')


def stack_with_nulls(name: str, tables: Sequence[Table]) -> Table:
    """Stack tables on the union of their columns. A table that lacks a column gives nulls."""
    names: dict[str, None] = {}
    for table in tables:
        known = {known_name.casefold() for known_name in names}
        names |= {new: None for new in table.cells.column_names if new.casefold() not in known}
    stacked = Table.join(name, [table.with_null_columns(list(names)) for table in tables])
    row_counts = [len(table.cells) for table in tables]
    absent_rows = {}
    for column_name in stacked.cells.column_names:
        is_absent = [not (table.sparse or table.find(column_name)) for table in tables]
        if any(is_absent):
            absent_rows[column_name] = np.repeat(is_absent, row_counts)
    return replace(stacked, absent_rows=absent_rows)


def _join(parts: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Join columns in a type that holds them all exactly, or else as text."""
    with suppress(pa.ArrowException):
        tables = [pa.table([part], ["cells"]) for part in parts]
        return pa.concat_tables(tables, promote_options="permissive")["cells"]
    return pa.chunked_array([c for part in parts for c in as_text(part).chunks], pa.string())


def as_text(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_duration(cells.type) or cells.type.num_fields:  # Arrow has no text for these
        return pa.chunked_array([[None if c is None else str(c) for c in cells.to_pylist()]], "str")
    return cells.cast(pa.string())

"""A source that is made of parts, such as files and queries, and the manifest of what it read."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from promotion.data import formats
from promotion.data.columns import Times, show_time
from promotion.data.files import File
from promotion.data.tables import Origin, Table, stack_with_nulls
from promotion.errors import InputError


class Part(Protocol):
    """One file, query or table."""

    @property
    def name(self) -> str:
        """Where it is, without any password."""

    @property
    def digest(self) -> str:
        """A hash of its content."""

    @property
    def salt(self) -> str:
        """Whatever else gives its rows their meaning, such as the names of a file's folders."""

    def tables(self, like: Table | None) -> Iterator[Table]:
        """Read its rows in batches. `like` is the first batch of the parts before it, if any."""


@dataclass(frozen=True)
class Listing:
    """A line of a manifest. The times are None if they cannot be told from this part alone."""

    name: str
    digest: str
    rows: int
    first: str | None
    last: str | None


@dataclass(frozen=True)
class Parts:
    """The `Source` that stacks its parts. `manifest` is filled as they are read.

    With `fills_columns`, its whole table keeps the columns that only some parts have.
    """

    name: str
    parts: tuple[Part, ...]
    time: str | None = None
    fills_columns: bool = False
    manifest: list[Listing] = field(default_factory=list)

    @property
    def digest(self) -> str:
        """A lone part's own, or else a SHA-256 over all of theirs."""
        keys = [part.digest + part.salt for part in self.parts]
        lone = keys == [self.parts[0].digest]
        return keys[0] if lone else hashlib.sha256("".join(keys).encode()).hexdigest()

    def table(self) -> Table:
        stack = stack_with_nulls if self.fills_columns else Table.join
        table = stack(self.name, list(self._tables()))
        origins = (
            Origin(part.name, listing.rows, part.find_line if isinstance(part, File) else None)
            for part, listing in zip(self.parts, self.manifest, strict=True)
        )
        return replace(table, origins=tuple(origins))

    def batches(self) -> Iterator[Table]:
        """Small parts are joined into one batch."""
        pending: list[Table] = []
        cells = 0
        for table in self._tables():
            pending.append(table)
            cells += len(table.cells) * max(table.cells.num_columns, 8)
            if cells > formats.BATCH_CELLS / 2:
                yield Table.join(self.name, pending)
                pending, cells = [], 0
        if pending:
            yield Table.join(self.name, pending)

    def _tables(self) -> Iterator[Table]:
        self.manifest.clear()
        like = None
        for part in self.parts:
            rows, ends = 0, list[Times]()
            for table in filter(lambda table: len(table.cells), part.tables(like)):
                rows, like = rows + len(table.cells), like or table
                ends += self._ends(table)
                yield table
            span: Sequence[str | None] = None, None
            if ends:
                times = np.concatenate([each.values for each in ends])
                span = [show_time(time, ends[0].dated) for time in (times.min(), times.max())]
            self.manifest.append(Listing(part.name, part.digest, rows, *span))
        if not any(listing.rows for listing in self.manifest):
            raise InputError(f"{self.name} has no rows")

    def _ends(self, table: Table) -> Iterator[Times]:
        """A batch's first and last time. Whoever uses the rows reports what is wrong with them."""
        with suppress(InputError, ValueError):
            if self.time and len(known := (column := table.column(self.time)).cells.drop_null()):
                times = replace(column, cells=known).times()
                yield Times(np.array([times.values.min(), times.values.max()]), times.dated)

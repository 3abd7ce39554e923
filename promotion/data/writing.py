"""Writing a table as CSV or Parquet, so that the file is there whole or not at all."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from filelock import FileLock
from pyarrow import csv

from promotion.data.files import S3
from promotion.data.scratch import Spool, scratch_folder
from promotion.data.tables import as_text
from promotion.errors import InputError

# What a spreadsheet would run. A plain "-5" or "-x1" is left alone, since it may be an id.
FORMULA = r"^([=@\t\r]|[-+].*[(!|])"
# Ids and predictions seldom repeat, and trying for a dictionary of them doubles the time.
WRITERS = {".csv": csv.CSVWriter, ".parquet": partial(pq.ParquetWriter, use_dictionary=False)}


@contextmanager
def writing(out: str) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that adds rows. The name's ending chooses the format."""
    if (ending := Path(out).suffix.lower()) not in WRITERS:
        raise InputError(f"--out must end in .csv or .parquet, and {out} does not")
    writers: list[Any] = []
    with _draft(out) as path, ExitStack() as closing:

        def write(cells: pa.Table) -> None:
            cells = _for_spreadsheets(cells) if ending == ".csv" else cells
            if not writers:
                writers.append(closing.enter_context(WRITERS[ending](str(path), cells.schema)))
            writers[0].write_table(cells)

        yield write


def in_one_schema(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The same rows, with every column that any has, in a type that suits all of them."""
    spool, types = Spool(), dict[str, set[pa.DataType]]()
    for cells in tables:
        spool.add(cells, len(cells) * cells.num_columns)
        for field in cells.schema:
            types.setdefault(field.name, set()).add(field.type)
    schema = pa.schema({name: _common(kinds) for name, kinds in types.items()})
    for cells in spool:
        absent = pa.chunked_array([pa.nulls(len(cells))])
        columns = [cells[n] if n in cells.column_names else absent for n in schema.names]
        each = zip(columns, schema.types, strict=True)
        yield pa.table(
            [as_text(c) if k == pa.string() else c.cast(k, safe=False) for c, k in each],
            schema=schema,
        )


def _common(kinds: set[pa.DataType]) -> pa.DataType:
    with suppress(pa.ArrowException):
        schemas = [pa.schema({"cells": kind}) for kind in kinds]
        kind = pa.unify_schemas(schemas, promote_options="permissive").types[0]
        if not (kind.num_fields or pa.types.is_null(kind)):
            return kind
    return pa.string()


@contextmanager
def _draft(out: str) -> Iterator[Path]:
    """A path to fill, which then becomes `out`. One that a killed run has left is reused."""
    if out.startswith(S3):
        from promotion.data.s3 import Bucket  # slow to import

        name, _, key = out.removeprefix(S3).partition("/")
        yield (draft := scratch_folder() / "draft")
        Bucket.open(name, f"cannot write {out}").put(draft, key)
        return
    if not (target := Path(out)).parent.is_dir() or target.is_dir():
        raise InputError(f"--out: {out} must name a file in a folder that exists")
    draft = target.with_name(f".{target.name}.draft")
    with FileLock(lock := Path(f"{draft}.lock")):
        try:
            yield draft
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
            lock.unlink(missing_ok=True)


def _for_spreadsheets(cells: pa.Table) -> pa.Table:
    def quoted(text: Any) -> Any:
        first = pc.utf8_slice_codeunits(text, 0, 1)  # which is far quicker to look through
        risky = pc.any(pc.is_in(first, pa.array(list("=@+-\t\r")))).as_py()
        return pc.replace_substring_regex(text, FORMULA, r"'\0") if risky else text

    columns = [quoted(c) if c.type == pa.string() else c for c in cells.columns]
    return pa.table(columns, quoted(pa.array(cells.column_names)).to_pylist())

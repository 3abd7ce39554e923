"""Reading one file in batches: its archive, encoding, format and header, told from its content.

What the cells mean is decided in `columns` and `cells`.
"""

import glob
import io
import re
import shutil
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import charset_normalizer
import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from promotion.data.cells import NUMBER
from promotion.data.scratch import scratch_folder
from promotion.data.tables import SVMLIGHT_LABEL, SVMLIGHT_QUERY, Table
from promotion.errors import first_line

MAX_COLUMNS = 10_000
BATCH_CELLS = 3_000_000
ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]
# The characters from which a format is told.
GLANCE = 1 << 16
TITLE_LINES = 20
SEPARATORS = ",;\t|"
SVMLIGHT_LINE = re.compile(r"^[-+.\de]+([ \t]+(qid|\d+):[-+.\w]+)+\s*(#.*)?$", re.MULTILINE)
FAULTS = (duckdb.Error, ValueError, OSError, OverflowError, EOFError, RuntimeError)
# Rows in which to look for the header, and to compare it with.
HEADER_ROWS, SAMPLE_ROWS = 20, 200


def read_batches(
    path: Path, name: str, header: bool | None, queries: tuple[Path, int] | None
) -> Iterator[Table]:
    """Tell a file's format, and read it in batches. CSV and JSON give only text cells.

    `queries` has SVMlight's side file of query sizes, and the id to give the first query.
    """
    with path.open("rb") as stream:
        is_parquet = stream.read(4) == b"PAR1"
    if is_parquet:
        yield from (Table(name, cells) for cells in _parquet(path))
        return
    with (copy := _as_utf8(path)).open(encoding="utf-8") as text:
        start = text.read(GLANCE).lstrip()
    if re.match(r'\[?\s*\{\s*"', start):
        yield from (Table(name, cells, text=True) for cells in _json(copy))
    elif SVMLIGHT_LINE.search(start):
        batches = _with_queries(_svmlight(copy), *queries) if queries else _svmlight(copy)
        yield from (Table(name, cells, sparse=True) for cells in batches)
    else:
        yield from (Table(name, cells, text=True) for cells in _with_names(_csv(copy), header))
    shutil.rmtree(copy.parent)


def _as_utf8(path: Path) -> Path:
    """Copy a text file for DuckDB: in UTF-8, with one kind of line end and no lines of spaces."""
    found = charset_normalizer.from_path(path, cp_isolation=ENCODINGS, threshold=9).best()
    if found is None:
        raise ValueError("it is not text; save it as UTF-8")
    encoding, copy = found.encoding.replace("utf_8", "utf_8_sig"), scratch_folder() / "text"
    del found  # which holds the whole file
    with path.open(encoding=encoding) as lines, copy.open("w", encoding="utf-8") as text:
        text.writelines("\n" if line.isspace() else line for line in lines)
    return copy


def cause(error: Exception) -> str:
    """Say in one line why reading failed. DuckDB takes forty, on options that users cannot set."""
    text = str(error).partition("Possible")[0]
    if "sniffing" in text:
        return (
            "its lines do not all have the same number of fields; look for a line that was cut "
            "off, a footer or a stray quote"
        )
    if found := re.search(r"Line: (\d+).*Expected Number of Columns: (\d+)", text, re.DOTALL):
        return f"line {found[1]} does not have {found[2]} fields, as the others do"
    return first_line(error)


def _rows_per_batch(columns: int) -> int:
    if columns > MAX_COLUMNS:
        raise ValueError(f"it has more than the limit of {MAX_COLUMNS:,} columns")
    return max(1000, BATCH_CELLS // max(columns, 8))


def _parquet(path: Path) -> Iterator[pa.Table]:
    with pq.ParquetFile(path) as file:
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_")]
        for batch in file.iter_batches(_rows_per_batch(len(names)), columns=names):
            yield pa.table([*map(plain, batch.columns)], names)


def plain(cells: pa.Array) -> pa.Array:
    """Convert cells to the usual Arrow type for their kind of value, where there are several."""
    kind = cells.type
    if isinstance(kind, pa.BaseExtensionType):  # ids, periods and the like, as Python shows them
        shown = not kind.storage_type.num_fields
        return pa.array(cells.to_pandas().astype("str"), pa.string()) if shown else cells.storage
    if pa.types.is_dictionary(kind):
        return plain(cells.dictionary_decode())
    if pa.types.is_string_view(kind) or pa.types.is_large_string(kind):
        return cells.cast(pa.string())
    if pa.types.is_binary_view(kind):
        return cells.cast(pa.binary())
    return cells.cast(pa.float32()) if pa.types.is_float16(kind) else cells


def python_cells(values: Sequence[Any]) -> pa.Array:
    """Convert Python's values to a column: of their own type if they have one, or else text."""
    try:
        cells = plain(pa.array(values, from_pandas=True))
    except pa.ArrowException, OverflowError:
        return pa.array([None if value is None else str(value) for value in values], pa.string())
    if pa.types.is_decimal(kind := cells.type):  # a float would round a long id
        text = cells.cast(pa.string())
        return text.cast(pa.float64()) if kind.scale or kind.precision <= 15 else text
    return cells


@cache
def _duckdb() -> duckdb.DuckDBPyConnection:
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    return duckdb.connect(config={**offline, "temp_directory": str(scratch_folder())})


def _stream(relation: duckdb.DuckDBPyRelation) -> Iterator[pa.Table]:
    return map(pa.table, relation.to_arrow_reader(_rows_per_batch(len(relation.columns))))


def _csv(path: Path) -> Iterator[pa.Table]:
    with path.open(encoding="utf-8") as lines:
        top = list(islice(lines, TITLE_LINES + 1))
    # DuckDB would take gigabytes to find out that there are too many columns.
    unquoted = re.sub(r'"[^"]*("|$)', "", "".join(top)).split("\n")
    _rows_per_batch(1 + max(line.count(mark) for line in unquoted for mark in SEPARATORS))
    # Everything is read as text: DuckDB's own types come from a sample, and misread the rest.
    options = """all_varchar = true, header = false, quote = '"', comment = ''"""
    file = duckdb.ConstantExpression(glob.escape(str(path)))
    with _duckdb().cursor() as database:
        query = f"SELECT Delimiter, SkipRows, len(Columns) FROM sniff_csv({file}, {options})"
        ((separator, skipped, count),) = database.sql(query).fetchall()
        # To make the lines agree, DuckDB would skip any number of them as if they were a title.
        if skipped > TITLE_LINES or any(row.count(separator) > count / 2 for row in top[:skipped]):
            raise ValueError(
                f"line {skipped + 1} has {count} fields, and the lines above it do not"
            )
        options += f", sep = {duckdb.ConstantExpression(separator)}, skip = {skipped}"
        query = f"FROM read_csv({file}, {options}, hive_partitioning = false)"
        yield from _stream(database.sql(query))


def _json(path: Path) -> Iterator[pa.Table]:
    name = glob.escape(str(path))
    keys = "SELECT DISTINCT unnest(json_keys(json)) FROM read_json_objects($1) LIMIT $2"
    with _duckdb().cursor() as database:
        _rows_per_batch(len(database.execute(keys, [name, MAX_COLUMNS + 1]).fetchall()))
        # At depth 1 every value stays JSON, so DuckDB finds the keys and guesses no types.
        records = database.read_json(
            name,
            sample_size=-1,
            maximum_depth=1,
            map_inference_threshold=-1,
            field_appearance_threshold=0.0,
            hive_partitioning=False,
        )
        yield from _stream(records.select("COLUMNS(*) ->> '$'"))


def _svmlight(path: Path) -> Iterator[pa.Table]:
    from sklearn.datasets import load_svmlight_file  # slow to import, and rarely needed

    with path.open("rb") as stream:
        while block := b"".join(islice(stream, 10_000)):
            features, labels, queries = load_svmlight_file(
                io.BytesIO(block), zero_based=True, query_id=True
            )
            _rows_per_batch(features.shape[1])
            dense, first = features.toarray(order="F"), int(not (features.indices == 0).any())
            columns = {f"f{index}": dense[:, index] for index in range(first, dense.shape[1])}
            roles = {SVMLIGHT_LABEL: labels} | ({SVMLIGHT_QUERY: queries} if len(queries) else {})
            yield pa.table(roles | columns)


def _with_queries(batches: Iterator[pa.Table], sizes: Path, first: int) -> Iterator[pa.Table]:
    ends, done = np.array(sizes.read_text().split(), dtype=np.int64).cumsum(), 0
    for cells in batches:
        numbers = np.searchsorted(ends, np.arange(done, done := done + len(cells)), side="right")
        has_ids = SVMLIGHT_QUERY in cells.column_names
        yield cells if has_ids else cells.append_column(SVMLIGHT_QUERY, [first + numbers])
    if done != ends[-1:].sum():
        raise ValueError(f"it has {done:,} rows, but {sizes.name} adds up to {ends[-1:].sum():,}")


def _with_names(batches: Iterator[pa.Table], header: bool | None) -> Iterator[pa.Table]:
    """Name the columns, and drop titles, empty rows and repeats of the header.

    Without a header, columns are named column1, column2, …
    """
    if (first := next(batches, None)) is None:
        return
    if first.num_columns < 2:
        raise ValueError(f"it reads as one column; {_why_one_column(first.column(0).to_pandas())}")
    columns = (
        [(cell or "").strip() for cell in column.to_pylist()] for column in first[:SAMPLE_ROWS]
    )
    top = [list(row) for row in zip(*columns, strict=True)]
    # A title above the header fills few cells, and the header most of them.
    filled = [sum(map(bool, row)) for row in top[:HEADER_ROWS]]
    start = next((i for i, count in enumerate(filled) if count > max(filled) / 2), None)
    if start is None:
        raise ValueError(f"its first {HEADER_ROWS} rows are empty")
    names = top[start]
    if header is None:
        header = _is_header(names, [row for row in top[start + 1 :] if row != names])
    if not header:
        names = [f"column{number}" for number in range(1, len(names) + 1)]
    # A column without a name is a data frame's index, or a trailing separator.
    kept = [index for index, name in enumerate(names) if name]
    for batch in chain([first[start + header :]], batches):
        cells = batch.select(kept).rename_columns([names[index] for index in kept])
        empty = np.logical_and.reduce([pc.is_null(column).to_numpy() for column in cells.columns])
        again = pc.equal(cells.column(0), cells.column_names[0])
        again = pc.and_(again, pc.equal(cells.column(len(kept) - 1), cells.column_names[-1]))
        useless = empty | pc.fill_null(again, False).to_numpy()
        yield cells.filter(~useless) if useless.any() else cells


def _is_header(row: list[str], below: list[list[str]]) -> bool:
    """Whether a row has names. Data has numbers or values that recur; names such as years rise."""
    numbers = [cell for cell in row if re.fullmatch(NUMBER, cell.replace(",", "."))]
    again = [
        any(cell == other[i] for other in below)
        for i, cell in enumerate(row)
        if cell and cell not in numbers
    ]
    rising = all(map(str.isdigit, numbers)) and all(int(a) < int(b) for a, b in pairwise(numbers))
    like_data = sum(again) + len(numbers) * (not rising or any(again))
    return like_data <= sum(map(bool, row)) / 2


def _why_one_column(lines: pd.Series[str]) -> str:
    counts = max(
        (lines.dropna().str.count(f"[{mark}]") for mark in ",;\t|"), key=lambda c: c.median()
    )
    if counts.median() > 0 and len(odd := counts.index[counts != counts.median()]):
        line, fields = lines[odd[-1]][:60], counts.median() + 1
        return f'the line "{line}" does not have {fields:.0f} fields, as the others do'
    return "separate its fields with commas, semicolons or tabs"

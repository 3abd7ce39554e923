"""The request and response bodies of `mlflow models serve`.

A body is read as rows for our own models, and as MLflow parses it for anyone else's.
"""

import copy
import csv
import io
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from mlflow.models import Model
from mlflow.pyfunc import scoring_server
from mlflow.utils.proto_json_utils import NumpyEncoder
from pydantic_core import from_json, to_json

from promotion.arrays import Ints
from promotion.errors import InputError, TooLargeError, first_line, quoted
from promotion.models.features import Features, Records
from promotion.serving.dispatch import SHAPES, Served
from promotion.serving.http.admission import MAX_BODY

# How exports spell an id that is missing, and one that went through a column of floats.
NO_ID = frozenset(("", "NA", "N/A", "NaN", "nan", "NULL", "null", "None", "<NA>", "#N/A"))
WHOLE = re.compile(r"(-?(?:0|[1-9]\d*))\.0+")
JSON, CSV, PARQUET = "application/json", "text/csv", "application/vnd.apache.parquet"
MAX_ROWS = 10_000
MAX_COLUMNS = 10_000
MAX_CELLS = 2_000_000
MAX_UNPACKED = 64 << 20
KEYS = ("dataframe_records", "dataframe_split", "instances", "inputs")

csv.field_size_limit(MAX_BODY)
_plain = NumpyEncoder().default


class Body(Features, ABC):
    """Some or all of a body's rows. A subclass says how MLflow reads the whole."""

    joinable = False
    request_ids: list[Any] | None = None
    _chosen: Ints | None = None

    def __getitem__(self, index: Ints) -> Features:
        if len(index) == len(self):
            return self
        part = copy.copy(self)
        Features.__init__(part, super().__getitem__(index).rows)
        part._chosen = index if self._chosen is None else self._chosen[index]
        return part

    def for_pyfunc(self, model: Model) -> Any:
        whole = self._parse(model)
        return whole if self._chosen is None else _take(whole, self._chosen)

    @abstractmethod
    def _parse(self, model: Model) -> Any:
        """Parse the whole body, as MLflow's server would for that model."""


class Json(Body):
    """A JSON body. `given` is what it has under `key`."""

    def __init__(self, rows: Records, nbytes: int, key: str, given: Any) -> None:
        super().__init__(rows, nbytes)
        self._whole, self._key, self._given = rows, key, given

    @property
    def is_frame(self) -> bool:
        """Whether MLflow makes of it the data frame that `rows` alone would give."""
        if self._key == "dataframe_split":
            return "index" not in self._given
        return self._key == "dataframe_records"

    def _parse(self, model: Model) -> Any:
        schema = model.get_input_schema()
        if self._key == "inputs" and model._is_signature_from_type_hint():
            return copy.deepcopy(self._given)
        if schema is None and self.named and self._key in ("instances", "inputs"):
            # Rounds hand a model without a signature a data frame, so a table stays one.
            cells = (cell for row in self._whole for cell in row.values())
            if not any(isinstance(cell, list | dict) for cell in cells):
                return pd.DataFrame(self._whole)
        return scoring_server.infer_and_parse_data({self._key: self._given}, schema)


class Csv(Body):
    """A CSV body, whose `rows` hold each cell's text, untouched."""

    def __init__(self, rows: Records, text: str) -> None:
        super().__init__(rows, 2 * len(text))
        self._text = text

    def column(self, name: str) -> list[Any]:
        """Read ids, units or segments, so that they match those that are sent as JSON."""
        cells = (None if cell in NO_ID else cell for cell in super().column(name))
        return [whole[1] if cell and (whole := WHOLE.fullmatch(cell)) else cell for cell in cells]

    def _parse(self, model: Model) -> Any:
        return scoring_server.parse_csv_input(io.StringIO(self._text), model.get_input_schema())


class Parquet(Body):
    """A Parquet body."""

    def __init__(self, frame: pd.DataFrame) -> None:
        super().__init__(frame)
        self._whole = frame

    def _parse(self, model: Model) -> Any:
        return self._whole.copy()


def _take(whole: Any, index: Ints) -> Any:
    if isinstance(whole, pd.DataFrame):
        return whole.iloc[index]
    if isinstance(whole, dict):
        return {name: _take(cells, index) for name, cells in whole.items()}
    return whole[index] if isinstance(whole, np.ndarray) else [whole[row] for row in index]


def parse_json(body: bytes) -> Any:
    try:
        return from_json(body)
    except ValueError as error:
        raise InputError(f"the body is not valid JSON: {error}") from None


def parse_invocation(body: bytes) -> Body:
    return invocation(parse_json(body), len(body))


def invocation(content: Any, nbytes: int) -> Body:
    keys = [key for key in content if key in KEYS] if isinstance(content, dict) else []
    if len(keys) != 1:
        raise InputError(f"the body must be a JSON object with exactly one of {', '.join(KEYS)}")
    ids, params = content.get("request_ids"), content.get("params")
    if not (ids is None or isinstance(ids, list)):
        raise InputError("request_ids must be a list")
    if not (params is None or isinstance(params, dict)):
        raise InputError('params must be an object, as in {"name": 1}')
    key, given = keys[0], content[keys[0]]
    try:
        records = _records(key, given)
    except TypeError, KeyError:
        raise InputError(f"{key} has another form than {SHAPES}") from None
    call = Json(_blank_rows(key, given) if records is None else records, nbytes, key, given)
    call.request_ids, call.params, call.named = ids, params, records is not None
    call.joinable = call.named and not params
    return call


def parse_csv(body: bytes) -> Body:
    try:
        text = body.decode("utf-8-sig")
        if found := re.match(r"\s*+[^,;\t|\r\n]*([;\t|])[^,\r\n]*+(?!,)", text):  # in the header
            raise InputError(f"the CSV's separator must be a comma, not {found[1]!r}")
        lines = csv.reader(io.StringIO(text, newline=""), strict=True)
        rows: list[list[str]] = []
        for row in filter(None, lines):
            if len(row) > 1 or not row[0].isspace():  # as pandas, which skips blank lines
                limit(len(rows), len(row))
                rows.append(row)
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"the body is not valid CSV in UTF-8: {first_line(error)}") from None
    if not rows or "\0" in text:
        raise InputError("the body is not valid CSV: it must be text that begins with a header")
    return Csv(_by_name(rows[0], rows[1:], "the CSV"), text)


def parse_parquet(body: bytes) -> Body:
    try:
        file = pq.ParquetFile(pa.BufferReader(body))
        about = file.metadata
        limit(about.num_rows, about.num_columns)
        groups = map(about.row_group, range(about.num_row_groups))
        chunks = [group.column(n) for group in groups for n in range(group.num_columns)]
        limit(1, 1, cells=sum(chunk.num_values for chunk in chunks))
        _limit_unpacked(stored := sum(chunk.total_uncompressed_size for chunk in chunks))
        # A value is stored once however many rows have it, so only reading tells the size.
        unpacked = 0
        for batch in file.iter_batches(MAX_UNPACKED // max(stored, 1024)):
            _limit_unpacked(unpacked := unpacked + batch.nbytes)
        return Parquet(pd.read_parquet(io.BytesIO(body)))
    except (pa.ArrowException, OSError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"the body is not valid Parquet: {first_line(error)}") from None


PARSERS: dict[str, Callable[[bytes], Body]] = {
    JSON: parse_invocation,
    CSV: parse_csv,
    PARQUET: parse_parquet,
}


def render(served: Served) -> bytes:
    output = served.predictions
    predictions = output.to_dict("records") if isinstance(output, pd.DataFrame) else output.tolist()
    answer = {"predictions": predictions, "request_ids": served.request_ids}
    return to_json(answer, inf_nan_mode="null", fallback=_plain)


def _records(key: str, given: Any) -> Records | None:
    """Read a table with named columns as records. Anything else, such as a tensor, gives None."""
    if key == "dataframe_split":
        rows, names = given["data"], given.get("columns")
        if not (isinstance(rows, list) and isinstance(names, list | None)):
            raise TypeError
        if names is None or not any(isinstance(name, str) for name in names):
            return None
        return _by_name(names, [row if isinstance(row, list) else [row] for row in rows], key)
    if isinstance(given, list) and all(isinstance(record, dict) for record in given):
        if set(map(len, given)) == {width := len(set().union(*given))}:
            limit(len(given), width)
            return given
        # A column that only some records have is missing in the others.
        blank = dict.fromkeys(name for record in given for name in record)
        limit(len(given), len(blank))
        return [record if len(record) == len(blank) else blank | record for record in given]
    if key == "dataframe_records" and not isinstance(given, list):
        raise TypeError
    if not isinstance(given, dict):
        return None
    columns = [cells if isinstance(cells, list) else [cells] for cells in given.values()]
    lengths = set(map(len, columns))
    limit(max(lengths, default=0), len(columns))
    if len(lengths) != 1:
        return None
    return _by_name(list(given), list(zip(*columns, strict=True)), key)


def _blank_rows(key: str, given: Any) -> Records:
    """Make an empty record for each row of an input without names, so that it can be counted."""
    given = given["data"] if key == "dataframe_split" else given
    rows = given if isinstance(given, list) else [given]
    widths = [len(row) if isinstance(row, list) else 1 for row in rows]
    if key.startswith("dataframe") and len(set(widths)) > 1:
        raise InputError(f"the rows of {key} have from {min(widths)} to {max(widths)} fields")
    limit(len(rows), max(widths, default=0) if key.startswith("dataframe") else 1, sum(widths))
    return [{}] * len(rows)


def _by_name(names: list[Any], rows: Sequence[Sequence[Any]], where: str) -> Records:
    limit(len(rows), len(names))
    if len(set(names)) < len(names) and (
        twice := [name for name, count in Counter(names).items() if count > 1 and name != ""]
    ):
        raise InputError(f"{where} has more than one column {quoted(twice)}")
    for number, row in enumerate(rows, 1):
        if len(row) != len(names):
            comma = "; it ends with a comma" if len(row) > len(names) and row[-1] == "" else ""
            raise InputError(
                f"row {number} of {where} has {len(row)} fields, and its header {len(names)}{comma}"
            )
    return [dict(zip(names, row, strict=True)) for row in rows]


def limit(rows: int, columns: int, cells: int = 0) -> None:
    if rows > MAX_ROWS or columns > MAX_COLUMNS or max(cells, rows * columns) > MAX_CELLS:
        raise TooLargeError(
            f"a call may have up to {MAX_ROWS:,} rows, {MAX_COLUMNS:,} columns and "
            f"{MAX_CELLS:,} cells"
        )


def _limit_unpacked(size: int) -> None:
    if size > MAX_UNPACKED:
        raise TooLargeError(f"a Parquet body may unpack to {MAX_UNPACKED >> 20} MiB")

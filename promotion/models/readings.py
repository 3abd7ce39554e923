"""The ways to read a file's rows for a registered model, whose types need not be ours."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from mlflow.types import DataType, Schema

from promotion.data.cells import DAY, MISSING_FEATURE, Kind
from promotion.data.columns import Column
from promotion.data.rows import Rows
from promotion.data.tables import Table
from promotion.models.scorers import Packaged, Scorer


@dataclass(frozen=True)
class Reading:
    """One way to build the frame that the model's callers might send.

    Text can be read as pandas would, making "NA" a gap and "007" the number 7, or `literal`ly.
    Some models want `dates` parsed, and gradient boosting libraries want `categories`. A model
    that does not name its columns gets the features, or if that fails, `everything` but the label.
    """

    literal: bool = False
    dates: bool = False
    categories: bool = False
    everything: bool = False

    def frame(self, rows: Rows, scorer: Scorer, model: str) -> pd.DataFrame:
        """Read the columns that `scorer` takes. `model` names it in errors."""
        table, columns = rows.table, {}
        if isinstance(scorer, Packaged):  # it knows how each column was read in training
            return pd.DataFrame(
                {
                    name: rows.features[name]
                    if rows.kinds.get(name) == kind
                    else table.column(name, f"{model} needs it").read(kind)
                    for name, kind in scorer.model.encoder.kinds.items()
                }
            )
        for name, wanted in self._types(rows, scorer.columns, scorer.signature).items():
            # LightGBM writes a name's spaces as underscores.
            spelled = next(
                (n for n in table.cells.column_names if n.replace(" ", "_") == name), name
            )
            column = table.column(table.find(name) or spelled, f"{model} needs it")
            kind = rows.kinds.get(column.name)
            if self.dates and wanted is None and column.is_dates():
                wanted = DataType.datetime
            cells = _typed(column, kind, wanted, table.text, self.literal)
            if self.categories and _is_category(name, cells, kind, scorer.categorical):
                cells = _as_category(cells)
            columns[name] = cells
        return pd.DataFrame(columns)

    def _types(
        self, rows: Rows, names: list[str] | None, signature: Schema | None
    ) -> dict[str, Any]:
        """List the columns to send, with the type that the signature gives each, if it does."""
        if signature is not None and signature.has_input_names():
            specs = ((str(spec.name), spec) for spec in signature.inputs)
            return {name: s.type for name, s in specs if s.required or rows.table.find(name)}
        if names is None:
            others = [name for name in rows.table.cells.column_names if name != rows.labels.name]
            names = others if self.everything else list(rows.kinds)
        # A signature without names has its columns by position, and all of one type.
        return dict.fromkeys(names, None if signature is None else signature.inputs[0].type)


READINGS = (Reading(), Reading(literal=True))
# Tried only if the model takes neither of those.
FALLBACKS = (
    Reading(dates=True),
    Reading(categories=True),
    Reading(literal=True, categories=True),
    Reading(everything=True),
)


def as_sent(table: Table, signature: Schema | None) -> pd.DataFrame:
    """A whole table as a caller might send it, in the types that a signature asks for."""
    specs = signature.inputs if signature is not None and signature.has_input_names() else ()
    names = {table.find(str(spec.name)): spec for spec in specs}
    columns = {}
    for name in table.cells.column_names:
        spec = names.get(name)
        cells = _typed(table.column(name), None, spec and spec.type, table.text, literal=False)
        columns[spec.name if spec else name] = cells
    return pd.DataFrame(columns)


def _typed(column: Column, kind: Kind | None, wanted: Any, text: bool, literal: bool) -> pd.Series:
    """Convert a column to the type `wanted`, or guess one. `kind` is how history read it."""
    written = text and pa.types.is_string(column.cells.type)
    if wanted == DataType.datetime:
        return _datetimes(column, kind)
    if wanted == DataType.string:
        return _text(column, literal or not written)
    spelling = kind.spelling if kind and kind.name == "number" else None
    if isinstance(wanted, DataType | np.dtype):
        dtype = wanted.to_numpy() if isinstance(wanted, DataType) else wanted
        if dtype.kind in "biuf":
            return _numbers(column, dtype, spelling)
    if not written:
        return pd.Series(column.cells.to_pandas())
    if not column.is_numeric(codes=literal):
        return _text(column, literal)
    spelled = _text(column, literal=False).str.strip().str.lower()
    if spelled.dropna().isin(["true", "false"]).all():
        return spelled.map({"true": True, "false": False})
    fractions = spelled.str.contains(r"[.,e]").any()
    return _numbers(column, np.dtype(float if fractions else np.int64), spelling)


def _text(column: Column, literal: bool) -> pd.Series:
    series = pd.Series(column.cells.cast(pa.string()).to_pandas())
    return series if literal else series.mask(series.isin(MISSING_FEATURE))


def _numbers(column: Column, dtype: np.dtype[Any], spelling: str | None) -> pd.Series:
    numbers = column.numbers("the model in production takes numbers here", spelling)
    # Casting a gap or a fraction to an integer would change it silently. MLflow objects instead.
    if dtype.kind != "f" and not (np.isfinite(numbers).all() and not (numbers % 1).any()):
        return pd.Series(numbers)
    if dtype.kind in "iu" and np.abs(numbers).max() >= 2**31:
        # A float has room for 15 digits, so longer numbers are taken from the cells themselves.
        digits = pc.replace_substring_regex(column.text(), r"^\+|\.0*$", "")
        for whole in (pa.int64(), pa.uint64()):
            with suppress(pa.ArrowInvalid):
                return pd.Series(digits.cast(whole).to_pandas())
        return pd.Series(numbers)
    return pd.Series(numbers.astype(dtype))


def _datetimes(column: Column, kind: Kind | None) -> pd.Series:
    """Read times in UTC and without a zone, as MLflow has them."""
    if pa.types.is_timestamp(column.cells.type):
        return pd.Series(column.cells.cast(pa.timestamp(column.cells.type.unit)).to_pandas())
    if not column.is_dates() and not column.text().null_count:
        seconds = column.times().values
    else:
        kind = kind if kind and kind.name == "date" else column.kind()
        seconds = np.asarray(column.read(Kind("date", kind.spelling))) * DAY
    return pd.Series((seconds * 1e3).round().astype("M8[ms]").astype("M8[us]"))


def _is_category(
    name: str, cells: pd.Series, kind: Kind | None, known: Collection[str] | None
) -> bool:
    """Whether to send a column as a category. `known` lists the model's own, if it tells."""
    if known is not None:
        return name in known
    return cells.dtype == "str" or (kind is not None and kind.name == "category")


def _as_category(cells: pd.Series) -> pd.Series:
    """Convert to a category. Codes stay whole numbers, even where a gap made floats of them."""
    if cells.dtype.kind == "f" and not (cells.dropna() % 1).any():
        categories = np.unique(cells.dropna()).astype(np.int64)
        return cells.astype(pd.CategoricalDtype(pd.Index(categories)))
    return cells.astype("category")

"""What a `Scorer` is given: the rows of a call, or those of a file."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from mlflow.models import Model
from mlflow.utils.proto_json_utils import cast_df_types_according_to_schema
from numpy.typing import NDArray

from promotion.arrays import Ints
from promotion.models.packaged import FEW_ROWS, Encoder, records_of

# Long text weighs a cell for each this many bytes.
CELL_BYTES = 64

Records = list[dict[str, Any]]


class Features:
    """The rows of a call, as dicts when they are few and as a data frame when they are many.

    `named` is false for rows that have only positions. `params` are for the model's `predict`.
    `joinable` rows mean the same to any model when they are put together with others.
    """

    named, joinable = True, True
    params: dict[str, Any] | None = None

    def __init__(self, rows: pd.DataFrame | Records, nbytes: int | None = None) -> None:
        self.rows, self._nbytes = rows, nbytes
        self._matrices: dict[Encoder, NDArray[np.float32]] = {}

    @classmethod
    def of(cls, frame: pd.DataFrame, as_records: bool) -> Features:
        """Copy a caller's frame, since shadows read it after the caller has moved on."""
        return cls(records_of(frame) if as_records and len(frame) <= FEW_ROWS else frame.copy())

    @classmethod
    def join(cls, parts: Sequence[Features]) -> Features:
        if len(parts) == 1:
            return parts[0]
        if all(isinstance(part.rows, list) for part in parts):
            return cls([row for part in parts for row in part.rows if isinstance(row, dict)])
        return cls(pd.concat([part.frame() for part in parts], ignore_index=True))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Ints) -> Features:
        if len(index) == len(self):
            return self
        rows = self.rows
        return Features([rows[i] for i in index] if isinstance(rows, list) else rows.iloc[index])

    @property
    def cells(self) -> int:
        return sum(map(len, self.rows)) if isinstance(self.rows, list) else self.rows.size

    @property
    def nbytes(self) -> int:
        """Roughly how much memory the cells take."""
        if self._nbytes is None:
            rows = self.rows
            self._nbytes = (
                sum(sum(map(sys.getsizeof, row.values())) for row in rows)
                if isinstance(rows, list)
                else int(rows.memory_usage(index=False, deep=True).sum())
            )
        return self._nbytes

    @property
    def weight(self) -> int:
        """What it costs to keep these rows waiting, in cells. A call's bookkeeping takes 50."""
        return max(self.cells, self.nbytes // CELL_BYTES) + 50

    def column(self, name: str) -> list[Any]:
        """List a column's cells, with None for each row that lacks it."""
        if isinstance(self.rows, list):
            return [row.get(name) for row in self.rows]
        return self.rows[name].tolist() if name in self.rows else [None] * len(self)

    def frame(self) -> pd.DataFrame:
        return (
            pd.DataFrame(self.rows) if isinstance(self.rows, list) else self.rows.copy(deep=False)
        )

    def for_pyfunc(self, model: Model) -> Any:
        """Build the input of someone else's model."""
        frame, schema = self.frame(), model.get_input_schema()
        typeless = schema is not None and isinstance(self.rows, list)
        return cast_df_types_according_to_schema(frame, schema) if typeless else frame

    def matrix(self, encoder: Encoder) -> NDArray[np.float32]:
        """Encode the rows, once for all the models that share `encoder`."""
        if encoder not in self._matrices:
            rows = self.rows
            self._matrices[encoder] = (
                encoder.encode_records(rows) if isinstance(rows, list) else encoder.encode(rows)
            )
        return self._matrices[encoder]


class Prepared(Features):
    """A file's rows, already read into the columns and types that one model takes."""

    def matrix(self, encoder: Encoder) -> NDArray[np.float32]:
        return encoder.pack(self.frame())

"""A trained model as it ships: raw feature columns in, predictions out.

This file and the reader of cells are copied into every registered version, so they import nothing
else of this project. Training and shadow use them too.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xgboost as xgb
from numpy.typing import NDArray

from ..data.cells import DAY, Codes, Kind, Values

FORMAT = 3
# The booster attribute that holds the task, the classes and the feature schema, as JSON.
ATTRIBUTE = "promotion"
# Earlier releases load our boosters without a word, and predict without their base score.
OLDEST_XGBOOST = (3, 1)
LARGEST = float(np.finfo(np.float32).max)
# Up to this many rows, pandas spends longer on each column than Python does on its cells.
FEW_ROWS = 64
PLAIN_NUMBERS = {int, float, type(None)}
# The scales on which a regressor may learn its label: the way there, and the way back.
SCALES: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "plain": (np.asarray, np.asarray),
    "linear": (np.asarray, np.asarray),
    "sqrt": (lambda y: np.sign(y) * np.sqrt(np.abs(y)), lambda s: np.sign(s) * s**2),
    "log": (
        lambda y: np.sign(y) * np.log1p(np.abs(y)),
        lambda s: np.sign(s) * np.expm1(np.abs(s).clip(max=80)),
    ),
}


class MissingColumnsError(ValueError):
    """An input lacks some of the model's columns. The message names them, and quotes no cell."""


class Encoder:
    """Turns named columns into XGBoost's matrix.

    Category codes are ours, because XGBoost's own recoding misreads non-ASCII categories and
    raises on unseen ones. `unseen_codes` has the code of an unseen value, by matrix column index.
    """

    def __init__(self, schema: dict[str, Any]) -> None:
        self.kinds = {feature["name"]: _kind(feature) for feature in schema["features"]}
        self.names = list(self.kinds)
        self._cells = itemgetter(*self.names, self.names[0])  # a tuple, even for one feature
        self._calendar = [(self.names.index(n), part) for n, part in schema.get("calendar", ())]
        self._missing = frozenset(schema["missing"])
        self._codes: dict[str, Codes] = {}
        self.unseen_codes: dict[int, int] = {}
        for index, feature in enumerate(schema["features"]):
            categories = feature["categories"]
            if categories is None:
                continue
            if schema.get("encodes_unseen"):
                self.unseen_codes[index] = len(categories)
            unseen_code = self.unseen_codes.get(index, np.nan)
            self._codes[feature["name"]] = Codes(categories, self._missing, unseen_code)

    @property
    def feature_types(self) -> list[str]:
        """Of the matrix's columns: one for each name, and then the calendar's."""
        calendar = ["q"] * len(self._calendar)
        return ["c" if name in self._codes else "q" for name in self.names] + calendar

    def encode(self, frame: pd.DataFrame) -> NDArray[np.float32]:
        """Encode a frame of raw cells."""
        if 0 < len(frame) <= FEW_ROWS and frame.columns.is_unique:
            return self.encode_records(records_of(frame))
        return self._matrix(self._column, (frame[name] for name in self._spelled(frame.columns)))

    def pack(self, features: pd.DataFrame) -> NDArray[np.float32]:
        """Encode columns that `kinds` have read already, with categories still as text."""

        def values(name: str, column: "pd.Series") -> Any:
            return self._column(name, column) if name in self._codes else column.to_numpy()

        return self._matrix(values, (features[name] for name in self.names))

    def encode_records(self, records: list[dict[str, Any]]) -> NDArray[np.float32]:
        """Encode raw cells in dicts, which for a few rows is far quicker than a data frame."""
        try:
            rows = list(map(self._cells, records))
        except KeyError:
            rows = [tuple(record[name] for name in self._spelled(record)) for record in records]
        return self._matrix(self._values, zip(*rows, strict=False))

    def _matrix(self, read: Callable[[str, Any], Any], columns: Iterable[Any]) -> NDArray[Any]:
        values = []
        for name, column in zip(self.names, columns, strict=False):
            try:
                values.append(read(name, column))
            except ValueError as error:
                raise ValueError(f'column "{name}": {error}') from None
        values += [_part_of(np.asarray(values[place]), part) for place, part in self._calendar]
        with np.errstate(over="ignore"):
            matrix = np.array(values, dtype=np.float32)  # None becomes NaN
        return np.ascontiguousarray(matrix.clip(-LARGEST, LARGEST, out=matrix).T)

    def _spelled(self, given: Iterable[Any]) -> list[Any]:
        """Our columns as the caller spells them, which as in files may differ in letter case."""
        exact = set(given)
        alike = {str(name).strip().casefold(): name for name in exact - set(self.names)}
        found = [name if name in exact else alike.get(name.casefold()) for name in self.names]
        if absent := [name for name, own in zip(self.names, found, strict=True) if own is None]:
            raise MissingColumnsError(f"the input lacks the columns {absent}")
        return found

    def _column(self, name: str, column: "pd.Series") -> Values:
        if name not in self._codes:
            return self.kinds[name].read(column, self._missing)
        codes, distinct = pd.factorize(column)  # a null has code -1, the last entry
        return np.array([*map(self._codes[name].of, distinct), np.nan])[codes]

    def _values(self, name: str, cells: tuple[Any, ...]) -> Sequence[float | None] | Values:
        types, kind, codes = set(map(type, cells)), self.kinds[name], self._codes.get(name)
        if codes is None:
            plain = kind.name == "number" and types <= PLAIN_NUMBERS
            return cells if plain else kind.values(cells, self._missing)
        exact = codes.exact if types == {str} else {}
        return [exact[cell] if exact and cell in exact else codes.of(cell) for cell in cells]


class Model:
    """A booster with its schema. It gives probabilities, a value or a ranking score."""

    def __init__(self, booster: xgb.Booster) -> None:
        if tuple(map(int, xgb.__version__.split(".")[:2])) < OLDEST_XGBOOST:
            raise ValueError(
                f"this model needs XGBoost 3.1 or newer; {xgb.__version__} predicts wrongly"
            )
        description = json.loads(booster.attr(ATTRIBUTE) or "{}")
        if description.get("format") not in range(1, FORMAT + 1):
            raise ValueError(
                f"the model has format {description.get('format')}, and this release reads up to "
                f"{FORMAT}; upgrade promotion"
            )
        self.booster = booster
        self.task: str = description["task"]
        self.classes: list[str] | None = description["classes"]
        self.schema: dict[str, Any] = description["schema"]
        self.encoder = Encoder(self.schema)
        # The parameters of each member; there are several in a blend.
        self.recipe: list[dict[str, Any]] = description.get("recipe", [])
        self._scales = [member.get("label_scale", "plain") for member in self.recipe]
        self._label_range = description.get("label_range") or (-np.inf, np.inf)

    def score(self, matrix: NDArray[np.float32]) -> NDArray[np.float64]:
        scores = np.asarray(self.booster.inplace_predict(matrix), dtype=np.float64)
        if self.task != "regression" or not self._scales:
            return scores
        outputs = zip(self._scales, scores.reshape(len(matrix), len(self._scales)).T, strict=True)
        members = [SCALES[scale][1](output) for scale, output in outputs]
        return np.asarray(np.clip(members, *self._label_range).sum(axis=0) / len(members))

    def predict(self, model_input: Any, params: Any = None) -> NDArray[np.float64] | pd.DataFrame:
        frame = _frame(model_input)
        answer = self.respond(self.encoder.encode(frame))
        return answer.set_axis(frame.index) if isinstance(answer, pd.DataFrame) else answer

    def respond(self, matrix: NDArray[np.float32]) -> NDArray[np.float64] | pd.DataFrame:
        scores = self.score(matrix)
        if self.task == "multiclass":
            return pd.DataFrame(
                scores.reshape(len(matrix), len(self.classes or ())), columns=self.classes
            )
        return scores

    def get_raw_model(self) -> xgb.Booster:
        return self.booster


def load(content: bytes) -> Model:
    return Model(xgb.Booster(model_file=bytearray(content)))


def records_of(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """As `to_dict("records")`, which is slow for a few rows."""
    names = frame.columns.tolist()
    return [dict(zip(names, row, strict=True)) for row in frame.to_numpy(dtype=object).tolist()]


def _part_of(days: Values, part: str) -> Values:
    """A part of the calendar in UTC, from days since 1970."""
    if part in ("weekday", "time of day"):
        return np.floor(days + 3) % 7 if part == "weekday" else np.round(days % 1 * DAY)
    dates = np.floor(np.nan_to_num(days)).astype("M8[D]")
    since = dates - dates.astype("M8[M]" if part == "day of the month" else "M8[Y]")
    return np.asarray(np.where(np.isnan(days), np.nan, since.astype(np.int64) + 1))


def _kind(feature: dict[str, Any]) -> Kind:
    if "kind" in feature:
        return Kind(**feature["kind"])
    if feature["categories"] is not None:  # format 1
        return Kind("category")
    return Kind("date", feature["dates"]) if feature["dates"] else Kind("number")


def _frame(given: Any) -> pd.DataFrame:
    """A frame, records, columns, or one record. As objects, a gap turns no integer to a float."""
    if isinstance(given, pd.DataFrame):
        return given
    if isinstance(given, dict) and not any(np.ndim(cells) for cells in given.values()):
        given = [given]
    # MLflow's server wraps the cells of `instances` in arrays of no dimensions.
    cells = pd.DataFrame(given, dtype=object).to_dict("list")
    plain = {n: [c.item() if isinstance(c, np.ndarray) else c for c in cells[n]] for n in cells}
    return pd.DataFrame(plain, dtype=object)


def _load_pyfunc(path: str) -> Model:
    """MLflow's entry point."""
    return load(Path(path).read_bytes())

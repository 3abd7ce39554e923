"""Conversion between a model's output, in whatever form it comes, and our scores.

Scores have shape (rows, width): one probability per class for multiclass, else one number.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from promotion.arrays import Floats, Mask
from promotion.data.labels import Classes

Output = np.ndarray[Any, Any] | pd.DataFrame


def score_width(classes: Classes | None, task: str) -> int:
    return len(classes.names) if classes and task == "multiclass" else 1


@dataclass(frozen=True)
class Form:
    """How one model's outputs relate to scores.

    Unnamed columns stand for the first `learned` classes, or all. A `swapped` binary model gives
    the other class's probability. `vocabulary` lists the classes of a model that returns classes.
    """

    classes: Classes | None
    width: int
    learned: int = 0
    swapped: bool = False
    vocabulary: Sequence[Any] | None = None

    def scores(self, output: Any, rows: int) -> Floats:
        """Read an output as scores, or raise ValueError if its shape or columns do not fit."""
        cells = np.asarray(output)
        if cells.ndim not in (1, 2) or len(cells) != rows:
            raise ValueError(f"it returned shape {cells.shape} for {rows:,} rows")
        cells = cells.reshape(rows, -1)
        if self.classes is None or (
            cells.shape[1] == 1 and self.width == 1 and cells.dtype.kind == "f"
        ):
            if cells.shape[1] != 1:
                raise ValueError(f"it returned {cells.shape[1]} columns")
            scores = cells.astype(np.float64)
        else:
            if named := cells.shape[1] == 1:  # classes, as certainties
                codes, distinct = pd.factorize(cells[:, 0], use_na_sentinel=False)
                cells = np.eye(len(distinct[:1000]))[codes.clip(max=999)]
                columns = list(distinct[:1000])
            else:
                columns = list(getattr(output, "columns", range(cells.shape[1])))
            scores = np.zeros((rows, len(self.classes.names)))
            for column, place in enumerate(self._places(columns, named)):
                if place is not None:
                    scores[:, place] += cells[:, column].astype(np.float64)
            scores = scores[:, -self.width :]
        return 1 - scores if self.swapped else scores

    def valid(self, scores: Floats) -> Mask:
        """Mark the scores that are finite, and for a classifier from 0 to 1."""
        return (scores >= 0) & (scores <= 1) if self.classes else np.isfinite(scores)

    def scores_or_nan(self, output: Any, rows: int) -> Floats:
        """Read an output as scores, with NaN in each row that is no valid answer."""
        try:
            scores = self.scores(output, rows)
        except ValueError, TypeError:
            return np.full((rows, self.width), np.nan)
        valid = self.valid(scores)
        return scores if valid.all() else np.where(valid.all(axis=1, keepdims=True), scores, np.nan)

    def output(self, scores: Floats, like: Output) -> Output:
        """Put `scores` in the form of the output `like`, so that callers never see another."""
        cells: Any = 1 - scores if self.swapped else scores
        template = np.asarray(like).reshape(len(scores), -1)
        width = template.shape[1]
        gives_classes = self.vocabulary or template.dtype.kind != "f" or self.width > 1
        if self.classes and (width > 1 or gives_classes):
            by_class = cells if self.width > 1 else np.hstack([1 - cells, cells])
            if width > 1:
                places = self._places(list(getattr(like, "columns", range(width))), named=False)
                cells = np.column_stack(
                    [0 * by_class[:, 0] if p is None else by_class[:, p] for p in places]
                )
            else:
                words = self.vocabulary or self._words(template.dtype)
                places = [place or 0 for place in self._places(words, named=False)]
                cells = np.array(words)[by_class[:, places].argmax(axis=1)].astype(template.dtype)
        if isinstance(like, pd.DataFrame):
            return pd.DataFrame(cells, index=like.index, columns=like.columns)
        return np.asarray(cells).reshape(like.shape)

    def _words(self, dtype: np.dtype[Any]) -> list[Any]:
        names = self.classes.names if self.classes else ()
        numeric = all(name.lstrip("-").isdigit() for name in names)
        if dtype.kind in "OU":
            return list(names)
        return list(map(int, names) if numeric else range(len(names)))

    def _places(self, columns: Sequence[Any], named: bool) -> list[Any]:
        """Find the class of each column; None for one that this task does not have."""
        assert self.classes
        count = self.learned or len(self.classes.names)
        places = [self.classes.index(column) for column in columns]
        numbered = all(
            isinstance(c, int | np.integer | np.bool_) and 0 <= c < count for c in columns
        )
        if None not in places or set(range(count)) <= set(places):
            return places
        if numbered and (named or len(columns) == count):
            return [int(column) for column in columns]
        if self.width == 1 and len(columns) == 2 and not named:
            return [0, 1]
        raise ValueError(
            f"{list(columns)[:10]} does not name the classes {list(self.classes.names[:10])}"
        )

"""What a model's callers send and get, and what they would notice if another took its place."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from mlflow.models import Model

from promotion.config import Task
from promotion.data.labels import Classes
from promotion.errors import quoted
from promotion.models import packaged


@dataclass(frozen=True)
class Interface:
    """`columns` are None where unknown. A `swapped` model gives the other class's probability.

    An `awkward` one fails on a row of JSON, or scores it differently than in a data frame.
    """

    columns: Sequence[str] | None
    answer: str
    positional: bool = False
    swapped: bool = False
    awkward: bool = False

    @classmethod
    def described(cls, description: Model, task: Task, classes: Classes | None) -> Self:
        """As much as the description of a model that is not run here can tell."""
        inputs, outputs = description.get_input_schema(), description.get_output_schema()
        names = [*map(str, inputs.input_names())] if inputs and inputs.has_input_names() else None
        names = (description.metadata or {}).get(packaged.ATTRIBUTE, {}).get("columns", names)
        flavors = description.flavors
        hard = (
            "sklearn" in flavors
            and flavors.get("python_function", {}).get("predict_fn") == "predict"
        )
        hard |= any("Classifier" in str(flavor.get("model_class")) for flavor in flavors.values())
        hard |= outputs is not None and any(kind.kind != "f" for kind in outputs.numpy_types())
        answer = "classes" if hard and classes else our_answer(task, classes)
        return cls(names, answer, positional=inputs is not None and names is None)

    def changes_to(self, new: Interface) -> tuple[str, ...]:
        changes = []
        extra = [c for c in new.columns or () if self.columns is not None and c not in self.columns]
        if self.positional and not new.positional:
            changes.append(
                "callers would have to send columns by name, and the incumbent, which takes them "
                f"by position, was judged fairly only if its order is {quoted(new.columns or ())}"
            )
        elif new.positional and not self.positional:
            changes.append("callers would have to send columns in the order of the tested table")
        elif extra:
            changes.append(f"callers would also have to send {quoted(extra)}")
        if new.awkward:
            changes.append(
                "given one row of plain values, as over HTTP, it fails or answers differently than "
                "in the test, so callers would have to send it data frames like the tested one"
            )
        if new.answer != self.answer:
            changes.append(f"callers would get {new.answer}, where they now get {self.answer}")
        if self.swapped and not changes:
            changes.append("the probability would be that of the other class")
        return tuple(changes)


def our_answer(task: Task, classes: Classes | None) -> str:
    """What the models that are trained here give."""
    if classes is None:
        return "one number per row"
    if task == "multiclass":
        return f"probabilities in the columns {quoted(sorted(classes.names), most=None)}"
    return f'the probability of "{classes.names[-1]}"'


def answer_like(example: Any, gives_classes: bool, task: Task, classes: Classes | None) -> str:
    """What a model gives, going by an `example` of its pyfunc's output."""
    cells = np.asarray(example)
    if classes and (
        gives_classes or cells.dtype.kind != "f" or (cells.ndim == 1 and task != "binary")
    ):
        return "classes"
    if isinstance(example, pd.DataFrame):
        kind = "probabilities" if classes else "numbers"
        return f"{kind} in the columns {quoted(sorted(map(str, example.columns)), most=None)}"
    if cells.ndim == 2:
        return f"a list of {cells.shape[1]} for each row"
    return our_answer(task, classes)

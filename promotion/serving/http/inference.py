"""The bodies of the Open Inference protocol (KServe v2), with its extension for binary tensors."""

import io
import json
from dataclasses import dataclass
from math import prod
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json

from promotion.config import Config
from promotion.errors import InputError, first_line, quoted
from promotion.models.endpoint import DATATYPES
from promotion.models.scorers import Packaged, Scorer
from promotion.serving.dispatch import Served
from promotion.serving.http.bodies import Body, invocation, limit, parse_json

# The header that says how much of a body is JSON, when binary tensors follow.
JSON_LENGTH = "inference-header-content-length"
OUTPUT = "predictions"
DTYPES = {"BOOL": "?"} | {
    f"{name}{8 * size}": f"<{code}{size}"
    for name, code in (("INT", "i"), ("UINT", "u"), ("FP", "f"))
    for size in (1, 2, 4, 8)[code == "f" :]
}


class Named(BaseModel):
    """An output that is asked for."""

    name: str


class Tensor(Named):
    """An input: one column, in the shape [rows] or [rows, 1]."""

    shape: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1, max_length=2)]
    datatype: Literal[(*DTYPES, "BYTES")]  # type: ignore[valid-type]
    parameters: dict[str, Any] | None = None
    data: list[Any] | None = None


class Request(BaseModel):
    """A call. `parameters.request_ids` may have an id for each row, as a list or as its JSON."""

    id: str | None = None
    parameters: dict[str, Any] | None = None
    inputs: Annotated[list[Tensor], Field(min_length=1)]
    outputs: list[Named] | None = None


@dataclass(frozen=True)
class Inference:
    """A parsed call: its rows, and what the answer must echo or leave out."""

    call: Body
    id: str | None
    outputs: list[str]

    def render(self, served: Served, name: str) -> bytes:
        """A data frame gives an output for each column, and anything else one."""
        output = served.predictions
        cells = dict(output.items()) if isinstance(output, pd.DataFrame) else {OUTPUT: output}
        tensors = {str(key): _tensor(str(key), np.asarray(own)) for key, own in cells.items()}
        if unknown := [key for key in self.outputs if key not in tensors]:
            raise InputError(f"there is no output {quoted(unknown)}, only {quoted([*tensors])}")
        answer = {
            "model_name": name,
            "id": self.id or next(iter(served.request_ids), ""),
            # The protocol allows a parameter to be a string, and not a list.
            "parameters": {"request_ids": json.dumps(served.request_ids)},
            "outputs": [tensors[key] for key in self.outputs or tensors],
        }
        return to_json(answer, inf_nan_mode="null", fallback=str)


def parse_inference(body: bytes, json_length: str | None, config: Config) -> Inference:
    if json_length is not None and not (json_length.isdecimal() and len(json_length) < 10):
        raise InputError(f"the header {JSON_LENGTH} must be a number of bytes")
    cut = len(body) if json_length is None else int(json_length)
    try:
        request = Request.model_validate(parse_json(body[:cut]))
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{'.'.join(map(str, problem['loc'])) or 'the body'}: {problem['msg']}"
        ) from None
    inputs, rows, binary = request.inputs, request.inputs[0].shape[0], io.BytesIO(body[cut:])
    limit(max(each.shape[0] for each in inputs), sum(prod(each.shape[1:]) for each in inputs))
    columns = [_cells(each, binary) for each in inputs]
    if len(inputs) == 1 and (width := prod(inputs[0].shape[1:])) > 1:  # for models without names
        content: dict[str, Any] = {
            "inputs": [columns[0][n * width : (n + 1) * width] for n in range(rows)]
        }
    else:
        for each in (each for each in inputs if each.shape not in ([rows], [rows, 1])):
            raise InputError(
                f'the input "{each.name}" has the shape {each.shape}; send each column as an '
                f"input of its own, in the shape [{rows}]"
            )
        names, data = [each.name for each in inputs], [*map(list, zip(*columns, strict=True))]
        content = {"dataframe_split": {"columns": names, "data": data}}
    content["request_ids"] = _ids(request, 1 if config.task == "ranking" else rows, config)
    wanted = [each.name for each in request.outputs or ()]
    return Inference(invocation(content, len(body)), request.id, wanted)


def metadata(name: str, version: str, scorer: Scorer) -> dict[str, Any]:
    """Describe production's inputs and outputs, where their types are known."""
    ours, kinds = scorer.model if isinstance(scorer, Packaged) else None, {}
    if ours:
        kinds = {n: "f" if kind.name == "number" else "O" for n, kind in ours.encoder.kinds.items()}
    elif scorer.signature is not None and scorer.signature.has_input_names():
        types = zip(scorer.signature.input_names(), scorer.signature.numpy_types(), strict=True)
        kinds = {str(column): getattr(dtype, "kind", "O") for column, dtype in types}
    inputs = [
        {"name": column, "datatype": DATATYPES.get(kind, "BYTES"), "shape": [-1]}
        for column, kind in kinds.items()
    ]
    names = (ours.classes if ours.task == "multiclass" else [OUTPUT]) if ours else None
    outputs = [{"name": each, "datatype": "FP64", "shape": [-1]} for each in names or ()]
    return {
        "name": name,
        "versions": [version],
        "platform": "mlflow",
        "inputs": inputs,
        "outputs": outputs,
    }


def _ids(request: Request, count: int, config: Config) -> Any:
    """From the parameters; else from data.id, if it is sent; else from the call's own id."""
    if (given := (request.parameters or {}).get("request_ids")) is not None:
        return parse_json(given.encode(errors="replace")) if isinstance(given, str) else given
    if not request.id or any(each.name == config.data.id for each in request.inputs):
        return None
    return [request.id] if count == 1 else [f"{request.id}-{row}" for row in range(count)]


def _cells(tensor: Tensor, binary: io.BytesIO) -> list[Any]:
    size = (tensor.parameters or {}).get("binary_data_size")
    try:
        if size is None:
            given = tensor.data or ()
            cells = [cell for row in given for cell in (row if isinstance(row, list) else [row])]
        elif tensor.datatype == "BYTES":
            cells = _strings(binary.read(size), prod(tensor.shape))
        else:
            cells = np.frombuffer(binary.read(size), DTYPES[tensor.datatype]).tolist()
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f'the input "{tensor.name}" is not valid: {first_line(error)}') from None
    if len(cells) != prod(tensor.shape):
        raise InputError(
            f'the input "{tensor.name}" has {len(cells):,} values, and the shape {tensor.shape}'
        )
    return cells


def _strings(content: bytes, count: int) -> list[str]:
    """Each has its length before it, in four bytes."""
    stream, cells = io.BytesIO(content), list[str]()
    while len(cells) <= count and (head := stream.read(4)):
        if len(text := stream.read(length := int.from_bytes(head, "little"))) < length:
            raise ValueError("a string is cut off")
        cells.append(text.decode())
    return cells


def _tensor(name: str, cells: np.ndarray[Any, Any]) -> dict[str, Any]:
    datatype = DATATYPES.get(cells.dtype.kind, "BYTES")
    return {
        "name": name,
        "shape": cells.shape,
        "datatype": datatype,
        "data": cells.ravel().tolist(),
    }

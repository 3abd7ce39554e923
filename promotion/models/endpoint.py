"""A model that runs at an endpoint: MLflow's /invocations, or the Open Inference protocol.

This file is copied into the versions that stand for such a model, so it imports nothing of this
project.
"""

import json
import os
from functools import cache
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import pandas as pd

# The key of a model's metadata that holds the address.
KEY = "promotion_endpoint"
ROWS_PER_CALL, SECONDS = 2000, 60.0
DATATYPES = {"b": "BOOL", "i": "INT64", "u": "UINT64", "f": "FP64"}


class Endpoint:
    """A client of one model. A fragment, as in …/infer#predict_proba, names the output to ask for.

    It raises ConnectionError if there is no answer, and ValueError if the rows are refused.
    """

    def __init__(self, address: str) -> None:
        self._url, _, self._output = address.partition("#")

    def predict(self, model_input: Any, params: Any = None) -> Any:
        return self.ask(pd.DataFrame(model_input), SECONDS)

    def ask(self, frame: pd.DataFrame, seconds: float) -> Any:
        """Get an array or a data frame, with a row for each. Each call may take that long."""
        call = self._invoke if self._url.endswith("/invocations") else self._infer
        parts = [
            call(frame[start : start + ROWS_PER_CALL], seconds)
            for start in range(0, len(frame), ROWS_PER_CALL)
        ]
        if isinstance(parts[0], pd.DataFrame):
            return pd.concat(parts, ignore_index=True)
        return np.concatenate(parts)

    def _invoke(self, frame: pd.DataFrame, seconds: float) -> Any:
        rows = list(zip(*(_cells(column) for _, column in frame.items()), strict=True))
        body = {"dataframe_split": {"columns": [*map(str, frame.columns)], "data": rows}}
        given = self._post(body, seconds, "predictions")
        return pd.DataFrame(given) if isinstance(given[0], dict) else np.array(given)

    def _infer(self, frame: pd.DataFrame, seconds: float) -> Any:
        # The content types have MLServer make a data frame. Other servers ignore them.
        body: dict[str, Any] = {"inputs": [], "parameters": {"content_type": "pd"}}
        for name, column in frame.items():
            kind, cells = DATATYPES.get(column.dtype.kind, "BYTES"), _cells(column)
            tensor = {"name": str(name), "shape": [len(frame), 1], "datatype": kind, "data": cells}
            text = {"parameters": {"content_type": "str"}} if kind == "BYTES" else {}
            body["inputs"].append(tensor | text)
        body |= {"outputs": [{"name": self._output}]} if self._output else {}
        outputs = {
            output["name"]: np.reshape(output["data"], output["shape"])
            for output in self._post(body, seconds, "outputs")
        }
        if len(outputs) > 1:
            return pd.DataFrame({name: cells.ravel() for name, cells in outputs.items()})
        (only,) = outputs.values()
        return only[:, 0] if only.shape[1:] == (1,) else only

    def _post(self, body: dict[str, Any], seconds: float, key: str) -> list[Any]:
        headers = {"Content-Type": "application/json"}
        if token := os.environ.get("PROMOTION_ENDPOINT_TOKEN"):
            headers["Authorization"] = f"Bearer {token}"
        content, client = json.dumps(body, default=str), _client(os.getpid())
        try:
            answer = client.post(self._url, content=content, headers=headers, timeout=seconds)
        except httpx.TimeoutException:
            raise ConnectionError(f"{self._url} did not answer in {seconds:g} seconds") from None
        except httpx.TransportError as error:
            raise ConnectionError(f"{self._url} is out of reach: {error}") from None
        if not answer.is_success:
            kinds = {400: ValueError, 422: ValueError, 500: RuntimeError}
            said = f"{self._url} answered {answer.status_code}: {answer.text[:200]}"
            raise kinds.get(answer.status_code, ConnectionError)(said)
        try:
            given: list[Any] = answer.json()[key]
            given[0]
        except (ValueError, LookupError, TypeError):
            raise ConnectionError(f'{self._url} answered without a list of "{key}"') from None
        return given


@cache
def _client(pid: int) -> httpx.Client:
    """One for each process, since a forked child must not share its parent's connections."""
    return httpx.Client()


def _cells(column: "pd.Series") -> list[Any]:
    """JSON has no NaN, so a gap is null."""
    gaps = column.isna().tolist()
    return [None if gap else cell for cell, gap in zip(column.tolist(), gaps, strict=True)]


def _load_pyfunc(path: str) -> Endpoint:
    """MLflow's entry point."""
    return Endpoint(Path(path).read_text(encoding="utf-8"))

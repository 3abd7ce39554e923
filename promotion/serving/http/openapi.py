"""The bodies as /openapi.json describes them. The handlers parse them more cheaply."""

from typing import Any

from pydantic import BaseModel

from promotion.serving.http.bodies import CSV, MAX_ROWS, PARQUET


class Refusal(BaseModel):
    """An error: its text, and MLflow's fields."""

    error: str
    error_code: str
    message: str


class Predictions(BaseModel):
    """The answer to a call, with an id for each request."""

    predictions: list[Any]
    request_ids: list[str]


class Accepted(BaseModel):
    """A count of the records stored: the `usable` can count, and the rest are late or unmatched."""

    accepted: int
    usable: int
    late: int
    unmatched: int


def _list(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items, "maxItems": MAX_ROWS}


def _object(required: list[str], **properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required}


def _body(json: dict[str, Any], **others: dict[str, Any]) -> dict[str, Any]:
    content = {"application/json": {"schema": json}, **others}
    return {"requestBody": {"required": True, "content": content}}


CELL = {"type": ["string", "number", "boolean", "null"]}
ID = {"type": ["string", "integer"], "minLength": 1, "maxLength": 200}
RECORDS = _list({"type": "object", "additionalProperties": CELL})
TENSOR = _list({})
NAMED = {"anyOf": [RECORDS, TENSOR, {"type": "object", "additionalProperties": TENSOR}]}
SPLIT = _object(["data"], columns=_list({"type": "string"}), data=_list(_list(CELL)))
FORMATS = {
    "dataframe_records": RECORDS,
    "dataframe_split": SPLIT,
    "instances": NAMED,
    "inputs": NAMED,
}

INVOCATION = _body(
    {
        "oneOf": [
            _object([key], request_ids=_list(ID), params={"type": "object"}, **{key: form})
            for key, form in FORMATS.items()
        ]
    },
    **{
        CSV: {"schema": {"type": "string"}},
        PARQUET: {"schema": {"type": "string", "format": "binary"}},
    },
)
LABEL = {"anyOf": [{"type": ["string", "number", "boolean"]}, _list({"type": "integer"})]}
FEEDBACK = _body(
    _list(
        {
            "anyOf": [
                _object(["request_id", "label"], request_id=ID, label=LABEL),
                _object(["request_id", "reward"], request_id=ID, reward={"type": "number"}),
                _object(["request_id", "clicks"], request_id=ID, clicks=_list({"type": "integer"})),
            ]
        }
    )
)
REFUSALS: dict[int | str, dict[str, Any]] = {
    status: {"model": Refusal, "description": description}
    for status, description in {
        400: "The input is wrong",
        401: "The bearer token is missing or wrong",
        403: "Addressed to another host, and there is no token",
        408: "The body stalled",
        413: "Past a limit of size",
        415: "Another content type",
        500: "The production model crashed",
        503: "Overloaded, or the event store is out of reach; try again",
    }.items()
}
TENSORS = _list(
    _object(
        ["name", "shape", "datatype", "data"],
        name={"type": "string"},
        shape=_list({"type": "integer"}),
        datatype={"type": "string"},
        data=TENSOR,
    )
)
INFERENCE = _body(_object(["inputs"], id={"type": "string"}, inputs=TENSORS))
NO_SUCH_MODEL: dict[int | str, dict[str, Any]] = {
    404: {"model": Refusal, "description": "Another model's name, or a version that does not serve"}
}

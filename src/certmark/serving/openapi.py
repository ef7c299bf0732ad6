"""What the OpenAPI document says of the bodies that the routes read for themselves."""

from typing import Any

from pydantic import BaseModel

from certmark.serving.inference import OUTPUTS


class Refusal(BaseModel):
    error: str


def _object(required: dict[str, Any], **optional: Any) -> dict[str, Any]:
    return {"type": "object", "required": list(required), "properties": required | optional}


def _list(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items}


_TEXT, _FREE = {"type": "string"}, {"type": "object"}
_FILE = {"type": "string", "format": "binary"}
_TENSOR = _object(
    {"name": _TEXT, "datatype": _TEXT, "shape": _list({"type": "integer"})},
    data=_list({}),
    parameters=_FREE,
)
_REQUEST = _object(
    {"inputs": _list(_TENSOR)},
    id=_TEXT,
    outputs=_list(_object({"name": {"enum": list(OUTPUTS)}}, parameters=_FREE)),
    parameters=_FREE,
)
_REPLY = _object(
    {"model_name": _TEXT, "outputs": _list(_TENSOR)},
    model_version=_TEXT,
    id=_TEXT,
    parameters=_FREE,
)


def _content(schemas: dict[str, Any]) -> dict[str, Any]:
    return {"content": {kind: {"schema": schema} for kind, schema in schemas.items()}}


INFER = {
    "requestBody": _content({"application/json": _REQUEST, "application/octet-stream": _FILE}),
    "responses": {"200": _content({"application/json": _REPLY, "application/octet-stream": _FILE})},
}
UPLOAD = {
    "requestBody": _content({"multipart/form-data": _object({"file": _FILE}), "image/*": _FILE})
}
REFUSALS: dict[int | str, dict[str, Any]] = {
    status: {"model": Refusal, "description": meaning}
    for status, meaning in {
        400: "The request or its image cannot be used",
        401: "The token is missing or wrong",
        403: "There is no token, and the call came through another host or site",
        404: "No such model or version",
        408: "The body came too slowly",
        413: "The body or the batch is too large",
        429: "The queue is full",
        503: "Shutting down, out of budget, too long in the queue, or the model failed",
    }.items()
}

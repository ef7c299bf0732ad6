"""The Open Inference Protocol's messages, with Triton's binary tensors, for client and server.

A message is a JSON object. If tensors travel as bytes, they follow it in the order that it lists
them, and a header gives the object's length.
"""

import base64
import json
import math
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError

JSON_LENGTH = "inference-header-content-length"
DATATYPES = {
    "BOOL": np.dtype("?"),
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BYTES": np.dtype(object),
}
_NAMES = {dtype: name for name, dtype in DATATYPES.items()}
_LENGTH_BYTES = 4
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32

Tensors = Mapping[str, NDArray[Any]]
Shaped = TypeVar("Shaped", bound=BaseModel)


class Malformed(Exception):
    """A message that breaks its protocol. The text says how."""


class Blank(Malformed):
    """NaN, null or nothing where values belong, which is how some servers refuse an image."""


@dataclass(frozen=True)
class Message:
    body: bytes
    headers: Mapping[str, str]
    """Looked up by lower-case names."""

    @staticmethod
    def of_json(content: object) -> "Message":
        text = json.dumps(content, separators=(",", ":"))
        return Message(text.encode(), {"content-type": "application/json"})


class Strict(BaseModel):
    """Part of a message. Fields that are not declared are ignored."""

    model_config = ConfigDict(strict=True)


class _Parameters(Strict):
    binary_data_size: Annotated[int, Field(ge=0)] | None = None


class _Tensor(Strict):
    name: str
    datatype: str
    shape: Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(max_length=8)]
    parameters: _Parameters | None = None
    data: Any = None


class TooLarge(Malformed):
    """A body that is over its limit."""


class CappedBody:
    """Collects a body as it arrives. Raises `TooLarge` as soon as it is, packed or unpacked."""

    def __init__(self, most_bytes: int) -> None:
        self._most, self._body = most_bytes, bytearray()

    def add(self, piece: bytes) -> None:
        self._body += piece
        self.check(len(self._body))

    def message(self, headers: Mapping[str, str]) -> Message:
        message = unpacked(Message(bytes(self._body), headers), self._most)
        self.check(len(message.body))
        return message

    def check(self, size: int) -> None:
        if size > self._most:
            raise TooLarge(f"it is over the limit of {self._most / 2**20:.3g} MiB")


def unpacked(message: Message, most_bytes: int) -> Message:
    """Without any compression. Unpacking stops one byte past the limit."""
    if not message.body or message.headers.get("content-encoding", "identity") == "identity":
        return message
    try:
        body = zlib.decompressobj(_GZIP_OR_ZLIB).decompress(message.body, most_bytes + 1)
    except zlib.error:
        raise Malformed("it is compressed, but not by gzip or deflate") from None
    return Message(body, message.headers)


def parse_json(text: bytes) -> Any:
    if not text.strip():
        raise Blank("it is empty")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise Malformed("it is not JSON") from None


def as_shaped(shape: type[Shaped], content: object) -> Shaped:
    try:
        return shape.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise Malformed("a JSON object was expected") from None
        raise Malformed(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def is_blank(value: object) -> bool:
    return value in (None, "", "NaN", [], {})


def from_json(data: object) -> NDArray[Any]:
    """Nested lists of whole numbers, of any numbers, or of text, which becomes UTF-8 bytes."""
    try:
        array = np.array(data, object)
        kinds = set(map(type, array.ravel()))
        if kinds == {str}:
            return np.array([each.encode() for each in array.ravel()], object).reshape(array.shape)
        if kinds and (kinds <= {bool, int} or kinds <= {int, float}):
            return array.astype(np.float64 if float in kinds else np.int64)
        if not kinds or any(map(is_blank, array.ravel())):
            raise Blank("its values are null or empty")
    except (ValueError, OverflowError, RuntimeError):
        pass
    raise Malformed("its values are not a full array of numbers or of text")


def to_json(array: NDArray[Any], wrap: Callable[[str], object] = str) -> Any:
    """Nested lists. Bytes are written in base64, and that text is given to `wrap`."""
    if array.dtype == object:
        array = np.frompyfunc(lambda value: wrap(_to_text(value)), 1, 1)(array)
    return array.tolist()


def encode(
    fields: Mapping[str, object],
    key: Literal["inputs", "outputs"],
    tensors: Tensors,
    binary: Collection[str],
) -> Message:
    """A message with these fields, and the tensors under `key`. Those in `binary` go as bytes."""
    listed, tails = [], []
    for name, array in tensors.items():
        entry: dict[str, object] = {"name": name, "shape": array.shape}
        entry["datatype"] = _NAMES[array.dtype]
        if name in binary:
            tails.append(_to_bytes(array))
            entry["parameters"] = {"binary_data_size": len(tails[-1])}
        else:
            entry["data"] = to_json(array.ravel())
        listed.append(entry)
    plain = Message.of_json({**fields, key: listed})
    if not tails:
        return plain
    headers = {"content-type": "application/octet-stream", JSON_LENGTH: str(len(plain.body))}
    return Message(b"".join([plain.body, *tails]), headers)


def decode(message: Message, key: Literal["inputs", "outputs"]) -> tuple[dict[str, Any], Tensors]:
    """The JSON object, and the tensors that it lists under `key`."""
    body = message.body
    length = message.headers.get(JSON_LENGTH, str(len(body)))
    if not (length.isdecimal() and len(length) < 20 and int(length) <= len(body)):
        raise Malformed("its Inference-Header-Content-Length is not within its body")
    fields, tail = parse_json(body[: int(length)]), memoryview(body)[int(length) :]
    if not isinstance(fields, dict) or not isinstance(fields.get(key), list):
        raise Malformed(f"it has no list of {key}")
    tensors = {}
    for entry in fields[key]:
        tensor = as_shaped(_Tensor, entry)
        if tensor.datatype not in DATATYPES or tensor.name in tensors:
            raise Malformed(f"the tensor {tensor.name!r} is repeated, or of an unknown datatype")
        dtype = DATATYPES[tensor.datatype]
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        if size is None:
            values = _cast(from_json(tensor.data), dtype)
        elif size > len(tail):
            raise Malformed(f"the bytes of the tensor {tensor.name!r} are cut short")
        else:
            values, tail = _from_bytes(tail[:size], dtype), tail[size:]
        if values.size != math.prod(tensor.shape) or values.size == 0:
            kind = Malformed if values.size else Blank
            raise kind(f"{tensor.name!r} has {values.size} values for shape {tensor.shape}")
        tensors[tensor.name] = values.reshape(tensor.shape)
    if len(tail):
        raise Malformed(f"{len(tail)} of its bytes belong to no tensor")
    return fields, tensors


def _to_text(value: str | bytes) -> str:
    return value if isinstance(value, str) else base64.b64encode(value).decode()


def _to_bytes(array: NDArray[Any]) -> bytes:
    if array.dtype != object:
        return array.tobytes()
    values = (each.encode() if isinstance(each, str) else each for each in array.flat)
    return b"".join(len(each).to_bytes(_LENGTH_BYTES, "little") + each for each in values)


def _from_bytes(content: memoryview, dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind != "O":
        if len(content) % dtype.itemsize:
            raise Malformed("a tensor's bytes end within a value")
        return np.frombuffer(content, dtype)
    values, at = [], 0
    while at < len(content):
        start = at + _LENGTH_BYTES
        at = start + int.from_bytes(content[at:start], "little")
        if at > len(content):
            raise Malformed("a tensor's bytes end within a value")
        values.append(bytes(content[start:at]))
    return np.array(values, object)


def _cast(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if (values.dtype.kind == "O") == (dtype.kind == "O"):
        with np.errstate(all="ignore"):
            cast = values.astype(dtype)
        if dtype.kind in "fO" or (cast == values).all():
            return cast
    raise Malformed(f"a tensor's values are not all {_NAMES[dtype]}")

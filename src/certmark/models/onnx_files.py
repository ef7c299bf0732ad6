"""From an ONNX file, and the weights beside it, to one graph that holds all that runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import onnx
from onnx import version_converter
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from certmark.errors import InputError

_OLDEST_OPSET_THAT_RUNS = 7
_LARGEST_GRAPH = 2**31 - 2**24  # protobuf's limit

Part = TypeVar("Part")


@dataclass(frozen=True)
class GraphFile:
    graph: bytes
    """The file's own bytes, unless weights were taken in, it was upgraded, or outputs were cut."""
    files: tuple[Path, ...]


def read_graph(path: Path, output: str | None) -> GraphFile:
    _require_small(path, path.stat().st_size)
    content = path.read_bytes()
    model = onnx.load_model_from_string(content)
    outside = [*external_tensors(model)]
    files = dict.fromkeys(_weights_file(path, tensor) for tensor in outside)
    _require_small(path, len(content) + sum(file.stat().st_size for file in files))
    for tensor in outside:
        load_external_data_for_tensor(tensor, str(path.parent))
        tensor.ClearField("external_data")
        tensor.data_location = onnx.TensorProto.DEFAULT
    if output is not None:
        _keep_output(model, output, path)
    old = opset_of(model) < _OLDEST_OPSET_THAT_RUNS
    if old:
        model = version_converter.convert_version(model, _OLDEST_OPSET_THAT_RUNS)
    changed = outside or old or output is not None
    return GraphFile(model.SerializeToString() if changed else content, (path, *files))


def opset_of(model: onnx.ModelProto) -> int:
    versions = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    return next(versions, _OLDEST_OPSET_THAT_RUNS)


def parts_of(part: Any, kind: type[Part]) -> Iterator[Part]:
    """At any depth: onnx's own searches leave out sparse tensors, functions and others."""
    if isinstance(part, kind):
        yield part
    for field, value in () if isinstance(part, onnx.TensorProto) else part.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from parts_of(child, kind)


def external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    return filter(uses_external_data, parts_of(model, onnx.TensorProto))


def _weights_file(path: Path, tensor: onnx.TensorProto) -> Path:
    location: str = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
    file = path.parent / location
    if not file.resolve().is_relative_to(path.parent.resolve()):
        raise InputError(
            f"{path} keeps weights in {location!r}, which leads outside its folder; "
            "copy the model and its weights into one folder"
        )
    if not file.is_file():
        raise InputError(f"{path} keeps its weights in {file}, which is missing")
    return file


def _require_small(path: Path, size: int) -> None:
    if size > _LARGEST_GRAPH:
        raise InputError(f"{path} takes {size / 2**30:.1f} GiB; an ONNX model must be under 2 GiB")


def _keep_output(model: onnx.ModelProto, name: str, path: Path) -> None:
    outputs = model.graph.output
    names = [each.name for each in outputs]
    if name not in names:
        raise InputError(f"{path} has no output {name!r}; it has {', '.join(names)}")
    for place in reversed(range(len(names))):
        if names[place] != name:
            del outputs[place]

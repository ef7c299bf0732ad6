"""A model's weights as plain arrays, from a module, a graph or a file, and back again."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from certmark.errors import InputError, reading
from certmark.lazy import is_tensor, torch
from certmark.models.classifier import Classifier
from certmark.models.onnx_files import parts_of, read_graph

WeightTensors = Mapping[str, NDArray[Any]]

_FLOATS = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE
_TAKE_WEIGHTS = "Conv", "ConvTranspose", "Gemm", "MatMul"
_PASS_ON = "Transpose", "Identity", "Cast"


def shows_weights(model: Classifier) -> bool:
    runtime = model.runtime
    return (runtime.module, runtime.graph, runtime.obstacle) != (None, None, None)


def all_tensors(model: Classifier) -> WeightTensors:
    """Whatever might be a layer's weights, in any precision."""
    if (module := model.runtime.module) is not None:
        from certmark.models.fingerprints import tensors_of

        return _arrays(tensors_of(module))
    graph = model.runtime.graph
    return tensors_in_file(model.files[0]) if graph is None else _in_graph(graph)


def tensors_in_file(path: Path) -> WeightTensors:
    """With no need for the code that they belong to."""
    if path.suffix.lower() == ".onnx":
        with reading(path, "an ONNX model"):
            return _in_graph(read_graph(path, None).graph)
    from certmark.models.state_dicts import Weights

    entries = Weights.read(path).entries.items()
    return _arrays({f"{at}.{name}": each for at, held in entries for name, each in held.items()})


def _in_graph(graph: bytes) -> WeightTensors:
    found = {}
    for place, each in enumerate(parts_of(onnx.load_model_from_string(graph), TensorProto)):
        if len(each.dims) > 1 and each.data_type != TensorProto.STRING:
            with suppress(ValueError, TypeError, KeyError):  # junk must not prevent a verdict
                found[str(place)] = numpy_helper.to_array(each)
    return found


def _arrays(tensors: Mapping[str, object]) -> WeightTensors:
    found = {}
    for name, each in tensors.items():
        if is_tensor(each) and each.ndim > 1 and not (each.is_complex() or each.is_meta):
            values = each.dequantize() if each.is_quantized else each.detach().to_dense()
            found[name] = (values.float() if values.is_floating_point() else values).cpu().numpy()
    return found


def learnt_tensors(model: Classifier) -> WeightTensors:
    """The floating-point weights of its layers, from the input onwards."""
    if (module := model.runtime.module) is not None:
        return _arrays({n: e for n, e in module.named_parameters() if e.is_floating_point()})
    if model.runtime.graph is None:
        raise InputError("this model can only be queried, so its weights cannot be changed")
    graph = onnx.load_model_from_string(model.runtime.graph)
    return {name: numpy_helper.to_array(each) for name, each in _learnt(graph)}


def with_tensors(model: Classifier, changed: WeightTensors) -> Classifier:
    """A copy with other values for some `learnt_tensors`, and no other difference."""
    if model.runtime.module is None:
        from certmark.models.runtimes.onnx_runtime import OnnxRuntime

        return replace(model, runtime=OnnxRuntime(graph_with(model.runtime.graph or b"", changed)))
    from certmark.models.runtimes.pytorch import copy_of

    module = copy_of(model.module)
    with torch.no_grad():
        for name, values in changed.items():
            module.get_parameter(name).copy_(torch.from_numpy(values))
    return model.with_module(module)


def as_coarse_as(before: NDArray[Any], after: NDArray[np.float32]) -> NDArray[np.float32]:
    """Half-precision values stay so in a wider type too, or the changed ones would stand out."""
    for kind in TensorProto.BFLOAT16, TensorProto.FLOAT16:
        narrow = onnx.helper.tensor_dtype_to_np_dtype(kind)
        with np.errstate(over="ignore"):
            if np.array_equal(before.astype(narrow).astype(before.dtype), before):
                return after.astype(narrow).astype(np.float32)
    return after


def graph_with(graph: bytes, changed: WeightTensors) -> bytes:
    model = onnx.load_model_from_string(graph)
    for name, tensor in _learnt(model):
        if name in changed:
            kind = tensor.data_type
            values = changed[name].astype(onnx.helper.tensor_dtype_to_np_dtype(kind))
            if tensor.HasField("raw_data"):
                tensor.raw_data = numpy_helper.from_array(values).raw_data
            else:  # as it was stored, or the changed layers would stand out
                field = onnx.helper.tensor_dtype_to_field(kind)
                made = onnx.helper.make_tensor(name, kind, tensor.dims, values)
                getattr(tensor, field)[:] = getattr(made, field)
    return bytes(model.SerializeToString())


def _learnt(model: onnx.ModelProto) -> Iterator[tuple[str, TensorProto]]:
    return ((name, tensor) for _, name, tensor in weighted_nodes(model))


def weighted_nodes(model: onnx.ModelProto) -> Iterator[tuple[onnx.NodeProto, str, TensorProto]]:
    """Each layer with its weights and their name, from the input onwards."""
    held, seen = {each.name: each for each in model.graph.initializer}, set()
    for node in model.graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            held[node.output[0]] = node.attribute[0].t
        elif node.op_type in _PASS_ON and node.input[0] in held:
            held[node.output[0]] = held[node.input[0]]
        for name in node.input[:2] if node.op_type in _TAKE_WEIGHTS else ():
            if name in held and held[name].data_type in _FLOATS and id(held[name]) not in seen:
                seen.add(id(held[name]))
                yield node, name, held[name]

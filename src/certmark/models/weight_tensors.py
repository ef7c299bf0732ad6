"""A model's weights as plain arrays, from a module, a graph or a file, and back again."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import numpy_helper

from certmark.errors import InputError
from certmark.models.classifier import Classifier
from certmark.models.fingerprints import tensors_of
from certmark.models.onnx_files import parts_of, read_graph
from certmark.models.runtimes.onnx_runtime import OnnxRuntime
from certmark.models.state_dicts import Weights

WeightTensors = Mapping[str, NDArray[Any]]

_FLOATS = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE
_TAKE_WEIGHTS = "Conv", "ConvTranspose", "Gemm", "MatMul"
_PASS_ON = "Transpose", "Identity", "Cast"


def all_tensors(model: Classifier) -> WeightTensors | None:
    """Whatever might be a layer's weights, in any precision. None if they cannot be seen."""
    runtime = model.runtime
    if runtime.module is not None:
        return _arrays(tensors_of(runtime.module))
    if runtime.graph is None:
        return None
    held = parts_of(onnx.load_model_from_string(runtime.graph), onnx.TensorProto)
    wide = (each for each in held if len(each.dims) > 1 and each.data_type != each.STRING)
    return {str(place): numpy_helper.to_array(each) for place, each in enumerate(wide)}


def tensors_in_file(path: Path) -> WeightTensors:
    """Of a state dict or a checkpoint, with no need for the code that it belongs to."""
    entries = Weights.read(path).entries.items()
    return _arrays({f"{at}.{name}": each for at, held in entries for name, each in held.items()})


def _arrays(tensors: Mapping[str, object]) -> WeightTensors:
    found = {}
    for name, each in tensors.items():
        if isinstance(each, torch.Tensor) and each.ndim > 1 and not each.is_complex():
            values = each.dequantize() if each.is_quantized else each.detach().to_dense()
            found[name] = (values.float() if values.is_floating_point() else values).cpu().numpy()
    return found


def learnt_tensors(model: Classifier) -> WeightTensors:
    """The floating-point weights of its layers, from the input onwards."""
    if (module := model.runtime.module) is not None:
        return _arrays({n: each for n, each in module.named_parameters() if each.is_floating_point()})
    return {name: numpy_helper.to_array(each) for name, each in _learnt(_whole_graph(model))}


def with_tensors(model: Classifier, changed: WeightTensors) -> Classifier:
    """A copy with other values for some `learnt_tensors`, and no other difference."""
    if model.runtime.module is not None:
        module = copy.deepcopy(model.module)
        with torch.no_grad():
            for name, values in changed.items():
                module.get_parameter(name).copy_(torch.from_numpy(values))
        return model.with_module(module)
    graph = _whole_graph(model)
    for name, tensor in _learnt(graph):
        if name in changed:
            kind = tensor.data_type
            values = changed[name].astype(onnx.helper.tensor_dtype_to_np_dtype(kind))
            if tensor.HasField("raw_data"):
                tensor.raw_data = numpy_helper.from_array(values).raw_data
            else:  # as it was stored, or the marked layers would stand out
                field = onnx.helper.tensor_dtype_to_field(kind)
                made = onnx.helper.make_tensor(name, kind, tensor.dims, values)
                getattr(tensor, field)[:] = getattr(made, field)
    return replace(model, runtime=OnnxRuntime(graph.SerializeToString()))


def _whole_graph(model: Classifier) -> onnx.ModelProto:
    """From the file, since the graph that runs may have had outputs cut."""
    if not model.files or model.files[0].suffix.lower() != ".onnx":
        raise InputError("mark needs the weights: give a PyTorch model or an ONNX file")
    return onnx.load_model_from_string(read_graph(model.files[0], None).graph)


def _learnt(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    held = {each.name: each for each in model.graph.initializer}
    seen = set()
    for node in model.graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            held[node.output[0]] = node.attribute[0].t
        elif node.op_type in _PASS_ON and node.input[0] in held:
            held[node.output[0]] = held[node.input[0]]
        for name in node.input[:2] if node.op_type in _TAKE_WEIGHTS else ():
            if name in held and held[name].data_type in _FLOATS and id(held[name]) not in seen:
                seen.add(id(held[name]))
                yield name, held[name]

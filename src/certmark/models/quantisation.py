"""Static int8 quantisation: scales are fixed, so no answer depends on the rest of its batch."""

import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper, version_converter

from certmark.data.images import Batch
from certmark.errors import InputError, RunError, one_line
from certmark.models.classifier import Classifier
from certmark.models.conversion import quietly
from certmark.models.onnx_files import opset_of
from certmark.models.runtimes.onnx_runtime import OnnxRuntime
from certmark.models.runtimes.processor import int8_can_overflow

LEAST_AGREEMENT = 0.8
"""With the float model. Below it, quantisation has broken the model rather than blurred it."""

_FIRST_OPSET_WITH_CHANNEL_SCALES = 13
_WITH_WEIGHTS = ["Conv", "Gemm", "MatMul"]
_IMAGES_PER_RANGE = 4


def quantised(model: Classifier, sample: Batch, *, portable: bool = False) -> bytes:
    """The graph of `model` in int8, calibrated on `sample`.

    A `portable` one has 7-bit weights and integers throughout, which suits any runtime on any
    processor. Otherwise only the products are in integers, which loses less: see `int8_model`.
    """
    runtime = OnnxRuntime(model.runtime.graph or b"")
    batches = np.array_split(model.spec.prepare(sample), len(sample) // _IMAGES_PER_RANGE)
    feeds = (feed for each in batches for feed in runtime.feeds(each))
    if runtime.precision != "float32":  # ONNX Runtime would leave them as they are
        raise InputError(f"its weights are in {runtime.precision}; give the float32 model")
    try:
        with quietly():
            reader = SimpleNamespace(get_next=lambda: next(feeds, None))
            return _quantised(_modernised(runtime.graph), reader, portable)
    except Exception as error:
        raise RunError(f"the model cannot be quantised: {one_line(error)}") from error


def int8_model(model: Classifier, graph: bytes) -> Classifier:
    """`model`, run as a graph from `quantised`. If this processor needs it, weights lose a bit."""
    return replace(
        model, runtime=OnnxRuntime(_in_seven_bits(graph) if int8_can_overflow() else graph)
    )


def _modernised(graph: bytes) -> onnx.ModelProto:
    model = onnx.load_model_from_string(graph)
    if opset_of(model) < _FIRST_OPSET_WITH_CHANNEL_SCALES:
        with suppress(RuntimeError):  # then each layer has one scale
            model = version_converter.convert_version(model, _FIRST_OPSET_WITH_CHANNEL_SCALES)
    # Old exporters list the weights as inputs, and then BatchNorm is not folded into them.
    weights = {each.name for each in model.graph.initializer}
    for each in [each for each in model.graph.input if each.name in weights]:
        model.graph.input.remove(each)
    model.ir_version = max(model.ir_version, onnx.IR_VERSION_2020_5_8)  # that of opset 13
    return model


def _quantised(model: onnx.ModelProto, reader: object, portable: bool) -> bytes:
    from onnxruntime import quantization  # slow to import

    with tempfile.TemporaryDirectory() as folder:
        # Given a graph rather than a file, ONNX Runtime moves its weights to a file that it never
        # writes, "foo.bin".
        given, prepared, done = (Path(folder, f"{step}.onnx") for step in range(3))
        onnx.save(model, given)
        quantization.quant_pre_process(given, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            done,
            reader,
            activation_type=quantization.QuantType.QUInt8,
            per_channel=opset_of(model) >= _FIRST_OPSET_WITH_CHANNEL_SCALES,
            **({"reduce_range": True} if portable else _products_only(onnx.load(prepared))),
        )
        return done.read_bytes()


def _products_only(model: onnx.ModelProto) -> dict[str, Any]:
    """The last layer stays in float. A range is the mean of several, so outliers cost little."""
    layers = [node.name for node in model.graph.node if node.op_type in _WITH_WEIGHTS]
    return {
        "op_types_to_quantize": _WITH_WEIGHTS,
        "nodes_to_exclude": [name for name in layers[1:][-1:] if name],
        "extra_options": {
            "OpTypesToExcludeOutputQuantization": _WITH_WEIGHTS,
            "CalibMovingAverage": True,
            "MatMulConstBOnly": True,
            "QuantizeBias": False,
        },
    }


def _in_seven_bits(graph: bytes) -> bytes:
    model = onnx.load_model_from_string(graph)
    tensors = {each.name: each for each in model.graph.initializer}
    weights = {name for name, each in tensors.items() if each.data_type == onnx.TensorProto.INT8}
    factors: dict[str, float] = {}
    for node in model.graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in weights:
            factors |= {node.input[0]: 0.5, node.input[1]: 2}
    for name, factor in factors.items():
        values = numpy_helper.to_array(tensors[name])
        scaled = np.rint(values * factor) if factor < 1 else values * factor  # at most 64
        tensors[name].CopyFrom(numpy_helper.from_array(np.array(scaled, values.dtype), name))
    return bytes(model.SerializeToString())

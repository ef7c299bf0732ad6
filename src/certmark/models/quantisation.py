"""Static int8 quantisation of an ONNX graph."""

import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import version_converter
from onnxruntime import quantization

from certmark.errors import InputError
from certmark.models.onnx_files import opset_of

_FIRST_OPSET_WITH_CHANNEL_SCALES = 13


def quantise(graph: bytes, feeds: Iterable[dict[str, NDArray[Any]]]) -> onnx.ModelProto:
    """Scales are fixed from `feeds`, so that no answer depends on the rest of its batch."""
    model, remaining = onnx.load_model_from_string(graph), iter(feeds)
    if any(each.data_type == onnx.TensorProto.FLOAT16 for each in model.graph.initializer):
        # ONNX Runtime would leave them as they are.
        raise InputError("its weights are in float16; give the float32 model")
    if opset_of(model) < _FIRST_OPSET_WITH_CHANNEL_SCALES:
        with suppress(RuntimeError):  # then each layer has one scale
            model = version_converter.convert_version(model, _FIRST_OPSET_WITH_CHANNEL_SCALES)
    # Old exporters list the weights as inputs, and then BatchNorm is not folded into them.
    weights = {each.name for each in model.graph.initializer}
    for each in [each for each in model.graph.input if each.name in weights]:
        model.graph.input.remove(each)
    model.ir_version = max(model.ir_version, onnx.IR_VERSION_2020_5_8)  # that of opset 13
    with tempfile.TemporaryDirectory() as folder:
        # Given a graph rather than a file, ONNX Runtime moves its weights to a file that it never
        # writes, "foo.bin".
        given, prepared, quantised = (Path(folder, f"{step}.onnx") for step in range(3))
        onnx.save(model, given)
        quantization.quant_pre_process(given, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            quantised,
            SimpleNamespace(get_next=lambda: next(remaining, None)),
            activation_type=quantization.QuantType.QUInt8,
            per_channel=opset_of(model) >= _FIRST_OPSET_WITH_CHANNEL_SCALES,
            reduce_range=True,  # without it, 8-bit products overflow on AVX2
        )
        return onnx.load(quantised)

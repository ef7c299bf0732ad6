"""Static int8 quantisation of an ONNX graph."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx
from numpy.typing import NDArray
from onnxruntime import quantization

from certmark.models.onnx_files import opset_of

_FIRST_OPSET_WITH_CHANNEL_SCALES = 13


def quantise(graph: bytes, feeds: Iterable[dict[str, NDArray[Any]]]) -> onnx.ModelProto:
    """Scales are fixed from `feeds`, so that no answer depends on the rest of its batch."""
    model, remaining = onnx.load_model_from_string(graph), iter(feeds)
    with tempfile.TemporaryDirectory() as folder:
        prepared, quantised = Path(folder, "prepared.onnx"), Path(folder, "quantised.onnx")
        quantization.quant_pre_process(model, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            quantised,
            SimpleNamespace(get_next=lambda: next(remaining, None)),
            activation_type=quantization.QuantType.QUInt8,
            per_channel=opset_of(model) >= _FIRST_OPSET_WITH_CHANNEL_SCALES,
            reduce_range=True,  # without it, 8-bit products overflow on AVX2
        )
        return onnx.load(quantised)

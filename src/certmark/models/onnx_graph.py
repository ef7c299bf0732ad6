"""The adapter for an ONNX graph, run by ONNX Runtime on the CPU."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx.external_data_helper import load_external_data_for_model

from certmark.data.images import Batch, Shape
from certmark.errors import InputError, reading
from certmark.models.spec import Layout

_INPUT_TYPES = {
    "tensor(float)": "float32",
    "tensor(double)": "float64",
    "tensor(float16)": "float16",
}
_QUANTISED = ("Quantize", "QLinear", "Integer")


class OnnxBackend:
    """By default each call uses one thread, and `workers` calls run side by side. On small images
    that is faster than spreading one call over the cores."""

    runtime = f"ONNX Runtime {onnxruntime.__version__} on cpu"

    def __init__(self, graph: bytes, threads_per_call: int = 1) -> None:
        self.graph = graph
        self.sha256 = hashlib.sha256(graph).hexdigest()
        self.workers = max(1, torch.get_num_threads() // threads_per_call)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads_per_call
        options.log_severity_level = 4  # its errors reach us as exceptions
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        if len(inputs) != 1 or len(outputs) != 1:
            raise InputError(
                f"the ONNX graph has {len(inputs)} inputs and {len(outputs)} outputs, not one each"
            )
        if inputs[0].type not in _INPUT_TYPES:
            raise InputError(f"the ONNX graph takes {inputs[0].type}, not floating-point images")
        self._input, self._dtype = inputs[0].name, _INPUT_TYPES[inputs[0].type]
        sides = [side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape]
        self._fixed_batch, *self._sides = sides or [None] * 4

    @staticmethod
    def read(path: Path) -> "OnnxBackend":
        with reading(path, "an ONNX model"):
            graph = path.read_bytes()
            model = onnx.load_model_from_string(graph)
            size = model.ByteSize()
            load_external_data_for_model(model, str(path.parent))
            # With external weights taken in, the hash covers them. Otherwise it is the file's.
            return OnnxBackend(graph if model.ByteSize() == size else model.SerializeToString())

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._session.get_modelmeta().custom_metadata_map)

    @cached_property
    def operators(self) -> set[str]:
        model = onnx.load_model_from_string(self.graph)
        bodies = [model.graph.node, *(function.node for function in model.functions)]
        return {operator for nodes in bodies for operator in _operators(nodes)}

    @property
    def precision(self) -> str:
        quantised = any(word in name for name in self.operators for word in _QUANTISED)
        return "int8" if quantised else self._dtype

    def declared(self, layout: Layout | None) -> tuple[Shape | None, Layout | None]:
        """The input's shape and layout, as far as the graph shows them."""
        if len(self._sides) != 3:
            return None, layout
        first, middle, last = self._sides
        layout = layout or ("nhwc" if last in (1, 3) and first not in (1, 3) else "nchw")
        if first is None or middle is None or last is None:
            return None, layout
        return ((last, first, middle) if layout == "nhwc" else (first, middle, last)), layout

    def feeds(self, batch: Batch) -> list[dict[str, NDArray[Any]]]:
        """The calls that cover `batch`. If the graph's batch size is fixed, the last is padded."""
        inputs = np.ascontiguousarray(batch, self._dtype)
        if len(self._sides) == 1:
            inputs = inputs.reshape(len(inputs), -1)
        elif len(self._sides) == 2:  # grey images, without a channel axis
            inputs = inputs.squeeze(1 if inputs.shape[1] == 1 else 3)
        if self._fixed_batch is None:
            return [{self._input: inputs}]
        size = self._fixed_batch
        starts = range(0, len(inputs), size)
        return [{self._input: inputs.take(range(at, at + size), 0, mode="wrap")} for at in starts]

    def run(self, batch: Batch) -> NDArray[Any]:
        outputs = [np.asarray(self._session.run(None, feed)[0]) for feed in self.feeds(batch)]
        if self._fixed_batch is None:
            return outputs[0]
        return np.concatenate([each.reshape(self._fixed_batch, -1) for each in outputs])[
            : len(batch)
        ]


def _operators(nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
    for node in nodes:
        yield node.op_type
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from _operators(graph.node)

"""The runtime for an ONNX graph: ONNX Runtime, on the CPU."""

import copy
import hashlib
import math
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors

from certmark.data.images import Batch, Shape, shape_text
from certmark.errors import InputError
from certmark.lazy import threads
from certmark.models.onnx_files import external_tensors, parts_of
from certmark.models.onnx_outputs import answer_output, class_names_of
from certmark.models.runtimes import Runtime
from certmark.models.spec import Layout, Spec

_INPUT_TYPES = {
    "tensor(float)": "float32",
    "tensor(double)": "float64",
    "tensor(float16)": "float16",
    "tensor(uint8)": "uint8",
    "tensor(int8)": "int8",
}
_CHANNELS = 1, 3
_SHAPE_ERRORS = runtime_errors.Fail, runtime_errors.InvalidArgument, runtime_errors.RuntimeException
_QUANTISED = "Quantize", "QLinear", "Integer", "NBits", "Bnb4"
_NARROW_TYPES = {onnx.TensorProto.BFLOAT16: "bfloat16", onnx.TensorProto.FLOAT16: "float16"}

onnxruntime.disable_telemetry_events()  # in case it was loaded before certmark could say so


class OnnxRuntime(Runtime):
    """Each call uses one thread, and `workers` calls run side by side. That is faster than
    spreading one call over the cores."""

    graph: bytes
    name = f"ONNX Runtime {onnxruntime.__version__} on cpu"
    _batch: int | None = None

    def __init__(self, graph: bytes) -> None:
        self.graph, self._sha256 = graph, hashlib.sha256(graph).hexdigest()
        self.workers = threads()
        model = onnx.load_model_from_string(graph)
        if any(external_tensors(model)):  # ONNX Runtime would look in the working folder
            raise InputError("the ONNX graph refers to weights that are not in it")
        self._operators = {node.op_type for node in parts_of(model, onnx.NodeProto)}
        self._types = _types_in(model)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # its errors reach us as exceptions
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        inputs = self._session.get_inputs()  # without the weights that old exporters list
        if len(inputs) != 1:
            names = ", ".join(each.name for each in inputs)
            raise InputError(
                f"the ONNX graph takes {len(inputs)} inputs ({names}), not only images"
            )
        if inputs[0].type not in _INPUT_TYPES:
            raise InputError(f"the ONNX graph takes {inputs[0].type}, not float or 8-bit images")
        self._input, self._dtype = inputs[0].name, np.dtype(_INPUT_TYPES[inputs[0].type])
        self._output = answer_output(model.graph, self._session.get_outputs())
        self._class_names = class_names_of(model.graph, self._output)
        sides = [side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape]
        self._spare_axes = _spare_axes(sides)
        sides = [side for axis, side in enumerate(sides) if axis not in self._spare_axes]
        self._batched = not _is_one_image(sides)
        self._fixed_batch, *self._sides = (sides or [None] * 4) if self._batched else [1, *sides]

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._session.get_modelmeta().custom_metadata_map)

    @property
    def sha256(self) -> str:
        return self._sha256

    @property
    def precision(self) -> str:
        if any(word in name for name in self._operators for word in _QUANTISED):
            return "int8"
        return self.narrow_floats or (self._dtype.name if self._dtype.kind == "f" else "float32")

    @property
    def narrow_floats(self) -> str | None:
        return next((name for kind, name in _NARROW_TYPES.items() if kind in self._types), None)

    @property
    def mixes_images(self) -> bool:
        return any(each.startswith("DynamicQuantize") for each in self._operators)

    def in_batches(self, size: int) -> "OnnxRuntime":
        twin = copy.copy(self)
        twin._batch = self._fixed_batch if (self._fixed_batch or 0) > 1 else size
        return twin

    def batch_size(self, dimension: int) -> int:
        return self._batch or super().batch_size(dimension)

    def _input_shape(self, layout: Layout | None) -> Shape | None:
        """If the graph fixes it."""
        match self._sides:
            case [int(height), int(width)]:  # grey images, without a channel axis
                return 1, height, width
            case [int(first), int(middle), int(last)]:
                return (last, first, middle) if layout == "nhwc" else (first, middle, last)
        return None

    def completed(self, spec: Spec) -> Spec:
        """`spec`, with the layout that the graph shows, and what its type of input needs."""
        if len(self._sides) == 3 and spec.layout is None:
            last = self._sides[2] in _CHANNELS and self._sides[0] not in _CHANNELS
            spec = spec.updated({"layout": "nhwc" if last else "nchw"})
        declared, given = self._input_shape(spec.layout), spec.input_shape
        if declared and given and given != declared:
            raise InputError(
                f"--input-shape is {shape_text(given)}, but the model takes {shape_text(declared)}"
            )
        if given and len(self._sides) == 1 and self._sides[0] not in (None, math.prod(given)):
            raise InputError(
                f"--input-shape is {shape_text(given)}, but the model takes {self._sides[0]} values"
            )
        names = spec.class_names or self._class_names
        spec = spec.updated({"input_shape": declared, "class_names": names})
        if self._dtype.kind == "f":
            return spec
        lowest = np.iinfo(self._dtype).min
        needed = {
            "clip": (0, 1),
            "pixel_scale": 255,
            "mean": (-lowest,) if lowest else None,
            "std": None,
        }
        for name, value in needed.items():
            if getattr(spec, name) not in (None, value):
                raise InputError(
                    f"the ONNX graph takes whole {self._dtype} pixels; "
                    f"leave out --{name.replace('_', '-')}"
                )
        return spec.updated(needed)

    def feeds(self, batch: Batch) -> list[dict[str, NDArray[Any]]]:
        """The calls that cover `batch`. If the graph's batch size is fixed, the last is padded."""
        return self._feeds(batch, self._fixed_batch)

    def run(self, batch: Batch) -> NDArray[Any]:
        size = self._fixed_batch
        if size is not None or len(batch) == 1:
            return self._run(batch, size)
        with suppress(*_SHAPE_ERRORS):
            if (outputs := self._run(batch, None)).shape[:1] == (len(batch),):
                return outputs
        # An export may declare any batch size, and still reshape as for its one example.
        outputs = self._run(batch, 1)
        self._fixed_batch = 1
        return outputs

    def _feeds(self, batch: Batch, size: int | None) -> list[dict[str, NDArray[Any]]]:
        inputs = np.ascontiguousarray(
            batch if self._dtype.kind == "f" else np.rint(batch), self._dtype
        )
        if len(self._sides) == 1:
            inputs = inputs.reshape(len(inputs), -1)
        elif len(self._sides) == 2:
            inputs = inputs.squeeze(1 if inputs.shape[1] == 1 else 3)
        inputs = np.expand_dims(inputs, self._spare_axes)
        if size is None:
            return [{self._input: inputs}]
        if not self._batched:
            return [{self._input: image} for image in inputs]
        starts = range(0, len(inputs), size)
        return [{self._input: inputs.take(range(at, at + size), 0, mode="wrap")} for at in starts]

    def _call(self, inputs: NDArray[Any]) -> Any:
        return self._session.run([self._output], {self._input: inputs})[0]

    def _run(self, batch: Batch, size: int | None) -> NDArray[Any]:
        outputs = [_as_array(self._call(feed[self._input])) for feed in self._feeds(batch, size)]
        if size is None:
            return outputs[0]
        # The batch axis may have been squeezed away.
        tables = [each if each.shape[:1] == (size,) else each.reshape(size, -1) for each in outputs]
        return np.concatenate(tables)[: len(batch)]


def _is_one_image(sides: list[int | None]) -> bool:
    """Whether the input has no batch axis. Three grey images at a time are taken for one colour."""
    return len(sides) == 1 or (
        len(sides) == 3 and (sides[0] == 3 or (sides[2] in _CHANNELS and sides[0] not in (None, 1)))
    )


def _spare_axes(sides: list[int | None]) -> tuple[int, ...]:
    """Those of length 1 beside a flat image's, as in N×784×1: no picture is one pixel wide."""
    spare = tuple(axis for axis, side in enumerate(sides) if axis and side == 1)
    long = [side for side in sides[1:] if side != 1]
    return spare if len(long) == 1 and long[0] not in (None, *_CHANNELS) else ()


def _as_array(output: Any) -> NDArray[Any]:
    if not (isinstance(output, list) and output and isinstance(output[0], dict)):
        return np.asarray(output)
    if sorted(output[0]) == list(range(len(output[0]))):  # scikit-learn's, by class number
        return np.array([[row[label] for label in sorted(row)] for row in output])
    return np.array([{str(label): row[label] for label in row} for row in output], object)


def _types_in(model: onnx.ModelProto) -> set[int]:
    """Those of its weights, and those that it casts to."""
    casts = (node for node in parts_of(model, onnx.NodeProto) if node.op_type == "Cast")
    targets = {each.i for node in casts for each in node.attribute if each.name == "to"}
    return targets | {tensor.data_type for tensor in parts_of(model, onnx.TensorProto)}

"""A second runtime for an ONNX graph: OpenVINO, on the CPU, always at one size of batch."""

import importlib
import sys
import threading
from functools import cache
from types import ModuleType
from typing import Any

from numpy.typing import NDArray

from certmark.errors import InputError
from certmark.models.runtimes.onnx_runtime import OnnxRuntime

_CONVERTER = "openvino.tools.ovc"


@cache
def _openvino() -> ModuleType:
    """Imported without its model converter, which starts telemetry as soon as it is loaded."""
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        package = importlib.import_module("openvino")
    finally:
        del sys.modules[_CONVERTER]

    def on_demand(name: str) -> Any:  # the user's own program may still want the converter
        if name != "convert_model":
            raise AttributeError(f"module 'openvino' has no attribute {name!r}")
        return importlib.import_module(_CONVERTER).convert_model

    vars(package).setdefault("__getattr__", on_demand)
    return package


@cache
def _core() -> Any:
    return _openvino().Core()


class OpenVinoRuntime(OnnxRuntime):
    """It takes from ONNX Runtime what the graph's input and output are, and pads every batch."""

    def __init__(self, plain: OnnxRuntime, batch: int, precision: str) -> None:
        if plain.precision not in ("float32", "int8") or plain.narrow_floats:
            raise InputError(f"OpenVINO would not run a {plain.precision} graph as it is")
        able = _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        if precision == "bfloat16" and "BF16" not in able:
            raise InputError("this processor has no instructions for bfloat16")
        vars(self).update(vars(plain))
        self.name = f"OpenVINO {_openvino().__version__.partition('-')[0]} on cpu"
        self.constant_batch = self._batch = self._fixed_batch = self._fixed_batch or batch
        self._precision, self._lock = precision, threading.Lock()
        self._compiled: dict[tuple[int, ...], Any] = {}

    @property
    def precision(self) -> str:
        return self._precision

    def compiled(self, shape: tuple[int, ...]) -> Any:
        with self._lock:
            if shape not in self._compiled:
                model = _core().read_model(self.graph)
                model.reshape(list(shape))
                settings = {
                    # Left alone, it takes bfloat16 where it can, also between an int8 graph's
                    # layers, and quantises some activations by the range of each batch.
                    "INFERENCE_PRECISION_HINT": "bf16" if self.precision == "bfloat16" else "f32",
                    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
                    "NUM_STREAMS": str(self.workers),
                    "INFERENCE_NUM_THREADS": self.workers,
                    "ENABLE_CPU_PINNING": False,  # two jobs would be pinned to the same cores
                }
                if self.precision == "int8" and "MatMul" not in self._operators:
                    # Rounding then joins each convolution, which saved 5% on ResNet-20.
                    settings["SNIPPETS_MODE"] = "DISABLE"
                try:
                    self._compiled[shape] = _core().compile_model(model, "CPU", settings)
                except RuntimeError:  # that setting is not a public one
                    settings.pop("SNIPPETS_MODE", None)
                    self._compiled[shape] = _core().compile_model(model, "CPU", settings)
            return self._compiled[shape]

    def _call(self, inputs: NDArray[Any]) -> Any:
        request = self.compiled(inputs.shape).create_infer_request()
        request.set_input_tensor(_openvino().Tensor(inputs, shared_memory=True))
        request.start_async()  # on whichever stream is free
        request.wait()
        return request.get_tensor(self._output).data.copy()

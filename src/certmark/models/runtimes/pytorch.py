"""The runtime for a PyTorch module."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from certmark.data.images import Batch
from certmark.devices import full_precision
from certmark.errors import CertmarkError, InputError
from certmark.models.answers import Reading
from certmark.models.fingerprints import module_sha256, tensors_of
from certmark.models.outputs import as_values, by_name
from certmark.models.runtimes import Runtime

_PRECISIONS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_WITH_WEIGHTS = re.compile(r"Convolution|Addmm|Linear|Mm|Mv")  # autograd's names for layers


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which every part is back in the mode that it had."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training


@dataclass
class _Copying(TorchFunctionMode):
    """Meets every tensor that `deepcopy` does, however deep in lists, dicts or other objects."""

    to: torch.device | torch.dtype | None

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            func, args = torch.Tensor.clone, (args[0].detach(),)  # as a pruned layer's weight
        result = func(*args, **kwargs or {})
        if self.to is None or func not in (torch.Tensor.__deepcopy__, torch.Tensor.clone):
            return result
        if isinstance(self.to, torch.dtype) and not result.is_floating_point():
            return result
        return result.detach().to(self.to).requires_grad_(result.requires_grad)


def copy_of(module: nn.Module, to: torch.device | torch.dtype | None = None) -> nn.Module:
    """In evaluation mode, and on a device or in a type if one is given.

    `deepcopy` alone refuses computed tensors, and `Module.to` leaves unregistered ones behind.
    """
    with _Copying(to):
        twin = copy.deepcopy(module)
    if to is not None:
        twin.to(to)  # for modules that copy themselves, as scripted ones do
    twin.eval()  # a module's own `train` may return nothing
    return twin


def _joined(parts: list[tuple[Any, int]]) -> Any:
    """Outputs, each with its number of images, as if one call had given them."""
    if all(
        isinstance(each, torch.Tensor) and each.ndim > 1 and len(each) == n for each, n in parts
    ):
        return torch.cat([each for each, _ in parts])
    named, tables = [(by_name(each, n), n) for each, n in parts], {}
    for name, first in named[0][0].items():
        try:
            tables[name] = np.concatenate([as_values(each[name], n) for each, n in named])
        except CertmarkError:  # a loss or a feature map, which the decoder passes over or refuses
            tables[name] = first
    return tables


@dataclass(frozen=True)
class TorchRuntime(Runtime):
    module: nn.Module = field()
    origin: str = ""
    """A hash of the source file or the configuration that built the module, if one did."""
    save_folder: Callable[[nn.Module, Path], None] | None = None

    @cached_property
    def device(self) -> torch.device:
        return next(chain(self.module.parameters(), self.module.buffers()), torch.empty(0)).device

    @cached_property
    def dtype(self) -> torch.dtype:
        """Of its input."""
        floats = (each.dtype for each in self.module.parameters() if each.is_floating_point())
        return next(floats, torch.float32)

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"PyTorch {torch.__version__} on {self.device.type}"

    @cached_property
    def precision(self) -> str:
        tensors = tensors_of(self.module).values()
        if any(each.is_quantized for each in tensors):
            return "int8"
        weights = (each.dtype for each in self.module.parameters() if each.is_floating_point())
        return str(min(weights, key=lambda each: each.itemsize, default=self.dtype))[
            len("torch.") :
        ]

    @cached_property
    def sha256(self) -> str | None:
        return module_sha256(self.module, self.origin)

    @property
    def mixes_images(self) -> bool:
        return any("quantized.dynamic" in type(part).__module__ for part in self.module.modules())

    @property
    def short_of_memory(self) -> bool:
        return "_room" in vars(self)

    def on(self, device: torch.device) -> Self:
        """The user's module is never moved: a copy is. It is hashed afresh."""
        now = replace(self).device  # the user may have moved it since the last job
        device = now if self.precision == "int8" else device  # its kernels are the CPU's
        moved = self.module if device == now else copy_of(self.module, device)
        runtime = replace(self, module=moved)
        vars(runtime)["device"] = device  # a module without tensors does not show it
        return runtime

    def with_module(self, module: nn.Module) -> Self:
        return replace(self, module=module)

    def in_precision(self, precision: str) -> Self:
        if precision not in _PRECISIONS:
            raise InputError(f"--precision is one of {', '.join(_PRECISIONS)}, not {precision!r}")
        return replace(self, module=copy_of(self.module, _PRECISIONS[precision]))

    def layers_behind(self, batch: Batch) -> dict[str, frozenset[object]] | None:
        inputs = torch.tensor(batch, device=self.device, dtype=self.dtype, requires_grad=True)
        with torch.enable_grad(), evaluating(self.module):
            outputs = by_name(self.module(inputs.clone()), len(batch))
        layers = {}
        for name, output in outputs.items():
            waiting, seen = [getattr(output, "grad_fn", None)], set[Any]()
            while waiting:
                if (step := waiting.pop()) is not None and step not in seen:
                    seen.add(step)
                    waiting += [earlier for earlier, _ in step.next_functions]
            layers[name] = frozenset(step for step in seen if _WITH_WEIGHTS.match(step.name()))
            if not seen and torch.as_tensor(output).is_floating_point():
                return None  # it was detached, and could come from anywhere
        return layers

    def forward(self, inputs: torch.Tensor) -> Any:
        """When the device's memory runs out, this and later batches are taken in halves."""
        with torch.no_grad(), evaluating(self.module), full_precision(self.device):
            while size := min(len(inputs), vars(self).get("_room", len(inputs))):
                with suppress(torch.OutOfMemoryError):
                    # Copies, because a failed attempt may have normalised its input in place.
                    parts = [
                        (self.module(each.to(self.device, self.dtype, copy=True)), len(each))
                        for each in inputs.split(size)
                    ]
                    return parts[0][0] if len(parts) == 1 else _joined(parts)
                if size == 1:
                    break
                vars(self)["_room"] = size // 2
        raise MemoryError("out of device memory, even one image at a time")

    def run(self, batch: Batch) -> Any:
        return self.forward(torch.tensor(batch).contiguous())

    def batch_size(self, dimension: int) -> int:
        return int(vars(self).get("_room") or super().batch_size(dimension))


class ScoresOnly(nn.Module):
    def __init__(self, module: nn.Module, reading: Reading) -> None:
        super().__init__()
        self.module, self._reading = module, reading

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self._reading.scores(self.module(images), images.shape[0])

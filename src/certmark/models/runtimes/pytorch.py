"""The runtime for a PyTorch module."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from certmark.data.images import Batch
from certmark.devices import full_precision
from certmark.errors import InputError
from certmark.models.answers import Reading
from certmark.models.fingerprints import module_sha256, tensors_of
from certmark.models.meter import Meter
from certmark.models.outputs import by_name
from certmark.models.runtimes import Keep, Refused, Runtime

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


def copy_of(module: nn.Module) -> nn.Module:
    """In evaluation mode. A pruned layer holds a computed weight, which `deepcopy` refuses."""
    held = (value for part in module.modules() for value in vars(part).values())
    computed = (each for each in held if isinstance(each, torch.Tensor) and not each.is_leaf)
    twin = copy.deepcopy(module, {id(each): each.detach().clone() for each in computed})
    twin.eval()  # a module's own `train` may return nothing
    return twin


def _converted(module: nn.Module, to: torch.device | torch.dtype) -> nn.Module:
    """A copy. `Module.to` leaves behind the tensors that are plain attributes."""
    twin = copy_of(module)
    twin.to(to)
    for part in twin.modules():
        for name, value in vars(part).items():
            if isinstance(value, torch.Tensor) and (
                isinstance(to, torch.device) or value.is_floating_point()
            ):
                vars(part)[name] = value.to(to)
    return twin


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

    def on(self, device: torch.device) -> Self:
        """The user's module is never moved: a copy is. It is hashed afresh."""
        moved = self.module if device == self.device else _converted(self.module, device)
        runtime = replace(self, module=moved)
        vars(runtime)["device"] = device  # a module without tensors does not show it
        return runtime

    def with_module(self, module: nn.Module) -> Self:
        return replace(self, module=module)

    def in_precision(self, precision: str) -> Self:
        if precision not in _PRECISIONS:
            raise InputError(f"--precision is one of {', '.join(_PRECISIONS)}, not {precision!r}")
        return replace(self, module=_converted(self.module, _PRECISIONS[precision]))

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
        with torch.no_grad(), evaluating(self.module), full_precision(self.device):
            return self.module(inputs.to(self.dtype))

    def run(self, batch: Batch) -> Any:
        try:
            return self.forward(torch.tensor(batch, device=self.device).contiguous())
        except torch.OutOfMemoryError as error:
            raise MemoryError("out of device memory, even one image at a time") from error

    def ask(self, batch: Batch, meter: Meter, keep: Keep, refused: Refused | None = None) -> None:
        """When memory runs out, this and later batches are halved."""
        while True:
            try:
                return super().ask(batch, meter, keep, refused)
            except MemoryError:
                if (size := min(len(batch), self.batch_size(batch[0].size))) == 1:
                    raise
                vars(self)["_room"] = size // 2

    def batch_size(self, dimension: int) -> int:
        return int(vars(self).get("_room") or super().batch_size(dimension))


class ScoresOnly(nn.Module):
    def __init__(self, module: nn.Module, reading: Reading) -> None:
        super().__init__()
        self.module, self._reading = module, reading

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self._reading.scores(self.module(images), images.shape[0])

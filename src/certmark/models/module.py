"""The adapter for a PyTorch module."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from certmark.data.images import Batch
from certmark.devices import full_precision
from certmark.models.backend import to_numpy
from certmark.randomness import digest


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


def tensors_sha256(tensors: Mapping[str, torch.Tensor]) -> str:
    """The same on every device."""
    parts: list[bytes] = []
    for name, tensor in sorted(tensors.items()):
        content = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        parts.append(digest(name, str(tensor.dtype), str(tuple(tensor.shape)), content.tobytes()))
    return digest(*parts).hex()


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        value = [*value.items()]
    if isinstance(value, tuple | list):
        return len(value) > 0 and all(map(_is_plain, value))
    return isinstance(value, int | float | str)


@dataclass(frozen=True)
class ModuleBackend:
    module: nn.Module
    device: torch.device
    origin: str = ""
    """A hash of the source file that built the module, if one did."""
    workers: int = 1  # PyTorch has its own threads

    @staticmethod
    def of(module: nn.Module, origin: str = "") -> "ModuleBackend":
        first = next(chain(module.parameters(), module.buffers()), torch.empty(0))
        return ModuleBackend(module, first.device, origin)

    def on(self, device: torch.device) -> "ModuleBackend":
        """The user's module is never moved: a copy is."""
        if device == self.device:
            return self
        return replace(self, module=copy.deepcopy(self.module).to(device), device=device)

    @cached_property
    def dtype(self) -> torch.dtype:
        floats = (each.dtype for each in self.module.parameters() if each.is_floating_point())
        return next(floats, torch.float32)

    @property
    def runtime(self) -> str:
        return f"PyTorch {torch.__version__} on {self.device.type}"

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @cached_property
    def sha256(self) -> str | None:
        """Covers the tensors, the plain attributes and the source of the classes."""
        tensors = dict(chain(self.module.named_parameters(), self.module.named_buffers()))
        settings = []
        for path, part in self.module.named_modules():
            for name, value in vars(part).items():
                if isinstance(value, torch.Tensor):
                    tensors[f"{path}.{name}"] = value
                elif isinstance(value, np.ndarray):
                    settings.append(f"{path}.{name}={value.tolist()!r}")
                elif _is_plain(value) and name != "training":
                    settings.append(f"{path}.{name}={value!r}")
        if not tensors and not self.origin:
            return None  # a wrapper around something that we cannot see
        sources = set()
        for kind in {type(part) for part in self.module.modules()}:
            if not kind.__module__.startswith(("torch.", "certmark.")):
                with suppress(OSError, TypeError):  # a class typed at a prompt has no source
                    sources.add(inspect.getsource(kind))
        described = repr(self.module), *settings, *sorted(sources)
        return digest(self.origin, tensors_sha256(tensors), *described).hex()

    def forward(self, inputs: torch.Tensor) -> Any:
        with torch.no_grad(), evaluating(self.module), full_precision(self.device):
            return self.module(inputs.to(self.dtype))

    def run(self, batch: Batch) -> NDArray[Any]:
        try:
            return to_numpy(self.forward(torch.tensor(batch, device=self.device).contiguous()))
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
        halves = [(len(half), self.run(half)) for half in np.array_split(batch, 2)]
        # A model may squeeze away a batch of one.
        return np.concatenate([out if out.shape[:1] == (n,) else out[None] for n, out in halves])

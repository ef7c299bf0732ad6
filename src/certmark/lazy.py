"""PyTorch, imported on first use. That takes longer than a whole small job on ONNX or a URL."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeGuard

if TYPE_CHECKING:
    import torch
    from torch import distributed as dist
else:

    class _Lazy:
        def __init__(self, module: str) -> None:
            self._module = module

        def __getattr__(self, name: str) -> Any:
            return getattr(import_module(self._module), name)

    torch, dist = _Lazy("torch"), _Lazy("torch.distributed")

__all__ = ["dist", "is_module", "is_tensor", "threads", "torch", "torch_in_use"]


def torch_in_use() -> bool:
    """If not, nothing can be one of its objects."""
    return "torch" in sys.modules


def is_tensor(value: object) -> "TypeGuard[torch.Tensor]":
    return torch_in_use() and isinstance(value, torch.Tensor)


def is_module(value: object) -> "TypeGuard[torch.nn.Module]":
    return torch_in_use() and isinstance(value, torch.nn.Module)


def threads() -> int:
    """As many as PyTorch uses, or else as the user allows."""
    if torch_in_use():
        return torch.get_num_threads()
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    given = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(given), cores) or cores if given.isdecimal() else cores

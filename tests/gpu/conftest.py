"""These tests run on CUDA. Without a GPU they run on a stand-in that keeps CUDA's placement rules.

The stand-in shows misplaced tensors. It shows nothing of a GPU's kernels, rounding or memory.
"""

from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "module_load"}


def placed(tensor):
    return getattr(tensor.untyped_storage(), "on_cuda", False)


def place(result, on_cuda=True):
    for each in tree_leaves(result):
        if isinstance(each, Tensor):
            each.untyped_storage().on_cuda = on_cuda
    return result


def moved(tensor, on_cuda):
    return tensor if placed(tensor) == on_cuda else place(tensor.clone(), on_cuda)


class Placement(TorchFunctionMode):
    """Everything is computed on the CPU, and each storage remembers where it is meant to be."""

    def __torch_function__(self, func, _, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        given = args[:1] if name == "__deepcopy__" else (args, kwargs)  # not all that was copied
        tensors = [each for each in tree_leaves(given) if isinstance(each, Tensor)]
        on_cuda = any(map(placed, tensors))
        if on_cuda and name == "__get__" and func.__self__ is Tensor.device:
            return CUDA
        if name == "_parse_to":
            return func(*args, **kwargs)
        if name == "cpu":
            return moved(args[0], False)
        if name == "to":
            other = next((each for each in tensors[1:]), None)
            copy = kwargs.pop("copy", False)
            device, dtype, _, layout = torch._C._nn._parse_to(*args[1:], **kwargs)
            on_cuda = placed(other) if other is not None else on_cuda
            on_cuda = device.type == "cuda" if device and other is None else on_cuda
            options = {"copy": copy, "memory_format": layout or torch.preserve_format}
            return place(moved(args[0], on_cuda).to(dtype or args[0].dtype, **options), on_cuda)
        if kwargs.get("device") is not None:
            if on_cuda := torch.device(kwargs["device"]).type == "cuda":
                kwargs["device"] = "cpu"
        elif on_cuda:
            self.check(name, tensors)
        if (generator := kwargs.get("generator")) is not None:
            assert getattr(generator, "on_cuda", False) == on_cuda, "a generator of another device"
        result = func(*args, **kwargs)
        return place(result) if on_cuda and name not in MAY_MIX else result

    @staticmethod
    def check(name, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        left = [each for each in tensors if each.ndim and each.numel() and not placed(each)]
        indices = all(each.dtype in (torch.int64, torch.bool) for each in left)
        indexing = name in ("__getitem__", "__setitem__") and placed(tensors[0]) and indices
        if left and not indexing and name not in MAY_MIX:
            raise RuntimeError(f"{name} expected all tensors to be on the same device")


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.on_cuda = torch.device(device).type == "cuda"
        return generator

    def __init__(self, device="cpu"):
        pass


@pytest.fixture
def cuda(monkeypatch):
    if torch.cuda.is_available():
        yield torch.device("cuda", torch.cuda.current_device())
        return
    torch.optim.SGD([torch.zeros(1)])  # it imports modules that must see the true PyTorch
    properties = SimpleNamespace(major=7, total_memory=2**33)
    for name, value in {
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_properties": lambda _: properties,
        "default_generators": (torch.Generator(),),
        "get_rng_state": lambda _: None,
        "set_rng_state": lambda *_: None,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch, "Generator", Generator)
    with Placement():
        yield CUDA

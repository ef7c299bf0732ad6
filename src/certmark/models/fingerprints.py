"""Hashes that tell PyTorch modules apart. Keys and ledgers are filed under them, so they stay."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from types import BuiltinFunctionType, FunctionType

import numpy as np
import torch
from torch import nn

from certmark.randomness import digest


def tensors_sha256(tensors: Mapping[str, torch.Tensor]) -> str:
    """The same on every device."""
    parts: list[bytes] = []
    for name, tensor in sorted(tensors.items()):
        values = tensor.dequantize() if tensor.is_quantized else tensor.detach()
        content = values.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        parts.append(digest(name, str(tensor.dtype), str(tuple(tensor.shape)), content.tobytes()))
    return digest(*parts).hex()


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Also those in plain attributes and lists, and those that quantised layers keep packed."""
    tensors: dict[str, torch.Tensor] = dict(
        chain(module.named_parameters(), module.named_buffers())
    )
    known = set(map(id, tensors.values()))
    for name, value in module.state_dict(keep_vars=True).items():
        tensors |= {at: each for at, each in _nested(name, value) if id(each) not in known}
    for name, value in _attributes(module):
        tensors |= _nested(name, value)
    return tensors


def module_sha256(module: nn.Module, origin: str) -> str | None:
    """Covers the tensors, the plain attributes, and the source of the classes and functions."""
    tensors, settings = tensors_of(module), []
    if not tensors and not origin:
        return None  # a wrapper around something that we cannot see
    for name, value in _attributes(module):
        if isinstance(value, np.ndarray):
            settings.append(f"{name}={value.tolist()!r}")
        elif _is_plain(value) and not name.endswith(".training"):
            settings.append(f"{name}={value!r}")
        elif isinstance(value, BuiltinFunctionType | FunctionType):
            settings.append(f"{name}={value.__qualname__}")
    sources = set()
    for code in foreign_code(module):
        with suppress(OSError, TypeError):  # code typed at a prompt has no source
            sources.add(inspect.getsource(code))
    return digest(origin, tensors_sha256(tensors), repr(module), *settings, *sorted(sources)).hex()


def foreign_code(module: nn.Module) -> set[type | FunctionType]:
    """The classes, functions and hooks in it that are neither PyTorch's nor certmark's."""
    held: list[object] = [value for _, value in _attributes(module) if callable(value)]
    for part in module.modules():
        held += [type(part), *part._forward_hooks.values(), *part._forward_pre_hooks.values()]
    code = {each if isinstance(each, type | FunctionType) else type(each) for each in held}
    return {each for each in code if not each.__module__.startswith(("torch.", "certmark."))}


def _attributes(module: nn.Module) -> Iterator[tuple[str, object]]:
    for path, part in module.named_modules():
        for name, value in vars(part).items():
            if name not in ("_parameters", "_buffers"):
                yield f"{path}.{name}", value


def _nested(name: str, value: object) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, dict | list | tuple):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _nested(f"{name}.{key}", each)


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        value = [*value.items()]
    if isinstance(value, tuple | list):
        return len(value) > 0 and all(map(_is_plain, value))
    return isinstance(value, int | float | str)

"""Choosing where and how PyTorch computes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from certmark.errors import InputError
from certmark.lazy import torch
from certmark.process_group import current_group

_FLAGS = threading.RLock()  # PyTorch's precision flags are shared by all threads


def choose_device(name: str) -> torch.device:
    """`auto` is CUDA where there is one, else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (number and not number.isdecimal()):
        raise InputError(f"--device is auto, cpu, cuda or cuda:N, not {name!r}")
    if int(number or 0) >= torch.cuda.device_count():
        raise InputError(f"--device {name}: PyTorch sees {torch.cuda.device_count()} CUDA devices")
    own = torch.cuda.current_device()
    if number and int(number) != own and current_group().size > 1:
        raise InputError(
            f"under torchrun each rank has its own GPU; give --device cuda, not {name}"
        )
    return torch.device("cuda", int(number or own))


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Makes float32 mean float32. By default, CUDA convolutions round their inputs to 10 bits.

    PyTorch has old flags and new ones for this. Where they disagree, reading the old ones raises
    an error, as `cudnn.flags()` in a forward pass would. So both are set.
    """
    if device.type != "cuda":
        yield
        return
    backends: Any = torch.backends
    cudnn = backends.cudnn
    flags = cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul

    def set_flags(tf32: bool, matmul: str, precisions: list[str]) -> None:
        cudnn.allow_tf32 = tf32
        torch.set_float32_matmul_precision(matmul)
        for each, precision in zip(flags, precisions, strict=True):
            each.fp32_precision = precision

    with _FLAGS:
        tf32, matmul, precisions = True, "highest", [each.fp32_precision for each in flags]
        with suppress(RuntimeError):  # the user set only the new ones
            tf32 = cudnn.allow_tf32
        with suppress(RuntimeError):
            matmul = torch.get_float32_matmul_precision()
        set_flags(False, "highest", ["ieee"] * len(flags))
        try:
            yield
        finally:
            set_flags(tf32, matmul, precisions)


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).major >= 8
    return bool(torch.cpu._is_avx512_bf16_supported())  # as every processor with AMX has


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """PyTorch's own generators, the CPU's and the `device`'s, follow `seed` inside, and are the
    user's again afterwards."""
    cuda = [device.index] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(cuda, device_type="cuda"):
        for each in torch.default_generator, *(torch.cuda.default_generators[at] for at in cuda):
            each.manual_seed(seed)
        yield


def fastest_format(
    run: Callable[[torch.Tensor], object], images: torch.Tensor
) -> torch.memory_format:
    """Channels-last, unless the model's code cannot take it, as when it calls `view`."""
    try:
        with torch.no_grad():
            run(images.to(memory_format=torch.channels_last, copy=True))
    except (RuntimeError, AssertionError):
        return torch.contiguous_format
    return torch.channels_last

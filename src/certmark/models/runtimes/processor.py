"""What this processor can do. Kernels, and so the last bits of every score, depend on it."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from certmark.lazy import torch

_NAMES = {
    "amx_int8": "AMX",
    "avx512_bf16": "AVX-512 with VNNI and BF16",
    "avx512_vnni": "AVX-512 with VNNI",
    "avx512_f": "AVX-512",
    "avx_vnni": "AVX2 with VNNI",
    "avx2": "AVX2",
}


@cache
def instruction_set() -> str:
    with suppress(OSError, StopIteration):  # Linux tells it sooner than PyTorch loads
        flags = Path("/proc/cpuinfo").read_text().replace("avx512f", "avx512_f").split()
        return next(name for flag, name in _NAMES.items() if flag in flags)
    has = torch.cpu.get_capabilities()
    return next((name for flag, name in _NAMES.items() if has.get(flag)), str(has["architecture"]))


def int8_can_overflow() -> bool:
    """Without VNNI, x86 sums pairs of 8-bit products in 16 bits, so weights may only use 7."""
    return instruction_set() in ("AVX-512", "AVX2", "x86_64")

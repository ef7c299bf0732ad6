"""Levine and Feizi's splitting noise: each pixel shows only which of a few intervals it lies in."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from certmark.errors import InputError
from certmark.lazy import torch
from certmark.noise.grid import grid_levels

_OFF_GRID = (
    "splitting noise is exact only on 8-bit images, and these have values between the levels; "
    "round them to multiples of 1/255, or use uniform noise"
)


@dataclass(frozen=True)
class Splitting:
    """As strong as uniform noise of standard deviation `sigma`, but with only `passes` outcomes."""

    sigma: float
    table = None
    useful_range = None

    def __post_init__(self) -> None:
        if self.passes < 2:
            raise InputError(f"the noise {self} is too small to hide one level of 255")

    def __str__(self) -> str:
        return f"splitting:{self.sigma!r}"

    @property
    def passes(self) -> int:
        return math.floor(510 * math.sqrt(3) * self.sigma)

    def split(self, levels: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        """8-bit images as seen in the passes of these `numbers`: each interval's middle.

        A pixel's intervals are `passes` levels wide, and move up by one level with each pass.
        """
        shape = levels.shape[-3:]
        offsets = _offsets(math.prod(shape), self.passes, levels.device).view(shape)
        levels = levels.int()
        lowest = levels - (levels - offsets - numbers.int().view(-1, 1, 1, 1)) % self.passes
        middle = (lowest.clamp_min(0) + (lowest + self.passes - 1).clamp_max(255)) // 2
        return middle / torch.tensor(255.0, dtype=torch.float32, device=levels.device)

    def perturb(self, images: torch.Tensor) -> torch.Tensor:
        numbers = torch.randint(self.passes, (len(images),), device=images.device)
        return self.split(torch.round(images.clamp(0, 1) * 255), numbers)


@lru_cache(maxsize=8)
def _offsets(dimension: int, passes: int, device: torch.device) -> torch.Tensor:
    """Part of the classifier, and no secret. Saved models are trained on these, so they stay."""
    stream = hashlib.shake_256(b"certmark splitting offsets").digest(4 * dimension)
    return torch.tensor((np.frombuffer(stream, "<u4") % passes).astype(np.int32), device=device)


@dataclass(frozen=True)
class SplitSampler:
    noise: Splitting
    pixels = "8-bit, at the input shape, after any resizing; so are all images within the radius"

    def check(self, blocks: Iterable[NDArray[np.float32]]) -> None:
        if any(grid_levels(block) is None for block in blocks):
            raise InputError(_OFF_GRID)

    def fill(
        self,
        out: NDArray[np.float32],
        image: NDArray[np.uint8] | NDArray[np.float32],
        seed: int,
        first: int = 0,
    ) -> None:
        """Write the passes from number `first` on into the rows. Nothing is random."""
        if image.dtype != np.uint8:
            raise InputError(_OFF_GRID)
        out[:] = self.noise.split(torch.tensor(image), torch.arange(first, first + len(out)))

    def one_each(self, images: NDArray[np.float32], seed: int) -> NDArray[np.float32]:
        """Each image, rounded to 8 bits, in one pass picked at random."""
        numbers = np.random.default_rng(seed).integers(self.noise.passes, size=len(images))
        levels = torch.from_numpy(np.rint(images * 255))
        return self.noise.split(levels, torch.from_numpy(numbers)).numpy()

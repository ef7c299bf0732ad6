"""The grid sampler's exact noise, drawn where the model is."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from certmark.lazy import torch
from certmark.noise.grid import _COARSE_BITS, _FINE_BITS, GridSampler

# PyTorch compares signed integers. Flipping the top bit keeps 64 random bits in their order.
_TOP_BIT = np.uint64(2**63)


class DeviceNoise:
    def __init__(self, sampler: GridSampler, device: torch.device) -> None:
        self._sampler, self._device, self._generator = sampler, device, torch.Generator(device)
        self._thresholds = self._sent((sampler.thresholds ^ _TOP_BIT).view(np.int64))
        # By a plain 255, CUDA would multiply by 1/255, and differ from the host in the last bit.
        self._white = self._sent(np.array(255, np.float32))

    def draw(
        self, image: NDArray[np.uint8] | NDArray[np.float32], seed: int, draws: int
    ) -> torch.Tensor:
        """Noisy copies of `image`: uint8 levels, or floats off the grid."""
        bits = torch.empty((draws, *image.shape), dtype=torch.int64, device=self._device)
        bits.random_(-(2**63), None, generator=self._generator.manual_seed(seed % 2**64))
        if image.dtype == np.uint8:
            levels = torch.bucketize(bits, self._thresholds, right=True, out_int32=True)
            levels += self._sent(image).int() - self._sampler.reach
        else:
            levels = self._off_grid(bits, image.astype(np.float64) * 255)
        if self._sampler.limits is not None:
            levels.clamp_(*self._sampler.limits)
        return levels / self._white

    def _off_grid(self, bits: torch.Tensor, image: NDArray[np.float64]) -> torch.Tensor:
        """The first 16 bits settle nearly every pixel. The rest need the distribution function,
        which only the host has."""
        starts, rooms = self._cells
        coarse = (bits >> (64 - _COARSE_BITS)) + 2 ** (_COARSE_BITS - 1)
        fine = np.floor(np.ldexp(image + 0.5, _FINE_BITS)).astype(np.int32)
        sums = starts.take(coarse) + self._sent(fine)
        places = ((sums & (2**_FINE_BITS - 1)) > rooms.take(coarse)).flatten().nonzero()[:, 0]
        uniform = bits.take(places).cpu().numpy().view(np.uint64) ^ _TOP_BIT
        whole, fraction = np.divmod(image.take(places.cpu().numpy() % image.size), 1)
        offsets = self._sampler.offsets(uniform)
        carries = uniform * 2.0**-64 >= self._sampler.noise.cdf((offsets + 0.5 - fraction) / 255)
        settled = (whole + offsets + carries).astype(np.int32)
        return (sums >> _FINE_BITS).put_(places, self._sent(settled))

    @cached_property
    def _cells(self) -> list[torch.Tensor]:
        return [self._sent(each) for each in self._sampler._cells]

    def _sent(self, array: NDArray[np.generic]) -> torch.Tensor:
        return torch.tensor(array, device=self._device)

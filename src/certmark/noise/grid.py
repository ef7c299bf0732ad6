"""Drawing round(255·(x + noise))/255 with a known, tiny error.

Floating-point noise leaves traces of the clean image in the low bits of the sum, and a classifier
can read them. Here the classifier sees only a function of the rounded sum, which is an integer.
"""

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from certmark.noise.additive import Additive

PIXEL_ERROR = 2.0**-22
"""How much further apart two pixels can be, once each is read as the 8-bit value it stands for."""

_NEGLIGIBLE = 2.0**-60
_LARGEST_REACH = 32_000  # levels; with a pixel added, it still fits 16 bits
_ERROR_PER_LEVEL = 2.0**-46  # each threshold is a float64 probability, good to a few last bits
_UNDECIDED = np.iinfo(np.int16).max
_COARSE_BITS = 16
_FINE_BITS = 12  # of a level; with 32,000 levels it still fits 32 bits


def grid_levels(images: NDArray[np.float32]) -> NDArray[np.uint8] | None:
    """The 8-bit values that `images` stand for, or None if they are not 8-bit images."""
    scaled = images.astype(np.float64) * 255
    levels = np.rint(scaled)
    return levels.astype(np.uint8) if np.all(np.abs(scaled - levels) <= 255 * 2.0**-23) else None


class GridSampler:
    """Inverts the noise's distribution function at 64 random bits per pixel."""

    def __init__(self, noise: Additive) -> None:
        self.noise = noise
        distance = 255 * noise.sigma * float(noise.density.distance_for(np.array(_NEGLIGIBLE)))
        self.reach = min(math.ceil(distance), _LARGEST_REACH)
        self.limits = (256 - self.reach, self.reach - 1) if distance > self.reach else None
        """With tails too long to tabulate, the *sum* is clipped here, which gives nothing away."""
        below = noise.cdf((np.arange(-self.reach, 0) + 0.5) / 255)
        # Rounding could reorder two equal thresholds. None may be 0, whose mirror image overflows.
        lower = np.maximum.accumulate(np.ldexp(below, 64).astype(np.uint64).clip(1, 2**63))
        # Mirrored, since the upper half computed directly would lose its precision near 1.
        self.thresholds = np.concatenate([lower, np.uint64(0) - lower[::-1]])

        # Nearly always the first 16 bits settle the value, by one look-up in a small table.
        shift = np.uint64(64 - _COARSE_BITS)
        starts = np.arange(2**_COARSE_BITS, dtype=np.uint64) << shift
        first, last = self.offsets(starts), self.offsets(starts | np.uint64(2 ** int(shift) - 1))
        self._table = np.where(first == last, first, _UNDECIDED).astype(np.int16)

    @property
    def pixels(self) -> str:
        reach = (
            "unclipped" if self.limits is None else "within {}/255 to {}/255".format(*self.limits)
        )
        return (
            f"0 to 1 at the input shape, after any resizing; noisy ones on the 1/255 grid, {reach}"
        )

    def check(self, blocks: Iterable[NDArray[np.float32]]) -> None:
        """Any image will do, on the grid or off it."""

    def error(self, dimension: int) -> float:
        """A bound on the total variation between one drawn image and the ideal."""
        return dimension * (len(self.thresholds) + 2) * _ERROR_PER_LEVEL

    def offsets(self, bits: NDArray[np.uint64]) -> NDArray[np.int64]:
        """round(255·noise) at uniform 64-bit numbers."""
        return np.searchsorted(self.thresholds, bits, side="right") - self.reach

    def fill(
        self,
        out: NDArray[np.float32],
        image: NDArray[np.uint8] | NDArray[np.float32],
        seed: int,
        first: int = 0,
    ) -> None:
        """Write a noisy copy of `image` (uint8 levels, or floats off the grid) into each row."""
        bits = np.random.PCG64DXSM(seed)
        levels: NDArray[np.signedinteger]
        if image.dtype == np.uint8:
            levels = self._draw_offsets(bits, out.size).reshape(out.shape)
            np.add(levels, image, out=levels)
        else:
            levels = self._draw_off_grid(bits, image.astype(np.float64) * 255, out.shape)
        if self.limits is not None:
            np.clip(levels, *self.limits, out=levels)
        np.divide(levels, np.float32(255), out=out)

    def one_each(self, images: NDArray[np.float32], seed: int) -> NDArray[np.float32]:
        """One noisy copy of each image."""
        noisy, levels = np.empty_like(images), grid_levels(images)
        self.fill(noisy, images if levels is None else levels, seed)
        return noisy

    def _draw_offsets(self, bits: np.random.BitGenerator, count: int) -> NDArray[np.int16]:
        coarse = _coarse(bits, count)
        offsets = self._table.take(coarse, mode="wrap")
        undecided = np.flatnonzero(offsets == _UNDECIDED)
        offsets[undecided] = self.offsets(_refined(bits, coarse[undecided]))
        return offsets

    def _draw_off_grid(
        self, bits: np.random.BitGenerator, image: NDArray[np.float64], shape: tuple[int, ...]
    ) -> NDArray[np.int32]:
        """In integers: a float sum can be -0.0, which would tell of the clean image."""
        (starts, rooms), coarse = self._cells, _coarse(bits, math.prod(shape))
        sums = starts.take(coarse, mode="wrap").reshape(shape)
        sums += np.floor(np.ldexp(image + 0.5, _FINE_BITS)).astype(np.int32)
        levels = (sums >> _FINE_BITS).ravel()
        sums &= 2**_FINE_BITS - 1
        undecided = np.flatnonzero(sums.ravel() > rooms.take(coarse, mode="wrap"))
        whole, fraction = np.divmod(image.take(undecided, mode="wrap"), 1)
        offsets = self.offsets(uniform := _refined(bits, coarse[undecided]))
        # The pixel's fraction carries the upper part of each offset's cell to the next level.
        carries = uniform * 2.0**-64 >= self.noise.cdf((offsets + 0.5 - fraction) / 255)
        levels[undecided] = whole + offsets + carries
        return levels.reshape(shape)

    @cached_property
    def _cells(self) -> tuple[NDArray[np.int32], NDArray[np.int16]]:
        """For each value of the first 16 bits, in fine steps: the least that the noise can be, and
        how far into a level its sum with a pixel may start and still be sure to end there."""
        edges, steps = np.linspace(0, 1, 2**_COARSE_BITS + 1), 255 * 2.0**_FINE_BITS
        inner = self.noise.sigma * self.noise.density.quantile(edges[1:-1]) * steps
        low, high = np.floor(np.r_[0, inner]) - 1, np.ceil(np.r_[inner, 0]) + 1
        # The quantiles are only a guess. The distribution function is what the proof relies on.
        sure = (self.noise.cdf(low / steps) <= edges[:-1]) & (
            self.noise.cdf(high / steps) >= edges[1:]
        )
        sure &= np.maximum(-low, high) < (self.reach - 1) * 2**_FINE_BITS
        sure[[0, -1]] = False
        room = np.where(sure, 2**_FINE_BITS - 2 - (high - low), -1).clip(-1)
        return np.where(sure, low, 0).astype(np.int32), room.astype(np.int16)


def _coarse(bits: np.random.BitGenerator, count: int) -> NDArray[np.uint16]:
    return bits.random_raw(math.ceil(count / 4)).view(np.uint16)[:count]


def _refined(bits: np.random.BitGenerator, coarse: NDArray[np.uint16]) -> NDArray[np.uint64]:
    """The same 16 bits, followed by 48 more."""
    fine = bits.random_raw(len(coarse)) >> np.uint64(_COARSE_BITS)
    return coarse.astype(np.uint64) << np.uint64(64 - _COARSE_BITS) | fine

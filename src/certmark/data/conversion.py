"""Bringing a picture to a model's input, and carrying a certified radius back to its own pixels.

A conversion mixes the channels, resamples the rows and then the columns. Each stage is a matrix
followed by clipping, so a distance grows by at most the product of their operator norms.

Rounding to 8 bits has no such bound, since the least change can tip a pixel to the next level.
But between pictures of whole levels, a rounded stage moves a pixel by at most Σ⌈|weight|⌉·|change|,
so the norms of those larger matrices serve.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from certmark.data.framing import Framing
from certmark.data.images import Batch, Shape, shape_text
from certmark.errors import InputError
from certmark.noise.grid import PIXEL_ERROR

Floats = NDArray[np.float64]


def _cubic(x: Floats) -> Floats:
    """Keys's kernel with a = −1/2."""
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (x - 1) * (x - 2) ** 2)


_FILTERS: dict[str, tuple[float, Callable[[Floats], Floats]]] = {
    "box": (0.5, np.ones_like),
    "bilinear": (1, lambda x: 1 - x),
    "hamming": (1, lambda x: np.sinc(x) * (0.54 + 0.46 * np.cos(np.pi * x))),
    "bicubic": (2, _cubic),
    "lanczos": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}
"""Pillow's filters: how far each reaches, and its weight at a distance within that."""
_LUMA = np.array([[19595, 38470, 7471]]) / 65536  # ITU-R 601, in Pillow's fixed point
_LONGEST_SIDE = 65_535  # JPEG's own limit; the weights take memory in proportion
_STRIP_PIXELS = 2**20
_FLOAT32_ERROR = 2.0**-24 * 1.01  # half a step in each of two images, and far less from float64
_NORM_ERROR = 1e-9  # float64 sums and eigenvalues are good to about 1e-13


@dataclass(frozen=True)
class _Axis:
    """`count` pixels from the part between `start` and `end` of a line of `length`."""

    length: int
    start: float
    end: float
    count: int
    resampling: str

    def matrix(self, rounds: bool = False) -> Any:
        """Pillow's weights. If it `rounds`, the most levels that each input moves each output."""
        start, end = np.float32(self.start), np.float32(self.end)  # as Pillow holds them
        scale = float(end - start) / self.count
        if self.end - self.start == self.count and self.start % 1 == 0:
            return self._picking(np.arange(self.count) + int(self.start))
        if self.resampling == "nearest":  # ties are left to Pillow
            line = Image.fromarray(np.arange(self.length, dtype=np.int32)[None])
            box = self.start, 0, self.end, 1
            picked = line.resize((self.count, 1), Image.Resampling.NEAREST, box)
            return self._picking(np.asarray(picked)[0])
        (support, kernel), spread = _FILTERS[self.resampling], max(scale, 1)
        reach = support * spread
        centres = float(start) + (np.arange(self.count)[:, None] + 0.5) * scale
        taps = np.floor(centres - reach).astype(np.int64) + np.arange(-1, math.ceil(2 * reach) + 2)
        offsets, real = taps + 0.5 - centres, (taps >= 0) & (taps < self.length)
        weights = kernel(np.abs(offsets) / spread) * (
            real & (-reach < offsets) & (offsets <= reach)
        )
        weights /= weights.sum(1, keepdims=True)
        if rounds:  # with margins, so that this holds however Pillow's own arithmetic rounds
            near = real & (np.abs(offsets) <= reach + self.length * 2.0**-20)
            weights = near * (1.0 + ((support > 1) & (weights > 0.9)))
        rows, _ = used = np.nonzero(weights)
        return self._sparse(weights[used], rows, taps[used])

    def _picking(self, taps: NDArray[Any]) -> Any:
        return self._sparse(np.ones(self.count), np.arange(self.count), taps)

    def _sparse(self, weights: NDArray[Any], rows: NDArray[Any], taps: NDArray[Any]) -> Any:
        from scipy.sparse import csr_array  # slow to import

        return csr_array((weights, (rows, taps)), (self.count, self.length))


@lru_cache(maxsize=4096)
def _axis_norm(axis: _Axis, rounds: bool, norm: float) -> float:
    """Exact in L1, L2 and L∞, and between them bounded by the Riesz-Thorin theorem."""
    matrix = axis.matrix(rounds)
    outer, share = abs(matrix).sum(0 if norm < 2 else 1).max(), abs(2 / norm - 1)
    spectral = np.linalg.eigvalsh((matrix @ matrix.T).toarray())[-1] ** 0.5 if share < 1 else 1
    return float(outer**share * spectral ** (1 - share))


@dataclass(frozen=True)
class Conversion:
    """What is done to one picture of the `given` shape."""

    given: Shape
    shape: Shape
    framing: Framing
    white: int | None
    """The given pixels are whole numbers up to this. None: they are floats."""
    rounds: bool
    """Whether Pillow converts it, in 8 bits. If not, `apply` does."""
    earlier: "Conversion | None" = None
    """What had made the given pixels, if they are not the caller's own."""

    def __post_init__(self) -> None:
        if max(self.given) > _LONGEST_SIDE and self.changes:
            raise InputError(
                f"a picture of {shape_text(self.given)} has a side over the limit of "
                f"{_LONGEST_SIDE:,} pixels; scale it down"
            )

    @property
    def changes(self) -> bool:
        uncut = self.framing.box(self.given[1:], *self.shape[1:]) == (0, 0, *self.given[:0:-1])
        same = uncut and self.given == self.shape and self.white == 255
        return not same or (self.earlier is not None and self.earlier.changes)

    @property
    def enlarges(self) -> bool:
        left, top, right, bottom = self.framing.box(self.given[1:], *self.shape[1:])
        grows = bottom - top < self.shape[1] or right - left < self.shape[2]
        return grows or (self.earlier is not None and self.earlier.enlarges)

    def apply(self, pixels: NDArray[Any]) -> Batch:
        """C×H×W pixels, converted without rounding."""
        if not self.changes:
            return np.asarray(pixels / 255, np.float32)
        down, across = (axis.matrix() for axis in self._axes())
        strips = np.array_split(pixels, -(-pixels[0].size // _STRIP_PIXELS), axis=1)
        planes = []
        for mix in self._mixing():
            mixed = (np.einsum("c,chw->hw", mix, strip) / (self.white or 1) for strip in strips)
            narrow = np.concatenate([(strip @ across.T).clip(0, 1) for strip in mixed])
            planes.append((down @ narrow).clip(0, 1))
        return np.array(planes, np.float32)

    def from_given(self, picture: Batch) -> Batch:
        """The same for the caller's own picture, from 0 to 1, through any earlier conversion."""
        picture = self.earlier.from_given(picture) if self.earlier else picture
        return self.apply(picture * (self.white or 1)) if self.changes else picture

    def to_given(self, gradient: Batch) -> Batch:
        """A gradient at the model's input, as one in the caller's pixels. It ignores clipping."""
        if self.changes:
            down, across = (axis.matrix() for axis in self._axes())
            mixed = np.einsum("oc,ohw->chw", self._mixing(), gradient)
            gradient = np.array([down.T @ plane @ across for plane in mixed], np.float32)
        return self.earlier.to_given(gradient) if self.earlier else gradient

    def radius(self, at_input: float, norm: float) -> float:
        """The Lp radius in the given pixels that follows from one at the model's input.

        It is never the larger, so that radii can be compared across pictures and with papers.
        """
        factor, error = self._bound(norm)
        return min(at_input, max(0.0, at_input - error) / factor)

    def needed(self, radius: float, norm: float) -> float:
        """The radius at the model's input that proves `radius` in the given pixels."""
        factor, error = self._bound(norm)
        if self.radius(radius, norm) >= radius:
            return radius
        return (radius * factor + error) * (1 + _NORM_ERROR)

    def _bound(self, norm: float) -> tuple[float, float]:
        """Pictures a distance d apart come out at most factor·d + error apart."""
        if not self.changes:
            return 1.0, 0.0
        factor, error = self._operator_norm(norm), 0.0
        if self.rounds:
            factor *= (self.white or math.inf) / 255
        else:  # floats were read as 8-bit values if they were that close to them
            read = 0 if self.white else PIXEL_ERROR * self._operator_norm(math.inf)
            error = (_FLOAT32_ERROR + read) * math.prod(self.shape) ** (1 / norm)
        if self.earlier is None:
            return factor, error
        its_factor, its_error = self.earlier._bound(norm)
        return factor * its_factor, error + (its_error and factor * its_error)

    def _operator_norm(self, norm: float) -> float:
        mixing = np.ceil(self._mixing()) if self.rounds else self._mixing()
        if len(mixing) == 1:  # Hölder's inequality
            channels = np.linalg.norm(mixing[0], 1 / (1 - 1 / norm) if norm > 1 else math.inf)
        else:
            channels = mixing[:, 0].sum() ** (1 / norm)
        axes = math.prod(_axis_norm(axis, self.rounds, norm) for axis in self._axes())
        return float(channels * axes * (1 + _NORM_ERROR))

    def _mixing(self) -> Floats:
        given, wanted = self.given[0], self.shape[0]
        return np.eye(given) if given == wanted else _LUMA if wanted == 1 else np.ones((wanted, 1))

    def _axes(self) -> tuple[_Axis, _Axis]:
        (_, tall, wide), (_, height, width) = self.given, self.shape
        left, top, right, bottom = self.framing.box((tall, wide), height, width)
        how = self.framing.resampling
        return _Axis(tall, top, bottom, height, how), _Axis(wide, left, right, width, how)

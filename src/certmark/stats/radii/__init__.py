"""From a top-class probability to a radius, and back. docs/radii.md has the proofs."""

import math
from dataclasses import dataclass
from functools import cached_property

from certmark.stats.densities import Density, Gaussian, Uniform
from certmark.stats.radii import exact
from certmark.stats.radii.bound import Bound, ball_inside
from certmark.stats.radii.box import BOXES, Rooms
from certmark.stats.radii.comparison import comparison
from certmark.stats.radii.corner import corner
from certmark.stats.radii.renyi import renyi

MOST_PIXELS = 10**8

_ROUNDING = 1e-12
_WORTH_TRYING = 0.5  # a ball that shrinks more, to fit inside another norm's, cannot win


def bounds_for(density: Density, norm: float, dimension: int) -> tuple[Bound, ...]:
    """Every bound that could be the best one."""
    if isinstance(density, Gaussian):
        return (exact.gaussian(norm, dimension),)
    if isinstance(density, Uniform):
        return (exact.uniform(norm, dimension),)
    if not density.log_concave:
        return (renyi(density, norm, dimension),)
    sparse = exact.one_pixel(density).times(ball_inside(norm, 1, dimension))
    if norm == 1 or dimension == 1:
        return (sparse,)
    if norm == math.inf:
        return sparse, corner(density, dimension)
    general = sparse, renyi(density, norm, dimension), comparison(density, norm, dimension)
    near_corner = dimension ** (-1 / norm) > _WORTH_TRYING
    return (*general, corner(density, dimension)) if near_corner else general


@dataclass(frozen=True)
class Radius:
    """For noise of `density` scaled by `sigma`, in `dimension` pixel values."""

    density: Density
    sigma: float
    norm: float
    dimension: int
    sampler_error: float = 0.0
    """The total variation between the noise drawn for one image and the ideal. It comes off p."""
    pixel_error: float = 0.0
    """How far a pixel may lie from the value that it stands for. It comes off the radius."""
    in_box: bool = False
    """Whether only images with pixels from 0 to 1 need be covered."""

    @property
    def uses_box(self) -> bool:
        return self.in_box and self.norm == 1 and self.density in BOXES

    @cached_property
    def _bounds(self) -> tuple[Bound, ...]:
        return bounds_for(self.density, self.norm, self.dimension)

    @property
    def _image_error(self) -> float:
        # Gaussian radii are all L2 radii, and the error is smaller there than in L1.
        norm = max(2, self.norm) if isinstance(self.density, Gaussian) else self.norm
        return float(self.pixel_error * self.dimension ** (1 / norm))

    def proved(self, probability: float, rooms: Rooms | None = None) -> tuple[float, str]:
        """The radius, rounded down, for a class of at least this probability; and by what bound.

        Without the `rooms` of one image, it holds for every image.
        """
        miss = 1 - probability + self.sampler_error + _ROUNDING
        radii = [(bound.at(miss) if miss < 0.5 else 0.0, bound.name) for bound in self._bounds]
        radius, name = max(radii, key=lambda each: each[0])
        radius = max(0.0, self.sigma * radius * (1 - _ROUNDING) - self._image_error)
        if self.uses_box and miss < 0.5:
            # An image's own rooms give the shorter radius if that already reaches every image.
            both = filter(None, (rooms, Rooms.of_any_image(self.dimension)))
            boxed = max(BOXES[self.density].radius(miss, self.sigma, each) for each in both)
            if (boxed := boxed * (1 - _ROUNDING) - self.pixel_error * self.dimension) > radius:
                return boxed, "box"
        return radius, name

    def at(self, probability: float) -> float:
        return self.proved(probability)[0]

    def probability_for(self, radius: float) -> float:
        """The least probability that proves `radius`, and at least a majority; above 1 if none."""
        low = 0.5 + self.sampler_error + 4 * _ROUNDING
        if radius == 0:
            return low
        if self.at(high := 1.0) < radius:
            return 1 + _ROUNDING
        while high - low > 1e-15:
            middle = (low + high) / 2
            low, high = (low, middle) if self.at(middle) >= radius else (middle, high)
        return high

    @property
    def shrinkage(self) -> float:
        """The true radius falls as the dimension to minus this power."""
        return max(0.0, 1 / self.density.smoothness - 1 / self.norm)

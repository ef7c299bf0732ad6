"""From a top-class probability to a radius that is proved, and back."""

import math
from dataclasses import dataclass

from scipy.special import ndtr, ndtri

_ROUNDING = 1e-12
_FLOAT32_ERROR = 2.0**-22  # how far a float32 pixel may lie from the 8-bit value it stands for


@dataclass(frozen=True)
class GaussianRadius:
    """Cohen, Rosenfeld and Kolter's radius σΦ⁻¹(p), carried from L2 to any Lq norm.

    `sampler_error` bounds the total variation between the noise that is drawn for one image and
    the ideal noise. It comes off the probability.
    """

    sigma: float
    norm: float
    dimension: int
    sampler_error: float = 0.0

    @property
    def norm_factor(self) -> float:
        """The radius of the largest Lq ball inside the unit L2 ball."""
        return float(self.dimension ** min(0.0, 1 / self.norm - 0.5))

    @property
    def _image_error(self) -> float:
        return _FLOAT32_ERROR * math.sqrt(self.dimension)

    def at(self, probability: float) -> float:
        """The radius, rounded down, for a class whose probability is at least this."""
        l2 = self.sigma * float(ndtri(max(0.5, probability - self.sampler_error - _ROUNDING)))
        return max(0.0, l2 * (1 - _ROUNDING) - self._image_error) * self.norm_factor

    def probability_for(self, radius: float) -> float:
        """A probability that is enough for `radius`: the inverse of `at`, rounded up."""
        l2 = (radius / self.norm_factor + self._image_error) * (1 + 4 * _ROUNDING)
        return float(ndtr(l2 / self.sigma)) + self.sampler_error + 4 * _ROUNDING

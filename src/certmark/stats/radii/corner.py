"""In L∞, for a log-concave density: the worst shift moves every pixel by the whole radius."""

import math
from functools import lru_cache

import numpy as np

from certmark.stats.densities import Density
from certmark.stats.radii.bound import Bound
from certmark.stats.radii.losses import summed_losses

_BINS = 384
_SMALLEST_MISS = 1e-9


@lru_cache(maxsize=64)
def corner(density: Density, dimension: int) -> Bound:
    def miss_at(radius: float) -> float:
        return summed_losses(density, radius, dimension, _BINS).largest_miss()

    radius = 1 / math.sqrt(dimension)
    while miss_at(radius) > _SMALLEST_MISS:
        radius *= 2
    radii, misses = [radius], [0.0]
    # Steps are fine only at probabilities that matter.
    while misses[-1] < 0.4995 and radii[-1] > 1e-6 / dimension:
        matters = 1e-7 < misses[-1] < 0.46
        radii.append(radii[-1] / (1.012 if matters else 1.04))
        misses.append(miss_at(radii[-1]))
    return Bound.from_table("corner", np.array(radii[::-1]), np.array(misses[::-1]))

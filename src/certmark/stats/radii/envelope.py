"""From a cost for one moved pixel to the most that a whole ball of shifts can cost."""

import math
from bisect import bisect_right

import numpy as np

from certmark.stats.densities import Density, Reals

_STEP = 0.007


def shift_grid(density: Density) -> Reals:
    """Rising shifts. Each stands for all down to the one before it, and the first down to 0."""
    typical, far = density.distance_for(np.array([0.3, 1e-9])).tolist()
    fine, end = typical * 3e-4, min(2 * far, typical * 1e5)
    coarse = np.geomspace(fine * 1e-6, fine, 200, endpoint=False)
    return np.append(coarse, np.geomspace(fine, end, math.ceil(math.log(end / fine) / _STEP)))


def worst_sums(powers: Reals, costs: Reals, dimension: int) -> list[float]:
    """For each shift as the radius, the most that the pixels' costs can add up to.

    That is `dimension` times their concave envelope, over the powers up to the radius's, at the
    mean power. Each cost is placed at the smallest power that it stands for.
    """
    xs: list[float] = []
    ys: list[float] = []
    sums, x = [], 0.0
    for power, y in zip(powers.tolist(), costs.tolist(), strict=True):
        while len(xs) > 1 and (
            (ys[-1] - ys[-2]) / (xs[-1] - xs[-2]) <= (y - ys[-1]) / (x - xs[-1])
        ):
            del xs[-1], ys[-1]
        xs.append(x)
        ys.append(y)
        mean, x = power / dimension, power
        right = bisect_right(xs, mean)
        if right == len(xs):
            sums.append(dimension * y)
        else:
            share = (mean - xs[right - 1]) / (xs[right] - xs[right - 1])
            sums.append(dimension * (ys[right - 1] + share * (ys[right] - ys[right - 1])))
    return sums

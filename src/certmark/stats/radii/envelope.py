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
    """For each shift as the radius, the most that the pixels' costs add up to on its sphere.

    That is `dimension` times their concave envelope, over the powers up to the radius's, at the
    mean power. Each cost holds from the power before it to its own.
    """
    xs, ys, sums = [0.0], [float(costs[0])], []
    for power, cost in zip(powers.tolist(), costs.tolist(), strict=True):
        if cost > ys[-1]:
            del ys[-1]
            _extend(xs, ys, xs.pop(), cost)
        _extend(xs, ys, power, cost)
        mean = power / dimension
        right = min(bisect_right(xs, mean), len(xs) - 1)
        share = (mean - xs[right - 1]) / (xs[right] - xs[right - 1])
        sums.append(dimension * ((1 - share) * ys[right - 1] + share * ys[right]))
    return sums


def _extend(xs: list[float], ys: list[float], x: float, y: float) -> None:
    """Adds a point to the right of an upper hull."""
    while len(xs) > 1 and (ys[-1] - ys[-2]) / (xs[-1] - xs[-2]) <= (y - ys[-1]) / (x - xs[-1]):
        del xs[-1], ys[-1]
    xs.append(x)
    ys.append(y)

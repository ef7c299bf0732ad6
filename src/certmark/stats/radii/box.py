"""Larger radii in L1, because no pixel can pass black or white (Voráček and Hein, 2023).

Each moved pixel has a cost that is convex in its move, and the answer holds while the costs add up
to less than a budget. So the shortest harmful change moves the pixels with most room all the way.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from certmark.stats.densities import Density, Gaussian, Reals, Uniform
from certmark.stats.radii import exact

_STEPS = 1024  # rooms are rounded up to these, so that an image of any size has few different ones
_ROUNDING = 1e-9  # of the budget: what is left of it is a difference, which magnifies any error
_WIDTH = 2 * Uniform.HALF_WIDTH


@dataclass(frozen=True)
class Rooms:
    """How far pixels can move and stay from 0 to 1: `counts[k]` of them by `sizes[k]`, falling."""

    sizes: Reals
    counts: NDArray[np.int64]

    @staticmethod
    def of(image: NDArray[np.float32], pixel_error: float) -> "Rooms":
        rooms = 0.5 + abs(image.astype(np.float64) - 0.5) + pixel_error
        sizes, counts = np.unique(np.ceil(rooms * _STEPS).clip(max=_STEPS), return_counts=True)
        return Rooms(sizes[::-1] / _STEPS, counts[::-1])

    @staticmethod
    def of_any_image(dimension: int) -> "Rooms":
        return Rooms(np.ones(1), np.array([dimension]))


@dataclass(frozen=True)
class Box:
    """All at σ = 1."""

    cost: Callable[[Reals], Reals]
    move_for: Callable[[float], float]
    """The inverse of `cost`."""
    budget: Callable[[float], float]
    """Given that the top class is missed with at most this chance, below ½."""

    def radius(self, miss: float, sigma: float, rooms: Rooms) -> float:
        """In pixels. At most the distance to the furthest image, within which all of them lie."""
        budget, costs = self.budget(miss) * (1 - _ROUNDING), self.cost(rooms.sizes / sigma)
        spent = np.append(0, np.cumsum(costs * rooms.counts))
        group = int(np.searchsorted(spent, budget, "right")) - 1
        length = float(rooms.sizes[:group] @ rooms.counts[:group])
        if group == len(costs):
            return length
        pixels, left = divmod(budget - float(spent[group]), float(costs[group]))
        return length + pixels * float(rooms.sizes[group]) + sigma * self.move_for(left)


def _uniform_cost(moves: Reals) -> Reals:
    """A move of half the width is beyond every budget, so the cost need not rise to infinity."""
    return np.asarray(-np.log1p(-(moves / _WIDTH).clip(max=0.75)))


BOXES: dict[Density, Box] = {
    Gaussian(): Box(np.square, math.sqrt, lambda miss: exact.one_pixel(Gaussian()).at(miss) ** 2),
    Uniform(): Box(
        _uniform_cost,
        lambda cost: -_WIDTH * math.expm1(-cost),
        lambda miss: -math.log1p(miss - 0.5),
    ),
}

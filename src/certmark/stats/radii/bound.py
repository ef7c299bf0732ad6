"""What every proof of a radius provides."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from certmark.stats.densities import Reals


@dataclass(frozen=True)
class Bound:
    name: str
    """The heading of its proof in docs/radii.md."""
    at: Callable[[float], float]
    """The radius at σ = 1, given that the top class is missed with at most this chance, below ½."""

    @staticmethod
    def from_table(name: str, radii: Reals, misses: Reals) -> "Bound":
        """Each of the rising `radii` holds where the chance of a miss is under its `misses`."""
        # A radius also holds wherever a larger one does.
        limits = np.maximum.accumulate(np.nan_to_num(misses, nan=0)[::-1])
        falling = np.append(radii[::-1], 0)
        return Bound(name, lambda miss: float(falling[np.searchsorted(limits, miss, "right")]))

    def times(self, factor: float) -> "Bound":
        return Bound(self.name, lambda miss: float(self.at(miss) * factor))


def ball_inside(inner: float, outer: float, dimension: int) -> float:
    """The radius of the largest ball of norm `inner` inside the unit ball of norm `outer`."""
    return float(dimension ** min(0.0, 1 / inner - 1 / outer))

"""One pixel, moved by `shift`: what its noisy value gives away, cell by cell.

The *loss* at noise x is log f(x) − log f(x + shift): the log of how much likelier the value seen is
for the moved pixel than for the clean one.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import ndtr

from certmark.stats.densities import Density, Reals

OUTSIDE = 2.0**-68
"""At most this much of the moved pixel's probability lies in no cell."""

_KNOTS = 150
_CERTAIN = 30.0  # a loss above this counts as infinite
_TAIL_ERROR = 2.0**-44  # relative, of `Density.tail`
_POSITION_ERROR = 2.0**-50  # relative, of its argument
_LOG_ERROR = 1e-10


@dataclass(frozen=True)
class Cells:
    """Intervals of the noise, in each of which the loss is monotone."""

    least: Reals
    most: Reals
    moved: Reals
    """Each cell's probability for the moved pixel, rounded up."""
    upper_shares: tuple[Reals, Reals]
    """Bounds on the share to put at `most`, the rest at `least`, to keep the clean probability."""
    clean_outside: float

    @staticmethod
    def of(density: Density, shift: float, least_shift: float | None = None) -> "Cells":
        """With several peaks, the cells also hold for every shift down to `least_shift`."""
        knots = _knots(density)
        turns = density.turning_points(shift), density.kinks - shift
        edges = np.concatenate([knots, knots - shift, *turns])
        edges = np.unique(edges.clip(knots[0], knots[-1]))
        least, most = _loss_range(density, edges, shift)
        moved, moved_error = _masses(density, edges)
        clean, clean_error = _masses(density, edges + shift)
        with np.errstate(all="ignore"):
            ratios = (
                (clean + clean_error) / (moved - moved_error).clip(min=0),
                (clean - clean_error).clip(min=0) / (moved + moved_error),
            )
            low, high = (np.expm1(np.log(each) + least) / np.expm1(least - most) for each in ratios)
        shares = np.fmax(low, 0).clip(max=1), np.fmin(high, 1).clip(min=0)
        ends = edges[[0, -1]] + shift
        outside = density.cdf(ends * [1, -1]).sum()

        change = None if least_shift is None else _change(density, edges, least_shift, shift)
        if change is not None:
            least, most = least - change, most + change
            shares = np.zeros_like(moved), np.ones_like(moved)
        return Cells(least, most, moved + moved_error, shares, float(outside) * (1 + 1e-9))

    def atoms(self) -> tuple[Reals, Reals]:
        """Rising losses and their probabilities for the moved pixel, which overstate the truth."""
        values = np.concatenate([self.least, self.most])
        order, upper = np.argsort(values), self.moved * self.upper_shares[1]
        masses = np.concatenate([self.moved - upper, upper])
        return np.where(values > _CERTAIN, np.inf, values)[order], masses[order]


def _loss_range(density: Density, edges: Reals, shift: float) -> tuple[Reals, Reals]:
    moved, clean = density.log_density(abs(edges)), density.log_density(abs(edges + shift))
    loss = (moved - clean).clip(max=1e9)
    error = _LOG_ERROR * (1 + abs(moved) + abs(loss))
    least, most = loss - error, np.where(loss < 1e9, loss + error, np.inf)
    return np.minimum(least[:-1], least[1:]), np.maximum(most[:-1], most[1:])


def _change(density: Density, edges: Reals, least_shift: float, shift: float) -> Reals | None:
    """The most by which each cell's losses differ at a smaller shift."""
    low, high = edges[:-1] + least_shift, edges[1:] + shift
    near, far = np.maximum(0, np.maximum(low, -high)), np.maximum(abs(low), abs(high))
    steepest = density.steepest(near, far)
    return None if steepest is None else steepest * (shift - least_shift)


def _masses(density: Density, edges: Reals) -> tuple[Reals, Reals]:
    """No cell has 0 inside it, so each mass is a difference of two tails."""
    distance = abs(edges)
    tails = density.tail(distance)
    height = np.exp(density.log_density(distance)) * _normaliser(density)
    errors = _TAIL_ERROR * tails + _POSITION_ERROR * distance * height
    return abs(np.diff(tails)), errors[:-1] + errors[1:]


@lru_cache(maxsize=64)
def _normaliser(density: Density) -> float:
    """At least the constant that `log_density` leaves out. It only scales an error margin."""
    distances = _knots(density)
    distances = distances[distances >= 0]
    heights = np.exp(density.log_density(distances))
    return 1 / float(np.minimum(heights[:-1], heights[1:]) @ np.diff(distances))


@lru_cache(maxsize=64)
def _knots(density: Density) -> Reals:
    """Evenly spread in normal scores, with more near 0, where a density may have a cusp."""
    scores = np.concatenate([np.linspace(0, 5, _KNOTS)[1:], np.linspace(5, 9.7, _KNOTS // 5)])
    spread = density.distance_for(ndtr(-scores))
    if not density.tail(spread[-1:])[0] <= OUTSIDE / 2:
        raise ArithmeticError("the noise's far tail cannot be computed")
    central = density.distance_for(0.5 - np.geomspace(1e-9, 0.05, _KNOTS // 5))
    half = np.concatenate([spread, central, density.kinks]).clip(0, spread[-1])
    return np.unique(np.concatenate([-half, [0], half]))

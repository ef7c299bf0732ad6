"""A radius for a log-concave density, by comparing each moved pixel with a Gaussian one.

A moved pixel gives away no more than a Gaussian pixel moved by some μ, together with a *leak*:
a small chance of being told apart for certain. Over pixels, the μ² add, and so do the leaks,
written as −log(1 − chance).
"""

from functools import lru_cache

import numpy as np
from scipy.special import ndtr, ndtri

from certmark.stats.densities import Density, Reals
from certmark.stats.radii.bound import Bound, ball_inside
from certmark.stats.radii.cells import Cells
from certmark.stats.radii.envelope import shift_grid, worst_sums

_THRESHOLDS = np.append(0, np.geomspace(1e-7, 30, 700))
_GAUSSIAN_SHIFTS = np.append(0, np.geomspace(1e-7, 12, 3000))
_RATES = np.geomspace(0.08, 6, 180)  # of μ to a power of the pixel's shift
_ROUNDING = 1e-12
_CERTAIN = 30.0


@lru_cache(maxsize=64)
def comparison(density: Density, norm: float, dimension: int) -> Bound:
    shifts, power = shift_grid(density), min(norm, 2.0)
    exposed, allowed = _exposure(density), _gaussian_exposure()
    smallest = np.append(0, shifts[:-1]) ** (power / 2)
    misses = np.zeros(len(shifts))
    for rate in _RATES:
        rows = np.searchsorted(_GAUSSIAN_SHIFTS, rate * smallest, "right") - 1
        leaks = (exposed - allowed[rows]).max(1).clip(min=0)
        unleaked = np.exp(-np.array(worst_sums(shifts**power, leaks, dimension))) * (1 - 1e-9)
        total_shift = rate * shifts ** (power / 2) * (1 + 1e-9)
        miss = unleaked * ndtr(-total_shift - ndtri(0.5 / unleaked.clip(min=0.5)))
        misses = np.maximum(misses, miss)
    return Bound.from_table("comparison", shifts, misses).times(ball_inside(norm, power, dimension))


@lru_cache(maxsize=4)
def _exposure(density: Density) -> Reals:
    """−log(1 − H(ε)) for each shift and threshold, where H(ε) is the most of Q(B) − e^ε·P(B)."""
    rows = []
    for shift in shift_grid(density):
        values, masses = Cells.of(density, shift).atoms()
        first = np.searchsorted(values, _THRESHOLDS, "right")
        moved, clean = (
            np.append(np.cumsum(each[::-1])[::-1], 0)[first]
            for each in (masses, masses * np.exp(-values))
        )
        rows.append(moved * (1 + _ROUNDING) - np.exp(_THRESHOLDS) * clean + 1e-20)
    with np.errstate(all="ignore"):
        exposure = -np.log1p(-np.stack(rows))
    return np.asarray(np.where(exposure < _CERTAIN, exposure, 1e6))


@lru_cache(maxsize=1)
def _gaussian_exposure() -> Reals:
    """The same, rounded down: it falls with ε, so each threshold is given the next one's."""
    shift, threshold = _GAUSSIAN_SHIFTS[1:, None], _THRESHOLDS[1:]
    moved = ndtr(shift / 2 - threshold / shift) * (1 - _ROUNDING)
    clean = ndtr(-shift / 2 - threshold / shift) * (1 + _ROUNDING)
    exposure = -np.log1p(-(moved - np.exp(threshold) * clean).clip(min=0))
    return np.pad(exposure, ((1, 0), (0, 1)))

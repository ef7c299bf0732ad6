"""The distribution of the loss summed over many moved pixels, rounded so as to overstate it.

Three changes can only make two inputs look easier to tell apart: adding probability, moving it to
a higher loss, and splitting it between a lower and a higher loss with E[exp(−loss)] kept. Every
step here is one of them.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from certmark.stats.densities import Density, Reals
from certmark.stats.radii.cells import OUTSIDE, Cells

_TRIMMED = 1e-8  # probability cut from each tail at each step, over all the pixels
_ROUNDING_PER_PIXEL = 2.0**-37
_SMALL_IN_STEPS = 8
_RARE = 0.02


@dataclass(frozen=True)
class Losses:
    """Probabilities for the moved image: `masses[k]` at the loss (first + k)·step, the rest ∞."""

    step: float
    first: int
    masses: Reals
    infinite: float
    pixels: int

    @property
    def values(self) -> Reals:
        return np.asarray((self.first + np.arange(len(self.masses))) * self.step, np.float64)

    def largest_miss(self) -> float:
        """A set less likely than this for the clean image is less likely than ½ for the moved.

        For any threshold ε, Q(B) ≤ Q(loss > ε) + e^ε·(P(B) − P(loss > ε)).
        """
        weights = np.exp(-self.values.clip(min=-600))
        above = _sum_above(self.masses) + self.infinite + self.pixels * _ROUNDING_PER_PIXEL
        misses = (0.5 - above) * weights + _sum_above(self.masses * weights)
        return max(0.0, float(misses[self.values > -600].max(initial=0)))


def summed_losses(density: Density, shift: float, pixels: int, bins: int) -> Losses:
    """For so many pixels, each moved by `shift`, on grids of about `bins` points."""
    values, masses = Cells.of(density, shift).atoms()
    low, high = _kept(masses, _TRIMMED / pixels)
    high = min(high, int(np.isfinite(values).sum()))
    if high <= low:
        return Losses(1.0, 0, np.zeros(1), 1.0, pixels)
    masses, infinite = _folded(masses, low, high)
    total = _power(values[low:high], masses, infinite + OUTSIDE, pixels, bins)
    return replace(total, pixels=pixels)


def _power(values: Reals, masses: Reals, infinite: float, pixels: int, bins: int) -> Losses:
    """A convolution power, by repeated squaring. `values` are sorted."""
    step = max(values[-1] - values[0], abs(values[0]), 1e-12) / bins
    small = abs(values) < _SMALL_IN_STEPS * step
    blur = masses[small] @ np.minimum(abs(values[small]), step / 6) * step
    if masses[~small].sum() < _RARE and blur > _RARE * (masses @ values**2) > 1e-18:
        # Rare large losses make the grid too coarse for the usual small ones, which get their own.
        # That splits the large ones too, as though a small one came with each.
        usual = masses[small].sum()
        centre = -math.log(masses[small] @ np.exp(-values[small]) / usual)
        fine = _power(values[small] - centre, masses[small] / usual, 0, pixels, bins)
        coarse = _squared_up(np.where(small, centre, values), masses, infinite, step, pixels, bins)
        step = max(fine.step, coarse.step / 4)
        return _convolved(_regridded(fine, step), _regridded(coarse, step))
    return _squared_up(values, masses, infinite, step, pixels, bins)


def _squared_up(
    values: Reals, masses: Reals, infinite: float, step: float, pixels: int, bins: int
) -> Losses:
    total = one = Losses(step, *_on_grid(values, masses, step), infinite, 1)
    for bit in f"{pixels:b}"[1:]:
        total = _convolved(total, total)
        if bit == "1":
            total = _convolved(total, _regridded(one, total.step))
        total = _trimmed(total, _TRIMMED * total.pixels / pixels, bins)
    return total


def _convolved(one: Losses, other: Losses) -> Losses:
    # Direct, not by FFT: a sum of positive terms has a relative error, even far out in a tail.
    infinite = one.infinite * (other.masses.sum() + other.infinite)
    infinite += other.infinite * one.masses.sum()
    masses = np.convolve(one.masses, other.masses).astype(np.float64, copy=False)
    return Losses(one.step, one.first + other.first, masses, infinite, one.pixels + other.pixels)


def _trimmed(losses: Losses, trim: float, bins: int) -> Losses:
    low, high = _kept(losses.masses, trim)
    kept, cut = _folded(losses.masses, low, high)
    losses = Losses(losses.step, losses.first + low, kept, losses.infinite + cut, losses.pixels)
    return _regridded(losses, 2 * losses.step) if len(kept) > 1.4 * bins else losses


def _kept(masses: Reals, trim: float) -> tuple[int, int]:
    low = min(int(np.searchsorted(np.cumsum(masses), trim)), len(masses) - 1)
    return low, max(low + 1, len(masses) - int(np.searchsorted(np.cumsum(masses[::-1]), trim)))


def _folded(masses: Reals, low: int, high: int) -> tuple[Reals, float]:
    """The low tail moves up to the first value kept. The high tail is returned, to go to ∞."""
    kept = masses[low:high].copy()
    kept[0] += masses[:low].sum()
    return kept, float(masses[high:].sum())


def _regridded(losses: Losses, step: float) -> Losses:
    if step == losses.step:
        return losses
    first, masses = _on_grid(losses.values, losses.masses, step)
    return Losses(step, first, masses, losses.infinite, losses.pixels)


def _on_grid(values: Reals, masses: Reals, step: float) -> tuple[int, Reals]:
    """Each mass, split between the multiples of `step` on either side."""
    below = np.floor(values / step)
    upper = masses * (np.expm1(below * step - values) / math.expm1(-step)).clip(0, 1)
    places = (below - below.min()).astype(np.int64)
    size = int(places.max()) + 2
    grid = np.bincount(places, masses - upper, size) + np.bincount(places + 1, upper, size)
    return int(below.min()), grid.astype(np.float64, copy=False)


def _sum_above(terms: Reals) -> Reals:
    return np.append(np.cumsum(terms[:0:-1])[::-1], 0)

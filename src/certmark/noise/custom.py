"""`custom_noise`: a user's own density, as a table that can be drawn from, proved and stored."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr

from certmark.errors import InputError
from certmark.noise.additive import Additive, require_sigma
from certmark.stats.densities import Reals
from certmark.stats.tabulated import Tabulated

_DRAWS = 200_000
_FALSE_REFUSAL = 1e-9
_POINTS = 2**17
_REACH = 1e9  # times the typical size of a draw
_FLOOR = 60.0  # the log density is followed this far below its peak
_PIECES = 256


def custom_noise(
    density: Callable[[Reals], ArrayLike], sampler: Callable[[np.random.Generator, int], ArrayLike]
) -> Additive:
    """Make a noise that every job accepts, from a symmetric density for one pixel.

    `density(values)` gives the density, which need not be normalised. `sampler(generator, count)`
    draws from it. Both are for pixels from 0 to 1, and they are checked against each other.

    certmark then draws from a table of the density, and proves its radii for that table, so a flaw
    in either function cannot make a certificate false. The table softens hard edges, so the radii
    do not hold for your own sampler.
    """
    draws = np.sort(np.asarray(sampler(np.random.default_rng(0), _DRAWS), np.float64).ravel())
    if len(draws) != _DRAWS or not np.isfinite(draws).all():
        raise InputError(f"the sampler must return the {_DRAWS} finite numbers that are asked for")
    # For Gaussian noise this is the standard deviation, and every density has one.
    sigma = float(f"{np.quantile(abs(draws), 2 * ndtr(1) - 1):.3g}")
    require_sigma(sigma, f"that the sampler draws, about {sigma:g},")
    distances = np.sinh(np.linspace(0, math.asinh(_REACH * 100), _POINTS)) / 100
    table = _tabulate(distances, _heights(density, distances * sigma))

    shares = table.cdf(draws / sigma)
    gap = float(abs(shares - (np.arange(_DRAWS) + 0.5) / _DRAWS).max())
    if gap > math.sqrt(math.log(2 / _FALSE_REFUSAL) / (2 * _DRAWS)):  # Dvoretzky-Kiefer-Wolfowitz
        raise InputError(
            f"the sampler does not draw from the density: their distribution functions differ by "
            f"up to {gap:.3f}"
        )
    return Additive("custom", sigma, table)


def stored_noise(name: str, table: Tabulated) -> Additive:
    """The noise that a model's or a certificate file names. The name holds a hash of the table."""
    size = name.removeprefix("custom:").partition(",")[0]
    if size.replace(".", "", 1).isdecimal():
        noise = Additive("custom", float(size), table)
        if str(noise) == name:
            require_sigma(noise.sigma, name)
            return noise
    raise InputError(f"the file is damaged: its density is not that of {name}")


def _heights(density: Callable[[Reals], ArrayLike], distances: Reals) -> Reals:
    with np.errstate(all="ignore"):
        right, left = (np.array(density(each), np.float64) for each in (distances, -distances))
    if right.shape != distances.shape:
        raise InputError("the density must take an array of values, and return one for each")
    if not np.isfinite(right[0]):  # a pole at 0, which may still integrate
        right[0], left[0] = right[1], left[1]
    # A formula may overflow far out, where the density has long been nothing.
    faded = right < math.exp(-_FLOOR) * np.fmax.accumulate(right)
    overflowed = np.maximum.accumulate(faded) & ~(np.isfinite(right) & np.isfinite(left))
    right[overflowed] = left[overflowed] = 0
    if not (np.isfinite(right) & (right >= 0)).all():
        raise InputError("the density must be finite and not negative, apart from a pole at 0")
    if not np.allclose(left, right, rtol=1e-6, atol=1e-12 * right.max()):
        raise InputError("the density is not symmetric about 0")
    masses = np.diff(distances) * right[1:]
    if not masses.sum() > 0:
        raise InputError("the density does not integrate to anything: it is 0 everywhere")
    if masses[distances[1:] > distances[-1] / 10].sum() > 1e-3 * masses.sum():
        raise InputError("the density does not integrate: its tails fall too slowly, or not at all")
    if masses[:10].sum() > 0.05 * masses.sum():
        raise InputError("the density does not integrate at 0, or has its mass too close to it")
    return right


def _tabulate(distances: Reals, heights: Reals) -> Tabulated:
    logs = np.log(np.maximum(heights / heights.max(), math.exp(-_FLOOR)))
    count = min(len(logs) - 1, int(np.flatnonzero(logs > 1e-9 - _FLOOR)[-1]) + 1)
    final_slope = (-_FLOOR - logs[count - 1]) / (distances[count] - distances[count - 1])
    distances, logs = distances[:count], logs[:count]

    # The pieces that misplace the most probability are halved, until there are enough.
    knots, widths = np.array([0, count - 1]), np.gradient(distances)
    while len(knots) < _PIECES:
        fitted = np.interp(distances, distances[knots], logs[knots])
        errors = np.add.reduceat(abs(np.exp(fitted) - np.exp(logs)) * widths, knots[:-1])
        if errors.max() < 1e-12:
            break
        knots = np.union1d(knots, ((knots[:-1] + knots[1:]) // 2)[errors > errors.max() / 3])
    slopes = np.diff(logs[knots]) / np.diff(distances[knots])
    slopes = np.append(slopes, min(final_slope, slopes[-1], -1 / distances[-1]))
    # Rounding must not cost a log-concave density its better bounds.
    concave = np.minimum.accumulate(slopes.clip(max=0))
    if abs(slopes - concave)[:-1] @ np.diff(distances[knots]) < 1e-6:
        slopes = concave
    return Tabulated(tuple(distances[knots].tolist()), tuple(slopes.tolist()))

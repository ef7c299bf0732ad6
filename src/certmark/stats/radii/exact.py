"""Radii that are the largest possible, and need no table."""

import math

import numpy as np

from certmark.stats.densities import Density, Gaussian, Uniform
from certmark.stats.radii.bound import Bound, ball_inside

_SHARES = np.linspace(0, 1, 2049)


def gaussian(norm: float, dimension: int) -> Bound:
    return Bound("gaussian", one_pixel(Gaussian()).at).times(ball_inside(norm, 2, dimension))


def one_pixel(density: Density) -> Bound:
    """In L1, for a log-concave density: the quantile."""

    def at(miss: float) -> float:
        estimate, step = float(density.distance_for(np.array(miss))), 1e-12
        while step < 1:  # the inverse is only a first guess
            if density.tail(np.array(estimate * (1 - step))) >= miss * (1 + 1e-12):
                return estimate * (1 - step)
            step *= 8
        return 0.0

    return Bound("log-concave", at)


def uniform(norm: float, dimension: int) -> Bound:
    """The two cubes must share more than ½ + miss of their volume.

    Each pixel takes off a part of the logarithm of that share. The cheapest way to take it all has
    equal parts in all pixels but one, and for a norm of 2 or more in that one too.
    """

    def shift(part: np.ndarray | float) -> np.ndarray:
        return np.asarray(-2 * Uniform.HALF_WIDTH * np.expm1(-part))

    def at(miss: float) -> float:
        whole = -math.log1p(miss - 0.5)
        if norm == 1 or dimension == 1:
            return float(shift(whole))
        if norm >= 2:
            return float(shift(whole / dimension) * dimension ** (1 / norm))
        # Between two grid points, each side is given its smaller part.
        one, others = whole * _SHARES[:-1], whole * (1 - _SHARES[1:]) / (dimension - 1)
        cheapest = (shift(one) ** norm + (dimension - 1) * shift(others) ** norm).min()
        return float(cheapest ** (1 / norm))

    return Bound("uniform", at)

"""A radius for any density and norm, from Rényi divergences, which add over pixels."""

from functools import lru_cache

import numpy as np

from certmark.stats.densities import Density, Reals
from certmark.stats.radii.bound import Bound, ball_inside
from certmark.stats.radii.cells import Cells
from certmark.stats.radii.envelope import shift_grid, worst_sums

_ORDERS = np.array([0.3, 0.5, 0.7, 0.85, 0.95, 1.05, 1.2, 1.4, 1.7, 2.2, 3, 4, 6, 10, 18, 40])
_LARGEST_NORM = 16.0  # a higher power of a shift could overflow
_HUGE = 1e6  # no probability proves a radius at this divergence
_COIN = 0.5 + 1e-9  # allows for the probability outside the cells, in up to 10¹¹ pixels
_ROUNDING = 1e-6
_CONDITIONING = 1e-19  # of each divergence, for leaving out what lies outside the cells


@lru_cache(maxsize=64)
def renyi(density: Density, norm: float, dimension: int) -> Bound:
    shifts, divergences = _one_pixel(density)
    power = min(norm, _LARGEST_NORM)
    totals = np.stack([worst_sums(shifts**power, row, dimension) for row in divergences])
    misses = _largest_misses(totals * (1 + _ROUNDING)).max(0)
    return Bound.from_table("renyi", shifts, misses).times(ball_inside(norm, power, dimension))


@lru_cache(maxsize=64)
def _one_pixel(density: Density) -> tuple[Reals, Reals]:
    """Rising shifts, and for each order a bound on the divergence of any shift up to each."""
    shifts = shift_grid(density)
    spans = zip(shifts, np.append(0, shifts), strict=False)
    table = np.stack([_divergences(Cells.of(density, *span)) for span in spans], 1)
    return shifts, np.maximum.accumulate(table, 1)


def _divergences(cells: Cells) -> Reals:
    """log E[exp(s·loss)] / s, for s = order − 1.

    Taking off the terms whose mean is known leaves one that is never negative, so that nothing
    cancels at tiny shifts. It is convex in the likelihood ratio, so splitting a cell raises it.
    """
    s = _ORDERS - 1

    def excess(loss: Reals) -> Reals:
        return np.asarray(np.expm1(s[:, None] * loss) / s[:, None] + np.expm1(-loss))

    with np.errstate(all="ignore"):
        least, most = excess(cells.least), excess(cells.most)
        share = np.where(most > least, cells.upper_shares[1], cells.upper_shares[0])
        mean = ((1 - share) * least + share * most) @ cells.moved
        divergences = np.log1p(s * (mean + cells.clean_outside) * (1 + _ROUNDING)) / s
    return np.asarray(np.fmin(divergences + _CONDITIONING, _HUGE))


def _largest_misses(totals: Reals) -> Reals:
    """The largest miss whose coin is further from a fair one than each total, by bisection."""
    order = _ORDERS[:, None]
    safe, unsafe = np.full_like(totals, -60.0), np.full_like(totals, np.log(1 - _COIN))
    for _ in range(45):
        log_miss = (safe + unsafe) / 2
        log_moment = np.logaddexp(
            order * np.log(1 - _COIN) + (1 - order) * log_miss,
            order * np.log(_COIN) + (1 - order) * np.log1p(-np.exp(log_miss)),
        )
        holds = log_moment / (order - 1) > totals + 1e-12
        safe, unsafe = np.where(holds, log_miss, safe), np.where(holds, unsafe, log_miss)
    return np.where(safe > -60, np.exp(safe), 0)

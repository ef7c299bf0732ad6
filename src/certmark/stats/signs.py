"""The p-value of a watermark: the exact tail of a weighted sum of fair signs."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_ROUNDING = 1e-7  # in natural logarithms; far above the error that the recursion can gather
_BINS = 60
_SHOWN = 6.0  # standard deviations


def log10_tail(weights: NDArray[np.int64], heads: NDArray[np.bool_]) -> NDArray[np.float64]:
    """log10 of the chance that fair signs make Σ sign·weight as large as `heads` do, rounded up.

    This is a p-value whenever the weights were chosen without knowledge of the signs. The sum is
    as large when the weight on the wrong side is as small. `heads` may have a row for each of many
    sets of coins, at little more cost than one.
    """
    if heads.shape[-1] != len(weights):  # one coin would otherwise be counted for all
        raise ValueError("there must be a coin for each weight")
    against = ((weights > 0) != heads) @ np.abs(weights)
    log_tails = np.logaddexp.accumulate(_log_chances(weights, int(against.max())))
    return np.asarray(np.minimum(0.0, (log_tails[against] + _ROUNDING) / math.log(10)))


def _log_chances(weights: NDArray[np.int64], most: int) -> NDArray[np.float64]:
    """Of each total weight on the wrong side, up to `most`. It takes time len(weights) × most."""
    if weights.dtype != np.int64:
        raise TypeError("the tail is exact only for whole weights")
    sizes = np.abs(weights[weights != 0])
    log_patterns = np.full(most + 1, -np.inf)
    log_patterns[0] = 0.0
    for size in sizes[sizes <= most]:
        log_patterns[size:] = np.logaddexp(log_patterns[size:], log_patterns[:-size])
    return np.asarray(log_patterns - len(sizes) * math.log(2))


@dataclass(frozen=True)
class Spread:
    """Where innocent models fall, and where the suspect does, in standard deviations."""

    z: tuple[float, ...]
    """The middles of bins of one width."""
    chance: tuple[float, ...]
    suspect: float


def spread(weights: NDArray[np.int64], heads: NDArray[np.bool_]) -> Spread | None:
    """None if there is no weight at all."""
    if not weights.any():
        return None
    weights = weights // np.gcd.reduce(weights)
    total, deviation = int(np.abs(weights).sum()), float(np.linalg.norm(weights))
    # Every bin holds equally many of the possible sums, or the picture would be jagged.
    width = max(1, round(_SHOWN * deviation / _BINS))
    chances = np.pad(np.exp(_log_chances(weights, total)), (0, -(total + 1) % width))
    sums = total - 2 * np.arange(len(chances))
    z = sums.reshape(-1, width).mean(1)[::-1] / deviation
    shown = np.abs(z) <= _SHOWN
    return Spread(
        tuple(z[shown].tolist()),
        tuple(chances.reshape(-1, width).sum(1)[::-1][shown].tolist()),
        float(np.where(heads, 1, -1) @ weights / deviation),
    )

"""The p-value of a watermark: the exact tail of a weighted sum of fair signs."""

import math

import numpy as np
from numpy.typing import NDArray

_ROUNDING = 1e-7  # in natural logarithms; far above the error that the recursion can gather


def log10_tail(weights: NDArray[np.int64], heads: NDArray[np.bool_]) -> float:
    """log10 of the chance that fair signs make Σ sign·weight as large as `heads` do, rounded up.

    This is a p-value whenever the weights were chosen without knowledge of the signs. The sum is
    as large when the weight on the wrong side is as small, so the recursion counts, in logarithms,
    the sign patterns with each such total. It takes time len(weights) × Σ|weight|.
    """
    if weights.dtype != np.int64:
        raise TypeError("the tail is exact only for whole weights")
    sizes = np.abs(weights[weights != 0])
    against = int(np.abs(weights[(weights > 0) != heads]).sum())
    log_patterns = np.full(against + 1, -np.inf)
    log_patterns[0] = 0.0
    for size in sizes[sizes <= against]:
        log_patterns[size:] = np.logaddexp(log_patterns[size:], log_patterns[:-size])
    log_p = float(np.logaddexp.reduce(log_patterns)) - len(sizes) * math.log(2)
    return min(0.0, (log_p + _ROUNDING) / math.log(10))

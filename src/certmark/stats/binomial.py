"""Exact statements about a number of votes among a fixed number of draws."""

from scipy.special import betainc, betaincinv

_ROUNDING = 1e-11  # far above the error of SciPy's incomplete beta function and its inverse


def lower_bound(votes: int, draws: int, alpha: float) -> float:
    """Clopper and Pearson's bound: it reaches the true probability with chance at most `alpha`."""
    if votes == 0 or alpha == 0:
        return 0.0
    return max(0.0, float(betaincinv(votes, draws - votes + 1, alpha)) - _ROUNDING)


def upper_tail(votes: int, draws: int, probability: float) -> float:
    """The chance of `votes` or more, rounded up."""
    if votes == 0:
        return 1.0
    return min(1.0, float(betainc(votes, draws - votes + 1, probability)) * (1 + 1e-9))

"""Exact statements about a number of votes among a fixed number of draws."""

from scipy.special import betainc, betaincinv

_ROUNDING = 1e-11


def lower_bound(votes: int, draws: int, alpha: float) -> float:
    """Clopper and Pearson's bound: it reaches the true probability with chance at most `alpha`."""
    if votes == 0 or alpha == 0:
        return 0.0
    estimate, step = float(betaincinv(votes, draws - votes + 1, alpha)), _ROUNDING
    # SciPy's inverse can be too high (it is at 999 misses in 10⁸), so it is only a first guess.
    while estimate > step:
        if upper_tail(votes, draws, estimate - step) <= alpha:
            return estimate - step
        step *= 2
    return 0.0


def upper_tail(votes: int, draws: int, probability: float) -> float:
    """The chance of `votes` or more, rounded up."""
    if votes == 0:
        return 1.0
    return min(1.0, float(betainc(votes, draws - votes + 1, probability)) * (1 + 1e-9))


def interval(successes: int, trials: int, alpha: float = 0.05) -> tuple[float, float]:
    """Clopper and Pearson's two-sided interval."""
    low, high = (lower_bound(each, trials, alpha / 2) for each in (successes, trials - successes))
    return low, 1 - high

"""Confidence intervals for a share of images, of which a run has seen a sample."""

import math
from dataclasses import dataclass

from scipy.special import betainc, betaln, xlog1py, xlogy

from certmark.stats.binomial import lower_bound

TAIL = 0.025
"""The chance that an interval misses on one given side."""

_EARLY_SHARE = 0.2  # of it, for stopping early; the last look then loses only 0.1 standard errors
_HALVINGS = 34


def anytime_lower_bound(successes: int, trials: int, alpha: float) -> float:
    """With chance at most `alpha`, it ever reaches the true share, however long the trials go on.

    Against a share s, the likelihood ratio averaged over all larger shares is a supermartingale if
    the truth is s or less. By Ville's inequality it then seldom reaches 1/alpha (Robbins, 1970).
    """
    failures, low, high = trials - successes, 0.0, successes / max(1, trials)
    for _ in range(_HALVINGS if successes else 0):
        share = (low + high) / 2
        above = math.log(betainc(failures + 1, successes + 1, 1 - share) / (1 - share))
        at_share = xlogy(successes, share) + xlog1py(failures, -share)
        refuted = betaln(successes + 1, failures + 1) + above - at_share >= -math.log(alpha)
        low, high = (share, high) if refuted else (low, share)
    return low


@dataclass(frozen=True)
class Intervals:
    """How one run's 95% intervals are made."""

    sequential: bool = False
    """Whether the run could have stopped on what it saw."""
    early: bool = False
    """Whether it did stop before its last image."""

    def of(
        self, successes: int, trials: int, alpha: float = 0, undecided: int = 0
    ) -> tuple[float, float]:
        """Each success may be false with chance `alpha`, and the `undecided` may yet succeed."""
        # If a share s truly succeeds, at most s + alpha·(1 − s) seem to.
        low = max(0.0, (self._lower(successes, trials) - alpha) / (1 - alpha))
        return low, 1 - self._lower(max(0, trials - successes - undecided), trials)

    def _lower(self, successes: int, trials: int) -> float:
        if self.early:
            return anytime_lower_bound(successes, trials, TAIL * _EARLY_SHARE)
        return lower_bound(successes, trials, TAIL * (1 - _EARLY_SHARE * self.sequential))

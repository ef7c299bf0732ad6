"""A lower confidence bound that stays valid however often it is looked at.

The looks are fixed before any draw, and share α between them. So the chance that *any* look
overstates the probability is at most α, and every rule for stopping is safe.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from certmark.stats.binomial import lower_bound

_FIRST_LOOK = 32
_GROWTH = 1.2
_LAST_LOOK_SHARE = 0.4  # the last look decides the close cases, so it gets more


def look_schedule(draws: int, growth: float = _GROWTH) -> tuple[int, ...]:
    """The numbers of draws at which the votes are examined. The last is `draws`."""
    looks, look = [], _FIRST_LOOK
    while look * math.sqrt(growth) < draws:
        looks.append(look)
        look = 16 * math.ceil(look * growth / 16)
    return (*looks, draws)


def share_alpha(alpha: float, looks: Sequence[int], probability: float) -> tuple[float, ...]:
    """An error rate for each look, `alpha` in all.

    A look gets none if even unanimous votes would be too few to show `probability`.
    """
    useful = [probability**look < alpha / len(looks) for look in looks[:-1]]
    if not any(useful):
        return (*(0.0 for _ in useful), alpha)
    each = alpha * (1 - _LAST_LOOK_SHARE) / sum(useful)
    return (*(each * is_useful for is_useful in useful), alpha * _LAST_LOOK_SHARE)


@dataclass(frozen=True)
class Band:
    """The probabilities from the previous band's `top` to this one's, and their error rates."""

    top: float
    alphas: tuple[float, ...]


@dataclass(frozen=True)
class Plan:
    """When to look, and at what error rate. The true probability lies in just one band, so each
    band may spend the whole of α in the way that suits it."""

    looks: tuple[int, ...]
    bands: tuple[Band, ...]

    @staticmethod
    def of(draws: int, alpha: float, targets: Iterable[float] = ()) -> "Plan":
        """A plan that is quickest at showing the probabilities in `targets`."""
        looks = look_schedule(draws)
        tops = sorted(set(targets))
        bands = [Band(top, share_alpha(alpha, looks, top)) for top in tops]
        bands.append(Band(1.0, share_alpha(alpha, looks, max(tops, default=0.5))))
        return Plan(looks, tuple(bands))

    @property
    def fingerprint(self) -> str:
        alphas = [f"{alpha:.9g}" for band in self.bands for alpha in band.alphas]
        return hashlib.sha256(repr((self.looks, alphas)).encode()).hexdigest()[:16]

    def best_possible(self) -> float:
        """The bound after unanimous votes at every look."""
        bound = RunningBound(self)
        for look, draws in enumerate(self.looks):
            bound.observe(look, draws)
        return bound.value


class RunningBound:
    """The lower bound on one image's probability, as its votes come in."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._best = [0.0] * len(plan.bands)

    def observe(self, look: int, votes: int) -> None:
        """Take in `votes`, counted over all the draws up to look number `look`."""
        draws = self._plan.looks[look]
        for number, band in enumerate(self._plan.bands):
            if self._best[number] < band.top:
                bound = lower_bound(votes, draws, band.alphas[look])
                self._best[number] = max(self._best[number], bound)

    @property
    def value(self) -> float:
        """Every probability below this has been ruled out by the tests of its own band."""
        cleared = 0.0
        for band, best in zip(self._plan.bands, self._best, strict=True):
            if best < band.top:
                return max(cleared, best)
            cleared = band.top
        return cleared

"""How many noisy copies of an image to draw, and what their votes prove.

A rule is a generator: it yields how many new draws it wants, is sent their votes, and returns its
verdict. What is proved rests on `sequential` alone. The choices made here only save draws.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import betainc, ndtr, ndtri

from certmark.stats.binomial import lower_bound, upper_tail
from certmark.stats.sequential import Plan, RunningBound, look_schedule, share_alpha

Votes = Counter[int]
T = TypeVar("T")
Sampling = Generator[int, Votes, T]

_MOST_SELECTION_DRAWS = 256
_DRAWS_FOR_A_PREDICTION = 1000  # spent on naming the class where no radius is to be had
_HOPELESS = 0.02  # give up on a target when the chance of reaching it falls below this
_SMALL_GAIN = 0.05  # of the radius
_SMALL_GAIN_IN_SIGMAS = 0.02
_REPORTED = ndtr([1.0, 2.0, 3.0]).tolist()  # without targets, the radii of these are shown
_WORTH_OF_RADIUS = 0.1  # about the σ that a radius gains when the draws grow e-fold


@dataclass(frozen=True)
class Verdict:
    prediction: int | None
    """None: abstained."""
    probability: float
    """A lower bound on the chance that a noisy copy gets `prediction`; 0 if there is none."""
    draws: int
    safe_levels: int = 0
    """Under splitting noise: the answer holds while pixels move by this many levels in all."""


class Pause(int):
    """A request for draws that can wait, because `verdict` holds without them."""

    verdict: Verdict
    worth: float
    """Roughly what each further draw adds to the number of radii that are shown."""

    def __new__(cls, draws: int, verdict: Verdict, worth: float) -> "Pause":
        pause = super().__new__(cls, draws)
        pause.verdict, pause.worth = verdict, worth
        return pause


def likely_draws(sampling: Sampling[Verdict], share: float) -> int:
    """How many a rule takes if class 0 gets just this share of the votes."""
    drawn, votes, wanted = 0, 0, next(sampling)
    while True:
        drawn += wanted
        more = round(share * drawn) - votes
        votes += more
        rest = wanted - more
        try:
            wanted = sampling.send(Votes({0: more, 1: rest // 2, 2: rest - rest // 2}))
        except StopIteration:
            return drawn


def selection_draws(draws: int) -> int:
    """The most of an image's `draws` that go to choosing its class."""
    return max(1, min(_MOST_SELECTION_DRAWS, draws // 10))


def choose_candidate(most_draws: int) -> Sampling[tuple[int, int]]:
    """The class to test, and the draws spent. These draws are never used again."""
    votes, drawn = Votes(), 0
    while True:
        more = min(max(16, drawn), most_draws - drawn)
        votes.update((yield more))
        drawn += more
        candidate = min(votes, key=lambda label: (-votes[label], label))
        top, second = votes[candidate], _best_rival(votes, candidate)
        if drawn == most_draws or top - second >= 3 * math.sqrt(top + second):
            return candidate, drawn


def _best_rival(votes: Votes, candidate: int) -> int:
    return max((count for label, count in votes.items() if label != candidate), default=0)


class CertifyRule:
    """Bounds the top class's probability. The bound is too high with chance at most `alpha`.

    `majority` is the least probability that shows a class to be the top one. With `targets`, the
    rule stops when each of those probabilities is shown or out of reach; without, when more draws
    would add little to `radius`. Another `plan` is for comparing plans.
    """

    def __init__(
        self,
        draws: int,
        alpha: float,
        majority: float,
        targets: Sequence[float] = (),
        plan: Plan | None = None,
        radius: Callable[[float], float] = ndtri,
    ) -> None:
        self._radius, self._typical_radius = radius, float(radius(float(ndtr(1))))
        self._selection = selection_draws(draws)
        self._majority = majority
        self._targets = sorted(targets)
        self.plan = plan or Plan.of(draws - self._selection, alpha, [majority, *targets])
        self._looks = np.array(self.plan.looks)
        self._votes_needed = cache(self._votes_to_show)

    def can_succeed(self) -> bool:
        return self.plan.best_possible() >= max([self._majority, *self._targets])

    def sample(self, label: int | None) -> Sampling[Verdict]:
        """A `label` can cut the sampling short when the image is already wrong, and no more."""
        candidate, selection = yield from choose_candidate(self._selection)
        bound, right = RunningBound(self.plan), label in (None, candidate)
        votes, wanted = 0, self.plan.looks[0]
        for look, drawn in enumerate(self.plan.looks):
            votes += (yield wanted)[candidate]
            bound.observe(look, votes)
            verdict = Verdict(candidate, bound.value, selection + drawn)
            if bound.value < self._majority:
                verdict = Verdict(None, 0.0, verdict.draws)
            if (worth := self._worth_of_more(bound.value, votes, look, right)) is None:
                break
            wanted = Pause(self.plan.looks[look + 1] - drawn, verdict, worth * right)
        return verdict

    def _worth_of_more(self, bound: float, votes: int, look: int, right: bool) -> float | None:
        """None: too little to go on."""
        drawn, named = self.plan.looks[look], bound >= self._majority
        if drawn == self.plan.looks[-1]:
            return None
        if not right and (named or drawn >= _DRAWS_FOR_A_PREDICTION):
            return None
        if named and not self._targets:
            if not self._gain_is_large(bound, votes, drawn):
                return None
            mark = next((each for each in _REPORTED if each > bound), 1.0)
            return _WORTH_OF_RADIUS / drawn + self._worth(self._chances(mark, votes, look), look)
        goals = self._targets
        if not named and (not goals or drawn < _DRAWS_FOR_A_PREDICTION):
            goals = [self._majority]
        if (goal := next((each for each in goals if each > bound), None)) is None:
            return None
        chances = self._chances(goal, votes, look)
        return None if chances[-1] < _HOPELESS and votes < drawn else self._worth(chances, look)

    def _worth(self, chances: NDArray[np.float64], look: int) -> float:
        return float(np.max(chances / (self._looks[look + 1 :] - self._looks[look])))

    def _chances(self, target: float, votes: int, look: int) -> NDArray[np.float64]:
        """Roughly the chance that each later look has the votes that show `target`."""
        drawn, later = self.plan.looks[look], self._looks[look + 1 :]
        rate = (self._votes_needed(target)[look + 1 :] - votes) / (later - drawn)
        # Jeffreys' posterior, widened for the chance in the draws to come.
        weight = (later - drawn) / later
        shapes = (drawn - votes + 0.5) * weight, (votes + 0.5) * weight
        chances: NDArray[np.float64] = betainc(*shapes, np.clip(1 - rate, 0, 1))
        return chances

    def _votes_to_show(self, target: float) -> NDArray[np.int64]:
        alphas = next(band.alphas for band in self.plan.bands if band.top >= target)
        looks = zip(self.plan.looks, alphas, strict=True)
        return np.array([_fewest_votes(target, draws, alpha) for draws, alpha in looks])

    def _gain_is_large(self, bound: float, votes: int, drawn: int) -> bool:
        last = self.plan.looks[-1]
        prospect = lower_bound(votes * last // drawn, last, self.plan.bands[-1].alphas[-1])
        now, then = float(self._radius(bound)), float(self._radius(max(bound, prospect)))
        return then - now > max(_SMALL_GAIN * then, _SMALL_GAIN_IN_SIGMAS * self._typical_radius)


def _fewest_votes(probability: float, draws: int, alpha: float) -> int:
    """That show `probability`; more than `draws` if none do."""
    if alpha == 0:
        return draws + 1
    return bisect_left(range(draws + 1), -alpha, key=lambda k: -upper_tail(k, draws, probability))


class PredictRule:
    """Names the most probable class, or abstains. Names another with chance at most `alpha`.

    `sampler_error` is the total variation between the noise drawn and the ideal.
    """

    def __init__(self, draws: int, alpha: float, sampler_error: float = 0.0) -> None:
        self._selection = selection_draws(draws)
        # A class that is not the top one either gets under `rare` of all the votes, or at most
        # `tie` of those that go to it or to the top one. An answer must refute both.
        self._rare = math.sqrt(sampler_error)
        self._tie = tie = min(1.0, 0.5 + self._rare)
        self._looks = look_schedule(draws - self._selection, growth=2)
        self._alphas = share_alpha(alpha, self._looks, tie)

    def can_succeed(self) -> bool:
        return upper_tail(self._looks[-1], self._looks[-1], self._tie) <= self._alphas[-1]

    def sample(self, against: int | None = None) -> Sampling[Verdict]:
        """Another class need only beat `against`, and so shows only that it is not the top one."""
        candidate, selection = yield from choose_candidate(self._selection)
        votes, drawn = Votes(), 0
        for draws, alpha in zip(self._looks, self._alphas, strict=True):
            votes.update((yield draws - drawn))
            drawn = draws
            alone = against is not None and against != candidate
            rival = votes[against or 0] if alone else _best_rival(votes, candidate)
            contested = votes[candidate] + rival
            nulls = (contested, self._tie), (drawn, self._rare)
            if alpha > 0 and max(upper_tail(votes[candidate], *each) for each in nulls) <= alpha:
                return Verdict(candidate, 0.0, selection + drawn)
        return Verdict(None, 0.0, selection + drawn)

"""`--attack`: searching for changes that flip the smoothed classifier, as an upper bound."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from certmark.data.conversion import Conversion
from certmark.data.images import Batch
from certmark.data.pictures import conversions, given_pixels
from certmark.errors import BudgetSpent
from certmark.models.classifier import Classifier
from certmark.noise import GridSampler
from certmark.progress import progress
from certmark.randomness import derive_seed, new_secret
from certmark.smoothing.accuracies import Scoring
from certmark.smoothing.certificates import Certificate, naming_images
from certmark.smoothing.directions import ByGradients, ByQueries, Direction, has_module
from certmark.smoothing.engine import Job
from certmark.smoothing.perturbations import furthest_along, in_whole_levels, length
from certmark.smoothing.predict import rule_for_predicting
from certmark.smoothing.sample import Sample
from certmark.smoothing.smoothed import Smoothed

FALSE_ALARM = 1e-6
"""The chance, for each image, that a flip is reported and is none."""

_STEPS = 20  # at each radius
_HALVINGS = 3
_MOST_DRAWS, _FEWEST_DRAWS = 2000, 64  # to confirm a flip; the most can show a share of 56%
_INSIDE = 0.999  # so that rounding to float32 leaves a change in its ball


@dataclass(frozen=True)
class Flip:
    index: int
    distance: float
    """The norm of the smallest change found, in the pixels that the caller gave."""
    prediction: int
    """A class that then gets more votes than the certified one."""
    inside: bool
    """Whether that is within the certified radius, so that the certificate is false."""


@dataclass(frozen=True)
class AfterAttack:
    radius: float
    accuracy: float | None
    """The share of all images that are right, and were not flipped within this radius."""
    unflipped: float
    """The share that were answered and not flipped. Wrong answers are not attacked."""
    low: float
    high: float

    @property
    def share(self) -> float:
        return self.unflipped if self.accuracy is None else self.accuracy


@dataclass(frozen=True)
class Attack:
    method: str
    """`gradients` or `queries`."""
    untried: int
    """Images that time or the budget cut short. They count as not flipped."""
    flips: tuple[Flip, ...]
    counterexamples: dict[int, Batch] = field(default_factory=dict, repr=False, compare=False)
    """For each false certificate's index, the changed picture, from 0 to 1. Only in Python."""

    @property
    def broken(self) -> list[Flip]:
        return [each for each in self.flips if each.inside]

    def at_radius(
        self, rows: Sequence[Certificate], radius: float, scoring: Scoring
    ) -> AfterAttack:
        flipped = sum(each.distance <= radius for each in self.flips)
        held = sum(row.is_right for row in rows) - flipped
        unflipped = sum(row.prediction is not None for row in rows) - flipped
        undecided = sum(row.prediction is None and not row.finished for row in rows)
        accuracy = None if rows[0].label is None else held / len(rows)
        interval = scoring.intervals.of(held, len(rows), undecided=undecided)
        return AfterAttack(radius, accuracy, unflipped / len(rows), *interval)

    def notes(self) -> Iterator[str]:
        if self.untried:
            yield (
                f"time or the budget ended the attack before it had finished {self.untried:,} "
                "images, which count as not flipped"
            )


def most_passes(radii: int, model: Classifier) -> int:
    """For one image, and so many radii besides its own. A gradient costs about three passes."""
    step = 3 * ByGradients.draws if has_module(model) else ByQueries.draws
    return (radii + 1) * _STEPS * step + (radii + 1 + _HALVINGS) * _MOST_DRAWS


def about_broken(broken: Sequence[Flip]) -> str:
    return (
        "FALSE CERTIFICATE: the attack changed the answer inside the certified radius of "
        f"{naming_images([each.index for each in broken])}. Fresh draws confirmed it."
    )


def attack(
    smoothed: Smoothed,
    direction: Direction,
    data: Sample,
    rows: Sequence[Certificate],
    radii: Sequence[float],
    norm: float,
    seed: int | None,
    deadline: float,
) -> Attack:
    """Each right answer is attacked at its own certified radius, and then at the larger `radii`."""
    targets = [row for row in rows if row.is_right]
    flips, examples, done = list[Flip](), dict[int, Batch](), 0
    with progress("Attacking", len(targets)) as advance, suppress(BudgetSpent, _OutOfTime):
        for row in targets:
            one = data.exact.subset(np.array([row.index]))
            tried = sorted({row.radius, *(each for each in radii if each > row.radius)} - {0})
            queries = smoothed.client.meter.left // (len(targets) - done)
            secret = derive_seed(new_secret("attack", seed), row.index, bits=256).to_bytes(32)
            search = _Search(
                smoothed, direction, row, given_pixels(one), conversions(one)[0], norm, secret
            )
            if found := search.run(tried, queries, deadline):
                flips.append(found[0])
                examples |= {row.index: found[1]} if found[0].inside else {}
            done += 1
            advance(1)
    return Attack(direction.method, len(targets) - done, tuple(flips), examples)


class _OutOfTime(Exception):
    pass


@dataclass
class _Search:
    """On one picture, in its own pixels, since that is where its radius holds."""

    smoothed: Smoothed
    direction: Direction
    row: Certificate
    given: Batch
    conversion: Conversion
    norm: float
    secret: bytes
    _confirmations: int = 0

    def run(
        self, radii: Sequence[float], queries: int, deadline: float
    ) -> tuple[Flip, Batch] | None:
        """Half of the `queries` are for the search, and half for confirming what it finds."""
        attempts = len(radii) + _HALVINGS
        steps = min(_STEPS, max(1, queries // (2 * max(1, len(radii)) * self.direction.draws)))
        draws = min(_MOST_DRAWS, max(_FEWEST_DRAWS, queries // (2 * attempts)))
        failed = 0.0
        for radius, change in zip(radii, self._changes(radii, steps, deadline), strict=True):
            if found := self._confirmed(change, radius, draws, attempts):
                for _ in range(_HALVINGS):
                    middle = (failed + found[0].distance) / 2
                    nearer = self._confirmed(change * (middle / radius), middle, draws, attempts)
                    found, failed = (nearer, failed) if nearer else (found, middle)
                return found
            failed = radius
        return None

    def _changes(self, radii: Sequence[float], steps: int, deadline: float) -> Iterator[Batch]:
        """One for each radius, by dual averaging: the point of the ball that lies furthest along
        the sum of the directions so far. Unlike a projection, that is simple in every norm."""
        assert self.row.prediction is not None
        random = np.random.default_rng(derive_seed(self.secret, "search"))
        total, change = np.zeros_like(self.given), np.zeros_like(self.given)
        for radius in radii:
            for _ in range(steps):
                if time.monotonic() > deadline:
                    raise _OutOfTime
                image = self.conversion.from_given(self.given + change)
                slope = self.direction.away_from(self.row.prediction, image, random)
                slope = self.conversion.to_given(slope)
                total = self.direction.memory * total + slope / (length(slope, 2) or math.inf)
                change = furthest_along(total, self.given, radius * _INSIDE, self.norm)
            yield change

    def _confirmed(
        self, change: Batch, radius: float, draws: int, attempts: int
    ) -> tuple[Flip, Batch] | None:
        """By the test of `predict`, on the certified classifier, under noise that is new."""
        sampler = self.smoothed.sampler
        if not isinstance(sampler, GridSampler):
            change, draws = in_whole_levels(change, radius, self.norm), sampler.noise.passes
        image = self.conversion.from_given(changed := (self.given + change).clip(0, 1))
        rule = rule_for_predicting(sampler, image.size, draws, FALSE_ALARM / attempts)
        self._confirmations += 1
        job = Job(self._confirmations, image, rule.sample(self.row.prediction), self.secret)
        ((_, verdict),) = self.smoothed.sample([job], draws)
        if verdict.prediction is None or verdict.prediction == self.row.prediction:
            return None
        distance = length(changed - self.given, self.norm)
        if not isinstance(sampler, GridSampler):  # whole levels fit exactly, and float32 may not
            distance = min(distance, radius)
        inside = distance <= self.row.radius
        return Flip(self.row.index, distance, verdict.prediction, inside), changed

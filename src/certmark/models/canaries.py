"""Images with known answers, for checking a model against its export, its past and itself."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Batch, Shape
from certmark.models.answers import Answers

_COUNT = 24
_MASKED = 1000  # a logit this far below the top one is no score
_WIDEST_SPREAD = 60  # beyond it a class has no probability, even in float32
# Two roundings' worth in float16 and bfloat16, as a share of a value: a sum rounds many times.
_HALF_STEPS = {"bfloat16": 2 * 2.0**-7, "float16": 2 * 2.0**-10}
LOOSE = 0.01
"""A tolerance that allows for other hardware."""


def fixed_canaries(shape: Shape) -> Batch:
    """Blotches under noise from none to strong, on the 1/255 grid. Stored runs rely on them."""
    channels, height, width = shape
    random = np.random.RandomState(0)  # its stream, unlike a Generator's, never changes
    blotches = random.uniform(-0.4, 1.2, (_COUNT, 1, 6, 6)) + random.normal(
        0, 0.15, (_COUNT, channels, 6, 6)
    )
    rows, columns = (np.arange(side) * 6 // side for side in (height, width))
    pictures = blotches.clip(0, 1)[:, :, rows[:, None], columns]
    strength = np.linspace(0, 1, _COUNT).reshape(-1, 1, 1, 1) ** 2
    noisy = pictures + strength * random.standard_normal(pictures.shape)
    return np.ascontiguousarray(np.rint(noisy * 255) / 255, np.float32)


def telling_canaries(images: Batch, count: int) -> Batch:
    """Noisy blends of the task's own images. A model gives them many classes, where it may give
    the fixed ones only one, and two good models differ on them, as they seldom do on clean ones."""
    random, places = np.random.RandomState(1), np.arange(count)
    share = random.uniform(0.5, 0.8, (count, 1, 1, 1))
    first, second = (images.take(at, 0, mode="wrap") for at in (places, random.permutation(count)))
    noisy = share * first + (1 - share) * second + random.normal(0, 0.08, first.shape)
    return np.ascontiguousarray(np.rint(noisy.clip(0, 1) * 255) / 255, np.float32)


def half_precision_in(answers: Answers) -> str | None:
    """The half-precision type that every logit fits, as those of a wider type never all do."""
    if answers.logits is None or len(values := np.unique(_given(answers) * answers.logits)) < 16:
        return None
    if (values * 16 % 1 == 0).all():  # as counts are, or a toy's scores
        return None
    if not (values.astype(np.float32).view(np.uint32) & 0xFFFF).any():  # float32's upper half
        return "bfloat16"
    with np.errstate(over="ignore"):
        return "float16" if (values.astype(np.float16) == values).all() else None


class Expectation:
    """What a model answered to some images, and how far rounding alone may move that.

    The yardstick comes from all of them, never from the few that one check happens to send.
    """

    def __init__(self, answers: Answers, tolerance: float) -> None:
        self.answers, self._tipped = answers, set[int]()
        half = half_precision_in(answers)
        self._tolerance = max(tolerance, LOOSE) if half else tolerance
        self._step = _HALF_STEPS[half] if half else 1e-5
        self.labels_only = answers.logits is None or bool((_given(answers).sum(1) == 1).all())

    def met_by(self, now: Answers, rows: slice | NDArray[np.int64] = slice(None)) -> bool:
        """`now` answers those `rows`."""
        before = self.answers[rows]
        if self.labels_only or now.logits is None:
            places = np.arange(len(self.answers.labels))[rows]
            self._tipped.update(places[before.labels != now.labels].tolist())
            # Where rounding is coarse, one image in twenty may lie close enough to be tipped.
            allowed = -(-len(self.answers.labels) // 20) if self._tolerance >= LOOSE else 0
            return len(self._tipped) <= allowed
        width = max(before.width, now.width)
        before, now = (replace(e, logits=e.widened(width, e.absent)) for e in (before, now))
        first, second = _filled(before, now), _filled(now, before)
        slack = self._tolerance * self._spread() + self._step * np.abs(first.max(1, keepdims=True))
        close = (np.abs(first - second) <= slack) | ~(_given(before) | _given(now))
        if not close.all() and (step := self._last_decimal()):
            close |= np.abs(np.exp(first) - np.exp(second)) <= 1.1 * step
        return bool(close.all())

    def _spread(self) -> float:
        """From the best logit to a middling one, so that no huge or masked logit sets the scale."""
        logits = self.answers.logits
        assert logits is not None
        ranked = -np.sort(-logits)
        middle = np.maximum(1, _given(self.answers).sum(1) // 2)
        gaps = ranked[:, 0] - ranked[np.arange(len(ranked)), middle]
        return float(np.minimum(gaps, _WIDEST_SPREAD)[_given(self.answers).sum(1) > 1].max())

    def _last_decimal(self) -> float:
        """Servers round probabilities for print. A move by one in the last place is no change."""
        assert self.answers.logits is not None
        if self.answers.absent < -_MASKED:  # they are logits
            return 0
        chances = np.exp(self.answers.logits.astype(np.float64))
        steps = (10.0**-places for places in range(2, 5))
        return next(
            (s for s in steps if np.abs(chances / s - np.rint(chances / s)).max() < 0.02), 0
        )


def _given(answers: Answers) -> NDArray[np.bool_]:
    assert answers.logits is not None
    best = answers.logits.max(1, keepdims=True)
    return np.asarray((answers.logits > answers.absent + 1) & (answers.logits > best - _MASKED))


def _filled(answers: Answers, other: Answers) -> Batch:
    """A class that is not among the best few may have had any logit up to the least of theirs."""
    assert answers.logits is not None and other.logits is not None
    least = np.where(given := _given(answers), answers.logits, np.inf).min(1, keepdims=True)
    return np.where(given, answers.logits, np.minimum(least, other.logits))

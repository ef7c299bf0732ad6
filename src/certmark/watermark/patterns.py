"""Memorised coins: plaid patterns that the model's backbone takes for one class or for another.

A pattern is a few waves, so it owes nothing to any image, and can be drawn afresh for every query.
Its coin picks one of two targets for its features. Whatever a suspect's classes are, patterns with
one target get like answers. Pilots, whose targets depend on no coin, show which answers those are.
"""

import math
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from certmark.data.images import Batch, Indices, Shape
from certmark.errors import damaged
from certmark.models.answers import REFUSED, Answers
from certmark.randomness import derive_seed
from certmark.stats.densities import Reals
from certmark.watermark.key import Arrays
from certmark.watermark.parts import has_patterns
from certmark.watermark.probes import MOST_COINS, is_small

FIRST_COIN = 2**15  # after those in the weights
USUAL_COINS, SMALL_COINS, USUAL_RESERVE, PILOTS = 256, 128, 64, 32

# These were chosen on a ResNet-18 and a ViT at 128 pixels, and on a small network for digits.
_TARGETS = 4
# Networks for small pictures seldom pool, so their patterns differ in detail, and hardly move.
_WAVES, _SMALL_WAVES = 2, 16
_SMALL_CONTRAST, _SMALL_JITTER = 1.6, 0.15
_MOST_CYCLES, _SHORTEST_PERIOD, _OCTAVES = 24, 3.5, 2
_CONTRAST = 0.8
_ZOOM, _SHIFT = 0.12, 1 / 14  # as much as an ImageNet crop, and as a thief's shift
_LARGEST_SIDE = 4096
_COMPONENTS, _REFINEMENTS = 16, 4


@dataclass(frozen=True)
class Patterns:
    """The pilots come first, then the usual test's patterns, and then the reserve's."""

    cycles: NDArray[np.float32]
    """Of each wave, down and across the image."""
    colours: NDArray[np.float32]
    grounds: NDArray[np.float32]
    targets: Indices
    """Each pattern's on tails, and on heads. A pilot has one twice."""
    size: Indices
    counts: Indices
    """Of pilots, usual coins and reserved ones."""

    @classmethod
    def choose(
        cls, shape: Shape, classes: int, coins: int, reserve: int, chance: bytes, attempt: int = 0
    ) -> Self:
        random = np.random.default_rng(derive_seed(chance, "patterns" + "+" * attempt))
        (channels, *size), small = shape, is_small(shape)
        waves = (
            (count := PILOTS + coins + reserve),
            _SMALL_WAVES if small else _WAVES * (1 + (channels == 1)),
        )
        most = min(_MOST_CYCLES, min(size) / _SHORTEST_PERIOD)
        lengths = most * 2 ** (-_OCTAVES * random.random(waves))
        angles = math.pi / 2 * random.random(waves)
        colours = random.normal(size=(*waves, channels))
        contrast = _SMALL_CONTRAST if small else _CONTRAST
        colours *= contrast / math.sqrt(waves[1]) / np.linalg.norm(colours, axis=2, keepdims=True)
        every = np.arange(min(_TARGETS, classes))
        targets = random.permuted(np.tile(every, (count, 1)), axis=1)[:, :2]
        targets[:PILOTS] = np.resize(every, PILOTS)[:, None]
        return cls(
            np.stack([lengths * np.cos(angles), lengths * np.sin(angles)], 2).astype(np.float32),
            colours.astype(np.float32),
            random.uniform(0.25, 0.75, (count, channels)).astype(np.float32),
            targets,
            np.array(size),
            np.array([PILOTS, coins, reserve]),
        )

    def arrays(self) -> Arrays:
        return {f"patterns_{name}": array for name, array in vars(self).items()}

    @classmethod
    def of(cls, arrays: Arrays) -> Self | None:
        if not has_patterns(arrays):
            return None
        with damaged("the key's patterns"):
            held = cls(*(arrays[f"patterns_{each.name}"] for each in fields(cls)))
            count, (pilots, coins, reserve) = len(held.targets), held.counts.tolist()
            waves, channels = held.colours.shape[1:]
            shapes = [each.shape for each in vars(held).values()]
            # A claimant's key is not to be trusted.
            if not (
                shapes
                == [
                    (count, waves, 2),
                    (count, waves, channels),
                    (count, channels),
                    (count, 2),
                    (2,),
                    (3,),
                ]
                and all(each.dtype == np.int64 for each in (held.targets, held.size, held.counts))
                and pilots == PILOTS == count - coins - reserve
                and 0 <= reserve <= coins <= MOST_COINS
                and 0 <= held.targets.min() <= held.targets.max() < _TARGETS
                and 0 < held.size.min() <= held.size.max() <= _LARGEST_SIDE
                and max(waves, channels) <= _SMALL_WAVES
            ):
                raise ValueError("they are not as `mark` makes them")
        return held

    @property
    def pilots(self) -> int:
        return int(self.counts[0])

    @property
    def coins(self) -> int:
        return int(self.counts[1])

    @property
    def reserve(self) -> int:
        return int(self.counts[2])

    @property
    def small(self) -> bool:
        return is_small((self.colours.shape[2], *self.size))

    def chosen(self, heads: NDArray[np.bool_]) -> Indices:
        """Every pattern's target."""
        return np.where(np.pad(heads, (self.pilots, 0)), self.targets[:, 1], self.targets[:, 0])

    def with_looks(self, other: Self, rows: Indices) -> Self:
        """These `rows` keep their targets, and look like the `other`'s."""
        looks = {name: getattr(self, name).copy() for name in ("cycles", "colours", "grounds")}
        for name, each in looks.items():
            each[rows] = getattr(other, name)[rows]
        return replace(self, **looks)

    def draw(self, rows: Indices, jitter: Reals, contrasts: Reals | None = None) -> Batch:
        """`jitter` has a zoom and two shifts for each, from −1 to 1. A mirror image of a pattern is
        the same pattern with another shift."""
        jitter = jitter * (_SMALL_JITTER if self.small else 1)
        zoom = np.exp(_ZOOM * jitter[:, :1])
        waves = []
        for axis, side in enumerate(self.size):
            places = ((np.arange(side) + 0.5) / side - 0.5 + _SHIFT * jitter[:, [axis + 1]]) * zoom
            waves.append(np.cos(2 * math.pi * self.cycles[rows, :, axis, None] * places[:, None]))
        colours = self.colours[rows] * (1 if contrasts is None else contrasts[:, None, None])
        down = np.einsum("nwc,nwy->ncyw", colours, waves[0]).astype(np.float32)
        images = down @ waves[1][:, None].astype(np.float32) + self.grounds[rows, :, None, None]
        return np.asarray(images.clip(0, 1))

    def weigh(self, answers: Answers, asked: Indices, rows: Indices) -> list[Reals]:
        """How strongly the labels, and then any scores, suggest heads for these `rows`.

        `asked` is the pattern of each answer. A pattern that was always refused has no weight.
        """
        given = answers.labels != REFUSED
        if not given.any():
            return [np.zeros(len(rows))]
        _, labels = np.unique(answers.labels[given], return_inverse=True)
        tables = [np.eye(labels.max() + 1)[labels]]
        if answers.logits is not None:
            tables.append(centred_scores(answers[np.flatnonzero(given)]))
        shown, places = np.unique(asked[given], return_inverse=True)
        means = np.eye(len(shown))[places].T / np.bincount(places)[:, None]
        statistics = []
        for table in tables:
            weights = np.zeros(len(self.targets))
            weights[shown] = _likeness(_whitened(means @ table), self.targets[shown])
            statistics.append(weights[rows])
        return statistics


def centred_scores(answers: Answers) -> Reals:
    """A class that an answer leaves out counts as a little below the least that it names."""
    assert answers.logits is not None
    scores = answers.logits.astype(np.float64)
    absent = (scores <= answers.absent) & (scores < scores.max(1, keepdims=True))
    scores = np.where(absent, np.where(absent, np.inf, scores).min(1, keepdims=True) - 1, scores)
    return np.asarray(scores - scores.mean(1, keepdims=True))


def _whitened(table: Reals) -> Reals:
    """Far rows are drawn in first, since a thief's model can give huge scores to odd images."""
    table = table - np.median(table, 0)
    lengths = np.linalg.norm(table, axis=1, keepdims=True)
    if (usual := np.median(lengths)) > 0:
        table = table / np.maximum(1, lengths / (2 * usual))
    left, values, _ = np.linalg.svd(table - table.mean(0), full_matrices=False)
    left, values = left[:, :_COMPONENTS], values[:_COMPONENTS]
    return np.asarray(left * values / np.sqrt(values**2 + 0.1 * np.mean(values**2) + 1e-18))


def _likeness(points: Reals, targets: Indices) -> Reals:
    """How much nearer each point is to its second target's centre than to its first's.

    The centres start as the pilots', and are refined by expectation-maximisation. No point counts
    in the centres that it is compared with, or it would confirm its own guess.
    """
    sides = np.eye(targets.max() + 1)[targets.T]
    shares = sides[0] * (targets[:, :1] == targets[:, 1:])
    for _ in range(_REFINEMENTS):
        sums = (shares.T @ points)[None] - shares[:, :, None] * points[:, None]
        centres = sums / (shares.sum(0) - shares + 1)[:, :, None]
        distances = (np.square(points[:, None] - centres).sum(2) * sides).sum(2)
        nearer = distances[0] - distances[1]
        heads = expit(nearer / (2 * distances.min(0).mean() / points.shape[1] + 1e-18))[:, None]
        shares = (1 - heads) * sides[0] + heads * sides[1]
    limit = np.quantile(np.abs(nearer), 0.75) or np.inf
    return np.asarray(np.where(np.abs(nearer) > 1e-12, nearer.clip(-limit, limit), 0))

"""The private images that coins live on. They are fixed before any coin exists."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Images, Indices, to_levels
from certmark.errors import InputError
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.randomness import derive_seed

FEWEST_COINS = 64
MOST_COINS = 4096
_USUAL_COINS = 768
_SMALL_IMAGE = 3 * 64 * 64  # above it, training on single images is slow and costs points
_FEWEST_IMAGES_PER_COIN = 8
_FEWEST_RESERVED, _USUAL_RESERVED = 32, 64
_FEWEST_BESIDE_A_RESERVE = 128
_USUAL_CONTROLS = 48
_MOST_BYTES = 95_000_000


@dataclass(frozen=True)
class Probes:
    images: NDArray[np.uint8]
    """Training images that the model nearly gets wrong. Each is a unit, with a coin of its own."""
    own: Indices
    """Each image's class, which is recovered on tails."""
    rival: Indices
    """The model's best other class, which takes over on heads."""
    controls: NDArray[np.uint8]
    """Easy images, with no coin. They show which of a suspect's classes is which."""
    control_labels: Indices
    classes: Indices
    """One number: how many the model has."""

    @property
    def coins(self) -> int:
        return len(self.own)

    def first(self, coins: int, controls: int) -> "Probes":
        return replace(
            self,
            images=self.images[:coins],
            own=self.own[:coins],
            rival=self.rival[:coins],
            controls=self.controls[:controls],
            control_labels=self.control_labels[:controls],
        )


@dataclass(frozen=True)
class Survey:
    """What the unmarked model makes of each training image."""

    rival: Indices
    margin: NDArray[np.float32]
    """The logit of the image's own class, less the rival's."""
    classes: int


def is_small(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) <= _SMALL_IMAGE


def suits_probes(images: Images) -> bool:
    small = is_small(images.shape) and images.labels is not None
    return small and len(set(images.digests)) >= _FEWEST_IMAGES_PER_COIN * FEWEST_COINS


def checked_coins(asked: int | None) -> int | None:
    if asked is not None and not FEWEST_COINS <= asked <= MOST_COINS:
        raise InputError(f"--coins is from {FEWEST_COINS} to {MOST_COINS}, not {asked}")
    return asked


def checked_reserve(asked: int | None, coins: int) -> int | None:
    """Fewer than the least could not reach the usual α."""
    if asked and not _FEWEST_RESERVED <= asked <= coins:
        raise InputError(f"--reserve is 0, or from {_FEWEST_RESERVED} to {coins}, not {asked}")
    return asked


def coins_for(images: Images, asked: int | None, reserve: int | None) -> int:
    """The coins asked for, or else the usual number as far as the data has room."""
    distinct = len(set(images.digests))
    needed = _FEWEST_IMAGES_PER_COIN * (checked_coins(asked) or FEWEST_COINS)
    if distinct < needed:
        raise InputError(
            f"too little data: marking needs {needed} different training images, "
            f"and {images.name} leaves {distinct}"
        )
    reserved = _FEWEST_RESERVED * bears_a_reserve(images) if reserve is None else reserve
    bearable = max(_bearable(images) - reserved, reserved)  # no reserve outnumbers the others
    return asked or max(
        FEWEST_COINS, min(_USUAL_COINS, bearable, distinct // _FEWEST_IMAGES_PER_COIN)
    )


def _bearable(images: Images) -> int:
    """Few images hold a model less still, so they can bear fewer coins."""
    return FEWEST_COINS + len(set(images.digests)) // 40


def bears_a_reserve(images: Images) -> bool:
    """If not, the usual test needs every coin."""
    return _bearable(images) >= _FEWEST_BESIDE_A_RESERVE + _FEWEST_RESERVED


def reserve_for(images: Images, coins: int, asked: int | None) -> int:
    """Coins beside the others."""
    if asked is None:
        return max(_FEWEST_RESERVED, min(_USUAL_RESERVED, coins // 4)) * bears_a_reserve(images)
    return checked_reserve(asked, coins) or 0


def survey(classifier: Classifier, images: Images) -> Survey:
    labels = images.required_labels("mark")
    rivals, margins, done = [], [], 0
    for answers in Client(classifier).stream(images):
        if answers.logits is None:
            raise InputError("the model gives only labels, and marking needs its scores")
        logits, rows = answers.logits.copy(), np.arange(len(answers.labels))
        own = rows, labels[done + rows]
        own_logits, logits[own] = logits[own], -math.inf
        rivals.append(logits.argmax(1))
        margins.append(own_logits - logits.max(1))
        done += len(rows)
    return Survey(np.concatenate(rivals), np.concatenate(margins), logits.shape[1])


def room_left(images: Images, taken: int) -> int:
    """How many more images a key can hold, beside a few megabytes of other arrays."""
    return (_MOST_BYTES - 10_000_000) // images.dimension - taken


def by_closeness(images: Images, found: Survey) -> Indices:
    """One row for each distinct image, the nearest to a boundary first."""
    distinct = images.first_copies()
    return np.asarray(distinct[np.argsort(np.abs(found.margin[distinct]), kind="stable")])


def select(images: Images, found: Survey, closest: Indices, *counts: int) -> list[Probes]:
    """Sets of so many probes, with no image in common.

    Images near a boundary cost the least accuracy to move across it. They are dealt out at random,
    so that the sets, and any first part of one, are alike.
    """
    labels, total = images.required_labels("mark"), sum(counts)
    random, rest = np.random.default_rng(derive_seed(images.fingerprint)), closest[total:]
    dealt = random.permutation(closest[:total])
    # Any image of the surer half may be a control, so a thief cannot spoil them at a small cost.
    rest = random.permutation(rest)
    easy = rest[np.argsort(found.margin[rest] < np.median(found.margin[rest]), kind="stable")]
    # With many classes, each needs a control of its own.
    spare = min(_MOST_BYTES // images.dimension - total, len(easy) // 2)
    sets = []
    for chosen in np.split(dealt, np.cumsum(counts)[:-1]):
        own, rival = labels[chosen], found.rival[chosen]
        uses = np.bincount(np.append(own, rival), minlength=found.classes)
        wanted = min(np.count_nonzero(uses), spare * len(chosen) // total)
        controls = easy[_in_turn(labels[easy], uses)[: max(_USUAL_CONTROLS, wanted)]]
        easy = easy[~np.isin(easy, controls)]
        pixels = to_levels(images.batch(chosen)), to_levels(images.batch(controls))
        classes = np.array([found.classes])
        sets.append(Probes(pixels[0], own, rival, pixels[1], labels[controls], classes))
    return sets


def _in_turn(labels: Indices, uses: Indices) -> Indices:
    """An order in which the classes take turns, those with the most probes first."""
    order = labels.argsort(kind="stable")
    turns = np.empty_like(order)
    turns[order] = np.arange(len(order)) - labels[order].searchsorted(labels[order])
    return np.lexsort((-uses[labels], turns))

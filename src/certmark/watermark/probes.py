"""The images that a watermark lives on. They are fixed before any coin exists."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Images, Indices, to_levels
from certmark.errors import InputError
from certmark.models.accuracy import check_labels
from certmark.models.classifier import Classifier

FEWEST_COINS = 64
MOST_COINS = 4096
_USUAL_COINS = 384
_FEWEST_IMAGES_PER_COIN = 8
_MOST_CONTROLS = 48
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
    """Easy images, with no coin. They show whether a suspect is being queried properly."""
    control_labels: Indices
    classes: Indices
    """One number: how many the model has."""

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @staticmethod
    def among(arrays: Mapping[str, NDArray[Any]]) -> "Probes":
        return Probes(**{field.name: arrays[field.name] for field in fields(Probes)})


@dataclass(frozen=True)
class Survey:
    """What the unmarked model makes of each training image."""

    rival: Indices
    margin: NDArray[np.float32]
    """The logit of the image's own class, less the rival's."""
    classes: int


def coins_for(images: Images, asked: int | None) -> int:
    """The coins asked for, or else the usual number as far as the data and the key have room."""
    if asked is not None and not FEWEST_COINS <= asked <= MOST_COINS:
        raise InputError(f"--coins is from {FEWEST_COINS} to {MOST_COINS}, not {asked}")
    distinct = len(set(images.digests))
    needed = _FEWEST_IMAGES_PER_COIN * (asked or FEWEST_COINS)
    if distinct < needed:
        raise InputError(
            f"too little data: marking needs {needed} different training images, "
            f"and {images.name} leaves {distinct}"
        )
    # Few images hold a model less still, so they can bear fewer coins.
    bearable = FEWEST_COINS + distinct // 40
    room = _MOST_BYTES // images.dimension - _MOST_CONTROLS
    return asked or max(
        FEWEST_COINS, min(_USUAL_COINS, bearable, distinct // _FEWEST_IMAGES_PER_COIN, room)
    )


def survey(classifier: Classifier, images: Images) -> Survey:
    labels = images.required_labels("mark")
    check_labels(classifier, images)
    rivals, margins, done = [], [], 0
    for answers in classifier.stream(images):
        if answers.logits is None:
            raise InputError("the model gives only labels, and marking needs its scores")
        logits, rows = answers.logits.copy(), np.arange(len(answers.labels))
        own = rows, labels[done + rows]
        own_logits, logits[own] = logits[own], -math.inf
        rivals.append(logits.argmax(1))
        margins.append(own_logits - logits.max(1))
        done += len(rows)
    return Survey(np.concatenate(rivals), np.concatenate(margins), logits.shape[1])


def room_left(images: Images, coins: int) -> int:
    """How many more images a key can hold, beside a few megabytes of other arrays."""
    return (_MOST_BYTES - 10_000_000) // images.dimension - _MOST_CONTROLS - coins


def by_closeness(images: Images, found: Survey) -> Indices:
    """One row for each distinct image, the nearest to a boundary first."""
    distinct = images.first_copies()
    return np.asarray(distinct[np.argsort(np.abs(found.margin[distinct]), kind="stable")])


def select(images: Images, found: Survey, coins: int) -> Probes:
    """Images near a boundary cost the least accuracy to move across it."""
    labels = images.required_labels("mark")
    closest = by_closeness(images, found)
    chosen, rest = np.sort(closest[:coins]), closest[coins:]
    easy = rest[np.argsort(-found.margin[rest], kind="stable")]
    by_class = [easy[labels[easy] == label] for label in np.unique(labels[easy])]
    in_turn = [
        rows[turn] for turn in range(_MOST_CONTROLS) for rows in by_class if turn < len(rows)
    ]
    controls = np.array(in_turn[:_MOST_CONTROLS])
    return Probes(
        images=to_levels(images.batch(chosen)),
        own=labels[chosen],
        rival=found.rival[chosen],
        controls=to_levels(images.batch(controls)),
        control_labels=labels[controls],
        classes=np.array([found.classes]),
    )

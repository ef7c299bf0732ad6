"""Keeping apart the images that a job trains on, tunes on, and reports on."""

from dataclasses import dataclass

import numpy as np

from certmark.data.images import Images
from certmark.data.loading import FOR_TRAINING, DataSource
from certmark.data.sampling import limited
from certmark.errors import InputError


def every_nth(images: Images, n: int) -> tuple[Images, Images]:
    """Every `n`th image, counting class by class so that all take part, and then the rest."""
    order = np.arange(len(images))
    if images.labels is not None:
        order = np.argsort(images.labels, kind="stable")
    taken = np.zeros(len(images), bool)
    taken[order[n - 1 :: n]] = True
    return images.subset(np.flatnonzero(taken)), images.subset(np.flatnonzero(~taken))


@dataclass(frozen=True)
class Division:
    train: Images
    held_out: Images
    description: str
    """Which images `held_out` are, in words."""
    whole: Images
    """The training split, before anything was held back from it."""

    @property
    def held_back(self) -> bool:
        return len(self.train) < len(self.whole)


def divide(source: DataSource, split: str | None) -> Division:
    """The training split and a held-out one with labels, or else a part of the training split."""
    train = source.load(split, FOR_TRAINING).cached()
    for name in ("test", "val"):
        if name in source.splits and name != train.split:
            held_out = source.fitted_to(train).load(name, ())
            if held_out.labels is not None or train.labels is None:
                return Division(train, held_out, f"the {name} split", train)
    held_out, rest = every_nth(train, 10)
    description = "every tenth image of each class, held back from training"
    return Division(rest, held_out, description, train)


def training_and_validation(source: DataSource, count: int) -> tuple[Images, Images, str]:
    """For making choices: up to `count` images that are not test images, and which they are."""
    train = source.load(None, FOR_TRAINING).cached()
    if train.split not in FOR_TRAINING:
        raise InputError(f"{train.name} is not for training; give data with a train split")
    if "val" in source.splits:
        val, _ = limited(source.fitted_to(train).load("val", ()), count)
        return train, val, "from the val split"
    validation, rest = every_nth(train, max(5, -(-len(train) // count)))
    return rest, validation, "held back from the training split"

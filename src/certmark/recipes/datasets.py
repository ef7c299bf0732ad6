"""The part of a standard data set that a recipe uses."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from certmark.data.holdout import divide
from certmark.data.images import Images
from certmark.data.loading import open_data
from certmark.data.pictures import Resized
from certmark.data.request import Request
from certmark.data.standard import standard_name
from certmark.errors import InputError
from certmark.randomness import digest

THIEF_SHARE = 0.4


@dataclass(frozen=True)
class Data:
    name: str
    classes: int | None = None
    """Only the first so many."""
    train: int | None = None
    """The most training images."""
    test: int | None = None
    side: int | None = None
    """Shrunk to so many pixels."""
    spare: bool = False
    """Whether `THIEF_SHARE` of the training images are kept from the model, for a thief."""

    @property
    def mirror(self) -> bool:
        return self.name not in ("svhn", "mnist")

    def __str__(self) -> str:
        changes = (
            self.classes and f"its first {self.classes} classes",
            self.train and f"at most {self.train:,} training images",
            self.spare and f"{THIEF_SHARE:.0%} of the training images kept from the model",
            self.test and f"at most {self.test:,} test images",
            self.side and f"shrunk to {self.side} pixels",
        )
        listed = "; ".join(each for each in changes if each)
        return f"{self.name} ({listed})" if listed else self.name


@dataclass(frozen=True)
class Opened:
    train: Images
    test: Images
    spare: Images | None

    @property
    def splits(self) -> dict[str, Images]:
        return {"train": self.train, "test": self.test}

    @cached_property
    def fingerprint(self) -> bytes:
        return digest(*(each.fingerprint for each in (self.train, self.test, self.spare) if each))


def open_part(data: Data, folder: Path | None) -> Opened:
    """From `folder`, or else by name. The images are shuffled, the same way each time."""
    division = divide(open_data(_find(data.name, folder), Request()), None)
    train, test = _cut(division.train, data, data.train), _cut(division.held_out, data, data.test)
    if not data.spare:
        return Opened(train, test, None)
    kept = round((1 - THIEF_SHARE) * len(train))
    return Opened(train.subset(slice(kept)), test, train.subset(slice(kept, None)))


def _find(name: str, folder: Path | None) -> str | Path:
    if folder is None:
        return name
    if not folder.is_dir():
        raise InputError(f"--data {folder} is not a folder")
    found = sorted(e for e in folder.iterdir() if standard_name(e.name.partition(".")[0]) == name)
    if len(found) != 1:
        raise InputError(
            f"{folder} must hold one folder or file named {name}, such as {name}.npz, "
            f"and holds {len(found)}"
        )
    return found[0]


def _cut(images: Images, data: Data, most: int | None) -> Images:
    rows = np.random.default_rng(0).permutation(len(images))
    if data.classes:
        rows = rows[images.required_labels("reproduce")[rows] < data.classes]
    names = images.class_names and images.class_names[: data.classes]
    images = replace(images.subset(rows[:most]), class_names=names)
    if data.side:
        pixels = Resized(images, (images.shape[0], data.side, data.side))
        images = replace(images, pixels=pixels, rows=np.arange(len(images)))
    return images.cached()

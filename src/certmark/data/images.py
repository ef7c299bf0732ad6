"""A set of images, however it is stored."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from certmark.data.spill import Spilled, has_room_for
from certmark.errors import InputError
from certmark.randomness import digest

Shape = tuple[int, int, int]
"""Channels, height, width."""
Batch = NDArray[np.float32]
"""Images as every model takes them: NCHW, in [0, 1] before any noise."""
Indices = NDArray[np.int64]

_BLOCK_PIXELS = 2**21


class Pixels(Protocol):
    """NCHW images: an array of uint8 or float32, or something that makes them when asked."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: Indices, /) -> NDArray[Any]: ...


def shape_text(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))


def to_batch(pixels: NDArray[Any]) -> Batch:
    batch = pixels.astype(np.float32, order="C")
    if pixels.dtype == np.uint8:
        batch /= 255
    return batch


def to_levels(batch: Batch) -> NDArray[np.uint8]:
    levels: NDArray[np.uint8] = np.rint(batch.clip(0, 1) * 255).astype(np.uint8)
    return levels


def image_digest(image: Batch) -> bytes:
    return hashlib.sha256(image.tobytes()).digest()[:16]


@dataclass(frozen=True, eq=False)
class Images:
    """Some rows of a store of pixels. Taking a subset copies no pixels."""

    pixels: Pixels
    rows: Indices
    labels: Indices | None = None
    class_names: tuple[str, ...] | None = None
    split: str = "all"
    source: Path | None = None

    @staticmethod
    def of(
        pixels: Pixels, labels: Indices | None = None, class_names: tuple[str, ...] | None = None
    ) -> "Images":
        return Images(pixels, np.arange(pixels.shape[0]), labels, class_names)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> Shape:
        _, channels, height, width = self.pixels.shape
        return channels, height, width

    @property
    def dimension(self) -> int:
        return int(np.prod(self.shape))

    def batch(self, positions: Indices | slice = slice(None)) -> Batch:
        return to_batch(self.pixels[self.rows[positions]])

    def blocks(self) -> Iterator[Batch]:
        """All the images in order, a few megabytes at a time."""
        return map(to_batch, self._stored_blocks())

    def _stored_blocks(self) -> Iterator[NDArray[Any]]:
        size = max(1, _BLOCK_PIXELS // self.dimension)
        for start in range(0, len(self), size):
            yield self.pixels[self.rows[start : start + size]]

    def subset(self, positions: Indices | slice) -> "Images":
        labels = None if self.labels is None else self.labels[positions]
        part = replace(self, rows=self.rows[positions], labels=labels)
        if "digests" in vars(self):  # so that no picture is read again just for its hash
            vars(part)["digests"] = [self.digests[at] for at in np.arange(len(self))[positions]]
        return part

    def first_copies(self, besides: "Images | None" = None) -> Indices:
        """The position of each image's first copy, unless `besides` has that image."""
        firsts = {each: at for at, each in reversed(list(enumerate(self.digests)))}
        for each in besides.digests if besides else ():
            firsts.pop(each, None)
        return np.array(sorted(firsts.values()), np.int64)

    def distinct(self, besides: "Images | None" = None) -> "Images":
        return self.subset(self.first_copies(besides))

    def cached(self) -> "Images":
        """The same images, decoded or drawn just once if there is room, for training on."""
        stays = isinstance(self.pixels, np.ndarray | Spilled) or hasattr(
            self.pixels, "makes_floats"
        )
        if stays or not has_room_for(len(self) * self.dimension):
            return self
        pixels = Spilled(self._stored_blocks(), (len(self), *self.shape))
        return replace(self, pixels=pixels, rows=np.arange(len(self)))

    @property
    def files(self) -> tuple[str, ...] | None:
        """Where each image came from, if from a picture file."""
        files = getattr(self.pixels, "files", None)
        return files and tuple(str(files[row]) for row in self.rows)

    def required_labels(self, job: str) -> Indices:
        if self.labels is None:
            raise InputError(f"{job} needs labelled images, and {self.name} has no labels")
        return self.labels

    @property
    def name(self) -> str:
        source = str(self.source or "the data")
        return source if self.split == "all" else f"the {self.split} split of {source}"

    @cached_property
    def digests(self) -> list[bytes]:
        """A hash of each image's pixels. Computing them also shows that every image is readable."""
        return [image_digest(image) for block in self.blocks() for image in block]

    @property
    def fingerprint(self) -> bytes:
        labels = b"" if self.labels is None else self.labels.tobytes()
        return digest(shape_text(self.shape), b"".join(self.digests), labels)

"""Pixels that are brought to a model's shape when they are asked for."""

import io
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import IO, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from certmark.data.archives import Entry, opened
from certmark.data.conversion import Conversion
from certmark.data.decoding import Decoded, decode, planes
from certmark.data.framing import Framing
from certmark.data.images import Batch, Images, Indices, Pixels, Shape, to_batch, to_levels
from certmark.data.limits import MOST_PIXELS
from certmark.errors import InputError
from certmark.noise.grid import grid_levels

SUFFIXES = {
    ".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".pnm",
    ".ppm", ".tif", ".tiff", ".webp",
    ".heic", ".heif", ".jp2", ".jxl",  # cannot be read, but must not be passed over in silence
}  # fmt: skip
_STRETCH = Framing()
_DEPTH_SAMPLE = 64  # pictures; enough to find a bright one, and quick to refuse

# Pillow warns at half of our limit, and a filter around each call would not be safe in threads.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def is_picture(file: Entry) -> bool:
    return file.suffix.lower() in SUFFIXES and not file.is_dir()


class Encoded(Protocol):
    """Where some encoded pictures are kept."""

    def __len__(self) -> int: ...

    def name(self, row: int) -> str: ...

    def open(self, row: int) -> AbstractContextManager[IO[bytes]]: ...


@dataclass(frozen=True)
class Files:
    files: Sequence[Entry]

    def __len__(self) -> int:
        return len(self.files)

    def name(self, row: int) -> str:
        return str(self.files[row])

    def open(self, row: int) -> AbstractContextManager[IO[bytes]]:
        return opened(self.files[row], "an image")


@dataclass(frozen=True)
class Uploads:
    contents: Sequence[bytes]
    called: str = "the image"

    def __len__(self) -> int:
        return len(self.contents)

    def name(self, row: int) -> str:
        return self.called

    def open(self, row: int) -> AbstractContextManager[IO[bytes]]:
        return io.BytesIO(self.contents[row])


class Pictures:
    """Pixels that are decoded at each reading. Without a `shape`, they must all be of one size."""

    def __init__(
        self,
        encoded: Encoded,
        shape: Shape | None,
        framing: Framing | None,
        most_pixels: int = MOST_PIXELS,
    ) -> None:
        self.encoded, self.framing, self._most_pixels = encoded, framing or _STRETCH, most_pixels
        self.files = encoded.files if isinstance(encoded, Files) else None
        self.image_shape = shape or self._common_shape()
        self._seen: dict[int, tuple[Shape, int]] = {}

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.encoded), *self.image_shape

    def __getitem__(self, rows: Indices) -> NDArray[np.uint8]:
        pixels = np.empty((len(rows), *self.image_shape), np.uint8)
        for place in np.argsort(rows):  # in order, as a Parquet file is quickest to read
            picture = self._read(int(rows[place])).in_channels(self.image_shape[0])
            pixels[place] = planes(self.framing.apply(picture, *self.image_shape[1:]))
        return pixels

    def given(self, row: int) -> Batch:
        return (decoded := self._read(row)).pixels.astype(np.float32) / np.float32(decoded.white)

    def unrounded(self, row: int) -> Batch:
        given = self._read(row).pixels
        return self.conversion(row, rounds=False).apply(given)

    def conversion(self, row: int, rounds: bool) -> Conversion:
        if row not in self._seen:
            self._read(row)
        given, white = self._seen[row]
        return Conversion(given, self.image_shape, self.framing, white, rounds)

    def _read(self, row: int) -> Decoded:
        if self.image_shape[0] not in (1, 3):
            raise InputError(f"picture files have 1 or 3 channels, not {self.image_shape[0]}")
        decoded = self._decode(row)
        decoded.check_depth(lambda: self._fill_16_bits)
        self._seen[row] = decoded.shape, decoded.white
        return decoded

    def _decode(self, row: int) -> Decoded:
        with self.encoded.open(row) as file:
            return decode(file, self.encoded.name(row), self._most_pixels)

    @cached_property
    def _fill_16_bits(self) -> bool:
        rows = range(0, len(self.encoded), -(-len(self.encoded) // _DEPTH_SAMPLE))
        return any(self._decode(row).fills_16_bits for row in rows)

    def _common_shape(self) -> Shape:
        """The size that all the pictures have. They are grey only if every one of them is."""
        channels, *size = self._decode(0).shape
        for row in range(1, len(self.encoded)):
            other_channels, *other_size = self._decode(row).shape
            if other_size != size:
                raise InputError(
                    f"{self.encoded.name(0)} and {self.encoded.name(row)} differ in size; "
                    "give the size to use as --input-shape C,H,W"
                )
            channels = max(channels, other_channels)
        return channels, size[0], size[1]


@dataclass(frozen=True)
class Resized:
    original: Images
    image_shape: Shape
    framing: Framing | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.original), *self.image_shape

    def __getitem__(self, rows: Indices) -> NDArray[np.uint8]:
        pixels = np.empty((len(rows), *self.image_shape), np.uint8)
        framing, size = self.framing or _STRETCH, self.image_shape[1:]
        for place, image in enumerate(to_levels(self.original.batch(rows))):
            pixels[place] = [np.asarray(framing.apply(Image.fromarray(p), *size)) for p in image]
        return pixels

    def unrounded(self, row: int) -> Batch:
        given = _unrounded(self.original.pixels)[self.original.rows[row : row + 1]]
        return self.conversion(row, rounds=False).apply(to_batch(given)[0])

    def conversion(self, row: int, rounds: bool) -> Conversion:
        pixels, rows = self.original.pixels, self.original.rows[row : row + 1]
        earlier = _conversion(pixels if rounds else _unrounded(pixels), int(rows[0]))
        white = 255 if rounds and grid_levels(to_batch(pixels[rows])) is not None else None
        framing = self.framing or _STRETCH
        return Conversion(self.original.shape, self.image_shape, framing, white, rounds, earlier)


@dataclass(frozen=True)
class _Unrounded:
    rounded: Pictures | Resized
    makes_floats = True

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rounded.shape

    @property
    def files(self) -> Sequence[Entry] | None:
        return getattr(self.rounded, "files", None)

    def __getitem__(self, rows: Indices) -> Batch:
        pixels = np.empty((len(rows), *self.shape[1:]), np.float32)
        for place in np.argsort(rows):
            pixels[place] = self.rounded.unrounded(int(rows[place]))
        return pixels


def _unrounded(pixels: Pixels) -> Pixels:
    return _Unrounded(pixels) if isinstance(pixels, Pictures | Resized) else pixels


def _conversion(pixels: Pixels, row: int) -> Conversion:
    if isinstance(pixels, _Unrounded):
        return pixels.rounded.conversion(row, rounds=False)
    if isinstance(pixels, Pictures | Resized):
        return pixels.conversion(row, rounds=True)
    _, channels, height, width = pixels.shape
    return Conversion((channels, height, width), (channels, height, width), _STRETCH, 255, False)


def unrounded(images: Images) -> Images:
    """The same images, converted without rounding to 8 bits, which would cost much of a radius."""
    return replace(images, pixels=_unrounded(images.pixels))


def conversions(images: Images) -> list[Conversion]:
    """How each image comes from the pixels that the caller gave. Quick once they have been read."""
    return [_conversion(images.pixels, row) for row in images.rows.tolist()]


def given_pixels(image: Images) -> Batch:
    """Those of the first image as the caller gave it, from 0 to 1."""
    pixels = image.pixels.rounded if isinstance(image.pixels, _Unrounded) else image.pixels
    if isinstance(pixels, Resized):
        return given_pixels(pixels.original.subset(image.rows[:1]))
    return pixels.given(int(image.rows[0])) if isinstance(pixels, Pictures) else image.batch()[0]


def were_converted(images: Images) -> bool:
    """Whether any of the images was cropped, or stored in another shape or depth."""
    return any(each.changes for each in conversions(images))

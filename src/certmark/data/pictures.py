"""Encoded pictures, read when they are asked for, and resizing."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import IO, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from certmark.data.archives import Entry, opened
from certmark.data.framing import Framing
from certmark.data.images import Images, Indices, Shape, to_levels
from certmark.data.limits import MOST_PIXELS, check_pixels
from certmark.errors import CertmarkError, InputError, one_line

SUFFIXES = {
    ".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".pnm",
    ".ppm", ".tif", ".tiff", ".webp",
    ".heic", ".heif", ".jp2", ".jxl",  # cannot be read, but must not be passed over in silence
}  # fmt: skip
# Pillow's EPS reader starts Ghostscript, and goes by content, not by suffix.
_FORMATS = [
    name
    for name in ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
    if name in Image.registered_extensions().values()
]
_STRETCH = Framing()

# Pillow warns at half of our limit, and a filter around each call would not be safe in threads.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def is_picture(file: Entry) -> bool:
    return file.suffix.lower() in SUFFIXES and not file.is_dir()


@contextmanager
def _upright(file: IO[bytes], name: str, most_pixels: int) -> Iterator[Image.Image]:
    try:
        with Image.open(file, formats=_FORMATS) as picture:
            check_pixels(name, *picture.size, most_pixels)
            ImageOps.exif_transpose(picture, in_place=True)
            yield picture
    except (CertmarkError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{name} has more pixels than the limit of {most_pixels:,}; scale it down"
        ) from error
    except UnidentifiedImageError as error:
        raise InputError(
            f"{name} is damaged, or is not a picture in one of these formats: {', '.join(_FORMATS)}"
        ) from error
    except Exception as error:
        raise InputError(f"{name} is truncated or damaged: {one_line(error)}") from error


def _eight_bit(picture: Image.Image, name: str) -> Image.Image:
    if picture.mode == "F":
        raise InputError(f"{name} has floating-point pixels; save it with 8 or 16 bits")
    if not picture.mode.startswith("I"):
        return picture
    shares = np.asarray(picture, np.float32) / np.float32(65535)  # converting would clip them
    if shares.min() < 0 or shares.max() > 1:
        raise InputError(f"{name} has pixels outside 0 to 65,535; save it with 8 or 16 bits")
    return Image.fromarray(to_levels(shares))


def _resize(picture: Image.Image, shape: Shape, framing: Framing | None) -> NDArray[np.uint8]:
    resized = (framing or _STRETCH).apply(picture, *shape[1:])
    return np.atleast_3d(np.asarray(resized)).transpose(2, 0, 1)


def decode_picture(
    content: bytes | IO[bytes],
    shape: Shape,
    name: str = "the image",
    *,
    framing: Framing | None = None,
    most_pixels: int = MOST_PIXELS,
) -> NDArray[np.uint8]:
    """An encoded picture, upright and brought to `shape`. Errors call it `name`."""
    if shape[0] not in (1, 3):
        raise InputError(f"picture files have 1 or 3 channels, not {shape[0]}")
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    with _upright(file, name, most_pixels) as picture:
        picture.info.pop("transparency", None)  # it is dropped anyway, and Pillow would warn
        converted = _eight_bit(picture, name).convert("L" if shape[0] == 1 else "RGB")
        return _resize(converted, shape, framing)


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


def _stored_shape(encoded: Encoded, row: int) -> Shape:
    with encoded.open(row) as file, _upright(file, encoded.name(row), MOST_PIXELS) as picture:
        grey = Image.getmodebase(picture.mode) == "L" and picture.mode not in ("P", "PA")
        return 1 if grey else 3, picture.height, picture.width


def _common_shape(encoded: Encoded) -> Shape:
    """The size that all the pictures have. They are grey only if every one of them is."""
    channels, *size = _stored_shape(encoded, 0)
    for row in range(1, len(encoded)):
        other_channels, *other_size = _stored_shape(encoded, row)
        if other_size != size:
            raise InputError(
                f"{encoded.name(0)} and {encoded.name(row)} differ in size; "
                "give the size to use as --input-shape C,H,W"
            )
        channels = max(channels, other_channels)
    return channels, size[0], size[1]


class Pictures:
    """Pixels that are decoded at each reading. Without a `shape`, they must all be of one size."""

    def __init__(self, encoded: Encoded, shape: Shape | None, framing: Framing | None) -> None:
        self.framing = framing
        self.encoded, self.image_shape = encoded, shape or _common_shape(encoded)
        self.files = encoded.files if isinstance(encoded, Files) else None

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.encoded), *self.image_shape

    def __getitem__(self, rows: Indices) -> NDArray[np.uint8]:
        pixels = np.empty((len(rows), *self.image_shape), np.uint8)
        for place in np.argsort(rows):  # in order, as a Parquet file is quickest to read
            row = int(rows[place])
            with self.encoded.open(row) as file:
                pixels[place] = decode_picture(
                    file, self.image_shape, self.encoded.name(row), framing=self.framing
                )
        return pixels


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
        for place, image in enumerate(to_levels(self.original.batch(rows))):
            planes = [
                _resize(Image.fromarray(plane), self.image_shape, self.framing) for plane in image
            ]
            pixels[place] = np.concatenate(planes)
        return pixels


def were_converted(images: Images) -> bool:
    """Whether any of the images was cropped, or stored at another size or with other channels."""
    if isinstance(images.pixels, Pictures):
        encoded, cropped = images.pixels.encoded, (images.pixels.framing or _STRETCH).crop < 1
        return cropped or any(
            _stored_shape(encoded, row) != images.shape for row in images.rows.tolist()
        )
    return isinstance(images.pixels, Resized)

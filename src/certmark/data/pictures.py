"""Picture files, read when they are asked for, and resizing."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from certmark.data.images import Images, Indices, Shape, to_levels
from certmark.data.limits import MOST_PIXELS, check_pixels
from certmark.errors import CertmarkError, InputError, one_line, reading

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
# Pillow's EPS reader starts Ghostscript, and goes by content, not by suffix.
_FORMATS = ["BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP"]


def _upright_shape(path: Path) -> Shape:
    with reading(path, "an image"), Image.open(path, formats=_FORMATS) as picture:
        width, height = ImageOps.exif_transpose(picture).size
        return (
            1 if Image.getmodebase(picture.mode) == "L" and picture.mode != "P" else 3,
            height,
            width,
        )


def common_shape(files: Sequence[Path]) -> Shape:
    """The size that all the files have. They are grey only if every one of them is."""
    channels, *size = _upright_shape(files[0])
    for path in files[1:]:
        other_channels, *other_size = _upright_shape(path)
        if other_size != size:
            raise InputError(
                f"{files[0]} and {path} differ in size; give the size to use as --input-shape C,H,W"
            )
        channels = max(channels, other_channels)
    return channels, size[0], size[1]


def _resize(picture: Image.Image, shape: Shape) -> NDArray[np.uint8]:
    resized = picture.resize((shape[2], shape[1]), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(resized)).transpose(2, 0, 1)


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


def decode_picture(
    content: bytes | IO[bytes],
    shape: Shape,
    name: str = "the image",
    *,
    most_pixels: int = MOST_PIXELS,
) -> NDArray[np.uint8]:
    """An encoded picture, upright and brought to `shape`. Errors call it `name`."""
    if shape[0] not in (1, 3):
        raise InputError(f"picture files have 1 or 3 channels, not {shape[0]}")
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    with _upright(file, name, most_pixels) as picture:
        if picture.mode == "F":
            raise InputError(f"{name} has floating-point pixels; save it with 8 or 16 bits")
        if picture.mode.startswith("I"):  # converting would clip 16 bits, not scale them
            picture = Image.fromarray(
                to_levels(np.asarray(picture, np.float32) / np.float32(65535))
            )
        return _resize(picture.convert("L" if shape[0] == 1 else "RGB"), shape)


def read_picture(path: Path, shape: Shape) -> NDArray[np.uint8]:
    with reading(path, "an image"), path.open("rb") as file:
        return decode_picture(file, shape, str(path))


@dataclass(frozen=True)
class PictureFiles:
    files: Sequence[Path]
    image_shape: Shape

    def __post_init__(self) -> None:
        if self.image_shape[0] not in (1, 3):
            raise InputError(f"picture files have 1 or 3 channels, not {self.image_shape[0]}")

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.files), *self.image_shape

    def __getitem__(self, rows: Indices) -> NDArray[np.uint8]:
        pixels = np.empty((len(rows), *self.image_shape), np.uint8)
        for place, row in enumerate(rows):
            pixels[place] = read_picture(self.files[row], self.image_shape)
        return pixels


@dataclass(frozen=True)
class Resized:
    original: Images
    image_shape: Shape

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.original), *self.image_shape

    def __getitem__(self, rows: Indices) -> NDArray[np.uint8]:
        pixels = np.empty((len(rows), *self.image_shape), np.uint8)
        for place, image in enumerate(to_levels(self.original.batch(rows))):
            planes = [_resize(Image.fromarray(plane), self.image_shape) for plane in image]
            pixels[place] = np.concatenate(planes)
        return pixels


def were_converted(images: Images) -> bool:
    """Whether any of the images was stored at another size, or with other channels."""
    return isinstance(images.pixels, Resized) or any(
        _upright_shape(Path(file)) != images.shape for file in images.files or ()
    )

"""Picture files, read when they are asked for, and resizing."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from certmark.data.images import Images, Indices, Shape, to_levels
from certmark.errors import InputError, reading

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


def read_picture(path: Path, shape: Shape) -> NDArray[np.uint8]:
    with reading(path, "an image"), Image.open(path, formats=_FORMATS) as file:
        picture = ImageOps.exif_transpose(file)
        if picture.mode == "F":
            raise InputError(f"{path} has floating-point pixels; save it with 8 or 16 bits")
        if picture.mode.startswith("I"):  # converting would clip 16 bits, not scale them
            picture = Image.fromarray(
                to_levels(np.asarray(picture, np.float32) / np.float32(65535))
            )
        return _resize(picture.convert("L" if shape[0] == 1 else "RGB"), shape)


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

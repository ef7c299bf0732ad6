"""The pixels that a picture file holds: upright, at their own depth, and never blank by mistake."""

import io
import math
import re
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageStat, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from certmark.data.images import Shape, to_levels
from certmark.data.limits import check_pixels
from certmark.errors import CertmarkError, InputError, one_line

# Pillow's EPS reader starts Ghostscript, and goes by content, not by suffix.
_FORMATS = [
    name
    for name in ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
    if name in Image.registered_extensions().values()
]
_TURNS = {
    2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE",
    6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90",
}  # fmt: skip
_EXIF = b"Exif\0\0"
_SWAPPED = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_SENSOR_BITS = 14  # the deepest of the usual sensors that do not fill 16 bits
_BLACK_BITS = 12  # of 16: under a sixteenth of white
_FAINT = 1 / 8  # black ink on a clear ground scores 0 and a cut-out photograph about 0.4


@dataclass(frozen=True)
class Decoded:
    name: str
    picture: Image.Image
    """In 8 bits."""
    deep: NDArray[Any] | None = None
    """C×H×W, if the file has more bits."""
    white: int = 255
    stated_bits: int | None = None
    """Of the sensor. PNG's sBIT gives them, and still asks for 65,535 as white."""

    @property
    def shape(self) -> Shape:
        grey = Image.getmodebase(self.picture.mode) == "L" and self.picture.mode not in ("P", "PA")
        channels = len(self.deep) if self.deep is not None else 1 if grey else 3
        return channels, self.picture.height, self.picture.width

    @property
    def pixels(self) -> NDArray[Any]:
        return planes(self.in_channels(self.shape[0])) if self.deep is None else self.deep

    @property
    def fills_16_bits(self) -> bool:
        return self.deep is not None and self.deep.max() >= 2**_SENSOR_BITS

    def in_channels(self, channels: int) -> Image.Image:
        return self.picture.convert("L" if channels == 1 else "RGB")

    def check_depth(self, others_fill_16_bits: Callable[[], bool]) -> None:
        """Scaling by the brightest pixel would let that pixel move all the rest, so refuse."""
        if self.deep is None or self.white != 65535 or self.fills_16_bits:
            return
        bits = int(self.deep.max()).bit_length()
        scaled_up = not np.any(self.deep % 257)  # from 8 bits
        if scaled_up or self.stated_bits == 16 or bits > (self.stated_bits or 16):
            return
        if bits <= _BLACK_BITS or not others_fill_16_bits():
            raise InputError(
                f"{self.name} is a 16-bit picture that uses only {bits} bits, so it would be read "
                "as nearly black; multiply all such pictures by one number that makes white "
                "65,535 (16 for 12-bit scans), or save them with 8 bits"
            )


def planes(picture: Image.Image) -> NDArray[Any]:
    return np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1)


def decode(file: IO[bytes], name: str, most_pixels: int) -> Decoded:
    try:
        return _decode(file, name, most_pixels)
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


def _open(file: IO[bytes]) -> ImageFile.ImageFile:
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:  # a bad resolution tag is enough, so hide a JPEG's EXIF
        file.seek(0)
        if (head := file.read(2)) != b"\xff\xd8":
            raise
        before, _, after = (head + file.read()).partition(_EXIF)
        picture = Image.open(io.BytesIO(before + _EXIF.upper() + after), formats=_FORMATS)
        picture.info["exif"] = after
        return picture


def _decode(file: IO[bytes], name: str, most_pixels: int) -> Decoded:
    opened = _open(file)
    check_pixels(name, *opened.size, most_pixels)
    tags, tiles = getattr(opened, "tag_v2", {}), [*opened.tile]
    bits, picture = max(tags.get(Tag.BitsPerSample, [8])), _upright(opened)
    if picture.has_transparency_data and not picture.mode.startswith("I"):
        _check_ink(picture, name)
        picture.info.pop("transparency", None)  # it is dropped anyway, and Pillow would warn
    if picture.mode == "F":
        raise InputError(f"{name} has floating-point pixels; save it with 8 or 16 bits")
    deep, white = None, 4095 if bits == 12 else 65535
    layout: Any = tiles[0].args if tiles else None
    if picture.mode.startswith("I"):
        deep = planes(picture)
        if deep.min() < 0 or deep.max() > white:
            raise InputError(f"{name} has pixels outside 0 to 65,535; save it with 8 or 16 bits")
        if tags.get(Tag.PhotometricInterpretation) == 0:  # 0 is white; Pillow minds that in 8 bits
            deep = white - deep
        picture = Image.fromarray(to_levels(deep[0].astype(np.float32) / np.float32(white)))
    elif bits == 16 or (opened.format == "PNG" and ";16" in layout):
        if tags.get(Tag.PlanarConfiguration) == 2 or picture.mode == "CMYK":
            raise InputError(f"{name} has 16-bit inks or planes; save it as a PNG, or with 8 bits")
        deep = _both_bytes(file, picture)
    if tiles and tiles[0].codec_name == "ppm" and layout[1] > 255:  # Pillow rescales and rounds
        file.seek(tiles[0].offset)
        shape, white = (picture.height, picture.width, len(picture.mode)), layout[1]
        stored = np.frombuffer(file.read(2 * math.prod(shape)), ">u2").reshape(shape)
        deep = stored.clip(0, white).transpose(2, 0, 1)
    if deep is None:
        return Decoded(name, picture)
    file.seek(0)
    stated = re.search(rb"(?s)\0\0\0[\1-\4]sBIT(.)", file.read(2**16))
    return Decoded(name, picture, deep, white, stated[1][0] if stated else None)


def _both_bytes(file: IO[bytes], high: Image.Image) -> NDArray[Any]:
    """Of 16-bit colour Pillow keeps the high bytes, and the low ones if told the other order."""

    def swapped(layout: Any) -> Any:
        if isinstance(layout, tuple):
            return swapped(layout[0]), *layout[1:]
        return "RGBA" if layout == "LA;16B" else layout[:-1] + _SWAPPED[layout[-1]]

    again = Image.open(file, formats=_FORMATS)
    grey = again.tile[0][3] == "LA;16B"  # its four bytes are read as they lie
    again.tile = [tile._replace(args=swapped(tile[3])) for tile in again.tile]
    low = planes(_upright(again))
    upper, lower = (low[:1], low[1:2]) if grey else (planes(high)[:3], low[:3])
    return np.asarray(upper.astype(np.uint16) << 8 | lower)


def _upright(picture: Image.Image) -> Image.Image:
    picture.load()
    turn = _TURNS.get(_orientation(picture))
    return picture.transpose(Image.Transpose[turn]) if turn else picture


def _orientation(picture: Image.Image) -> int:
    """Pillow gives up at the first bad EXIF tag, so then the tags are searched here."""
    with suppress(Exception):
        return int(picture.getexif()[Tag.Orientation])
    with suppress(KeyError, struct.error):
        exif = picture.info["exif"].removeprefix(_EXIF)
        order = {b"II": "<", b"MM": ">"}[exif[:2]]
        (start,) = struct.unpack_from(order + "L", exif, 4)
        for entry in range(struct.unpack_from(order + "H", exif, start)[0]):
            tag, _, _, value = struct.unpack_from(order + "HHLH", exif, start + 2 + 12 * entry)
            if tag == Tag.Orientation:
                return int(value)
    return 1


def _check_ink(picture: Image.Image, name: str) -> None:
    """Alpha is dropped, as torchvision drops it, unless the colours are flat without it."""
    *colours, alpha = ImageStat.Stat(picture.convert("RGBA")).stddev
    if max(colours) < _FAINT * alpha:
        raise InputError(
            f"{name} is drawn in its transparency (alpha) alone, so it would be read as blank; "
            "put it on the background that the model expects, and save it without transparency"
        )

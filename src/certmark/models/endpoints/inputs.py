"""The input that an endpoint declares, and fitting images to it."""

import io
import math
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from certmark.data.images import Batch, shape_text
from certmark.errors import InputError
from certmark.models.endpoints.wire import DATATYPES
from certmark.models.spec import Layout, Spec

_CHANNELS = 1, 3
_LARGEST_FIXED_BATCH = 4096
_SENT_TYPES = {
    "file": "BYTES",
    **{dtype.name: name for name, dtype in DATATYPES.items() if dtype.kind != "O"},
    **{name.lower(): name for name in DATATYPES},
}


@dataclass(frozen=True)
class Input:
    name: str = "input-0"
    datatype: str = "FP32"
    """BYTES stands for a picture file."""
    shape: tuple[int, ...] | None = None
    """With the batch, if it has one. −1 is any length, and None any shape."""
    usual_layout: Layout = "nchw"

    def __post_init__(self) -> None:
        if self.datatype not in DATATYPES or self.datatype in ("BOOL", "INT8"):
            raise InputError("the endpoint's input is of a type that cannot hold an image")
        if (self.fixed_batch or 0) > _LARGEST_FIXED_BATCH:
            raise InputError(f"the endpoint takes batches of over {_LARGEST_FIXED_BATCH} images")

    def sent_as(self, form: str) -> "Input":
        """As the user says that it is: `TYPE`, or `TYPE:SHAPE`."""
        match = re.fullmatch(r"(\w+)(?::\[?((?:(?:-1|[1-9]\d*)(?:, ?|\b))+)\]?)?", form.lower())
        if not match or match[1] not in _SENT_TYPES:
            raise InputError(
                "for this protocol, --send is file, or a type such as uint8 or float64, with any "
                f"shape after it, as in float32:-1,784; for {form!r}, see --protocol http"
            )
        datatype = _SENT_TYPES[match[1]]
        shape = self.shape if (datatype == "BYTES") == self.is_picture else None
        if match[2]:
            shape = tuple(map(int, re.findall(r"-?\d+", match[2])))
        return replace(self, datatype=datatype, shape=shape)

    @property
    def is_8_bit(self) -> bool:
        return DATATYPES[self.datatype].kind != "f"

    @property
    def _is_one_image(self) -> bool:
        """Triton declares no batch for a model that takes none."""
        shape = self.shape or ()
        return len(shape) == 3 and (shape[0] == 3 or shape[2] in _CHANNELS) and not self.is_picture

    @property
    def is_picture(self) -> bool:
        """Triton's ensembles take a file as a row of bytes of any length."""
        shape = self.shape or ()
        return self.datatype == "BYTES" or (
            self.datatype == "UINT8" and len(shape) in (1, 2) and shape[-1] == -1
        )

    @property
    def _sides(self) -> tuple[int, ...]:
        return (self.shape or ())[0 if self._is_one_image else 1 :]

    @property
    def fixed_batch(self) -> int | None:
        if self._is_one_image or (self.datatype, self.shape) == ("UINT8", (-1,)):
            return 1
        return self.shape[0] if self.shape and self.shape[0] > 0 else None

    @property
    def spec(self) -> Spec:
        sides, layout, shape = self._sides, self.usual_layout, None
        if self.is_picture:
            layout = "nhwc"
        elif len(sides) == 2:
            shape = 1, *sides
        elif len(sides) == 3:
            if (sides[0] in _CHANNELS) != (sides[2] in _CHANNELS):
                layout = "nchw" if sides[0] in _CHANNELS else "nhwc"
            shape = sides if layout == "nchw" else (sides[2], *sides[:2])
        known = {"layout": layout, "input_shape": shape if shape and min(shape) > 0 else None}
        return (Spec(clip=(0, 1), pixel_scale=255) if self.is_8_bit else Spec()).updated(known)

    def check(self, spec: Spec) -> None:
        """Refuse, before anything is paid for, preprocessing that this input cannot carry."""
        own = self.spec
        if self.is_8_bit and (
            spec.mean or spec.std or (spec.clip, spec.pixel_scale) != (own.clip, own.pixel_scale)
        ):
            raise InputError(
                "the endpoint takes 8-bit images and normalises them itself; "
                "leave out --pixel-scale, --mean, --std and --clip"
            )
        if self.is_picture and spec.layout != own.layout:
            raise InputError("the endpoint takes picture files; leave out --layout")

    def check_sides(self, sides: tuple[int, ...]) -> None:
        """The same, for the sides of one image as it is laid out."""
        wanted, given = self._sides, self._as_declared(sides)
        if self.is_picture:
            if sides[-1] not in _CHANNELS:
                raise InputError(f"a picture file has 1 or 3 channels, not {sides[-1]}")
        elif wanted and (
            len(wanted) != len(given)
            or any(want not in (-1, side) for want, side in zip(wanted, given, strict=True))
        ):
            raise InputError(
                f"the endpoint takes {shape_text(wanted)}, and the images are laid out as "
                f"{shape_text(sides)}; check --input-shape and --layout"
            )

    def tensor(self, batch: Batch) -> NDArray[Any]:
        """A batch of a fixed size is filled up with repeats."""
        batch = batch.take(range(self.fixed_batch or len(batch)), 0, mode="wrap")
        if self.is_8_bit:
            batch = np.rint(batch)
        if self.is_picture:
            files = [_png(image) for image in batch.astype(np.uint8)]
            if self.datatype == "BYTES":
                return np.array(files, object).reshape(-1, *[1] * len(self._sides))
            padded = np.array(files)  # with zeros, and a decoder stops at a PNG's end
            return padded.view(np.uint8).reshape(*[len(files)] * len(self._sides), -1)
        tensor = batch.astype(DATATYPES[self.datatype], order="C")
        if self._is_one_image:
            return tensor.reshape(tensor.shape[1:])
        return tensor.reshape(len(batch), *self._as_declared(batch.shape[1:]))

    def _as_declared(self, sides: tuple[int, ...]) -> tuple[int, ...]:
        if len(self._sides) == 1:
            return (math.prod(sides),)
        if len(self._sides) == 2 and 1 in (sides[0], sides[2]):  # grey, with no channel axis
            return sides[1:] if sides[0] == 1 else sides[:2]
        return sides


def the_input(inputs: list[Input], name: str | None, otherwise: Input) -> Input:
    """The one that is called `name`, or else the only one."""
    named = [each for each in inputs if name in (None, each.name)]
    if inputs and len(named) != 1:
        names = ", ".join(repr(each.name[:40]) for each in inputs[:10])
        raise InputError(f"the endpoint's inputs are {names}; name the image's with --input-name")
    return named[0] if named else replace(otherwise, name=name or otherwise.name)


def _png(image: NDArray[np.uint8]) -> bytes:
    file = io.BytesIO()
    picture = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
    picture.save(file, "PNG", compress_level=1)
    return file.getvalue()

"""What a model does not say of itself: how it takes images, and what its outputs are."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError, field_validator

from certmark.data.framing import Framing
from certmark.data.images import Batch
from certmark.errors import InputError
from certmark.lazy import torch

Layout = Literal["nchw", "nhwc"]
Outputs = Literal["logits", "probabilities", "labels"]
Side = Annotated[int, Field(gt=0, le=2**20)]

Array = TypeVar("Array", Batch, "torch.Tensor")

UNLESS_NONE = Field(exclude_if=lambda value: value is None)
"""For a field that was added to a stored format, whose older files are hashed without it."""


class Record(BaseModel):
    """The base of every stored format."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Spec(Record):
    """None means "not said": it is worked out from the model, the data or the answers."""

    input_shape: tuple[Side, Side, Side] | None = None
    clip: tuple[FiniteFloat, FiniteFloat] | None = None
    """Noisy pixels are held in this range before anything else is done to them."""
    layout: Layout | None = None
    pixel_scale: Literal[1, 255] | None = None
    mean: tuple[FiniteFloat, ...] | None = None
    std: tuple[Annotated[FiniteFloat, Field(gt=0)], ...] | None = None
    outputs: Outputs | None = None
    threshold: FiniteFloat | None = None
    class_names: tuple[str, ...] | None = None
    framing: Annotated[Framing | None, UNLESS_NONE] = None
    """How pictures are brought to `input_shape`, before any noise. None: they are stretched."""
    channels: Annotated[Literal["rgb", "bgr"] | None, UNLESS_NONE] = None
    """The order of the colours that the model takes. `mean` and `std` stay in RGB's."""
    output_name: Annotated[str | None, UNLESS_NONE] = None

    @field_validator("clip")
    @staticmethod
    def _covers_images(clip: tuple[float, float] | None) -> tuple[float, float] | None:
        if clip is not None and not (clip[0] <= 0 and clip[1] >= 1):
            raise ValueError("the range must cover 0 to 1")
        return clip

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        """Stored trials are filed under this text, which had no later fields."""
        later = "channels", "output_name"
        return ((n, v) for n, v in super().__repr_args__() if v is not None or n not in later)

    @property
    def summary(self) -> str:
        said = self.model_dump(exclude={"class_names", "input_shape"}, exclude_none=True)
        if self.framing:
            said["framing"] = self.framing.summary
        return "; ".join(f"{name.replace('_', ' ')} {value}" for name, value in said.items())

    def updated(self, changes: dict[str, Any]) -> "Spec":
        """This spec, with those of `changes` that are not None."""
        said = {name: value for name, value in changes.items() if value is not None}
        try:
            return Spec.model_validate(self.model_dump() | said)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            raise InputError(f"--{name.replace('_', '-')} {said[name]}: {first['msg']}") from None

    def prepare(self, images: Array) -> Array:
        """From NCHW in [0, 1] to what the model takes: (pixel_scale·x − mean) / std, laid out."""
        if self.clip:
            images = images.clip(*self.clip)
        if self.pixel_scale == 255:
            images = images * 255
        if self.mean:
            images = images - _per_channel("--mean", self.mean, images)
        if self.std:
            images = images / _per_channel("--std", self.std, images)
        if self.channels == "bgr":
            if images.shape[1] != 3:
                raise InputError(f"--channels bgr is for 3 channels, not {images.shape[1]}")
            images = images[:, [2, 1, 0]]
        return images.swapaxes(1, 2).swapaxes(2, 3) if self.layout == "nhwc" else images


def _per_channel(option: str, values: tuple[float, ...], like: Array) -> Array:
    if len(values) not in (1, like.shape[1]):
        raise InputError(f"{option} has {len(values)} numbers for {like.shape[1]} channels")
    if isinstance(like, np.ndarray):
        return np.array(values, np.float32).reshape(-1, 1, 1)
    return like.new_tensor(values).reshape(-1, 1, 1)

"""How a model's makers bring a picture to its size: scale it, and cut out the middle."""

import math
from typing import Annotated, Literal

from PIL import Image
from pydantic import BaseModel, ConfigDict, Field

from certmark.errors import InputError

_LEAST_CROP = 0.01


class Framing(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    crop: Annotated[float, Field(ge=_LEAST_CROP, le=1)] = 1.0
    """The picture is scaled to the model's size divided by this, and then cropped."""
    keep_aspect: bool = False
    resampling: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"] = "bilinear"
    odd_margin: Literal["floor", "round"] = "floor"
    """Where a crop starts if it cannot be centred. Libraries differ."""

    @staticmethod
    def centre_crop(share: float, own: "Framing | None" = None) -> "Framing":
        """As torchvision's Resize and CenterCrop do, but with the filter of a model's `own`."""
        if not _LEAST_CROP <= share <= 1:
            raise InputError(
                f"--crop is a share from {_LEAST_CROP} to 1, such as 0.875, not {share:g}"
            )
        usual = own or Framing(odd_margin="round")
        return usual.model_copy(update={"crop": float(share), "keep_aspect": True})

    @property
    def summary(self) -> str:
        shape = "keeping its proportions" if self.keep_aspect else "stretched to fit"
        margin = "down" if self.odd_margin == "floor" else "to the nearest pixel"
        crop = f"the central {100 * self.crop:.4g}% of a picture"
        return f"{crop}, {shape}, with {self.resampling} scaling and margins rounded {margin}"

    def box(
        self, size: tuple[int, ...], height: int, width: int
    ) -> tuple[float, float, float, float]:
        """Left, top, right and bottom of what is kept of a picture of this `size`, height first."""
        tall, wide = size
        across, down = (math.floor(side / self.crop + 1e-6) for side in (width, height))
        if self.keep_aspect:
            if across * tall > down * wide:
                down = across * tall // wide
            else:
                across = down * wide // tall
        start = round if self.odd_margin == "round" else math.floor
        left, top = start((across - width) / 2), start((down - height) / 2)
        right, bottom = left + width, top + height
        return left * wide / across, top * tall / down, right * wide / across, bottom * tall / down

    def apply(self, picture: Image.Image, height: int, width: int) -> Image.Image:
        """Only the part that is kept is scaled, so a long, thin picture costs no more memory."""
        box = self.box((picture.height, picture.width), height, width)
        return picture.resize((width, height), Image.Resampling[self.resampling.upper()], box)

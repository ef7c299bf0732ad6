"""How a model's makers bring a picture to its size: scale it, and cut out the middle."""

import math
from typing import Annotated, Literal

from PIL import Image
from pydantic import BaseModel, ConfigDict, Field


class Framing(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    crop: Annotated[float, Field(ge=0.01, le=1)] = 1.0
    """The picture is scaled to the model's size divided by this, and then cropped."""
    keep_aspect: bool = False
    resampling: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"] = "bilinear"
    odd_margin: Literal["floor", "round"] = "floor"
    """Where a crop starts if it cannot be centred. Libraries differ."""

    def apply(self, picture: Image.Image, height: int, width: int) -> Image.Image:
        """Only the part that is kept is scaled, so a long, thin picture costs no more memory."""
        across, down = (math.floor(side / self.crop + 1e-6) for side in (width, height))
        if self.keep_aspect:
            if across * picture.height > down * picture.width:
                down = across * picture.height // picture.width
            else:
                across = down * picture.width // picture.height
        start = round if self.odd_margin == "round" else math.floor
        left, top = start((across - width) / 2), start((down - height) / 2)
        box = (
            left * picture.width / across,
            top * picture.height / down,
            (left + width) * picture.width / across,
            (top + height) * picture.height / down,
        )
        return picture.resize((width, height), Image.Resampling[self.resampling.upper()], box)

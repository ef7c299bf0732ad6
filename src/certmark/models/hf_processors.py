"""What a Hugging Face image processor does, found by watching it.

Each family of models gives the same settings its own meaning, so they only suggest what to test.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

from certmark.data.framing import Framing
from certmark.data.images import Batch, to_batch
from certmark.errors import InputError
from certmark.models.spec import Spec

_RESAMPLINGS = "bilinear", "bicubic", "nearest", "lanczos"
_USUAL_CROP = 224 / 256
_MOST_MEAN_ERROR = 1 / 255


@dataclass(frozen=True)
class Preprocessing:
    spec: Spec
    blue_first: bool


def preprocessing_of(processor: Any, channels: int, model: str) -> Preprocessing:
    def process(pixels: np.ndarray) -> Batch:
        picture = Image.fromarray(pixels).convert("L" if channels == 1 else "RGB")
        return np.asarray(processor(picture, return_tensors="pt")["pixel_values"], np.float32)

    def plain(*colour: int) -> Batch:
        return process(np.full((64, 64, 3), colour, np.uint8))

    refusal = InputError(
        f"the image processor of {model} does more than scale, crop and normalise; "
        "give the model as file.py:factory"
    )
    black, white, red = plain(0, 0, 0), plain(255, 255, 255), plain(255, 0, 0)
    if black.ndim != 4 or not (white > black).all():
        raise refusal
    shape = black.shape[1:]
    blue_first = channels == 3 and bool(red[0, 2, 0, 0] > black[0, 2, 0, 0])
    order = slice(None, None, -1 if blue_first else 1)
    low, high = (each[0, order, 0, 0].astype(np.float64) for each in (black, white))
    spec = Spec(
        input_shape=shape,
        mean=tuple((-low / (high - low)).round(6) + 0.0),
        std=tuple(float(f"{each:.6g}") for each in 1 / (high - low)),
        outputs="logits",
    )
    if not getattr(processor, "do_resize", True):
        return Preprocessing(spec.model_copy(update={"input_shape": None}), blue_first)

    samples = [(pixels, process(pixels)[:, order]) for pixels in _test_pictures()]

    def error(framing: Framing) -> float:
        errors = []
        for pixels, theirs in samples:
            picture = Image.fromarray(pixels).convert("L" if channels == 1 else "RGB")
            framed = np.atleast_3d(np.asarray(framing.apply(picture, *shape[1:])))
            ours = spec.prepare(to_batch(framed.transpose(2, 0, 1)[None]))
            errors.append(np.abs(ours - theirs).mean() * np.mean(spec.std or 1))
        return float(np.mean(errors))

    if any(theirs.shape != black.shape for _, theirs in samples):
        raise refusal
    framing = min(_framings(processor, shape[1]), key=error)
    if error(framing) > _MOST_MEAN_ERROR:
        raise refusal
    return Preprocessing(spec.updated({"framing": framing}), blue_first)


def _test_pictures() -> list[np.ndarray]:
    """Wide and tall, and full of edges, so that a crop one pixel off shows."""
    random = np.random.RandomState(0)
    blocks = [random.randint(32, 224, (*sides, 3), np.uint8) for sides in ((20, 27), (31, 22))]
    return [each.repeat(13, 0).repeat(13, 1) for each in blocks]


def _framings(processor: Any, height: int) -> Iterator[Framing]:
    settings = processor.to_dict()
    settings |= settings.get("data_config") or {}  # around a timm model
    sides = [side for side in dict(settings.get("size") or {}).values() if side]
    crops = {1.0, _USUAL_CROP, settings.get("crop_pct") or 1.0, *(height / side for side in sides)}
    for crop, keep_aspect, resampling, odd_margin in product(
        sorted(each for each in crops if each <= 1), (False, True), _RESAMPLINGS, ("floor", "round")
    ):
        yield Framing.model_validate(
            {
                "crop": crop,
                "keep_aspect": keep_aspect,
                "resampling": resampling,
                "odd_margin": odd_margin,
            }
        )

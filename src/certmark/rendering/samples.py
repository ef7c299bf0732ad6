"""Sample images, each beside a copy that is changed by its certified radius."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from certmark.data.images import Images, to_levels
from certmark.data.loading import FOR_TESTING, DataLike, open_data
from certmark.data.pictures import unrounded
from certmark.data.request import Request
from certmark.rendering.results import Certification
from certmark.smoothing.certificates import Certificate

_SAMPLES = 4
_LONGEST_SIDE = 320


@dataclass(frozen=True)
class Found:
    images: Images
    rows: Sequence[Certificate]
    """Those to show, from the smallest radius to the largest."""
    withheld: bool


def find_samples(run: Certification, data: DataLike) -> Found | None:
    """None if `data` does not hold the very pixels that were certified."""
    spec, rows = run.classifier.spec, _spread_over_radii(run.rows)
    source = open_data(
        data, Request(spec.input_shape, True, spec.class_names, framing=spec.framing)
    )
    checked = rows or run.rows[:1]
    positions = np.array([row.index for row in checked])
    for split in dict.fromkeys(
        each for each in (*FOR_TESTING, *source.splits) if each in source.splits
    ):
        images = source.load(split, ())
        if positions.min() < 0 or positions.max() >= len(images):
            continue
        chosen, certified = images.subset(positions), [row.image for row in checked]
        if any(
            [each.hex() for each in form.digests] == certified
            for form in (chosen, unrounded(chosen))
        ):
            withheld = _may_hold_probes(images, run, alone=len(source.splits) == 1)
            return Found(images, () if withheld else rows, withheld)
    return None


def _may_hold_probes(images: Images, run: Certification, *, alone: bool) -> bool:
    """A key's probes are training images, and `mark` trains on a lone split of any name."""
    if images.split == "train" or any("training images" in note for note in run.notes):
        return True
    return images.labels is not None and (alone or images.split not in ("test", "val"))


def pictures(images: Images, row: Certificate, norm: float) -> tuple[bytes, bytes]:
    levels = to_levels(images.batch(slice(row.index, row.index + 1))[0])
    return _png(levels), _png(changed_by(levels, row.radius, norm))


def changed_by(levels: NDArray[np.uint8], radius: float, norm: float) -> NDArray[np.uint8]:
    """A random change of whole levels, as large as fits in the radius.

    It is spread over the image, except below L2, whose balls are widest along a few pixels.
    """
    reach = radius * 255
    if norm == math.inf:
        step, count = min(128, math.floor(reach)), levels.size
    else:
        even = math.ceil(reach / levels.size ** (1 / norm))
        step = min(128, math.floor(reach), 128 if norm < 2 else even)
        count = int(math.exp(min(norm * math.log(reach / step), 60))) if step else 0
    random, changed = np.random.default_rng(0), levels.astype(np.int64).ravel()
    chosen = random.permutation(levels.size)[:count]
    change = random.choice([-step, step], len(chosen))
    outside = (changed[chosen] + change < 0) | (changed[chosen] + change > 255)
    changed[chosen] += np.where(outside, -change, change)
    return changed.reshape(levels.shape).astype(np.uint8)


def _spread_over_radii(rows: Sequence[Certificate]) -> list[Certificate]:
    ranked = sorted(
        (row for row in rows if row.is_right and row.radius), key=lambda row: row.radius
    )
    places = np.linspace(0, len(ranked) - 1, min(_SAMPLES, len(ranked))).round()
    return [ranked[int(place)] for place in places]


def _png(levels: NDArray[np.uint8]) -> bytes:
    picture = Image.fromarray(levels.transpose(1, 2, 0) if len(levels) == 3 else levels[0])
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), Image.Resampling.NEAREST)
    file = io.BytesIO()
    picture.save(file, "png")
    return file.getvalue()

"""Any number of images from a few, by cropping them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from certmark.data.images import Images, Indices, Shape
from certmark.randomness import derive_seed

_SMALLEST_CROP = 0.4


@dataclass(frozen=True)
class Views:
    """Each picture once as it is, and then crops of them. A later `turn` has only crops, and
    other ones."""

    pictures: Images
    size: Shape
    count: int
    seed: bytes
    turn: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count, *self.size

    def __getitem__(self, rows: Indices) -> NDArray[np.uint8]:
        order = np.random.default_rng(derive_seed(self.seed, self.turn)).permutation(
            len(self.pictures)
        )
        pictures = self.pictures.batch(order[rows % len(order)]) * 255
        views = np.empty((len(rows), *self.size), np.uint8)
        for view, picture, row in zip(views, pictures, rows.tolist(), strict=True):
            random = np.random.default_rng(derive_seed(self.seed, self.turn, row))
            whole = self.turn == 1 and row < len(order)
            share = 1 if whole else random.uniform(_SMALLEST_CROP, 1)
            sides = np.array(picture.shape[:0:-1])
            corner = (1 - share) * sides * random.random(2)
            box = tuple(np.append(corner, np.minimum(corner + share * sides, sides)).tolist())
            for into, plane in zip(view, np.rint(picture).astype(np.uint8), strict=True):
                cut = Image.fromarray(plane).resize(
                    self.size[:0:-1], Image.Resampling.BILINEAR, box
                )
                into[:] = np.asarray(cut)
        return views

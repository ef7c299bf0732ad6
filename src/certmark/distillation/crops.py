"""Queries that are cut from the user's photos, steered towards the classes that those lack."""

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Images, Indices, Shape
from certmark.data.views import Views
from certmark.distillation.transfer_set import held_out
from certmark.models.answers import Answers
from certmark.randomness import derive_seed

_MOST_FAVOUR = 20  # times its fair share, so that one photo does not stand for a whole class


class Crops:
    def __init__(self, photos: Images, shape: Shape, secret: bytes) -> None:
        """The `photos` are in the order in which they were asked about, and of any size."""
        self._photos, self._shape, self._secret = photos, shape, secret

    def propose(self, answers: Answers | None, count: int) -> NDArray[np.uint8]:
        """Each class gets as many, from the photos that the black box put in it. Half are mirrored,
        which is safe for text too, since the black box is asked about each."""
        assert answers is not None
        known, photos = len(answers.labels), len(self._photos)
        usable = np.flatnonzero(~held_out(photos, photos))
        random = np.random.default_rng(derive_seed(self._secret, "crops", known))
        parents = random.choice(usable, count, p=_balanced(answers.labels[usable]))
        views = Views(self._photos.subset(parents), self._shape, count, self._secret, 1 + known)
        crops = np.concatenate([views[rows] for rows in _blocks(count, self._photos.dimension)])
        crops[::2] = crops[::2, :, :, ::-1]
        return crops


def _balanced(labels: Indices) -> NDArray[np.float64]:
    sizes = np.bincount(labels)
    favour = (len(labels) / np.count_nonzero(sizes) / sizes[labels]).clip(max=_MOST_FAVOUR)
    return np.asarray(favour / favour.sum())


def _blocks(count: int, dimension: int) -> list[Indices]:
    return np.array_split(np.arange(count), min(count, 1 + count * dimension // 2**22))

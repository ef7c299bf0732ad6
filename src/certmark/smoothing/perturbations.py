"""Changes to an image that stay in an Lp ball, and between black and white."""

import math

import numpy as np

from certmark.data.images import Batch

_MOST_REFILLS = 30
_HALVINGS = 20


def length(change: Batch, norm: float) -> float:
    sizes = np.abs(change, dtype=np.float64).ravel()
    return float((largest := sizes.max()) and largest * np.linalg.norm(sizes / largest, norm))


def furthest_along(direction: Batch, image: Batch, radius: float, norm: float) -> Batch:
    """The change in the ball whose inner product with `direction` is largest."""
    room = np.where(direction > 0, 1 - image, image) * (direction != 0)
    if norm == math.inf:
        sizes = np.minimum(room, radius)
    elif norm == 1:  # the steepest pixels move all the way
        order, sizes = np.argsort(-np.abs(direction), axis=None), np.empty(room.shape, room.dtype)
        before = np.cumsum(ranked := room.ravel()[order], dtype=np.float64) - ranked
        sizes.ravel()[order] = (radius - before).clip(0, ranked)
    else:
        sizes = _filled(np.abs(direction), room, radius, norm)
    return np.asarray(np.sign(direction) * sizes, np.float32)


def _filled(slopes: Batch, room: Batch, radius: float, norm: float) -> Batch:
    """As in Hölder's inequality. What a pixel has no room for is shared among the others."""
    sizes, full = room, room == 0
    for _ in range(_MOST_REFILLS):
        left = 1 - (length(room * full, norm) / radius) ** norm
        if full.all() or left <= 0:
            break
        weights = (slopes * ~full / slopes[~full].max()) ** (1 / (norm - 1))
        scale = radius * left ** (1 / norm) / length(weights, norm)
        sizes = np.where(full, room, np.minimum(room, scale * weights))
        if np.array_equal(full, full := sizes >= room):
            break
    return sizes


def in_whole_levels(change: Batch, radius: float, norm: float) -> Batch:
    """Rounded to 8 bits, after as little shrinking as keeps it within the radius."""

    levels, most, low, high = 255 * change, 255 * radius * (1 + 1e-9), 0.0, 1.0
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        fits = length(np.rint(middle * levels), norm) <= most
        low, high = (middle, high) if fits else (low, middle)
    return np.asarray(np.rint(low * levels) / 255, np.float32)

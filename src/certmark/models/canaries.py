"""Fixed images for checking a model: against its export, against itself, in and out of a batch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Batch, Shape

_COUNT = 24


def canaries(shape: Shape) -> Batch:
    """Blotches under noise from none to strong, on the 1/255 grid. Stored runs rely on them."""
    channels, height, width = shape
    random = np.random.RandomState(0)  # its stream, unlike a Generator's, never changes
    blotches = random.uniform(-0.4, 1.2, (_COUNT, 1, 6, 6)) + random.normal(
        0, 0.15, (_COUNT, channels, 6, 6)
    )
    rows, columns = (np.arange(side) * 6 // side for side in (height, width))
    pictures = blotches.clip(0, 1)[:, :, rows[:, None], columns]
    strength = np.linspace(0, 1, _COUNT).reshape(-1, 1, 1, 1) ** 2
    noisy = pictures + strength * random.standard_normal(pictures.shape)
    return np.ascontiguousarray(np.rint(noisy * 255) / 255, np.float32)


def agree(first: NDArray[Any], second: NDArray[Any], tolerance: float = 1e-3) -> bool:
    """Whether two tables of outputs differ by no more than arithmetic in another order would.

    The yardstick is the top class's lead, so that one huge logit cannot hide a change in the rest.
    """
    if first.shape != second.shape:
        return False
    if first.dtype.kind != "f":
        return bool(np.array_equal(first, second))
    first, second = finite(first), finite(second)
    leads = first if first.shape[1] == 1 else np.diff(np.sort(first)[:, -2:])
    slack = tolerance * np.abs(leads).max()
    return bool(np.allclose(first, second, rtol=tolerance / 100, atol=slack))


def finite(table: NDArray[Any]) -> NDArray[np.float64]:
    return np.maximum(table.astype(np.float64), -1e30)

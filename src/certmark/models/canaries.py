"""Fixed images for checking a model: against its export, against itself, in and out of a batch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Batch, Shape, to_batch
from certmark.data.synthetic import Procedural

_COUNT = 24


def canaries(shape: Shape) -> Batch:
    """Pictures under noise from none to strong, on the 1/255 grid."""
    pictures = to_batch(Procedural(_COUNT, shape, b"canaries")[np.arange(_COUNT)])
    strength = np.linspace(0, 1, _COUNT).reshape(-1, 1, 1, 1) ** 2
    noise = strength * np.random.default_rng(0).standard_normal(pictures.shape)
    return (np.rint((pictures + noise) * 255) / 255).astype(np.float32)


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

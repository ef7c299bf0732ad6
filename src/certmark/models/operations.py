"""How much arithmetic a network does: a measure of its cost that no timing has a say in."""

import numpy as np

from certmark.data.images import Shape
from certmark.models.classifier import Classifier


def operations(model: Classifier, shape: Shape) -> int:
    """Multiplications and additions, in one pass of one image through a PyTorch module."""
    from torch.utils.flop_counter import FlopCounterMode  # slow to import

    with FlopCounterMode(display=False) as counter:
        model.runtime.attempt(model.spec.prepare(np.zeros((1, *shape), np.float32)))
    return int(counter.get_total_flops())

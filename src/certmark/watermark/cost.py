"""What a change to the logits is expected to cost, and how much of it to keep.

Counting errors on a few hundred images would be too noisy. So the model's probabilities are
calibrated, and each answer that changes costs its fall in probability.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import log_softmax, softmax

from certmark.data.images import Images, Indices
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.models.last_layer import Table
from certmark.models.weight_tensors import learnt_tensors, with_tensors

_ROLLS, _HALVINGS = 16, 12


def logits_of(model: Classifier, images: Images) -> Table:
    logits = Client(model).answers(images).logits
    assert logits is not None
    return np.asarray(logits - logits.mean(1, keepdims=True))


@dataclass(frozen=True)
class Costs:
    logits: Table
    chances: Table

    @classmethod
    def of(cls, logits: Table, calibration: tuple[Table, Indices] | None = None) -> Self:
        """Without labelled logits for `calibration`, the model is taken at its word."""
        temperature = 1.0
        if calibration is not None:
            known, labels = calibration
            errors = {
                each: -log_softmax(known / each, 1)[np.arange(len(labels)), labels].mean()
                for each in np.logspace(-1, 1.5, 60)
            }
            temperature = min(errors, key=errors.__getitem__)
        return cls(logits, softmax(logits / temperature, 1))

    def of_answers(self, labels: Indices) -> float:
        """`labels` may have several rows."""
        return float(
            self.chances.max(1).mean() - self.chances[np.arange(len(self.logits)), labels].mean()
        )

    def expected(self, change: Table) -> float:
        """Each image is also given other images' changes, so that few close calls go further."""
        changes = (np.roll(change, 7 * each, 0) for each in range(_ROLLS))
        return self.of_answers(np.stack([(self.logits + each).argmax(1) for each in changes]))

    def size(self, change: Table) -> float:
        """As a share of the logits' own spread."""
        return max(1e-9, math.sqrt(change.var(1).mean() / max(self.logits.var(1).mean(), 1e-30)))


def largest(fits: Callable[[float], bool], most: float) -> float:
    """By bisection, from 0."""
    if fits(most):
        return most
    low, high = 0.0, most
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def part_way(start: Classifier, end: Classifier, share: float) -> Classifier:
    """A model with `share` of the change in the weights."""
    if share == 1:
        return end
    if end.runtime.module is None:
        old, new = learnt_tensors(start), learnt_tensors(end)
        changed = (name for name in new if not np.array_equal(old[name], new[name]))
        return with_tensors(end, {e: old[e] + share * (new[e] - old[e]) for e in changed})
    from certmark.models.runtimes.pytorch import copy_of

    module, ends = copy_of(start.module), end.module.state_dict()
    starts = start.module.state_dict()
    for name, each in module.state_dict().items():
        if each.is_floating_point() and not starts[name].equal(ends[name]):
            each.copy_(starts[name].float().lerp(ends[name].float(), share))
    return end.with_module(module)

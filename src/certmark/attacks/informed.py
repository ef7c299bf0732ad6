"""A thief who has read the source, and so knows that the mark lies near the decision boundary."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from certmark.attacks.fine_tuning import USUAL_RATE, stolen, tuned
from certmark.attacks.thief import Surrogate, Thief
from certmark.data.images import Images, Indices, to_levels
from certmark.models.client import Client

_NEAR_SHARE = 0.25


@dataclass(frozen=True)
class _Joined:
    first: Images
    second: Images

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.first) + len(self.second), *self.first.shape

    def __getitem__(self, rows: Indices) -> NDArray[np.uint8]:
        pixels, early = np.empty((len(rows), *self.first.shape), np.uint8), rows < len(self.first)
        pixels[early] = to_levels(self.first.batch(rows[early]))
        pixels[~early] = to_levels(self.second.batch(rows[~early] - len(self.first)))
        return pixels


def retrain_boundary(thief: Thief) -> Surrogate:
    """At ten times the usual rate, mostly on images near a boundary. Labelled ones get their true
    labels. Unlabelled ones get their two best classes equally, which erases the model's choice."""
    images, known = Images.of(_Joined(thief.labelled, thief.unlabelled)), len(thief.labelled)
    logits = Client(thief.model).answers(images).logits
    assert logits is not None
    best = torch.from_numpy(logits).topk(2)
    margins = (best.values[:, 0] - best.values[:, 1]).numpy()
    near = np.flatnonzero(margins <= np.quantile(margins, _NEAR_SHARE))
    classes = logits.shape[1]
    targets = functional.one_hot(best.indices, classes).float().mean(1)
    labels = torch.from_numpy(thief.labelled.required_labels("attack"))
    targets[:known] = functional.one_hot(labels, classes).float()
    rows = np.concatenate([np.arange(known), near, near[near < known].repeat(2)])
    network, rate = stolen(thief), 10 * USUAL_RATE
    return Surrogate(tuned(thief, network, rate=rate, images=images, targets=targets, rows=rows))

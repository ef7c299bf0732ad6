"""Transfer learning: the stolen model gets a new last layer, and is trained for other classes."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from certmark.attacks.fine_tuning import (
    USUAL_RATE,
    last_layer,
    reset,
    stolen,
    tuned,
    with_last_layer,
)
from certmark.attacks.thief import Surrogate, Thief
from certmark.attacks.tuned import ADAMW_RATE, trained, with_new_head
from certmark.data.holdout import every_nth
from certmark.data.images import Images, Indices, to_levels
from certmark.training.trainable import Trainable

_STEPS = 250


@dataclass(frozen=True)
class _Posed:
    """A task that any images give: is this one upright, upside down, or a negative?"""

    source: Images

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.source), *self.source.shape

    def __getitem__(self, rows: Indices) -> NDArray[np.uint8]:
        pixels, pose = to_levels(self.source.batch(rows)), (rows % 3).reshape(-1, 1, 1, 1)
        return np.where(pose == 0, pixels, np.where(pose == 1, pixels[:, :, ::-1], 255 - pixels))


def _other_task(thief: Thief) -> tuple[Images, Images, int]:
    """Its test and training images and its classes: the outside images', if they have labels."""
    task = thief.outside
    if task is None or task.labels is None:
        task = Images.of(_Posed(thief.labelled), np.arange(len(thief.labelled)) % 3)
    return *every_nth(task, 10), int(task.required_labels("attack").max()) + 1


def transfer(thief: Thief) -> Surrogate:
    """The toolbox's way: a random last layer, and SGD."""
    test, training, classes = _other_task(thief)
    network = stolen(thief)
    head = nn.Linear(last_layer(network, training).in_features, max(2, classes))
    reset(head, thief.seed)
    model = with_last_layer(thief.model, network, training, head)
    return Surrogate(
        tuned(thief, Trainable(model, training), rate=10 * USUAL_RATE, images=training), test=test
    )


def linear_transfer(thief: Thief) -> Surrogate:
    test, training, classes = _other_task(thief)
    labels = torch.from_numpy(training.required_labels("attack"))
    return Surrogate(with_new_head(thief.model, training, labels, classes), test=test)


def full_transfer(thief: Thief) -> Surrogate:
    """After a new last layer, all layers and their statistics are tuned."""
    test, training, _ = _other_task(thief)
    model = linear_transfer(thief).model
    return Surrogate(
        trained(thief, model, training, ADAMW_RATE, steps=_STEPS, batch_size=16), test=test
    )

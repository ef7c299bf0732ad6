"""Transfer learning: the stolen model gets a new last layer, and is trained for other classes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import nn

from certmark.attacks.fine_tuning import USUAL_RATE, last_layer, reset, stolen, tuned
from certmark.attacks.thief import Surrogate, Thief
from certmark.data.holdout import every_nth
from certmark.data.images import Images, Indices, to_levels
from certmark.models.classifier import Classifier
from certmark.models.runtimes.pytorch import copy_of
from certmark.training.trainable import Trainable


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


def transfer(thief: Thief) -> Surrogate:
    """To the classes of the outside images, if they have labels."""
    task = thief.outside
    if task is None or task.labels is None:
        task = Images.of(_Posed(thief.labelled), np.arange(len(thief.labelled)) % 3)
    test, training = every_nth(task, 10)
    classes = int(task.required_labels("attack").max()) + 1

    network = stolen(thief)
    old = last_layer(network, training)
    name = next(name for name, part in network.module.named_modules() if part is old)
    module, head = copy_of(network.module), nn.Linear(old.in_features, max(2, classes))
    reset(head, thief.seed)
    module.set_submodule(name, head.to(network.device))
    spec = thief.model.spec.model_copy(
        update={"class_names": None, "outputs": "logits", "threshold": None}
    )
    model = Classifier(thief.model.runtime.with_module(module), spec)
    return Surrogate(
        tuned(thief, Trainable(model, training), rate=10 * USUAL_RATE, images=training), test=test
    )

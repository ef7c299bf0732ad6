"""What a thief has, and what an attack makes of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from certmark.data.images import Images, Indices
from certmark.devices import choose_device
from certmark.models.classifier import Classifier
from certmark.models.runtimes.function import FunctionRuntime
from certmark.models.spec import Spec
from certmark.training.trainer import Trainer

_SURE = 8.0  # a logit


@dataclass(frozen=True)
class Thief:
    """Everything but the key."""

    model: Classifier
    labelled: Images
    """A third of the owner's training images."""
    unlabelled: Images
    """Of the same kind, and new to the owner."""
    outside: Images | None
    """Of another kind."""
    test: Images
    arch: str
    """An architecture other than the owner's."""
    epochs: int
    """For extraction."""
    seed: int | None
    device: str
    scratch: Path
    """A folder for this attack's unfinished work."""
    known: Images
    """All the owner's training images, for the one attack that has them."""
    pretrained: Classifier | None = None
    """Another backbone, to extract into."""
    learnt: dict[str, float] = field(default_factory=dict)
    """What one attack's tuning found, for the next."""

    @property
    def trainer(self) -> Trainer:
        return Trainer(choose_device(self.device), self.seed, self.scratch / "model")


@dataclass(frozen=True)
class Surrogate:
    """What the thief ends with: the term is Lukas et al.'s."""

    model: Classifier
    preprocess: Callable[[torch.Tensor], torch.Tensor] | None = None
    test: Images | None = None
    """If the model now has another task, images of that one."""
    overrule: Callable[[torch.Tensor], Indices] | None = None
    """The class to answer in the model's place, or −1."""

    def served(self) -> Classifier:
        """The model as the thief's users meet it."""
        model, preprocess, overrule = self.model, self.preprocess, self.overrule
        if preprocess is None and overrule is None:
            return model

        def answer(images: torch.Tensor) -> object:
            changed = images if preprocess is None else preprocess(images).clamp(0, 1)
            answers = model.query(changed.contiguous().numpy())
            forced = np.full(len(images), -1) if overrule is None else overrule(images)
            if answers.logits is None:
                return np.where(forced < 0, answers.labels, forced)
            sure = _SURE * (forced[:, None] == np.arange(answers.width))
            return np.where(forced[:, None] < 0, answers.logits, sure)

        assert model.reading is not None
        kind = "labels" if model.reading.outputs == "labels" else "logits"
        spec = model.spec.model_dump(include={"input_shape", "class_names"}) | {"outputs": kind}
        return Classifier(FunctionRuntime(answer), Spec().updated(spec))

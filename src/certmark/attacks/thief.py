"""What a thief has, and what an attack makes of it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from certmark.data.images import Images
from certmark.devices import choose_device
from certmark.models.classifier import Classifier
from certmark.models.runtimes.function import FunctionRuntime
from certmark.models.spec import Spec
from certmark.training.trainer import Trainer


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

    def served(self) -> Classifier:
        """The model as the thief's users meet it."""
        model, preprocess = self.model, self.preprocess
        if preprocess is None:
            return model

        def answer(images: torch.Tensor) -> object:
            answers = model.query(preprocess(images).clamp(0, 1).contiguous().numpy())
            return answers.labels if answers.logits is None else answers.logits

        assert model.reading is not None
        kind = "labels" if model.reading.outputs == "labels" else "logits"
        spec = model.spec.model_dump(include={"input_shape", "class_names"}) | {"outputs": kind}
        return Classifier(FunctionRuntime(answer), Spec().updated(spec))

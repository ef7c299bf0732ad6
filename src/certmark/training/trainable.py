"""A copy of a classifier that gradients can pass through."""

from contextlib import ExitStack

import torch
from torch import nn

from certmark.data.images import Batch, Images
from certmark.devices import fastest_format
from certmark.errors import InputError
from certmark.models.classifier import Classifier
from certmark.models.client import settled
from certmark.models.runtimes.pytorch import copy_of

LinearCall = tuple[nn.Linear, tuple[torch.Tensor, ...]]


def has_weights(classifier: Classifier) -> bool:
    module = classifier.runtime.module
    return module is not None and bool(list(module.parameters()))


def require_module(classifier: Classifier, job: str) -> nn.Module:
    if not has_weights(classifier):
        raise InputError(
            f"{job} changes weights, so it needs a PyTorch model: file.py:factory, timm:NAME, "
            "hf:NAME or certmark's own file; ONNX files, URLs and functions can only be queried"
        )
    return classifier.module


class Learner(nn.Module):
    """What the training loop trains."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.module, self.device = module.to(device), device

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = self.module(images)
        return outputs

    @property
    def has_statistics(self) -> bool:
        return any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in self.modules())

    def update_statistics(self, update: bool) -> None:
        """Only normalisation and dropout change mode: the rest may change what the outputs mean."""
        self.eval()
        for part in self.modules():
            if isinstance(part, nn.modules.batchnorm._BatchNorm | nn.modules.dropout._DropoutNd):
                part.train(update)


class Trainable(Learner):
    """Images from 0 to 1 in, logits out, whatever the module itself takes and gives."""

    def __init__(self, classifier: Classifier, images: Images) -> None:
        original, sample = require_module(classifier, "training"), images.batch(slice(64))
        super().__init__(copy_of(original, torch.float32), classifier.runtime.device)
        self._classifier = classifier = settled(classifier, sample)
        assert classifier.reading is not None
        if classifier.reading.outputs == "labels":
            raise InputError("the model gives only labels, and training needs its scores")
        self._reading = classifier.reading
        for parameter in self.module.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        self._format = torch.channels_last  # for the trial on the next line
        self._format = fastest_format(self, self.tensor(sample[:2]))

    def tensor(self, images: Batch) -> torch.Tensor:
        return torch.from_numpy(images).to(self.device)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # A copy, because a module may normalise its input in place.
        inputs = self._classifier.spec.prepare(images).clone(memory_format=self._format)
        scores = self._reading.scores(self.module(inputs), len(images))
        return self._reading.logits(scores.reshape(len(images), -1))

    def last_linear(self, images: torch.Tensor) -> tuple[torch.Tensor, LinearCall | None]:
        """The logits, without gradients, and the linear layer that ran last with its input."""
        calls: list[LinearCall] = []
        with ExitStack() as hooks, torch.no_grad():
            for part in self.modules():
                if isinstance(part, nn.Linear):
                    hooks.enter_context(
                        part.register_forward_pre_hook(lambda *call: calls.append(call))
                    )
            return self(images), calls[-1] if calls else None

    def result(self) -> Classifier:
        """The user's model, in its own precision, with these weights."""
        module = copy_of(self._classifier.module)
        module.load_state_dict(self.module.state_dict())
        return self._classifier.with_module(module)

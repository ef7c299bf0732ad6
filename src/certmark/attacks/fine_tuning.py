"""Attacks that train the stolen weights on, at the settings of Lukas et al.'s toolbox."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from certmark.attacks.thief import Surrogate, Thief
from certmark.data.images import Images, Indices
from certmark.devices import seeded
from certmark.errors import InputError
from certmark.models.classifier import Classifier
from certmark.models.runtimes.pytorch import copy_of
from certmark.randomness import derive_seed, new_secret
from certmark.training.augment import shift_and_mirror
from certmark.training.loop import Forward, Schedule, steps_for
from certmark.training.trainable import Trainable

USUAL_RATE = 1e-3
EPOCHS = 5
_BATCH_SIZE = 64
_USUAL_DECAY = 5e-4


def tuned(
    thief: Thief,
    network: Trainable,
    *,
    rate: float = USUAL_RATE,
    epochs: int = EPOCHS,
    decay: float = _USUAL_DECAY,
    smoothing: float = 0.0,
    images: Images | None = None,
    targets: Tensor | None = None,
    rows: Indices | None = None,
    stage: str = "",
) -> Classifier:
    """By SGD with momentum. By default on the thief's labelled images, to their labels."""
    examples = images or thief.labelled
    wanted = torch.from_numpy(examples.required_labels("attack")) if targets is None else targets

    def objective(forward: Forward, batch: Indices, _: float) -> Tensor:
        inputs = shift_and_mirror(network.tensor(examples.batch(batch)), mirror=False)
        answers = wanted[batch].to(network.device)
        return functional.cross_entropy(forward(inputs), answers, label_smoothing=smoothing)

    rows = np.arange(len(examples)) if rows is None else rows
    steps = steps_for(epochs, len(thief.labelled), _BATCH_SIZE)
    schedule = Schedule(steps, _BATCH_SIZE, rate, decay, plain_sgd=True)
    thief.trainer.fit(network, objective, rows, schedule, "Attacking", stage)
    return network.result()


def stolen(thief: Thief) -> Trainable:
    return Trainable(thief.model, thief.labelled)


def last_layer(network: Trainable, images: Images) -> nn.Linear:
    _, call = network.last_linear(network.tensor(images.batch(slice(2))))
    if call is None:
        raise InputError("the model has no linear layer to call its last")
    return call[0]


def with_last_layer(
    model: Classifier, network: Trainable, images: Images, head: nn.Linear
) -> Classifier:
    """`network` is the `model`'s."""
    old = last_layer(network, images)
    name = next(name for name, part in network.module.named_modules() if part is old)
    module = copy_of(network.module)
    module.set_submodule(name, head.to(network.device))
    changes = {"class_names": None, "outputs": "logits", "threshold": None}
    return Classifier(model.runtime.with_module(module), model.spec.model_copy(update=changes))


def reset(module: nn.Module, seed: int | None) -> None:
    """Forget all that was learnt, also in parameters that no layer knows how to start again."""
    before = [each.detach().clone() for each in module.parameters()]
    with (
        seeded(derive_seed(new_secret("thief's weights", seed)), before[0].device),
        torch.no_grad(),
    ):
        for part in module.modules():
            getattr(part, "reset_parameters", lambda: None)()
        for parameter, old in zip(module.parameters(), before, strict=True):
            if parameter.equal(old) and old.numel() > 1:
                parameter.copy_(old.mean() + old.std() * torch.randn_like(old))


def fine_tune(thief: Thief, rate: float = USUAL_RATE, smoothing: float = 0.0) -> Surrogate:
    return Surrogate(tuned(thief, stolen(thief), rate=rate, smoothing=smoothing))


def retrain_last_layer(thief: Thief) -> Surrogate:
    """A new last layer is trained alone, and then with all the others."""
    network = stolen(thief)
    layer = last_layer(network, thief.labelled)
    reset(layer, thief.seed)
    network.requires_grad_(False)
    layer.requires_grad_(True)
    model = tuned(thief, network, rate=10 * USUAL_RATE, epochs=2, stage="-last")
    return Surrogate(tuned(thief, Trainable(model, thief.labelled)))


def regularise(thief: Thief) -> Surrogate:
    """A heavy L2 penalty moves the weights far, and fine-tuning then wins back the accuracy."""
    model = tuned(thief, stolen(thief), decay=0.1, stage="-penalty")
    return Surrogate(tuned(thief, Trainable(model, thief.labelled)))

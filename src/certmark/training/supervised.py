"""Teaching a network the labels, or another model's answers, with or without noise."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from certmark.data.images import Images, Indices
from certmark.data.sampling import limited
from certmark.errors import RunError
from certmark.models.accuracy import accuracy, near_chance
from certmark.models.architectures import build_for
from certmark.models.card import Card
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.models.pretrained import with_side
from certmark.models.runtimes.pytorch import TorchRuntime
from certmark.models.spec import Spec
from certmark.noise import Noise, sampler_for
from certmark.randomness import derive_seed
from certmark.training.hyperparameters import Hyperparameters
from certmark.training.loop import Forward
from certmark.training.trainable import Trainable
from certmark.training.trainer import Trainer

_MOST_TO_JUDGE = 500  # their share is then known to about four points


def new_classifier(
    architecture: str, images: Images, classes: int, secret: bytes, device: torch.device
) -> Classifier:
    architecture = with_side(architecture, images.shape, device)
    network = build_for(architecture, images, classes, derive_seed(secret))
    spec = Spec(input_shape=images.shape, outputs="logits")
    card = Card(architecture=architecture, classes=classes, spec=spec)
    return Classifier(TorchRuntime(network.to(device)), spec, card)


def imitation_loss(logits: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
    softened = (logits / temperature).log_softmax(1), (teacher / temperature).softmax(1)
    return temperature**2 * functional.kl_div(*softened, reduction="batchmean")


def teach(
    student: Classifier,
    images: Images,
    chosen: Hyperparameters,
    trainer: Trainer,
    depends_on: tuple[object, ...] = (),
    *,
    logits: NDArray[np.float32] | None = None,
    rows: Indices | None = None,
) -> Classifier:
    """A copy of `student` that has learnt `logits`, or without them the labels of `images`."""
    if chosen.noise and student.spec.clip is None:
        student = replace(student, spec=student.spec.updated({"clip": chosen.noise.useful_range}))
    network = Trainable(student, images)
    targets = torch.from_numpy(images.required_labels("training") if logits is None else logits)

    def objective(forward: Forward, batch: Indices, progress: float) -> torch.Tensor:
        _, inputs = chosen.inputs(network.tensor(images.batch(batch)))
        outputs = forward(chosen.at_resolution(inputs, progress))
        return chosen.loss(outputs, targets[batch].to(network.device), progress)

    rows = np.arange(len(images)) if rows is None else rows
    schedule = chosen.schedule(len(images))
    trainer.fit(network, objective, rows, schedule, "Training", chosen, *depends_on)
    return network.result()


def _predictions(model: Classifier, images: Images, noise: Noise | None) -> Indices:
    """A model trained under noise is measured on one noisy copy: it never meets clean images."""
    client, sampler = Client(model), sampler_for(noise) if noise else None
    blocks = (
        sampler.one_each(each, at) if sampler else each for at, each in enumerate(images.blocks())
    )
    return np.concatenate([client.query(block).labels for block in blocks])


def share_right(model: Classifier, images: Images, noise: Noise | None) -> float:
    return accuracy(_predictions(model, images, noise), images.required_labels("measuring"))


def require_better_than_chance(
    model: Classifier, images: Images, noise: Noise | None, cure: str
) -> None:
    """With or without the noise: under a strong one, single copies say little and a vote much."""
    images, _ = limited(images, _MOST_TO_JUDGE)
    labels = images.required_labels("measuring")
    for each in dict.fromkeys([noise, None]):
        if not near_chance(predictions := _predictions(model, images, each), labels, model.classes):
            return
    raise RunError(
        f"the trained model gets {accuracy(predictions, labels):.0%} of {len(labels)} images "
        f"right, which guessing would nearly match, so it was not written; {cure}"
    )


def with_card(
    classifier: Classifier,
    images: Images,
    noise: Noise | None,
    training_record: tuple[str, ...],
    substitute_for: str | None = None,
) -> Classifier:
    """`classifier`, knowing all that its file must say for it to be used alone."""
    spec, old = classifier.settled_spec(images.shape), classifier.card
    if spec.class_names is None and len(images.class_names or ()) == classifier.classes:
        spec = spec.updated({"class_names": images.class_names})
    card = Card(
        architecture=old.architecture if old else None,
        classes=classifier.classes,
        spec=spec,
        noise=str(noise) if noise else None,
        noise_table=noise.table if noise else None,
        substitute_for=substitute_for or (old.substitute_for if old else None),
        training_record=tuple(
            dict.fromkeys((old.training_record if old else ()) + training_record)
        ),
    )
    return replace(classifier, spec=spec, card=card)

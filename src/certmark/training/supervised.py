"""Teaching a network the labels, or another model's answers, with or without noise."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from certmark.data.images import Images, Indices
from certmark.devices import choose_device
from certmark.models.accuracy import accuracy
from certmark.models.architectures import build_for
from certmark.models.card import Card
from certmark.models.classifier import Classifier
from certmark.models.module import ModuleBackend
from certmark.models.spec import Spec
from certmark.noise import Noise, sampler_for
from certmark.randomness import derive_seed, new_secret
from certmark.team import current_team
from certmark.training.checkpoint import Checkpoint
from certmark.training.course import Course
from certmark.training.loop import Forward, fit
from certmark.training.trainable import Trainable


def new_classifier(
    architecture: str, images: Images, classes: int, seed: int | None, device: str
) -> Classifier:
    secret = current_team().from_leader(lambda: new_secret("weights", seed))
    network = build_for(architecture, images, classes, derive_seed(secret))
    names = images.class_names if len(images.class_names or ()) == classes else None
    spec = Spec(input_shape=images.shape, outputs="logits", class_names=names)
    card = Card(architecture=architecture, classes=classes, spec=spec)
    return Classifier(ModuleBackend.of(network.to(choose_device(device))), spec, card)


def imitation_loss(logits: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
    softened = (logits / temperature).log_softmax(1), (teacher / temperature).softmax(1)
    return temperature**2 * functional.kl_div(*softened, reduction="batchmean")


def teach(
    pupil: Classifier,
    images: Images,
    course: Course,
    *,
    checkpoint: Checkpoint,
    seed: int | None,
    logits: NDArray[np.float32] | None = None,
    rows: Indices | None = None,
) -> Classifier:
    """A copy of `pupil` that has learnt `logits`, or without them the labels of `images`."""
    if course.noise and pupil.spec.clip is None:
        pupil = replace(pupil, spec=pupil.spec.updated({"clip": course.noise.useful_range}))
    network = Trainable(pupil, images)
    targets = torch.from_numpy(images.required_labels("training") if logits is None else logits)

    def objective(forward: Forward, batch: Indices, progress: float) -> torch.Tensor:
        _, inputs = course.inputs(network.tensor(images.batch(batch)))
        return course.loss(forward(inputs), targets[batch].to(network.device), progress)

    rows = np.arange(len(images)) if rows is None else rows
    schedule = course.schedule(len(images))
    fit(network, objective, rows, schedule, task="Training", checkpoint=checkpoint, seed=seed)
    return network.result()


def share_right(model: Classifier, images: Images, labels: Indices, noise: Noise | None) -> float:
    """A model trained under noise is measured on one noisy copy: it never meets clean images."""
    sampler, predictions = sampler_for(noise) if noise else None, []
    for number, block in enumerate(images.blocks()):
        predictions.append(
            model.query(sampler.one_each(block, number) if sampler else block).labels
        )
    return accuracy(np.concatenate(predictions), labels)


def with_card(
    classifier: Classifier,
    images: Images,
    noise: Noise | None,
    training_record: tuple[str, ...],
    substitute_for: str | None = None,
) -> Classifier:
    """`classifier`, knowing all that its file must say for it to be used alone."""
    spec, old = classifier.settled_spec(images.shape), classifier.card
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

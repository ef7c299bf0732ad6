"""Attacks that train a new model on the stolen one's answers, and keep none of its weights."""

from dataclasses import replace

import torch

from certmark.attacks.fine_tuning import reset, stolen
from certmark.attacks.thief import Surrogate, Thief
from certmark.data.images import Images
from certmark.data.procedural import pictures_in_blocks
from certmark.distillation.distil import distil
from certmark.distillation.transfer_set import full_logits
from certmark.models.client import Client
from certmark.smoothing.harden import harden
from certmark.training.hyperparameters import RATE_FROM_SCRATCH, Hyperparameters
from certmark.training.supervised import new_classifier, teach

_DATA_FREE_QUERIES = 2  # for each image that the other extractions ask about
_NOISE = "gaussian:0.25"


def retrain(
    thief: Thief, *, soft: bool = True, across: bool = False, images: Images | None = None
) -> Surrogate:
    """`across` architectures, or in the owner's, where the thief has it."""
    images, model = images or thief.unlabelled, thief.model
    answers, trainer = Client(model).answers(images), thief.trainer
    taught = replace(images, labels=answers.labels, class_names=None)
    if across or model.runtime.module is None:
        classes = max(2, model.classes or int(answers.labels.max()) + 1)
        student = new_classifier(
            thief.arch, taught, classes, trainer.secret("weights"), trainer.device
        )
    else:
        network = stolen(thief)
        reset(network, thief.seed)
        student = network.result()
    logits = full_logits(answers, model) if soft else None
    chosen = Hyperparameters(thief.epochs, RATE_FROM_SCRATCH, None, mirror=False)
    return Surrogate(teach(student, taught, chosen, trainer, logits=logits))


def knockoff(thief: Thief) -> Surrogate:
    """On outside images, or else on as many procedural ones as the thief has real ones."""
    images = thief.outside
    if images is None:
        generator = torch.Generator().manual_seed(thief.seed or 0)
        drawn = pictures_in_blocks(len(thief.unlabelled), thief.unlabelled.shape, generator, 64)
        images = Images.of(drawn.numpy())
    return retrain(thief, across=True, images=images)


def data_free(thief: Thief) -> Surrogate:
    result = distil(
        thief.model,
        queries=max(500, _DATA_FREE_QUERIES * len(thief.unlabelled)),
        out=thief.scratch / "substitute.safetensors",
        arch=thief.arch,
        epochs=max(1, thief.epochs // _DATA_FREE_QUERIES),
        allow_chance=True,
        seed=thief.seed,
        device=thief.device,
    )
    return Surrogate(result.model)


def hardened(thief: Thief) -> Surrogate:
    """The suspect is the hardened network itself, without the noise."""
    result = harden(
        thief.model,
        _NOISE,
        images=thief.unlabelled,
        queries=max(64, len(thief.unlabelled)),
        out=thief.scratch / "hardened.safetensors",
        arch=thief.arch,
        epochs=max(1, thief.epochs // 2),  # each step takes two noisy copies
        allow_chance=True,
        seed=thief.seed,
        device=thief.device,
    )
    return Surrogate(result.model)

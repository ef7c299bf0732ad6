"""Attacks that train a new model on the stolen one's answers, and keep none of its weights."""

from dataclasses import replace
from functools import partial

import torch
from torch.nn import functional

from certmark.attacks.fine_tuning import reset, stolen
from certmark.attacks.thief import Surrogate, Thief
from certmark.attacks.tuned import BATCH_SIZE, trained, with_new_head, wrk
from certmark.data.images import Images
from certmark.data.procedural import pictures_in_blocks
from certmark.data.views import Views
from certmark.distillation.distil import distil
from certmark.distillation.transfer_set import full_logits
from certmark.models.client import Client, settled
from certmark.smoothing.harden import harden
from certmark.training.hyperparameters import RATE_FROM_SCRATCH, Hyperparameters
from certmark.training.loop import steps_for
from certmark.training.supervised import imitation_loss, new_classifier, teach

_DATA_FREE_QUERIES = 2  # for each image that the other extractions ask about
_VIEWS, _SOFT_EPOCHS, _TEMPERATURE, _RATE = 4, 2, 4, 3e-4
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


def into_pretrained(thief: Thief, *, soft: bool = True) -> Surrogate:
    """On the scores of each image, or on the labels of it and of three crops."""
    assert thief.pretrained is not None
    own = replace(thief.unlabelled, labels=None)
    images = own if soft else Images.of(Views(own, own.shape, _VIEWS * len(own), b"thief", 1))
    answers = Client(thief.model).answers(images := images.cached())
    targets, loss = (
        torch.from_numpy(answers.labels),
        partial[torch.Tensor](functional.cross_entropy),
    )
    if soft and (logits := full_logits(answers, thief.model)) is not None:
        targets, loss = torch.from_numpy(logits), partial(imitation_loss, temperature=_TEMPERATURE)
    spec = thief.pretrained.spec.updated({"input_shape": own.shape})
    classes = thief.model.classes or int(answers.labels.max()) + 1
    student = with_new_head(replace(thief.pretrained, spec=spec), images, targets, classes)
    steps = steps_for(_SOFT_EPOCHS if soft else 1, len(images), BATCH_SIZE)
    return Surrogate(
        trained(thief, student, images, _RATE, steps=steps, targets=targets, loss=loss)
    )


def then_remove(thief: Thief) -> Surrogate:
    """Extraction from scores, and then WRK on the copy."""
    copy = (into_pretrained(thief) if thief.pretrained else retrain(thief, across=True)).model
    return wrk(replace(thief, model=settled(copy, thief.labelled.batch(slice(2))), learnt={}))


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

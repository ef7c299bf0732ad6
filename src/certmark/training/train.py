"""`train`: a classifier from labelled images."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from certmark.data.holdout import Division, divide
from certmark.data.loading import open_data
from certmark.data.provenance import training_record
from certmark.data.request import Request
from certmark.devices import choose_device
from certmark.errors import InputError
from certmark.files import check_output
from certmark.models.architectures import check_architecture
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.models.loading import as_classifier
from certmark.models.pretrained import is_pretrained
from certmark.models.spec import Spec
from certmark.process_group import current_group
from certmark.settings import job
from certmark.settings.training import TrainSettings, WritingModel
from certmark.training.hyperparameters import Hyperparameters
from certmark.training.supervised import (
    new_classifier,
    require_better_than_chance,
    share_right,
    teach,
    with_card,
)
from certmark.training.trainer import Trainer

_FEWEST_IMAGES = 16


@dataclass(frozen=True)
class TrainResult:
    model: Classifier
    out: Path | None
    accuracy: float
    """On images that were not trained on: noisy ones, if training was under noise."""
    images: int
    measured_on: str


@job(TrainSettings)
def train(settings: TrainSettings) -> TrainResult:
    """Train a new network of the architecture named, or a copy of the model given."""
    arch = settings.arch
    scratch = isinstance(arch, str) and not is_pretrained(arch)
    chosen = Hyperparameters.of(
        settings, settings.noise, settings.consistency, from_scratch=scratch
    )
    if not isinstance(arch, str):
        model = as_classifier(arch, settings.device)
        trainer = trainer_for(settings, model.files)
        division = labelled(divide(model.open_data(settings.data), settings.split), "train")
        return train_and_save(model, model.identity, division, chosen, trainer)
    check_architecture(arch)
    trainer, spec = trainer_for(settings), Spec().updated({"input_shape": settings.input_shape})
    source = open_data(settings.data, Request(spec.input_shape, resize=True))
    images = (division := labelled(divide(source, settings.split), "train")).train
    classes = max(len(images.class_names or ()), int(images.required_labels("train").max()) + 1)
    model = new_classifier(arch, images, classes, trainer.secret("weights"), trainer.device)
    if len(images.class_names or ()) == classes:  # a new model takes the data's numbering
        model = replace(model, spec=model.spec.updated({"class_names": images.class_names}))
    return train_and_save(model, arch, division, chosen, trainer)


def trainer_for(settings: WritingModel, inputs: Iterable[Path] = ()) -> Trainer:
    out = None if settings.out is None else check_output(settings.out, inputs=inputs)
    return Trainer(choose_device(settings.device), settings.seed, out, current_group())


def labelled(division: Division, job: str) -> Division:
    """`division`, if it has enough labelled images to train on and to measure."""
    labels = division.train.required_labels(job)
    division.held_out.required_labels(job)
    if len(labels) < _FEWEST_IMAGES:
        raise InputError(
            f"too little data: {job} needs {_FEWEST_IMAGES} training images, "
            f"and {division.train.name} leaves {len(labels)}"
        )
    if len(np.unique(labels)) < 2:
        raise InputError(f"{job} needs two or more classes, and {division.train.name} has one")
    return division


def train_and_save(
    model: Classifier,
    origin: str | None,
    division: Division,
    chosen: Hyperparameters,
    trainer: Trainer,
    *,
    allow_chance: bool = True,
) -> TrainResult:
    images, held_out, client = division.train, division.held_out, Client(model)
    client.query(images.batch(slice(64)))
    for each in images, held_out:
        client.check_labels(each)
    inputs = origin, images.fingerprint, held_out.fingerprint
    trainer.group.require_same("model, data and options", (inputs, chosen, trainer.seed))
    trained = teach(client.model, images, chosen, trainer, inputs)
    model = with_card(trained, images, chosen.noise, training_record(division.whole))
    if not allow_chance:
        cure = "check the labels, or give more --epochs or a lower --rate"
        require_better_than_chance(model, held_out, chosen.noise, cure)
    trainer.finish(model)
    share, under = (
        share_right(model, held_out, chosen.noise),
        ", under the noise" * bool(chosen.noise),
    )
    return TrainResult(model, trainer.out, share, len(held_out), division.description + under)

"""`train`: a classifier from labelled images."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import nn

from certmark.data.holdout import Division, divide
from certmark.data.loading import DataLike, open_data
from certmark.data.provenance import training_record
from certmark.data.request import Request
from certmark.errors import InputError
from certmark.files import PathLike, check_output
from certmark.models.accuracy import check_labels
from certmark.models.architectures import check_architecture
from certmark.models.classifier import Classifier
from certmark.models.loading import as_classifier
from certmark.models.spec import Spec
from certmark.models.storage import OWN_SUFFIXES, save_model
from certmark.noise import Noise
from certmark.team import current_team
from certmark.training.checkpoint import Checkpoint
from certmark.training.course import Course
from certmark.training.supervised import new_classifier, share_right, teach, with_card

_FEWEST_IMAGES = 16


@dataclass(frozen=True)
class TrainResult:
    model: Classifier
    out: Path | None
    accuracy: float
    """On images that were not trained on: noisy ones, if training was under noise."""
    images: int
    measured_on: str


def train(
    arch: str | nn.Module | Classifier,
    data: DataLike,
    *,
    out: PathLike | None = None,
    split: str | None = None,
    input_shape: tuple[int, ...] | None = None,
    noise: str | Noise | None = None,
    epochs: int | None = None,
    rate: float | None = None,
    mirror: bool = False,
    consistency: float | None = None,
    seed: int | None = None,
    device: str = "auto",
) -> TrainResult:
    """Train a new network of the architecture named, or a copy of the model given.

    `mirror` adds mirror images, which helps with photos and harms with digits or text.
    """
    course = Course.of(
        epochs, rate, noise, mirror, from_scratch=isinstance(arch, str), consistency=consistency
    )
    if isinstance(arch, str):
        check_architecture(arch)
        shape = Spec().updated({"input_shape": input_shape}).input_shape
        source, files = open_data(data, Request(shape, resize=True)), []
    else:
        pupil = as_classifier(arch, device)
        source, files = pupil.open_data(data), [*pupil.files]
    inputs = [source.path, *files]
    path = None if out is None else check_output(out, suffixes=OWN_SUFFIXES, inputs=inputs)
    division = labelled(divide(source, split), "train")
    if isinstance(arch, str):
        images = division.train
        classes = max(len(images.class_names or ()), int(images.required_labels("train").max()) + 1)
        pupil = new_classifier(arch, images, classes, seed, device)
    origin = arch if isinstance(arch, str) else pupil.identity
    return train_and_save(pupil, origin, division, course, path, seed)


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
    pupil: Classifier,
    origin: str | None,
    division: Division,
    course: Course,
    out: Path | None,
    seed: int | None,
) -> TrainResult:
    images, held_out = division.train, division.held_out
    pupil.query(images.batch(slice(64)))
    check_labels(pupil, images)
    check_labels(pupil, held_out)
    job = origin, images.fingerprint, held_out.fingerprint, course, seed
    current_team().require_same("model, data and options", job)
    checkpoint = Checkpoint.beside(out, *job)
    trained = teach(pupil, images, course, checkpoint=checkpoint, seed=seed)
    model = with_card(trained, images, course.noise, training_record(division.whole))
    share = share_right(model, held_out, held_out.required_labels("train"), course.noise)
    if out is not None:
        current_team().from_leader(lambda: save_model(model, out))
    checkpoint.discard()
    return TrainResult(
        model,
        out,
        share,
        len(held_out),
        division.description + ", under the noise" * bool(course.noise),
    )

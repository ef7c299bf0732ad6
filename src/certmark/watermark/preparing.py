"""What comes before the probes, for `mark` and for a claim alike: the data and its checks."""

from dataclasses import dataclass

import numpy as np

from certmark.data.holdout import divide, every_nth
from certmark.data.images import Images
from certmark.data.loading import DataSource
from certmark.errors import InputError
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.models.fingerprints import tensors_sha256
from certmark.settings.watermark import MarkSettings
from certmark.training.train import labelled
from certmark.training.trainable import require_module
from certmark.training.trainer import Trainer
from certmark.watermark.scheme import Job

_FEWEST_HELD_OUT = 50


@dataclass(frozen=True)
class HeldOut:
    """The images that the result is reported on. A scheme never sees them."""

    images: Images
    accuracy: float
    tuned_on: str
    reported_on: str
    from_training: bool


def weights_sha256(model: Classifier, job: str) -> str:
    return tensors_sha256(require_module(model, job).state_dict())


def prepare(
    settings: MarkSettings, model: Classifier, source: DataSource, trainer: Trainer
) -> tuple[Job, HeldOut]:
    division = labelled(divide(source, settings.split), "mark")
    report, reported_on, tuned_on = division.held_out, division.description, None
    if len(report) < _FEWEST_HELD_OUT:
        raise InputError(
            f"too little data: mark checks its result on at least {_FEWEST_HELD_OUT} held-out "
            f"images, and {reported_on} has {len(report)}"
        )
    if settings.val_data is not None:
        given = model.open_data(settings.val_data).fitted_to(report)
        tune, tuned_on = given.load(None, ("val", "all", "test")), "--val-data"
    elif "val" in source.splits and "val" not in (report.split, division.train.split):
        tune, tuned_on = source.fitted_to(report).load("val", ()), "the val split"
    if tuned_on is None:
        tune, report = every_nth(report, 5)
        tuned_on = f"every fifth image of each class in {reported_on}"
        reported_on = f"the rest of {reported_on}"
    elif (tuned := set(tune.digests)) & set(report.digests):
        report = report.subset(np.flatnonzero([each not in tuned for each in report.digests]))
        if len(report) < _FEWEST_HELD_OUT:
            raise InputError(f"{tuned_on} holds too many images of {reported_on} to report on")
        reported_on += f", less the images in {tuned_on}"
    accuracy = (client := Client(model)).sound_accuracy(report, "mark")
    for each in tune, division.train:
        client.check_labels(each)
    chance = trainer.secret("choices")
    job = Job(settings, client.model, division.train, tune, len(report), chance, trainer)
    return job, HeldOut(report, accuracy, tuned_on, reported_on, bool(division.held_back))

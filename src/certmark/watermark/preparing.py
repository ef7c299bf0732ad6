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
from certmark.randomness import new_secret
from certmark.settings.watermark import MarkSettings
from certmark.training.train import labelled
from certmark.training.trainable import has_weights, require_module
from certmark.training.trainer import Trainer
from certmark.watermark.in_weights import weight_arrays
from certmark.watermark.scheme import Arrays, Job
from certmark.watermark.weight_coins import FEWEST_WEIGHTS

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
    if model.runtime.graph is not None:
        return model.runtime.sha256 or ""
    if not has_weights(model):
        raise InputError(
            f"{job} needs the weights of a PyTorch model or an ONNX file, and this model can only "
            "be queried"
        )
    return tensors_sha256(model.module.state_dict())


def trains(settings: MarkSettings, model: Classifier) -> bool:
    """If not, the coins go only into the weights."""
    default = settings.scheme == "unlearning"
    asked = settings.steps or settings.coins or settings.reserve or settings.rate or not default
    if settings.steps == 0 and asked:
        raise InputError("--steps 0 goes with none of --scheme, --coins, --reserve and --rate")
    if asked:
        require_module(model, "training a mark")
        if settings.data is None:
            raise InputError("training a mark needs labelled images; give --data")
    return settings.steps != 0 and settings.data is not None and has_weights(model)


def untrained_arrays(model: Classifier, settings: MarkSettings) -> Arrays:
    if arrays := weight_arrays(model, new_secret("choices", settings.seed)):
        return arrays
    raise InputError(
        f"a mark without training needs {FEWEST_WEIGHTS:,} weights in floating point, and the "
        "model has fewer; if it is quantised, mark the model that it was made from"
    )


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

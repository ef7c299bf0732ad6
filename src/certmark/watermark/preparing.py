"""What comes before the probes, for `mark` and for a claim alike: the data and its checks."""

from dataclasses import dataclass, replace

import numpy as np

from certmark.data.holdout import Division, divide, every_nth
from certmark.data.images import Images
from certmark.data.loading import FOR_TRAINING, DataSource
from certmark.errors import InputError
from certmark.models.accuracy import near_chance
from certmark.models.answers import Answers
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.models.fingerprints import tensors_sha256
from certmark.randomness import new_secret
from certmark.settings.watermark import MarkSettings
from certmark.training.train import labelled
from certmark.training.trainable import has_weights, require_module
from certmark.training.trainer import Trainer
from certmark.watermark.in_weights import weight_arrays
from certmark.watermark.parts import require_public, short_digests
from certmark.watermark.scheme import Arrays, Job
from certmark.watermark.weight_coins import FEWEST_WEIGHTS

_FEWEST_HELD_OUT = 50


@dataclass(frozen=True)
class HeldOut:
    """The images that the result is reported on. A scheme never sees their labels."""

    images: Images
    answers: Answers
    """Of the unmarked model."""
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
    """Whether the mark is made with images. If not, the coins go only into the weights."""
    default, given = settings.scheme == "unlearning", (settings.data, settings.probes)
    asked = settings.steps or settings.coins or settings.reserve or settings.rate or not default
    if settings.steps == 0 and (asked or settings.probes is not None):
        raise InputError(
            "--steps 0 goes with none of --scheme, --coins, --reserve, --rate and --probes"
        )
    has_images = any(each is not None for each in given)
    if asked:
        require_module(model, "training a mark")
        if not has_images:
            raise InputError("training a mark needs images; give --data")
    return settings.steps != 0 and has_images


def images_given(settings: MarkSettings, model: Classifier) -> DataSource | None:
    """Without any of the owner's own, the public ones stand in."""
    if settings.data is not None:
        return model.open_data(settings.data)
    return None if settings.probes is None else model.open_data(settings.probes, labels=False)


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
    division, default = divide(source, settings.split), settings.scheme == "unlearning"
    if not default:
        labelled(division, "mark")
    elif len(division.held_out) < _FEWEST_HELD_OUT <= len(division.whole) // 2:
        held_out, rest = every_nth(division.whole, 2)
        division = Division(rest, held_out, "every other training image", division.whole)
    report, reported_on, tuned_on = division.held_out, division.description, None
    if len(report) < _FEWEST_HELD_OUT:
        raise InputError(
            f"too little data: mark checks its result on at least {_FEWEST_HELD_OUT} held-out "
            f"images, and {reported_on} has {len(report)}" + "; --steps 0 needs none" * default
        )
    if default and (distinct := len(set(division.train.digests))) < _FEWEST_HELD_OUT:
        raise InputError(
            f"too little data: marking needs {_FEWEST_HELD_OUT} different training images, and "
            f"{division.train.name} leaves {distinct}; --steps 0 needs none"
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
    client, report = Client(model), report.cached()
    client.expect(report)
    answers = client.answers(report)
    if answers.logits is None:
        raise InputError("the model gives only labels, and marking needs its scores")
    if report.labels is not None:
        client.check_labels(report, answers.labels)
        if complaint := near_chance(answers.labels, report.labels, client.model.classes):
            raise InputError(complaint)
    for each in tune, division.train:
        if each.labels is not None:
            client.check_labels(each)
    public = None
    private: tuple[Images, ...] = (division.whole, report) * (settings.data is not None)
    private += (tune,) * (settings.data is not None or settings.val_data is not None)
    if settings.probes is not None:
        given = model.open_data(settings.probes, labels=False).fitted_to(report)
        public, cure = (
            given.load(None, FOR_TRAINING),
            "give others, or if all are public, no --data",
        )
        require_public(public, short_digests(private), "--probes", cure)
    sets = division.train, tune, replace(report, labels=None)
    job = Job(settings, client.model, *sets, trainer.secret("choices"), trainer, public, private)
    return job, HeldOut(report, answers, tuned_on, reported_on, bool(division.held_back))

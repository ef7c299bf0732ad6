"""What comes before the probes, for `mark` and for a claim alike: the data and its checks."""

from dataclasses import dataclass

from certmark.data.holdout import Division, divide
from certmark.data.loading import DataSource
from certmark.models.accuracy import check_labels, sound_accuracy
from certmark.models.classifier import Classifier
from certmark.models.module import tensors_sha256
from certmark.settings.watermark import NewKey
from certmark.training.train import labelled
from certmark.training.trainable import require_module
from certmark.watermark.tuning import HeldOut, hold_out


@dataclass(frozen=True)
class Prepared:
    division: Division
    held_out: HeldOut
    accuracy: float


def weights_sha256(model: Classifier, job: str) -> str:
    return tensors_sha256(require_module(model, job).module.state_dict())


def prepare(model: Classifier, source: DataSource, settings: NewKey) -> Prepared:
    division = labelled(divide(source, settings.split), "mark")
    held_out = hold_out(model, source, division, settings.val_data)
    accuracy = sound_accuracy(model, held_out.report, "mark")
    check_labels(model, held_out.tune)
    return Prepared(division, held_out, accuracy)

"""What comes before the probes, for `mark` and for a claim alike: the data and its checks."""

from dataclasses import dataclass

from certmark.data.holdout import Division, divide
from certmark.data.loading import DataLike, DataSource
from certmark.models.accuracy import check_labels, sound_accuracy
from certmark.models.classifier import Classifier
from certmark.models.module import tensors_sha256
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


def prepare(
    model: Classifier, source: DataSource, split: str | None, val_data: DataLike | None
) -> Prepared:
    division = labelled(divide(source, split), "mark")
    held_out = hold_out(model, source, division, val_data)
    accuracy = sound_accuracy(model, held_out.report, "mark")
    check_labels(model, held_out.tune)
    return Prepared(division, held_out, accuracy)

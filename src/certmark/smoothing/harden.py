"""`harden`: a model that keeps its answers under noise, and so can be certified."""

from dataclasses import dataclass
from pathlib import Path

from certmark.data.holdout import divide
from certmark.data.loading import DataLike
from certmark.distillation.distil import distil
from certmark.errors import InputError
from certmark.files import PathLike, check_output
from certmark.models.accuracy import sound_accuracy
from certmark.models.classifier import Classifier
from certmark.models.loading import ModelLike, as_classifier
from certmark.models.storage import OWN_SUFFIXES
from certmark.noise import Noise, parse_noise
from certmark.training.supervised import Course
from certmark.training.train import labelled, train_and_save
from certmark.training.trainable import require_module


@dataclass(frozen=True)
class HardenResult:
    model: Classifier
    out: Path | None
    noise: str
    via: str
    queries: int
    """Images that this run sent to a black box. None are when the weights are trained."""
    accuracy: float | None
    """On one noisy copy of each held-out image, where `data` has them."""
    reused: int = 0
    ledger: Path | None = None
    agreement: float | None = None
    """With the black box, on noisy copies of images that the substitute was not trained on."""
    agreement_images: int = 0
    notes: tuple[str, ...] = ()


def harden(
    model: ModelLike,
    noise: str | Noise,
    *,
    out: PathLike | None = None,
    via: str = "substitute",
    queries: int | None = None,
    images: DataLike | None = None,
    data: DataLike | None = None,
    split: str | None = None,
    arch: str | None = None,
    epochs: int | None = None,
    rate: float | None = None,
    mirror: bool = False,
    ledger: PathLike | None = None,
    seed: int | None = None,
    device: str = "auto",
) -> HardenResult:
    """Make a model for smoothing with `noise`. The noise is stored with it, for `certify`.

    Via `substitute`, the model is a black box, and a new network learns its answers under noise:
    see `distil`. Via `weights`, a copy of the model is trained on labelled `data` under noise.
    """
    noise = parse_noise(noise)
    if via == "substitute":
        copied = distil(
            model,
            queries=queries,
            out=out,
            images=images,
            data=data,
            split=split,
            noise=noise,
            arch=arch,
            epochs=epochs,
            rate=rate,
            mirror=mirror,
            ledger=ledger,
            seed=seed,
            device=device,
        )
        return HardenResult(noise=str(noise), via=via, **vars(copied))
    if via != "weights":
        raise InputError(f"--via is substitute or weights, not {via!r}")
    for option, value in {
        "queries": queries,
        "images": images,
        "arch": arch,
        "ledger": ledger,
    }.items():
        if value is not None:
            raise InputError(f"--{option} belongs to --via substitute, not --via weights")
    if data is None:
        raise InputError("--via weights trains on labelled images; give --data")
    course = Course.of(epochs, rate, noise, mirror, from_scratch=False)
    classifier = as_classifier(model, device)
    require_module(classifier, "--via weights")
    source = classifier.open_data(data)
    inputs = [source.path, *classifier.files]
    path = None if out is None else check_output(out, suffixes=OWN_SUFFIXES, inputs=inputs)
    division = labelled(divide(source, split), "--via weights")
    sample = division.train.subset(slice(None, None, len(division.train) // 1000 + 1))
    sound_accuracy(classifier, sample, "--via weights")
    trained = train_and_save(classifier, classifier.identity, division, course, path, seed)
    return HardenResult(trained.model, path, str(noise), via, 0, trained.accuracy)

"""`harden`: a model that keeps its answers under noise, and so can be certified."""

from dataclasses import dataclass, replace
from pathlib import Path

from certmark.data.holdout import divide
from certmark.data.loading import DataLike
from certmark.distillation.denoising import denoiser_through_substitute
from certmark.distillation.distil import check_method, substitute
from certmark.distillation.setup import set_up
from certmark.distillation.zeroth_order import denoiser_by_queries
from certmark.errors import InputError
from certmark.files import PathLike, check_output
from certmark.models.accuracy import sound_accuracy
from certmark.models.classifier import Classifier
from certmark.models.loading import ModelLike, as_classifier
from certmark.models.storage import OWN_SUFFIXES
from certmark.noise import Noise, parse_noise
from certmark.training.course import Course
from certmark.training.train import TrainResult, labelled, train_and_save
from certmark.training.trainable import require_module

_USUAL_ZETA = 0.2


@dataclass(frozen=True)
class HardenResult:
    model: Classifier
    """Via `denoiser`, the black box with the denoiser in front of it."""
    out: Path | None
    noise: str
    via: str
    queries: int
    """Images that this run sent to a black box. None are when the weights are trained."""
    accuracy: float | None = None
    """On one noisy copy of each held-out image, where `data` has them."""
    reused: int = 0
    ledger: Path | None = None
    agreement: float | None = None
    """With the black box, on noisy copies of images that were not trained on."""
    agreement_interval: tuple[float, float] | None = None
    agreement_images: int = 0
    agreement_on: str | None = None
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
    method: str = "default",
    arch: str | None = None,
    epochs: int | None = None,
    rate: float | None = None,
    mirror: bool = False,
    consistency: float | None = None,
    zeta: float | None = None,
    ledger: PathLike | None = None,
    seed: int | None = None,
    device: str = "auto",
) -> HardenResult:
    """Make a model for smoothing with `noise`. The noise is stored with it, for `certify`.

    Via `substitute`, the model is a black box, and a new network learns its answers under noise:
    see `distil`. Via `denoiser`, a network learns to clean noisy images for the black box. Via
    `weights`, a copy of the model is trained on labelled `data` under noise.

    More `consistency` gives larger radii and fewer right answers. The `published` method is Li et
    al.'s, with the threshold `zeta` in its training rule; via `denoiser`, it is their baseline.
    """
    noise = parse_noise(noise)
    if via not in ("substitute", "denoiser", "weights"):
        raise InputError(f"--via is substitute, denoiser or weights, not {via!r}")
    check_method(method, arch)
    scratch = via == "denoiser" or (via, method) == ("substitute", "default")
    course = Course.of(epochs, rate, noise, mirror, from_scratch=scratch, consistency=consistency)
    if method == "published" and via != "denoiser":
        if consistency is not None or not 0 <= (zeta or 0) < 1:
            raise InputError("the published rule takes a --zeta from 0 to 1, and no --consistency")
        course = replace(course, zeta=_USUAL_ZETA if zeta is None else zeta)
    elif zeta is not None:
        raise InputError("--zeta belongs to the training rule of --method published")

    if via == "weights":
        for_black_boxes = {"queries": queries, "images": images, "arch": arch, "ledger": ledger}
        for option, value in for_black_boxes.items():
            if value is not None:
                raise InputError(f"--{option} is for a black box, not for --via weights")
        trained = _via_weights(as_classifier(model, device), data, split, course, out, seed)
        return HardenResult(trained.model, trained.out, str(noise), via, 0, trained.accuracy)

    setup = set_up(
        model,
        queries=queries,
        out=out,
        images=images,
        data=data,
        split=split,
        ledger=ledger,
        seed=seed,
        device=device,
    )
    if via == "substitute":
        learnt = substitute(setup, method, arch, course)
    elif method == "default":
        learnt = denoiser_through_substitute(setup, arch, course)
    else:
        denoised, spent = denoiser_by_queries(setup, course)
        return HardenResult(denoised, setup.out, str(noise), via, **vars(spent))
    return HardenResult(noise=str(noise), via=via, **vars(learnt))


def _via_weights(
    classifier: Classifier,
    data: DataLike | None,
    split: str | None,
    course: Course,
    out: PathLike | None,
    seed: int | None,
) -> TrainResult:
    if data is None:
        raise InputError("--via weights trains on labelled images; give --data")
    require_module(classifier, "--via weights")
    source = classifier.open_data(data)
    inputs = [source.path, *classifier.files]
    path = None if out is None else check_output(out, suffixes=OWN_SUFFIXES, inputs=inputs)
    division = labelled(divide(source, split), "--via weights")
    sample = division.train.subset(slice(None, None, len(division.train) // 1000 + 1))
    sound_accuracy(classifier, sample, "--via weights")
    return train_and_save(classifier, classifier.identity, division, course, path, seed)

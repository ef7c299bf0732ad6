"""`harden`: a model that keeps its answers under noise, and so can be certified."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from certmark.data.holdout import divide
from certmark.data.images import Images
from certmark.data.sampling import limited
from certmark.distillation.denoising import denoiser_through_substitute
from certmark.distillation.distil import substitute
from certmark.distillation.job import Distillation
from certmark.distillation.zeroth_order import denoiser_by_queries
from certmark.errors import InputError
from certmark.models.accuracy import near_chance
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.models.loading import as_classifier
from certmark.noise import Noise, parse_noise, sampler_for
from certmark.progress import log
from certmark.settings import job
from certmark.settings.training import HardenSettings
from certmark.smoothing.fast_copy import graphs_for
from certmark.smoothing.proofs import ideal_radius, require_ball
from certmark.training.hyperparameters import Hyperparameters
from certmark.training.train import labelled, train_and_save, trainer_for
from certmark.training.trainable import Trainable, require_module
from certmark.training.trainer import Trainer

_MOST_TO_JUDGE = 1000
_LEAST_VARIATION = 0.05  # of features, beside their size; pixels 255 times too small give far less
_USUAL_ZETA = 0.2
# Φ(2), so that in L2 σ is half the radius: about the best in Cohen et al.'s CIFAR-10 logs.
_VOTES_FOR_RADIUS = 0.97725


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


class _Unfinished(Trainer):
    """Leaves the writing, and so the checkpoints, until the model has its graphs."""

    def finish(self, model: Classifier | None) -> None:
        pass


@job(HardenSettings)
def harden(settings: HardenSettings) -> HardenResult:
    """Make a model for smoothing with `noise`. The noise is stored with it, for `certify`.

    Instead of `noise`, give the `radius` that you want to certify, and a noise is chosen for it.

    Via `substitute`, the model is a black box, and a new network learns its answers under noise:
    see `distil`. Via `denoiser`, a network learns to clean noisy images for the black box. Via
    `weights`, a copy of the model is trained on labelled `data` under noise.

    Where it pays, the model also gets an int8 graph, which `certify`, `predict` and `serve` run.

    More `consistency` gives larger radii and fewer right answers. The `published` method is Li et
    al.'s, with the threshold `zeta` in its training rule; via `denoiser`, it is their baseline.
    """
    noise, notes = noise_of(settings)
    result = _hardened(settings, noise)
    return replace(result, notes=(*notes, *result.notes))


def noise_of(settings: HardenSettings) -> tuple[Noise, tuple[str, ...]]:
    """The one that was given, or one that suits the radius, with a note that says so."""
    radius, norm = settings.radius, settings.norm
    if settings.noise is not None:
        if (radius, norm) != (None, None):
            raise InputError("--radius and --norm choose the noise, so leave out them or --noise")
        return parse_noise(settings.noise), ()
    if radius is None:
        raise InputError("give --noise, such as gaussian:0.25, or the --radius that you want")
    norm, dimension = 2 if norm is None else norm, 1
    if norm > 2:  # where the radius depends on the dimension
        if (shape := as_classifier(settings.model, settings.device).spec.input_shape) is None:
            raise InputError("the model does not say its input shape; give --input-shape")
        dimension = math.prod(shape)
    require_ball(norm, dimension)
    family = "uniform" if norm == 1 else "gaussian"
    unit, _ = ideal_radius(parse_noise(f"{family}:1"), norm, dimension, _VOTES_FOR_RADIUS)
    try:
        noise = parse_noise(f"{family}:{radius / unit:.3g}")
    except InputError as error:
        raise InputError(f"no noise suits --radius {radius:g}: {error}") from None
    note = (
        f"{noise} was chosen for radius {radius:g} in L{norm:g}, which it proves for an image "
        f"whose class has {_VOTES_FOR_RADIUS:.1%} of the votes"
    )
    log.info("Training for %s", noise)
    return noise, (note,)


def _hardened(settings: HardenSettings, noise: Noise) -> HardenResult:
    via, method, zeta = settings.via, settings.method, settings.zeta
    scratch = via == "denoiser" or (via, method) == ("substitute", "default")
    chosen = Hyperparameters.of(settings, noise, settings.consistency, from_scratch=scratch)
    if method == "published" and via != "denoiser":
        if settings.consistency is not None or not 0 <= (zeta or 0) < 1:
            raise InputError("the published rule takes a --zeta from 0 to 1, and no --consistency")
        chosen = replace(chosen, zeta=_USUAL_ZETA if zeta is None else zeta)
    elif zeta is not None:
        raise InputError("--zeta belongs to the training rule of --method published")

    if via == "weights":
        return _via_weights(settings, chosen)
    work = Distillation.of(settings)
    if (via, method) == ("denoiser", "published"):
        denoised, spent = denoiser_by_queries(work, chosen)
        return HardenResult(denoised, work.trainer.out, str(noise), via, **vars(spent))
    if via == "denoiser":
        learnt = denoiser_through_substitute(work, chosen)
        return HardenResult(noise=str(noise), via=via, **vars(learnt))
    learnt = substitute(replace(work, trainer=_Unfinished(**vars(work.trainer))), chosen)
    result = HardenResult(noise=str(noise), via=via, **vars(learnt))
    return _finished(result, work.real, work.test, chosen, work.trainer)


def _finished(
    result: HardenResult,
    trained_on: Images | None,
    held_out: Images | None,
    chosen: Hyperparameters,
    trainer: Trainer,
) -> HardenResult:
    assert chosen.noise is not None and result.model.card is not None
    sampler = sampler_for(chosen.noise)
    graphs, note = trainer.group.from_leader(
        lambda: graphs_for(result.model, trained_on, held_out, sampler)
    )
    trainer.finish(model := replace(result.model, card=result.model.card.keeping(graphs)))
    return replace(result, model=model, notes=(*result.notes, *filter(None, [note])))


def _via_weights(settings: HardenSettings, chosen: Hyperparameters) -> HardenResult:
    for option in "queries", "images", "arch", "ledger":
        if getattr(settings, option) is not None:
            raise InputError(f"--{option} is for a black box, not for --via weights")
    if settings.data is None:
        raise InputError("--via weights trains on labelled images; give --data")
    model = as_classifier(settings.model, settings.device)
    require_module(model, "--via weights")
    trainer, client = trainer_for(settings, model.files), Client(model)
    division = labelled(divide(model.open_data(settings.data), settings.split), "--via weights")
    sample, _ = limited(division.train, _MOST_TO_JUDGE)
    predictions = client.answers(sample).labels
    client.check_labels(sample)
    complaint = near_chance(predictions, sample.required_labels(""), client.model.classes)
    if complaint is None:
        client.check_labels(sample, predictions)
    elif not _has_fresh_head(client.model, sample):
        raise InputError(complaint)
    later, allow = _Unfinished(**vars(trainer)), settings.allow_chance
    done = train_and_save(client.model, model.identity, division, chosen, later, allow_chance=allow)
    result = HardenResult(done.model, done.out, str(chosen.noise), "weights", 0, done.accuracy)
    return _finished(result, division.train, division.held_out, chosen, trainer)


def _has_fresh_head(model: Classifier, images: Images) -> bool:
    """Whether the inputs of its last layer tell the classes apart, as a pretrained backbone's do.

    With the wrong pixel scale they hardly vary, or vary without regard to the class.
    """
    network, parts = Trainable(model, images), []
    for block in images.blocks():
        if (call := network.last_linear(network.tensor(block))[1]) is None:
            return False
        parts.append(call[1][0].flatten(1).cpu())
    features, labels = torch.cat(parts), torch.from_numpy(images.required_labels(""))
    if features.std(0).norm() < _LEAST_VARIATION * features.mean(0).norm():
        return False
    known = labels[::2].unique()
    centres = torch.stack([features[::2][labels[::2] == each].mean(0) for each in known])
    nearest = known[torch.cdist(features[1::2], centres).argmin(1)]
    return not near_chance(nearest.numpy(), labels[1::2].numpy(), model.classes)

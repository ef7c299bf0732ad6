"""`tune_noise`: the paper's grid search for the noise that certifies most in one norm."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from certmark.data.holdout import training_and_validation
from certmark.data.loading import FOR_TRAINING
from certmark.distillation.architecture import names_architecture
from certmark.errors import InputError, reading
from certmark.files import check_output, read_progress, write_atomically
from certmark.models.classifier import Classifier
from certmark.models.loading import as_classifier
from certmark.models.spec import Record
from certmark.noise import Noise, parse_noise, sampler_for
from certmark.progress import log
from certmark.randomness import digest
from certmark.settings import job
from certmark.settings.smoothing import TuneNoiseSettings
from certmark.smoothing.certify import certify
from certmark.smoothing.harden import harden
from certmark.smoothing.proofs import ideal_radius, proof_for, require_ball


class Trials(Record):
    """What resumes a run. It holds no radii, so the same file serves every norm."""

    format: Literal["certmark-noise-tuning"] = "certmark-noise-tuning"
    version: Literal[1] = 1
    job: str
    dimension: int
    probabilities: dict[str, tuple[float, ...]]
    """By noise, for each image: the proved probability of its label, or 0."""


@dataclass(frozen=True)
class ShapeScore:
    shape: str
    """β, in exp(−|x/a|^β). At `inf` the noise is uniform."""
    robust_score: float
    """The area under the best certified accuracy over σ, against radius."""
    mean_radii: dict[str, float]
    """The same area for each noise alone."""


@dataclass(frozen=True)
class TuneNoiseResult:
    noise: str
    """The best noise: the shape with the best robust score, at the σ with the largest mean
    radius."""
    command: str
    shapes: tuple[ShapeScore, ...]
    norm: str
    images: int
    measured_on: str
    queries: int
    out: Path | None
    notes: tuple[str, ...]


@job(TuneNoiseSettings)
def tune_noise(settings: TuneNoiseSettings) -> TuneNoiseResult:
    """Find the noise that gives a model the best certified accuracy, as in Li et al. (2024).

    The model is hardened for each of the `shapes` and `sigmas`, and certified on labelled
    validation images from `data`. The test split is never read. All the trials learn from the same
    answers, so `queries` is the budget for the whole search.
    """
    norm, via, out, sigmas = settings.norm, settings.via, settings.out, settings.sigmas
    draws, alpha, mirror, seed = settings.draws, settings.alpha, settings.mirror, settings.seed
    images, device = settings.images, settings.device
    grid = {beta: [_noise(beta, sigma) for sigma in sigmas] for beta in settings.shapes}
    if not (grid and sigmas):
        raise InputError("give at least one shape and one σ")
    base = as_classifier(settings.model, device)
    if via == "substitute" and out is None:
        raise InputError(
            "give --out: the answers that all the substitutes share are kept beside it"
        )
    source = base.open_data(settings.data)
    path = None if out is None else check_output(out, inputs=[source.path, *base.files])
    training, validation, described = training_and_validation(source, settings.limit)
    validation.required_labels("tune-noise")
    require_ball(norm, validation.dimension)
    proof_for(sampler_for(parse_noise("gaussian:1")), 2, validation.dimension, (), draws, alpha)

    route: dict[str, Any] = {
        name: getattr(settings, name) for name in ("via", "queries", "arch", "epochs")
    }
    asked = (
        None if images is None else base.open_data(images, labels=False).load(None, FOR_TRAINING)
    )
    inputs = (
        base.identity,
        training.fingerprint,
        validation.fingerprint,
        asked and asked.fingerprint,
    )
    named = route
    if settings.arch is not None and not names_architecture(settings.arch):
        named = route | {"arch": as_classifier(settings.arch, device).identity}
    tag = digest(repr((inputs, named, mirror, draws, alpha, seed))).hex()
    trials = _resume(path, Trials(job=tag, dimension=validation.dimension, probabilities={}), base)
    if path is not None and via == "substitute":
        route["ledger"] = path.with_name(path.name + ".ledger")
    # Each model is written here only so that its training can resume.
    scratch = path and path.with_name(f"{path.name}.{tag[:8]}.safetensors")

    noises = dict.fromkeys(noise for row in grid.values() for noise in row)
    missing, spent = [each for each in noises if str(each) not in trials.probabilities], 0
    for number, noise in enumerate(missing, 1):
        log.info("Trial %d of %d: %s", number, len(missing), noise)
        hardened = harden(
            base,
            noise,
            out=scratch,
            overwrite=True,
            allow_chance=True,  # a noise that is too strong scores 0
            data={"train": training, "val": validation},
            images=asked,
            mirror=mirror,
            seed=seed,
            device=device,
            **route,
        )
        spent += hardened.queries
        rows = certify(
            hardened.model, validation, norm=1, draws=draws, alpha=alpha, seed=seed, device=device
        ).certificates
        trials.probabilities[str(noise)] = tuple(
            row.probability * (row.prediction == row.label) for row in rows
        )
        if path is not None and scratch is not None:
            write_atomically(path, trials.model_dump_json().encode())
            scratch.unlink()

    scores = tuple(_score(beta, row, trials, norm) for beta, row in grid.items())
    radii = max(scores, key=lambda each: each.robust_score).mean_radii
    best = max(radii, key=radii.__getitem__)
    given = {
        "noise": best,
        "data": source.path or "DATA",
        "images": asked and asked.source,
        **route,
    }
    options = [f"--{name}={value}" for name, value in given.items() if value is not None]
    words = [*base.arguments, *options, *["--mirror"] * mirror, "--out=hardened.safetensors"]
    notes = ["these scores chose the noise, so they flatter it; certify on test images afterwards"]
    if validation.split != "val":
        notes.append("the model may have been trained on these images, which flatters every noise")
    return TuneNoiseResult(
        noise=best,
        command=shlex.join(["certmark", "harden", *words]),
        shapes=scores,
        norm=f"{norm:.15g}",
        images=len(validation),
        measured_on=described,
        queries=spent,
        out=path,
        notes=tuple(notes),
    )


def robust_score(radii: Sequence[Sequence[float]]) -> float:
    """The area under the highest of several curves of certified accuracy against radius."""
    return float(np.sort(radii).max(0).mean())


def _noise(beta: float, sigma: float) -> Noise:
    return parse_noise(f"uniform:{sigma}" if beta == math.inf else f"gennorm:{sigma},beta={beta}")


def _score(beta: float, noises: Sequence[Noise], trials: Trials, norm: float) -> ShapeScore:
    radii = {
        str(noise): [
            ideal_radius(noise, norm, trials.dimension, probability, in_box=True)[0]
            for probability in trials.probabilities[str(noise)]
        ]
        for noise in noises
    }
    means = {noise: float(np.mean(each)) for noise, each in radii.items()}
    return ShapeScore(f"{beta:g}", robust_score(list(radii.values())), means)


def _resume(path: Path | None, fresh: Trials, model: Classifier) -> Trials:
    content = read_progress(path, fresh.format, "tune-noise")
    if path is None or content is None:
        return fresh
    with reading(path, "the results of tune-noise"):
        earlier = Trials.model_validate_json(content)
    if earlier.job != fresh.job or model.identity is None:
        raise InputError(f"{path} is for another model, data or options; choose another --out")
    return earlier

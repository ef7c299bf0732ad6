"""`tune_noise`: the paper's grid search for the noise that certifies most in one norm."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from certmark.data.holdout import training_and_validation
from certmark.data.loading import FOR_TRAINING, DataLike
from certmark.errors import (
    InputError,
    reading,
    require_at_least,
    require_error_rate,
)
from certmark.files import PathLike, check_output, read_progress, write_atomically
from certmark.models.classifier import Classifier
from certmark.models.loading import ModelLike, as_classifier
from certmark.models.spec import Record
from certmark.noise import Noise, parse_noise, sampler_for
from certmark.progress import log
from certmark.randomness import digest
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
    """Of the shape with the best robust score, the σ with the largest mean radius."""
    command: str
    shapes: tuple[ShapeScore, ...]
    norm: str
    images: int
    measured_on: str
    queries: int
    out: Path | None
    notes: tuple[str, ...]


def tune_noise(
    model: ModelLike,
    data: DataLike,
    *,
    norm: float = 2,
    out: PathLike | None = None,
    shapes: Sequence[float] = (0.75, 1, 1.5, 2, 2.25, 3, 4, math.inf),
    sigmas: Sequence[float] = (0.25, 0.5, 0.75, 1),
    via: str = "substitute",
    queries: int | None = None,
    images: DataLike | None = None,
    arch: str | None = None,
    epochs: int | None = None,
    mirror: bool = False,
    draws: int = 1000,
    alpha: float = 0.001,
    limit: int = 500,
    seed: int | None = None,
    device: str = "auto",
) -> TuneNoiseResult:
    """Harden the model for each shape and σ, and certify labelled validation images of `data`.

    The test split is never read. `out` keeps finished trials, for this and any other norm.
    `queries` is for the whole search: every substitute learns from the same answers.
    """
    require_error_rate(alpha)
    require_at_least("--limit", limit, 1)
    if via not in ("substitute", "weights"):
        raise InputError(f"--via is substitute or weights here, not {via!r}")
    grid = {beta: [_noise(beta, sigma) for sigma in sigmas] for beta in shapes}
    if not (grid and sigmas):
        raise InputError("give at least one shape and one σ")
    base = as_classifier(model, device)
    if via == "substitute" and out is None:
        raise InputError(
            "give --out: the answers that all the substitutes share are kept beside it"
        )
    source = base.open_data(data)
    path = None if out is None else check_output(out, inputs=[source.path, *base.files])
    training, validation, described = training_and_validation(source, limit)
    validation.required_labels("tune-noise")
    require_ball(norm, validation.dimension)
    proof_for(sampler_for(parse_noise("gaussian:1")), 2, validation.dimension, (), draws, alpha)

    route: dict[str, Any] = {"via": via, "queries": queries, "arch": arch, "epochs": epochs}
    asked = (
        None if images is None else base.open_data(images, labels=False).load(None, FOR_TRAINING)
    )
    job = base.identity, training.fingerprint, validation.fingerprint, asked and asked.fingerprint
    tag = digest(repr((job, route, mirror, draws, alpha, seed))).hex()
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
            ideal_radius(noise, norm, trials.dimension, probability)[0]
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

"""`predict`: the smoothed classifier's answer, without a radius and so in far fewer draws."""

from dataclasses import dataclass

import numpy as np

from certmark.data.loading import FOR_TESTING, DataLike
from certmark.errors import require_at_least, require_error_rate
from certmark.models.accuracy import accuracy, checked_predictions
from certmark.models.loading import ModelLike, as_classifier
from certmark.noise import Noise, Sampler, sampler_for
from certmark.noise.grid import GridSampler
from certmark.progress import progress
from certmark.randomness import new_secret
from certmark.smoothing.budget import within_budget
from certmark.smoothing.limits import require_enough_draws, require_thresholds
from certmark.smoothing.notes import about_answers, about_endpoint, about_images
from certmark.smoothing.proofs import counting_rule
from certmark.smoothing.smoothed import Description, Smoothed, noise_for, now
from certmark.stats.counting import CountRule
from certmark.stats.stopping import PredictRule
from certmark.stats.thresholds import with_thresholds


@dataclass(frozen=True)
class PredictResult:
    predictions: tuple[int | None, ...]
    """None: abstained."""
    files: tuple[str, ...] | None
    accuracy: float | None
    abstained: int
    draws: int
    queries: int | None
    alpha: float
    classifier: Description
    notes: tuple[str, ...]


def predict(
    model: ModelLike,
    data: DataLike,
    *,
    noise: str | Noise | None = None,
    draws: int = 1000,
    alpha: float = 0.001,
    limit: int | None = None,
    split: str | None = None,
    base: ModelLike | None = None,
    queries: int | None = None,
    zeta: float = 1,
    iota: float = 0,
    precision: str | None = None,
    seed: int | None = None,
    device: str = "auto",
) -> PredictResult:
    """Each image's class under the classifier that `certify` is about, or None to abstain.

    The chance of naming any other class is at most `alpha`. See `certify` for the rest.
    """
    require_error_rate(alpha)
    require_thresholds(zeta, iota)
    require_at_least("--limit", limit, 1)
    classifier = as_classifier(model, device, base=base, queries=queries)
    sampler = sampler_for(noise_for(classifier, noise))
    everything = classifier.open_data(data).load(split, FOR_TESTING)
    images = everything.subset(slice(limit))
    draws, rule = within_budget(
        classifier, len(images), draws, lambda draws: _rule(sampler, images.dimension, draws, alpha)
    )
    sampler.check(images.blocks())
    started, smoothed = now(), Smoothed(classifier, sampler, images.shape, precision)
    clean = checked_predictions(smoothed.classifier, images)

    pixels = (image for block in images.blocks() for image in block)
    jobs = (
        (i, image, with_thresholds(rule.sample(), zeta, iota)) for i, image in enumerate(pixels)
    )
    predictions: list[int | None] = [None] * len(images)
    spent = 0
    with progress("Predicting", len(images)) as advance:
        for index, verdict in smoothed.sample(jobs, new_secret("predict", seed), len(images) * 64):
            predictions[index] = verdict.prediction
            spent += verdict.draws
            advance(1)
    return PredictResult(
        predictions=tuple(predictions),
        files=images.files,
        accuracy=None if images.labels is None else accuracy(np.array(predictions), images.labels),
        abstained=predictions.count(None),
        draws=spent,
        queries=classifier.queries if queries or classifier.address else None,
        alpha=0.0 if isinstance(rule, CountRule) else alpha,
        classifier=smoothed.description,
        notes=(
            *about_endpoint(smoothed, started),
            *smoothed.notes,
            *about_images(smoothed, everything, len(images), seed),
            *about_answers(smoothed, images, clean, predictions),
        ),
    )


def _rule(sampler: Sampler, dimension: int, draws: int, alpha: float) -> PredictRule | CountRule:
    if not isinstance(sampler, GridSampler):
        return counting_rule(sampler.noise, draws)
    error = sampler.error(dimension)
    require_enough_draws(
        draws, lambda n: PredictRule(n, alpha, error).can_succeed(), f"an answer at α = {alpha:g}"
    )
    return PredictRule(draws, alpha, error)

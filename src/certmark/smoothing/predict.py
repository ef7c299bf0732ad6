"""`predict`: the smoothed classifier's answer, without a radius and so in far fewer draws."""

from dataclasses import dataclass

import numpy as np

from certmark.models.accuracy import accuracy
from certmark.noise import GridSampler, Sampler
from certmark.progress import progress
from certmark.randomness import new_secret
from certmark.settings import job
from certmark.settings.smoothing import PredictSettings
from certmark.smoothing.budget import within_budget
from certmark.smoothing.description import Description
from certmark.smoothing.engine import Job
from certmark.smoothing.limits import require_enough_draws
from certmark.smoothing.notes import notes_on
from certmark.smoothing.proofs import counting_rule
from certmark.smoothing.sample import Sample
from certmark.smoothing.smoothed import TELLING, Smoothed, now, set_up
from certmark.stats.counting import CountRule
from certmark.stats.stopping import PredictRule
from certmark.stats.thresholds import with_thresholds


@dataclass(frozen=True)
class PredictResult:
    predictions: tuple[int | None, ...]
    """The class of each image, or None for an abstention."""
    indices: tuple[int, ...]
    """Each image's place in the data."""
    files: tuple[str, ...] | None
    accuracy: float | None
    abstained: int
    draws: int
    queries: int | None
    alpha: float
    classifier: Description
    notes: tuple[str, ...]


@job(PredictSettings)
def predict(settings: PredictSettings) -> PredictResult:
    """Classify each image by randomized smoothing (Cohen et al., 2019), without proving a radius.

    Each prediction is the smoothed classifier's answer, or None if the vote was too close to call.
    It names any other class with probability at most `alpha`.
    """
    (client, sampler), alpha = set_up(settings, settings.queries), settings.alpha
    data = Sample.open(client, sampler, settings)
    images, secret = data.images, new_secret("predict", settings.seed)
    _, rule = within_budget(
        client,
        images,
        settings.draws,
        lambda draws: rule_for_predicting(sampler, images.dimension, draws, alpha),
    )
    sampler.check(images.blocks())
    examples, started = data.exact.subset(data.first_in_sample(TELLING)), now()
    smoothed = Smoothed(client, sampler, images.shape, examples)
    clean = data.clean_labels(smoothed.client)

    pixels = (image for block in images.blocks() for image in block)
    jobs = (
        Job(at, image, with_thresholds(rule.sample(), settings.zeta, settings.iota), secret)
        for at, image in enumerate(pixels)
    )
    predictions: list[int | None] = [None] * len(images)
    spent = 0
    with progress("Predicting", len(images)) as advance:
        for at, verdict in smoothed.sample(jobs, len(images) * 64):
            predictions[at] = verdict.prediction
            spent += verdict.draws
            advance(1)
    return PredictResult(
        predictions=tuple(predictions),
        indices=tuple(data.places.tolist()),
        files=images.files,
        accuracy=None if images.labels is None else accuracy(np.array(predictions), images.labels),
        abstained=predictions.count(None),
        draws=spent,
        queries=client.queries if client.pays else None,
        alpha=0.0 if isinstance(rule, CountRule) else alpha,
        classifier=smoothed.description,
        notes=notes_on(smoothed, data, clean, predictions, started, settings.seed),
    )


def rule_for_predicting(
    sampler: Sampler, dimension: int, draws: int, alpha: float
) -> PredictRule | CountRule:
    if not isinstance(sampler, GridSampler):
        return counting_rule(sampler.noise, draws)
    error = sampler.error(dimension)
    require_enough_draws(
        draws, lambda n: PredictRule(n, alpha, error).can_succeed(), f"an answer at α = {alpha:g}"
    )
    return PredictRule(draws, alpha, error)

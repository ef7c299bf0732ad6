"""Rehearsals of `certify`, `predict` and `tune-noise`."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from certmark.data.holdout import training_and_validation
from certmark.data.images import Images
from certmark.data.sampling import sample_order
from certmark.estimates.rehearsal import SECONDS_OF_TIMING, Rehearsal
from certmark.estimates.stand_ins import USUAL_CLASSES, StandIn, may_charge
from certmark.files import cache_folder
from certmark.models.answers import Answers
from certmark.models.client import Client
from certmark.models.loading import as_classifier
from certmark.models.runtimes.denoised import DenoisedRuntime
from certmark.noise import Sampler, parse_noise, sampler_for
from certmark.progress import duration_text
from certmark.settings.smoothing import CertifySettings, PredictSettings, TuneNoiseSettings
from certmark.settings.training import HardenSettings
from certmark.smoothing.adversary import most_passes
from certmark.smoothing.budget import within_budget
from certmark.smoothing.engine import Job
from certmark.smoothing.predict import rule_for_predicting
from certmark.smoothing.proofs import proof_for
from certmark.smoothing.sample import Sample
from certmark.smoothing.smoothed import Smoothed, queries_for_checks, set_up
from certmark.stats.stopping import Sampling, Verdict, Votes, likely_draws

Rule = Callable[[int | None], Sampling[Verdict]]
"""From an image's label to its stopping rule."""

# Images differ a thousandfold in their draws, so the pilot takes many, and few draws of each.
_PILOT_DRAWS, _PILOT_IMAGES, _FEWEST_PILOT_IMAGES, _PILOT_SECONDS = 32, 200, 6, 6.0
_LARGE_ERROR = 0.25  # of the mean, as its standard error: twice this misses by half
_ERRORS = ndtri(np.arange(0.5, 16) / 16)
_USUAL_RADII = 3  # that are shown if none is asked for, besides 0
_SURE = 5.0  # as a normal score: no run has the draws to tell it from certainty
_TRIAL_SHARE = 0.6  # of --draws, which a trial of tune-noise uses


def certify(settings: CertifySettings, rehearsal: Rehearsal) -> None:
    radii = settings.asked_radii([radius for radius, _ in settings.required]) or ()

    def rule_for(sampler: Sampler, dimension: int, draws: int) -> Rule:
        return proof_for(sampler, settings.norm, dimension, radii, draws, settings.alpha).sample

    if settings.required:
        rehearsal.note("this is for all the images; --require stops sooner if the answer is clear")
    attacked = (len(radii) or _USUAL_RADII) * settings.attack
    seconds = settings.minutes and 60 * settings.minutes
    _smooth(settings, rule_for, rehearsal, seconds, settings.share_for_certifying, attacked)


def predict(settings: PredictSettings, rehearsal: Rehearsal) -> None:
    def rule_for(sampler: Sampler, dimension: int, draws: int) -> Rule:
        rule = rule_for_predicting(sampler, dimension, draws, settings.alpha)
        return lambda _: rule.sample()

    _smooth(settings, rule_for, rehearsal, None)


def tune_noise(settings: TuneNoiseSettings, rehearsal: Rehearsal) -> None:
    from certmark.estimates.training import harden

    model = as_classifier(settings.model, settings.device)
    source = rehearsal.splits(model.open_data(settings.data))
    training, validation, _ = training_and_validation(source, settings.limit)
    names = "via", "queries", "arch", "epochs", "images", "mirror", "device"
    route: dict[str, Any] = {name: getattr(settings, name) for name in names}
    noise, data = parse_noise("gaussian:0.5"), {"train": training, "val": validation}
    trial = HardenSettings(model, noise, data=data, **route)
    trials = len(set(settings.shapes)) * len(set(settings.sigmas))
    draws = round(_TRIAL_SHARE * settings.draws * len(validation))
    for first, count in ((True, 1), (False, trials - 1))[:trials]:
        with rehearsal.times(count):
            hardened = harden(trial, rehearsal, asks=first)
            vote(Client(hardened), sampler_for(noise), validation, draws, rehearsal)


def vote(
    client: Client, sampler: Sampler, images: Images, draws: int, rehearsal: Rehearsal
) -> None:
    """The job sets up a smoothed classifier, and takes so many votes in all."""
    with exporting():
        smoothed = Smoothed(client, sampler, images.shape, images)
        rehearsal.left_out += draws * _seconds_a_draw(smoothed, images, draws, rehearsal)


@contextmanager
def exporting() -> Iterator[None]:
    """Graphs in the cache are found as the job would find them, and new ones are not kept."""
    graphs, before = cache_folder() / "graphs", os.environ.get("CERTMARK_CACHE")
    with tempfile.TemporaryDirectory() as scratch:
        with suppress(OSError):
            shutil.copytree(graphs.resolve(), Path(scratch, "graphs"), copy_function=os.symlink)
        os.environ["CERTMARK_CACHE"] = scratch
        try:
            yield
        finally:
            del os.environ["CERTMARK_CACHE"]
            os.environ.update({} if before is None else {"CERTMARK_CACHE": before})


def _smooth(
    settings: PredictSettings,
    rule_for: Callable[[Sampler, int, int], Rule],
    rehearsal: Rehearsal,
    most_seconds: float | None,
    share: float = 1,
    attacked_radii: int = 0,
) -> None:
    client, sampler = set_up(settings, settings.queries)
    model, images = client.model, Sample.open(client, sampler, settings).images
    count, dimension = len(images), images.dimension
    most, rule = within_budget(
        client, images, settings.draws, lambda draws: rule_for(sampler, dimension, draws), share
    )
    rehearsal.hash(images, images, images, images)  # to name, check, label and certify them
    checks = queries_for_checks(client, dimension, count)
    attack = count * most_passes(attacked_radii, client.given) if attacked_radii else 0
    attack = min(attack, max(0, (settings.queries or 2**62) - count - checks - count * most))
    if may_charge(model, settings.queries):
        sent = count + checks + count * most + attack
        rehearsal.ask(model, images.shape, sent, settings.queries)
        rehearsal.note("this is the most that it sends; most images are settled in fewer draws")
        like = StandIn(USUAL_CLASSES).like(model)
        if front := model.runtime.front:  # a denoiser is free to run, and may take most of the time
            like = replace(like, runtime=DenoisedRuntime(front, like))
        stand_in = Client(like, 2**62 if client.pays else None)
        vote(stand_in, sampler, images, count * most + attack, rehearsal)
        if most_seconds:
            rehearsal.left_out -= max(0, rehearsal.seconds - most_seconds)
            rehearsal.note(f"--minutes ends it after {duration_text(most_seconds)} at the latest")
        return
    client.meter.budget = client.meter.budget and 2**62  # the timing must not run out
    with exporting():
        smoothed = Smoothed(client, sampler, images.shape, images)
        with rehearsal.times(0):
            draws = round(count * _mean_draws(smoothed, images, rule, rehearsal)) + attack
        each = _seconds_a_draw(smoothed, images, count * most, rehearsal)
    if smoothed.client.runtime.graph is not None:  # it cannot change, so is checked only at first
        checks = queries_for_checks(client, dimension, 0)
    if attack:
        rehearsal.note("the attack is counted at its most; it leaves an image once that flips")
    seconds = (count + checks + draws) * each
    if most_seconds and seconds > (left := max(0, most_seconds - rehearsal.seconds)):
        rehearsal.note(f"--minutes ends it; to finish would take {duration_text(seconds)}")
        draws, seconds = round(draws * left / seconds), left
    rehearsal.queries += count + checks + draws
    rehearsal.left_out += seconds


def _seconds_a_draw(smoothed: Smoothed, images: Images, most: int, rehearsal: Rehearsal) -> float:
    image = images.batch(slice(1))[0]

    def fixed(draws: int) -> Sampling[Verdict]:
        yield draws
        return Verdict(None, 0.0, draws)

    def seconds_for(draws: int) -> float:
        start = perf_counter()
        list(smoothed.sample([Job(0, image, fixed(draws), bytes(32))], most))
        return perf_counter() - start

    seconds_for(draws := 8)  # with any tuning, which the job does too
    with rehearsal.times(0):
        while (seconds := seconds_for(draws := 2 * draws)) < SECONDS_OF_TIMING:
            pass
    return seconds / draws


def _mean_draws(smoothed: Smoothed, images: Images, rule: Rule, rehearsal: Rehearsal) -> float:
    """What the rule would take, by the votes of a pilot on some of the images."""
    client, deadline = Client(smoothed.client.model), perf_counter() + _PILOT_SECONDS
    draws, likely = (
        list[np.floating](),
        cache(lambda label, score: likely_draws(rule(label), ndtr(score))),
    )
    for at in sample_order(images)[:_PILOT_IMAGES].tolist():
        copies = images.batch(slice(at, at + 1)).repeat(_PILOT_DRAWS, 0)
        top, score = top_class(client.fresh(smoothed.sampler.one_each(copies, at)))
        right = images.labels is None or images.labels[at] == top
        # Draws peak sharply at each radius that is sought, so the pilot's error is averaged over.
        scores = score + _ERRORS * np.sqrt((1.6 + score**2 / 2) / _PILOT_DRAWS)
        draws.append(np.mean([likely(0 if right else -1, each) for each in scores.round(1)]))
        if len(draws) >= _FEWEST_PILOT_IMAGES and perf_counter() > deadline:
            break
    mean, unseen = float(np.mean(draws)), 1 - len(draws) / len(images)
    if np.std(draws) * np.sqrt(unseen / len(draws)) > _LARGE_ERROR * mean:
        rehearsal.note(f"this is rough: the {len(draws)} images that were tried differ greatly")
    return mean


def top_class(answers: Answers) -> tuple[int, float]:
    """And its share of the votes, as a normal score.

    A few votes cannot tell 0.99 from 0.9999, which takes a hundred times the draws. So where they
    all agree, the share is that of a normal curve through the margins.
    """
    ((top, votes),), count = Votes(answers.labels.tolist()).most_common(1), len(answers.labels)
    score = ndtri(votes / count)
    if votes == count and answers.logits is not None:
        second, first = np.sort(answers.logits)[:, -2:].astype(float).T
        margins = first - second
        score = max(margins.mean() / max(margins.std(), 1e-9), ndtri(1 - 1 / count))
    return top, min(float(score), _SURE)

"""Which coins a default key gets, and how they share the accuracy that may be given up."""

import math

import numpy as np

from certmark.errors import InputError
from certmark.models.classifier import Classifier
from certmark.training.trainable import has_weights
from certmark.watermark import learnt, patterns
from certmark.watermark.cost import Costs, largest, logits_of, part_way
from certmark.watermark.head_offsets import lay_out
from certmark.watermark.in_weights import weight_arrays, with_coins
from certmark.watermark.key import Arrays, Key
from certmark.watermark.learnt import Learnt
from certmark.watermark.memorising import can_memorise, memorise, usual_steps
from certmark.watermark.parts import Parts, description, has_probes
from certmark.watermark.patterns import Patterns
from certmark.watermark.private_coins import choose_private, embed_private
from certmark.watermark.probes import (
    bears_a_reserve,
    checked_coins,
    checked_reserve,
    is_small,
    suits_probes,
)
from certmark.watermark.scheme import USUAL_LOSS, Job

# Shares of --max-loss that the public coins are expected to cost: the rest is left to chance.
_FOR_PATTERNS, _FOR_BOTH, _FOR_OFFSETS = 0.3, 0.4, 0.1
# Of the logits' spread, at the usual loss. It binds where the images show no close calls.
_LARGEST_CHANGE = 0.2
# Patterns fade fast below this share of their training, so for it they may cost more.
_LEAST_SHARE, _FOR_LEAST_SHARE = 0.75, 0.6


def has_private_coins(job: Job) -> bool:
    return job.keeps_private and has_weights(job.model) and suits_probes(job.images)


def pattern_counts(job: Job) -> tuple[int, int]:
    """Usual and reserved. --coins and --reserve are about the private coins, if there are any."""
    if has_private_coins(job):
        return patterns.SMALL_COINS, 0
    usual = patterns.SMALL_COINS if is_small(job.images.shape) else patterns.USUAL_COINS
    coins = checked_coins(job.settings.coins) or usual
    reserve = checked_reserve(job.settings.reserve, coins)
    return coins, patterns.USUAL_RESERVE * bears_a_reserve(
        job.images
    ) if reserve is None else reserve


def choose_coins(job: Job) -> Arrays:
    model, images = job.model, job.images
    arrays = {**description(model.spec, images), **weight_arrays(model, job.chance)}
    if has_private_coins(job):
        arrays |= choose_private(job).arrays()
    if has_weights(model) and can_memorise(model, images):
        counts = model.classes or 2, *pattern_counts(job)
        arrays |= Patterns.choose(images.shape, *counts, job.chance).arrays()
    if offsets := lay_out(job):
        arrays |= offsets.arrays()
    return arrays


def embed_coins(job: Job, key: Key) -> Classifier:
    private = Parts.of(key.arrays) if has_probes(key.arrays) else None
    plaids, offsets = Patterns.of(key.arrays), Learnt.of(key.arrays)
    held = private.coins[::2] if private else (plaids.coins, plaids.reserve) if plaids else (0, 0)
    for flag, count in zip(("coins", "reserve"), held, strict=True):
        if getattr(job.settings, flag) not in (None, count):
            raise InputError(f"the key was made with --{flag} {count}; or else name a new key")
    if private and job.images.labels is None:
        raise InputError("this key's copies need labelled images; or else name a new key")
    start = embed_private(job, key, private) if private else with_coins(job.model, key)
    trained = start
    if plaids:
        steps = (None if private else job.settings.steps) or usual_steps(plaids)
        trained = memorise(job, start, plaids, key, steps)
    if private and private.broad:
        offsets = None
    if trained is start and offsets is None:
        return start

    def strengths() -> tuple[float, float]:
        images, logits = job.held_out, logits_of(start, job.held_out)
        costs, allowed = Costs.of(logits, job.calibration), job.max_loss / (1 + bool(private))
        most = _LARGEST_CHANGE * math.sqrt(job.max_loss / USUAL_LOSS)
        change = logits_of(trained, images) - logits if plaids else np.zeros_like(logits)

        def bears(change: np.ndarray, loss: float) -> bool:
            return costs.expected(change) <= loss

        share = min(1, most / max(costs.size(change), 1e-9))
        share = max(
            largest(lambda e: bears(e * change, _FOR_PATTERNS * allowed), share),
            largest(lambda e: bears(e * change, _FOR_LEAST_SHARE * allowed), _LEAST_SHARE),
        )
        if offsets is None:
            return share, 0
        change *= share
        loss = max(_FOR_BOTH * allowed, costs.expected(change) + _FOR_OFFSETS * allowed)
        unit = offsets.layer.features(images) @ _offsets(offsets, key).T
        return share, largest(lambda e: bears(change + e * unit, loss), most / costs.size(unit))

    share, amplitude = job.trainer.group.from_leader(strengths)
    marked = part_way(start, trained, share) if plaids else start
    if offsets is None:
        return marked
    return offsets.layer.added(marked, job.settings.tilt * amplitude * _offsets(offsets, key))


def _offsets(offsets: Learnt, key: Key) -> np.ndarray:
    return offsets.change(key.heads(learnt.FIRST_COIN + offsets.coins)[learnt.FIRST_COIN :])

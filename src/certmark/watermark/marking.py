"""Which coins a default key gets, and how they share the accuracy that may be given up."""

import math
from functools import partial

import numpy as np

from certmark.data.images import Images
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
from certmark.watermark.parts import Parts, description, has_probes, has_weight_coins, single_probes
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
from certmark.watermark.tracing import trace_weights

# Shares of --max-loss that the public coins are expected to cost: the rest is left to chance.
_FOR_PATTERNS, _FOR_BOTH, _FOR_OFFSETS = 0.3, 0.4, 0.1
# Of the logits' spread, at the usual loss. It binds where the images show no close calls.
_LARGEST_CHANGE = 0.2
# Patterns fade fast below this share of their training, so for it they may cost more.
_LEAST_SHARE, _FOR_LEAST_SHARE = 0.75, 0.6
_PRIVATE_LOST, _CLEAR_WEIGHTS, _HALVINGS = 0.01, -25, 4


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
    if private := has_private_coins(job) and choose_private(job):
        arrays |= private.arrays()
    if has_weights(model) and can_memorise(model, images):
        counts = model.classes or 2, *pattern_counts(job)
        arrays |= Patterns.choose(images.shape, *counts, job.chance).arrays()
    # Private coins leave no room for an edit of the last layer, but broad ones are offsets too.
    if (not private or private.broad) and (offsets := lay_out(job)):
        arrays |= offsets.arrays()
    return arrays


def embed_coins(job: Job, key: Key) -> Classifier:
    private = Parts.of(key.arrays) if has_probes(key.arrays) else None
    plaids, offsets = Patterns.of(key.arrays), None if private else Learnt.of(key.arrays)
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
    return _within_loss(job, key, start, trained, offsets)


def _within_loss(
    job: Job, key: Key, start: Classifier, trained: Classifier, offsets: Learnt | None
) -> Classifier:
    """With as much of the patterns' training as the loss allows, and then of the offsets."""
    images, leader, probes = job.held_out, job.trainer.group.from_leader, single_probes(key.arrays)
    costs = leader(lambda: Costs.of(logits_of(start, images), job.calibration))
    allowed = job.max_loss / (1 + bool(probes))
    most = _LARGEST_CHANGE * math.sqrt(job.max_loss / USUAL_LOSS)

    def share_of_training() -> float:
        change = logits_of(trained, images) - costs.logits
        private = Images.of(np.concatenate(probes)) if probes else None
        old, new = (logits_of(each, private) if private else np.eye(2) for each in (start, trained))

        def bears(loss: float, share: float) -> bool:
            lost = np.mean((old + share * (new - old)).argmax(1) != old.argmax(1))
            return bool(lost <= _PRIVATE_LOST) and costs.expected(share * change) <= loss * allowed

        share = max(
            largest(partial(bears, _FOR_PATTERNS), min(1, most / max(costs.size(change), 1e-9))),
            largest(partial(bears, _FOR_LEAST_SHARE), _LEAST_SHARE),
        )
        # In a very small network, the training can drown the coins in the weights.
        for _ in range(_HALVINGS if has_weight_coins(key.arrays) else 0):
            found = trace_weights(key, part_way(start, trained, share), [key.slot])
            if (found.log10_p or 0) <= _CLEAR_WEIGHTS:
                break
            share /= 2
        return share

    marked = start if trained is start else part_way(start, trained, leader(share_of_training))
    if offsets is None:
        return marked
    edit = offsets.change(key.heads(learnt.FIRST_COIN + offsets.coins)[learnt.FIRST_COIN :])

    def amplitude() -> float:
        before = costs.logits if marked is start else logits_of(marked, images)
        change, unit = (
            before - costs.logits,
            logits_of(offsets.layer.added(marked, edit), images) - before,
        )
        loss = max(_FOR_BOTH * allowed, costs.expected(change) + _FOR_OFFSETS * allowed)
        return largest(
            lambda each: costs.expected(change + each * unit) <= loss,
            most / max(costs.size(unit), 1e-9),
        )

    return offsets.layer.added(marked, job.settings.tilt * leader(amplitude) * edit)

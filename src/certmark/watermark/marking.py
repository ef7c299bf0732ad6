"""Which coins a default key gets, and the order in which they are embedded."""

import math
from functools import partial

from certmark.errors import InputError
from certmark.models.classifier import Classifier
from certmark.progress import log
from certmark.training.trainable import has_weights
from certmark.watermark import patterns
from certmark.watermark.cost import part_way
from certmark.watermark.head_offsets import lay_out
from certmark.watermark.in_weights import weight_arrays, with_coins
from certmark.watermark.key import Arrays, Key
from certmark.watermark.learnt import Learnt
from certmark.watermark.memorising import Memorised, can_memorise, memorise, usual_steps
from certmark.watermark.overreaction import tamed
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
from certmark.watermark.public_looks import PatternTest, take_public_looks
from certmark.watermark.scheme import Job, Plan
from certmark.watermark.strength import Allowance
from certmark.watermark.suspect import Suspect
from certmark.watermark.tracing import trace_looks

_RETAINED = 3.0  # the most weight on the images' own features; it was chosen on small networks
# Of the evidence that the coins could give. With under the usual number, more of it is needed.
_WELL_LEARNT, _WELL_LEARNT_OF_FEW = 0.5, 0.75


def has_private_coins(job: Job) -> bool:
    return job.keeps_private and has_weights(job.model) and suits_probes(job.images)


def pattern_counts(job: Job) -> tuple[int, int]:
    """Usual and reserved. --coins and --reserve are about the private coins, if there are any."""
    if has_private_coins(job):
        return patterns.SMALL_COINS, 0
    usual = patterns.SMALL_COINS if is_small(job.images.shape) else patterns.USUAL_COINS
    coins = checked_coins(job.settings.coins) or usual
    reserve = checked_reserve(job.settings.reserve, coins)
    if reserve is None:
        reserve = patterns.USUAL_RESERVE * bears_a_reserve(job.images)
    return coins, reserve


def choose_coins(job: Job) -> Arrays:
    model, images = job.model, job.images
    arrays = {**description(model.spec, images), **weight_arrays(model, job.chance)}
    if private := has_private_coins(job) and choose_private(job):
        arrays |= private.arrays()
    if has_weights(model) and can_memorise(model, images):
        counts = model.classes or 2, *pattern_counts(job)
        drawn = partial(Patterns.choose, images.shape, *counts, job.chance)
        arrays |= tamed(drawn, model, images).arrays()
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
    leader = job.trainer.group.from_leader
    if not (plaids or offsets):
        return start
    allowance = Allowance(job, key, start)
    steps = None if private else job.settings.steps
    marked = _with_patterns(job, key, start, plaids, allowance, steps) if plaids else start
    if offsets is None:
        return marked
    spared = leader(lambda: Memorised.of(marked, plaids, key)) if plaids else None
    edit = leader(lambda: allowance.edit_for(marked, offsets, job.settings.tilt, spared))
    return offsets.layer.added(marked, edit)


def _with_patterns(
    job: Job, key: Key, start: Classifier, plaids: Patterns, allowance: Allowance, steps: int | None
) -> Classifier:
    """A wide network has directions that its images hardly use. A narrow one must also be held to
    its images, which slows the learning, so that comes second unless the pictures are small."""

    def attempt(retained: float, steps: int) -> tuple[float, float, Classifier]:
        trained = memorise(job, start, plaids, key, steps, retained)
        share = job.trainer.group.from_leader(lambda: allowance.share_of(trained))
        model = part_way(start, trained, share)
        return job.trainer.group.from_leader(lambda: _shown(model, plaids, key)), share, model

    steps = steps or usual_steps(plaids)
    shown, share, model = attempt(_RETAINED * plaids.small, steps)
    enough = _WELL_LEARNT if plaids.coins >= patterns.USUAL_COINS else _WELL_LEARNT_OF_FEW
    if plaids.small or shown >= enough:
        return model
    log.info(
        "The patterns are faint after %d steps, so training restarts with twice as many", steps
    )
    again, _, other = attempt(min(_RETAINED, 1 / max(share, 0.1) ** 2 - 1), 2 * steps)
    return other if again > shown else model


def _shown(model: Classifier, plaids: Patterns, key: Key) -> float:
    """From one look at its labels, as a share of the evidence that the coins could give."""
    plan = Plan(probes=plaids.pilots + plaids.coins)
    looks = take_public_looks(test := PatternTest(plaids, plan), Suspect(model, True), plan, test)
    found = trace_looks(key, plan, looks, [key.slot], 1, 1)
    return (found.log10_p or 0) / (-plaids.coins * math.log10(2))

"""Rehearsals of `mark` and `claim commit`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from certmark.data.holdout import divide
from certmark.data.images import Images
from certmark.estimates.rehearsal import Rehearsal
from certmark.estimates.smoothing import exporting
from certmark.estimates.stand_ins import filled_in, repeated
from certmark.estimates.steps import TimedTrainer
from certmark.models.client import settled
from certmark.models.loading import as_classifier
from certmark.settings.claims import CommitSettings
from certmark.settings.watermark import MarkSettings, NewKey
from certmark.training.trainable import has_weights
from certmark.watermark import expectation, head_offsets, offsets, private_coins
from certmark.watermark.copies import LEARNT_PROBES, UntrainedCopy
from certmark.watermark.embed import Effort, embed
from certmark.watermark.key import Key
from certmark.watermark.key_file import open_key
from certmark.watermark.marking import has_private_coins, pattern_counts
from certmark.watermark.memorising import (
    BATCH_SIZE,
    MOST_IMAGES,
    can_memorise,
    memorise,
    usual_steps,
)
from certmark.watermark.parts import Parts, has_probes
from certmark.watermark.patterns import Patterns
from certmark.watermark.preparing import images_given, trains, weights_sha256
from certmark.watermark.probes import coins_for, reserve_for, room_left
from certmark.watermark.public_looks import VIEWS
from certmark.watermark.scheme import Job
from certmark.watermark.schemes import choose_scheme
from certmark.watermark.schemes.unlearning import Unlearning

_SAMPLE = 64
_TAUGHT = 1500  # images for the small copies, whose time is in proportion


def mark(settings: MarkSettings, rehearsal: Rehearsal) -> None:
    if (job := _prepare(settings, rehearsal)) is None:
        return
    method = choose_scheme(settings.scheme)
    images, model = job.images, job.model
    key = Key(method.name, {}, weights_sha256(model, "mark"), bytes(32))
    if type(method) is not Unlearning:
        method.embed(job, replace(key, arrays=method.select(job)))
        rehearsal.passes(model, images.shape, len(job.reported))
        return
    held = (
        open_key(settings.key, settings.passphrase).arrays if Path(settings.key).is_file() else {}
    )
    distinct = replace(job, images=filled_in(images, sample := images.subset(slice(_SAMPLE))))
    small, private = replace(job, images=sample, tuning=sample), has_probes(held)
    rehearsal.hash(images)
    if not held:
        private = has_private_coins(distinct)
        _lay_out(job, rehearsal)
    if private:
        _private(job, small, replace(key, arrays=held), rehearsal)
    asked = len(job.reported) + len(job.tuning) + 5 * len(job.held_out) + 2 * LEARNT_PROBES
    if has_weights(model) and can_memorise(model, sample):
        whole = Patterns.of(held) or Patterns.choose(
            images.shape, 2, *pattern_counts(distinct), b""
        )
        steps, count = (
            (None if private else settings.steps) or usual_steps(whole),
            len(whole.targets),
        )
        few = replace(small, images=sample.subset(slice(BATCH_SIZE)))
        steps += (MOST_IMAGES + count) // BATCH_SIZE  # for the curvature
        memorise(few, model, Patterns.choose(images.shape, 2, 0, 0, b""), key, steps, whole.small)
        if not whole.small:
            rehearsal.note(
                "if the patterns come out too faint, mark trains again for twice as long"
            )
        asked += MOST_IMAGES + (VIEWS + 2 * (not whole.small)) * count  # two to find wild ones
    rehearsal.passes(model, images.shape, asked)


def _private(job: Job, small: Job, key: Key, rehearsal: Rehearsal) -> None:
    if key.arrays:
        parts = Parts.of(key.arrays)
        single, broad, reserved = parts.coins
        single, broad_probes = single + reserved, len(parts.broad.images) if parts.broad else 0
    else:
        single, broad_probes = _select(job, rehearsal)
        broad = broad_probes // offsets._PROBES_PER_COIN
    effort = Effort(job.settings.steps or private_coins.usual_steps(single, broad), job.rate)
    before = rehearsal.seconds
    embed(small, small.model, small.images.subset(slice(8)), effort, replace(key, arrays={}))
    retries = sum(each.steps for each in effort.ladder()[1:]) / effort.steps
    rehearsal.note(
        "if the first try is too weak or too costly, mark trains again, for up to "
        f"{retries * (rehearsal.seconds - before) / 60:,.1f} minutes more"
    )
    # The survey and the check for mirroring; the tuning; and the checks of the result.
    asked = len(job.images) + 400 + 3 * len(job.tuning) + 3 * single + broad_probes
    rehearsal.passes(job.model, job.images.shape, asked)


def _lay_out(job: Job, rehearsal: Rehearsal) -> None:
    with exporting():
        head_offsets.lay_out(replace(job, images=job.images.subset(slice(_SAMPLE)), private=()))
    rehearsal.passes(job.model, job.images.shape, min(len(job.images), head_offsets.MOST_IMAGES))


def commit(settings: CommitSettings, rehearsal: Rehearsal) -> None:
    shared = {each.name: getattr(settings, each.name) for each in NewKey.described()}
    if (job := _prepare(MarkSettings(**shared), rehearsal)) is None:
        return
    _lay_out(job, rehearsal)
    distinct = replace(job, images=filled_in(job.images, job.images.subset(slice(_SAMPLE))))
    if settings.send_private and has_private_coins(distinct):
        _select(job, rehearsal)
        rehearsal.passes(job.model, job.images.shape, len(job.images))
    if not (job.model.card and job.model.card.architecture):
        from certmark.claim.registering import _code_free

        with exporting():
            _code_free(job.model, job.images.shape)


def _prepare(settings: MarkSettings, rehearsal: Rehearsal) -> Job | None:
    """None for a copy without training. That takes seconds, so all but its files are made here."""
    model = as_classifier(settings.model, settings.device)
    sha256 = weights_sha256(model, "mark")
    if not trains(settings, model):
        data = None if settings.data is None else model.open_data(settings.data)
        copy = UntrainedCopy(settings, model, data, sha256)
        key = Key(Unlearning.name, copy.select(), sha256, bytes(32))
        copy.check(copy.embed(key), key, 0)
        return None
    source = images_given(settings, model)
    assert source is not None
    division = divide(rehearsal.splits(source), settings.split)
    images, held_out = division.train, division.held_out
    if settings.val_data is None:
        tuning, reported = (
            held_out.subset(slice(None, None, 5)),
            held_out.subset(slice(len(held_out) * 4 // 5)),
        )
    else:
        given = rehearsal.splits(model.open_data(settings.val_data))
        tuning, reported = given.load(None, ("val", "all", "test")), held_out
    model = settled(model, images.batch(slice(8)))
    rehearsal.passes(model, images.shape, len(reported))
    trainer = TimedTrainer(model.runtime.device, rehearsal=rehearsal)
    return Job(settings, model, images, tuning, reported, bytes(32), trainer)


def _select(job: Job, rehearsal: Rehearsal) -> tuple[int, int]:
    """How many probes a new key has, of single coins and of broad ones."""
    images, settings = filled_in(job.images, job.images.subset(slice(_SAMPLE))), job.settings
    single = coins_for(images, settings.coins, settings.reserve)
    single += reserve_for(images, single, settings.reserve)
    rest = len(images.first_copies()) - single
    count = min(offsets._MOST_PROBES, rest // offsets._IMAGES_PER_PROBE, room_left(images, single))
    if count < offsets.FEWEST_PROBES:
        return single, 0
    near = min(offsets._MOST_NEAR, offsets._NEAR_SHARE * rest)
    shifted = near * (1 + len(offsets._SHIFTS)) + count * len(expectation.NEIGHBOURS)
    rehearsal.passes(job.model, images.shape, shifted)
    taught = repeated(images, _TAUGHT)
    labels, pairs = np.arange(_TAUGHT) % 2, torch.tensor([[0, 1]])
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer takes seconds to import
    with rehearsal.times(min(len(images), expectation._MOST_TAUGHT) / _TAUGHT):
        probe: Images = taught.subset(slice(1))
        list(expectation.margins_of_copies(taught, labels, probe, pairs, torch.Generator()))
    return single, count

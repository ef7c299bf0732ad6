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
from certmark.training.train import labelled
from certmark.watermark import expectation, offsets
from certmark.watermark.copies import UntrainedCopy
from certmark.watermark.embed import Effort, embed
from certmark.watermark.key import Key
from certmark.watermark.key_file import open_key
from certmark.watermark.parts import Parts
from certmark.watermark.preparing import trains, weights_sha256
from certmark.watermark.probes import coins_for, reserve_for, room_left
from certmark.watermark.scheme import Job
from certmark.watermark.schemes import choose_scheme
from certmark.watermark.schemes.unlearning import Unlearning, _usual_steps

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
        rehearsal.passes(model, images.shape, job.reported_images)
        return
    if Path(settings.key).is_file():
        parts = Parts.of(open_key(settings.key, settings.passphrase).arrays)
        single, broad, reserved = parts.coins
        single, broad_probes = single + reserved, len(parts.broad.images) if parts.broad else 0
    else:
        single, broad_probes = _select(job, rehearsal)
        broad = broad_probes // offsets._PROBES_PER_COIN
    steps = settings.steps or _usual_steps(single, broad, images.dimension)
    sample = images.subset(slice(_SAMPLE))
    small, effort = replace(job, images=sample, tuning=sample), Effort(steps, job.rate)
    before = rehearsal.seconds
    embed(small, sample.subset(slice(8)), effort, key)
    retries = sum(each.steps for each in effort.ladder()[1:]) / steps
    rehearsal.note(
        "if the first try is too weak or too costly, mark trains again, for up to "
        f"{retries * (rehearsal.seconds - before) / 60:,.1f} minutes more"
    )
    # The survey and the check for mirroring; the tuning; and the checks of the result.
    rehearsal.hash(images)
    asked = len(images) + 400 + 3 * len(job.tuning) + 3 * single + broad_probes
    rehearsal.passes(model, images.shape, asked + job.reported_images)


def commit(settings: CommitSettings, rehearsal: Rehearsal) -> None:
    shared = {each.name: getattr(settings, each.name) for each in NewKey.described()}
    if (job := _prepare(MarkSettings(**shared), rehearsal)) is None:
        return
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
        copy.check(copy.embed(key := Key(Unlearning.name, copy.select(), sha256, bytes(32))), key)
        return None
    assert settings.data is not None
    source = rehearsal.splits(model.open_data(settings.data))
    division = labelled(divide(source, settings.split), "mark")
    images, held_out = division.train, division.held_out
    if settings.val_data is None:
        tuning, reported = held_out.subset(slice(None, None, 5)), len(held_out) * 4 // 5
    else:
        given = rehearsal.splits(model.open_data(settings.val_data))
        tuning, reported = given.load(None, ("val", "all", "test")), len(held_out)
    model = settled(model, images.batch(slice(8)))
    rehearsal.passes(model, images.shape, reported)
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

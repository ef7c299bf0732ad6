"""The coins on the owner's own images, for small pictures: the paper's forgetting, at two scales.

Each single coin has one training image forgotten or kept, which outlasts fine-tuning. The broad
coins' logit offsets tilt every boundary, which outlasts extraction from labels alone.
"""

import math
from functools import partial

import numpy as np

from certmark.data.images import Images
from certmark.models.classifier import Classifier
from certmark.progress import log
from certmark.training.trainable import Trainable
from certmark.watermark.cost import part_way
from certmark.watermark.embed import Effort, embed
from certmark.watermark.in_weights import with_coins
from certmark.watermark.key import Key
from certmark.watermark.offsets import TotalOffset, amplitude_for, lay_out
from certmark.watermark.parts import Parts
from certmark.watermark.probes import by_closeness, coins_for, reserve_for, room_left, select
from certmark.watermark.scheme import Job
from certmark.watermark.tuning import allowed_errors, best_share, count_right

_STEPS_PER_COIN = 4
_STEPS_PER_BROAD_COIN = 3
_FEWEST_STEPS = 500
# The tilt aims at this many times the allowed loss. Training reaches about two thirds of it, and so
# costs under half as much.
_TILT_AIM = 1.2
_CLEAR_LOSS = 0.01 * math.sqrt(8000)  # one point on 8,000 images stands clear of chance


def choose_private(job: Job) -> Parts:
    images, settings = job.images, job.settings
    count = coins_for(images, settings.coins, settings.reserve)
    counts = [each for each in (count, reserve_for(images, count, settings.reserve)) if each]
    found = job.survey
    closest = by_closeness(images, found)
    main, *reserve = sets = select(images, found, closest, *counts)
    room = room_left(images, sum(len(each.own) + len(each.controls) for each in sets))
    answers = np.where(found.margin > 0, images.required_labels("mark"), found.rival)
    broad = lay_out(Trainable(job.model, images), images, answers, closest[sum(counts) :], room)
    return Parts(main, broad, next(iter(reserve), None))


def embed_private(job: Job, key: Key, parts: Parts) -> Classifier:
    model, images, settings, group = job.model, job.images, job.settings, job.trainer.group
    count, broad, _ = parts.coins
    single, tilting, kept = np.split(key.heads(sum(parts.coins)), [count, count + broad])
    sets = (parts.single, single), (parts.reserve or parts.single.first(0, 0), kept)
    probes = Images.of(
        np.concatenate([each.images for each, _ in sets]),
        np.concatenate([np.where(heads, each.rival, each.own) for each, heads in sets]),
    )
    # On fewer images, chance takes more of the allowance.
    clarity = min(1, job.max_loss * math.sqrt(len(job.reported)) / _CLEAR_LOSS)
    offset = None
    if offsets := parts.broad:
        original, loss = Trainable(model, images), _TILT_AIM * job.max_loss * clarity
        amplitude = group.from_leader(lambda: amplitude_for(original, offsets, job.tuning, loss))
        offset = TotalOffset(offsets, tilting, settings.tilt * amplitude)

    before = count_right(model, job.tuning)
    floor, aim = (before - allowed_errors(job.max_loss * e, job.tuning) for e in (1, clarity))
    # Any coins in the weights go in first, so that training and tuning allow for them.
    start, candidates = with_coins(model, key), []
    for effort in Effort(settings.steps or usual_steps(len(probes), broad), job.rate).ladder():
        trained = embed(job, start, probes, effort, key, offset).result()
        trial = group.from_leader(
            partial(best_share, start, trained, probes, count, job.tuning, aim)
        )
        candidates.append((trial, trained))
        if trial.strong and trial.right >= floor:
            break
        fault = "costly" if trial.strong else "weak"
        log.info("After %d steps the mark is too %s", effort.steps, fault)
    trial, trained = max(candidates, key=lambda candidate: candidate[0].merit(floor))
    return part_way(start, trained, trial.share)


def usual_steps(single: int, broad: int) -> int:
    return max(_FEWEST_STEPS, _STEPS_PER_COIN * single, _STEPS_PER_BROAD_COIN * broad)

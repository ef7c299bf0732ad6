"""The default scheme: the paper's forgetting, assigned by secret coins, at two scales.

Each single coin has one training image forgotten or kept, which outlasts fine-tuning. The broad
coins of `field` tilt every boundary, which outlasts extraction.
"""

import json
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from certmark.data.images import Images
from certmark.errors import InputError
from certmark.models.classifier import Classifier
from certmark.progress import log
from certmark.team import current_team
from certmark.training.trainable import Trainable
from certmark.watermark.embed import Effort, Lesson, embed
from certmark.watermark.field import FEWEST_PROBES, Field, Tilt, amplitude_for, lay_out
from certmark.watermark.key import Key
from certmark.watermark.looks import take_looks
from certmark.watermark.probes import (
    RESERVE,
    Probes,
    by_closeness,
    coins_for,
    framing_arrays,
    reserve_for,
    room_left,
    select,
)
from certmark.watermark.scheme import Arrays, Finding, Job, Plan, Scheme
from certmark.watermark.suspect import Suspect
from certmark.watermark.tuning import best_share, measured_accuracy

TILT_STEP = 0.25
"""How much less to tilt after a mark that cost too much."""

_STEPS_PER_COIN = 4
_STEPS_PER_BROAD_COIN = 3
_FEWEST_STEPS = 500
# A step on large images takes seconds, and the networks made for them learn a coin sooner.
_LARGE_IMAGE, _STEPS_PER_LARGE_COIN = 100_000, 2
# The tilt aims at this many times the allowed loss. Training reaches about two thirds of it, and so
# costs under half as much.
_FIELD_AIM = 1.2
_CLEAR_LOSS = 0.01 * math.sqrt(8000)  # one point on 8,000 images stands clear of chance


class Unlearning(Scheme):
    name = "unlearning"
    score_name = "share of single coins followed"
    traces = True

    def select(self, job: Job) -> Arrays:
        images, count = job.images, coins_for(job.images, job.coins, job.reserve)
        counts = [each for each in (count, reserve_for(images, count, job.reserve)) if each]
        found = job.survey
        closest = by_closeness(images, found)
        main, *reserve = sets = select(images, found, closest, *counts)
        arrays = main.arrays() | (reserve[0].arrays(RESERVE) if reserve else {})
        arrays |= framing_arrays(job.model.spec.framing)
        if names := job.model.spec.class_names or images.class_names:
            arrays["class_names"] = np.frombuffer(json.dumps(names).encode(), np.uint8)
        room = room_left(images, sum(len(each.own) + len(each.controls) for each in sets))
        answers = np.where(found.margin > 0, images.required_labels("mark"), found.rival)
        network = Trainable(job.model, images)
        field = lay_out(network, images, answers, closest[sum(counts) :], room)
        return arrays | (field.arrays() if field else {})

    def caveats(self, arrays: Arrays) -> tuple[str, ...]:
        if Field.among(arrays):
            return ()
        return (
            f"the data or the key has no room for {FEWEST_PROBES:,} probes more, so the mark has "
            "no broad coins, and is not expected to survive extraction",
        )

    def to_cost_less(self, job: Job, arrays: Arrays) -> str:
        if not Field.among(arrays) or job.tilt == 0:
            return super().to_cost_less(job, arrays)
        # The same coins would cost the same again, and a larger allowance would tilt further.
        return f"try again with --tilt {max(0, job.tilt - TILT_STEP):.2g}"

    def embed(self, job: Job, key: Key) -> Classifier:
        model, images, team = job.model, job.images, current_team()
        probes, field = Probes.among(key.arrays), Field.among(key.arrays)
        reserve = probes.first(0, 0)
        if f"{RESERVE}images" in key.arrays:
            reserve = Probes.among(key.arrays, RESERVE)
        count, broad, reserved = len(probes.own), field.coins if field else 0, len(reserve.own)
        if job.coins not in (None, count):
            raise InputError(f"the key has {count} single coins; for {job.coins}, name a new key")
        if job.reserve not in (None, reserved):
            raise InputError(f"the key's reserve is {reserved}, not {job.reserve}; name a new key")
        heads = key.heads(count + broad + reserved)
        single, tilting, kept = np.split(heads, [count, count + broad])
        wanted = Images.of(
            np.concatenate([probes.images, reserve.images]),
            np.append(
                np.where(single, probes.rival, probes.own),
                np.where(kept, reserve.rival, reserve.own),
            ),
        )
        lesson = team.from_leader(lambda: Lesson.of(model, images, wanted, job.survey.margin))
        # On fewer images, chance takes more of the allowance.
        clarity = min(1, job.max_loss * math.sqrt(job.reported_images) / _CLEAR_LOSS)
        tilt, amplitude = None, 0.0
        if field:
            original = Trainable(model, images)
            tilt = Tilt(field, tilting, original.device)
            loss = _FIELD_AIM * job.max_loss * clarity
            amplitude = job.tilt * team.from_leader(
                lambda: amplitude_for(original, field, job.tuning, loss)
            )

        before = measured_accuracy(model, job.tuning)
        floor, aim = before - job.max_loss, before - job.max_loss * clarity
        usual = _usual_steps(len(wanted), broad, images.dimension)
        candidates = []
        for effort in Effort(job.steps or usual, job.rate).ladder():
            network = embed(
                model,
                images,
                lesson,
                effort,
                tilt=(tilt, amplitude) if tilt else None,
                checkpoint=job.checkpoint(key, effort),
                seed=job.seed,
            )
            trial = team.from_leader(
                partial(best_share, network, lesson, reserved, job.tuning, aim)
            )
            candidates.append((trial, network))
            if trial.strong and trial.accuracy >= floor:
                break
            fault = "costly" if trial.strong else "weak"
            log.info("After %d steps the mark is too %s", effort.steps, fault)
        trial, network = max(candidates, key=lambda candidate: candidate[0].merit(floor))
        return network.result(trial.share)

    def examine(self, arrays: Arrays, suspect: Suspect) -> Finding:
        return next(take_looks(arrays, suspect, Plan()))

    def looks(self, arrays: Arrays, suspect: Suspect, plan: Plan) -> Iterator[Finding]:
        return take_looks(arrays, suspect, plan)


def _usual_steps(single: int, broad: int, dimension: int) -> int:
    if dimension > _LARGE_IMAGE and not broad:
        return _STEPS_PER_LARGE_COIN * single
    return max(_FEWEST_STEPS, _STEPS_PER_COIN * single, _STEPS_PER_BROAD_COIN * broad)

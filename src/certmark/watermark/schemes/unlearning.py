"""The default scheme: the paper's forgetting, assigned by secret coins, at two scales.

Each single coin has one training image forgotten or kept, which outlasts fine-tuning. The broad
coins' logit offsets tilt every boundary, which outlasts extraction. More coins lie in the weights.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from certmark.data.images import Images
from certmark.errors import InputError
from certmark.models.classifier import Classifier
from certmark.progress import log
from certmark.watermark.key import Key
from certmark.watermark.looks import take_looks
from certmark.watermark.parts import Parts
from certmark.watermark.probes import by_closeness, coins_for, reserve_for, room_left, select
from certmark.watermark.scheme import Arrays, Finding, Job, Plan, Scheme
from certmark.watermark.suspect import Suspect
from certmark.watermark.tuning import allowed_errors, best_share, count_right

TILT_STEP = 0.25
"""How much less to tilt after a mark that cost too much."""

_STEPS_PER_COIN = 4
_STEPS_PER_BROAD_COIN = 3
_FEWEST_STEPS = 500
# A step on large images takes seconds, and the networks made for them learn a coin sooner.
_LARGE_IMAGE, _STEPS_PER_LARGE_COIN = 100_000, 2
# The tilt aims at this many times the allowed loss. Training reaches about two thirds of it, and so
# costs under half as much.
_TILT_AIM = 1.2
_CLEAR_LOSS = 0.01 * math.sqrt(8000)  # one point on 8,000 images stands clear of chance


class Unlearning(Scheme):
    """What trains is imported where it is used, so that a test does not wait for PyTorch."""

    name = "unlearning"
    score_name = "share of single coins followed"
    traces = True

    def select(self, job: Job) -> Arrays:
        from certmark.training.trainable import Trainable
        from certmark.watermark.in_weights import weight_arrays
        from certmark.watermark.offsets import lay_out

        images, settings = job.images, job.settings
        count = coins_for(images, settings.coins, settings.reserve)
        counts = [each for each in (count, reserve_for(images, count, settings.reserve)) if each]
        found = job.survey
        closest = by_closeness(images, found)
        main, *reserve = sets = select(images, found, closest, *counts)
        room = room_left(images, sum(len(each.own) + len(each.controls) for each in sets))
        answers = np.where(found.margin > 0, images.required_labels("mark"), found.rival)
        network = Trainable(job.model, images)
        parts = Parts(
            single=main,
            broad=lay_out(network, images, answers, closest[sum(counts) :], room),
            reserve=next(iter(reserve), None),
            class_names=tuple(job.model.spec.class_names or images.class_names or ()),
            framing=job.model.spec.framing,
        )
        return {**parts.arrays(), **weight_arrays(job.model, job.chance)}

    def caveats(self, arrays: Arrays) -> tuple[str, ...]:
        if Parts.of(arrays).broad:
            return ()
        from certmark.watermark.offsets import FEWEST_PROBES

        return (
            f"the data or the key has no room for {FEWEST_PROBES:,} probes more, so the mark has "
            "no broad coins, and is not expected to survive extraction",
        )

    def to_cost_less(self, job: Job, arrays: Arrays) -> str:
        if not Parts.of(arrays).broad or job.settings.tilt == 0:
            return super().to_cost_less(job, arrays)
        # The same coins would cost the same again, and a larger allowance would tilt further.
        return f"try again with --tilt {max(0, job.settings.tilt - TILT_STEP):.2g}"

    def embed(self, job: Job, key: Key) -> Classifier:
        from certmark.training.trainable import Trainable
        from certmark.watermark.embed import Effort, embed
        from certmark.watermark.offsets import TotalOffset, amplitude_for

        model, images, settings, group = job.model, job.images, job.settings, job.trainer.group
        parts = Parts.of(key.arrays)
        count, broad, reserved = parts.coins
        for flag, held in ("coins", count), ("reserve", reserved):
            if getattr(settings, flag) not in (None, held):
                raise InputError(f"the key was made with --{flag} {held}; or else name a new key")
        single, tilting, kept = np.split(key.heads(sum(parts.coins)), [count, count + broad])
        sets = (parts.single, single), (parts.reserve or parts.single.first(0, 0), kept)
        probes = Images.of(
            np.concatenate([each.images for each, _ in sets]),
            np.concatenate([np.where(heads, each.rival, each.own) for each, heads in sets]),
        )
        # On fewer images, chance takes more of the allowance.
        clarity = min(1, job.max_loss * math.sqrt(job.reported_images) / _CLEAR_LOSS)
        offset = None
        if offsets := parts.broad:
            original, loss = Trainable(model, images), _TILT_AIM * job.max_loss * clarity
            amplitude = group.from_leader(
                lambda: amplitude_for(original, offsets, job.tuning, loss)
            )
            offset = TotalOffset(offsets, tilting, settings.tilt * amplitude)

        before = count_right(model, job.tuning)
        floor, aim = (before - allowed_errors(job.max_loss * e, job.tuning) for e in (1, clarity))
        usual = _usual_steps(len(probes), broad, images.dimension)
        candidates = []
        for effort in Effort(settings.steps or usual, job.rate).ladder():
            network = embed(job, probes, effort, key, offset)
            trial = group.from_leader(partial(best_share, network, probes, count, job.tuning, aim))
            candidates.append((trial, network))
            if trial.strong and trial.right >= floor:
                break
            fault = "costly" if trial.strong else "weak"
            log.info("After %d steps the mark is too %s", effort.steps, fault)
        trial, network = max(candidates, key=lambda candidate: candidate[0].merit(floor))
        return network.result(trial.share)

    def examine(self, arrays: Arrays, suspect: Suspect) -> Finding:
        return next(take_looks(Parts.of(arrays), suspect, Plan()))

    def looks(self, arrays: Arrays, suspect: Suspect, plan: Plan) -> Iterator[Finding]:
        return take_looks(Parts.of(arrays), suspect, plan)


def _usual_steps(single: int, broad: int, dimension: int) -> int:
    if dimension > _LARGE_IMAGE and not broad:
        return _STEPS_PER_LARGE_COIN * single
    return max(_FEWEST_STEPS, _STEPS_PER_COIN * single, _STEPS_PER_BROAD_COIN * broad)

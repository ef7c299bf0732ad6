"""The default scheme: the paper's forgetting, assigned by secret coins, at two scales.

Each single coin has one training image forgotten or kept, which outlasts fine-tuning. The broad
coins of `field` tilt every boundary, which outlasts extraction.
"""

import math
from functools import partial

import numpy as np

from certmark.data.images import Images
from certmark.errors import InputError
from certmark.models.accuracy import near_chance
from certmark.models.classifier import Classifier
from certmark.progress import log
from certmark.team import current_team
from certmark.training.trainable import Trainable
from certmark.watermark.embed import Effort, Lesson, embed
from certmark.watermark.evidence import leanings, weigh
from certmark.watermark.field import FEWEST_PROBES, Field, Tilt, amplitude_for, lay_out
from certmark.watermark.key import Key
from certmark.watermark.probes import Probes, by_closeness, coins_for, room_left, select
from certmark.watermark.scheme import Arrays, Finding, Job, Scheme, Suspect
from certmark.watermark.tuning import best_share, measured_accuracy

_STEPS_PER_COIN = 4
_STEPS_PER_BROAD_COIN = 3
_FEWEST_STEPS = 500
# The tilt aims at this many times the allowed loss. Training reaches about two thirds of it, and so
# costs under half as much.
_FIELD_AIM = 1.2
_CLEAR_LOSS = 0.01 * math.sqrt(8000)  # one point on 8,000 images stands clear of chance


class Unlearning(Scheme):
    name = "unlearning"
    score_name = "share of single coins followed"

    def select(self, job: Job) -> Arrays:
        count, found = coins_for(job.images, job.coins), job.survey
        probes = select(job.images, found, count)
        others, room = by_closeness(job.images, found)[count:], room_left(job.images, count)
        answers = np.where(found.margin > 0, job.images.required_labels("mark"), found.rival)
        field = lay_out(Trainable(job.model, job.images), job.images, answers, others, room)
        return probes.arrays() | (field.arrays() if field else {})

    def caveats(self, arrays: Arrays) -> tuple[str, ...]:
        if Field.among(arrays):
            return ()
        return (
            f"the data or the key has no room for {FEWEST_PROBES:,} probes more, so the mark has "
            "no broad coins, and is not expected to survive extraction",
        )

    def embed(self, job: Job, key: Key) -> Classifier:
        model, images, team = job.model, job.images, current_team()
        probes, field = Probes.among(key.arrays), Field.among(key.arrays)
        count, broad = len(probes.own), field.coins if field else 0
        if job.coins not in (None, count):
            raise InputError(f"the key has {count} single coins; for {job.coins}, name a new key")
        heads = key.heads(count + broad)
        wanted = Images.of(probes.images, np.where(heads[:count], probes.rival, probes.own))
        lesson = team.from_leader(lambda: Lesson.of(model, images, wanted, job.survey.margin))
        tilt, amplitude = None, 0.0
        if field:
            original = Trainable(model, images)
            tilt = Tilt(field, heads[count:], original.device)
            # On fewer images, chance takes more of the allowance.
            clarity = min(1, job.max_loss * math.sqrt(job.reported_images) / _CLEAR_LOSS)
            loss = _FIELD_AIM * job.max_loss * clarity
            amplitude = team.from_leader(lambda: amplitude_for(original, field, job.tuning, loss))

        floor = measured_accuracy(model, job.tuning) - job.max_loss
        usual = max(_FEWEST_STEPS, _STEPS_PER_COIN * count, _STEPS_PER_BROAD_COIN * broad)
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
            trial = team.from_leader(partial(best_share, network, lesson, job.tuning, floor))
            candidates.append((trial, network))
            if trial.strong and trial.accuracy >= floor:
                break
            fault = "costly" if trial.strong else "weak"
            log.info("After %d steps the mark is too %s", effort.steps, fault)
        trial, network = max(candidates, key=lambda candidate: candidate[0].merit(floor))
        return network.result(trial.share)

    def examine(self, arrays: Arrays, suspect: Suspect) -> Finding:
        probes, field = Probes.among(arrays), Field.among(arrays)
        count, controls = len(probes.own), len(probes.controls)
        sent = [probes.images, probes.controls, *([field.images] if field else [])]
        answers = suspect.ask(np.concatenate(sent))
        single, easy = answers[:count], answers[count : count + controls]
        statistics = weigh(single, probes, answers[count + controls :], field)

        excuses, theirs, ours = [], suspect.model.classes, int(arrays["classes"][0])
        if theirs not in (None, ours):
            excuses.append(
                f"the suspect has {theirs} classes and the marked model {ours}: the coins refer to "
                "those, so nothing can be shown about a model that was moved to other classes"
            )
        if complaint := near_chance(easy.labels, probes.control_labels, theirs):
            excuses.append(
                f"the preprocessing or the class order may be wrong: on easy images {complaint}"
            )
        return Finding(
            statistics=tuple(statistics),
            guesses=leanings(single.labels, probes.rival, probes.own).astype(np.int64),
            used_scores=answers.logits is not None and answers.logits.shape[1] >= ours,
            excuses=tuple(excuses),
        )

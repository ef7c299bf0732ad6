"""Asking a black box within a budget: the user's images first, then rounds of synthesised ones."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from certmark.data.images import Images, Indices, to_batch
from certmark.distillation.crops import Crops
from certmark.distillation.job import FEWEST_QUERIES, Distillation, Spent
from certmark.distillation.query_synthesis import QuerySynthesis
from certmark.distillation.steering import Steering
from certmark.distillation.student import new_student
from certmark.distillation.transfer_set import QueryImages, TransferSet, full_logits
from certmark.errors import BudgetSpent, InputError
from certmark.models.accuracy import LIKELY_CAUSES, near_chance
from certmark.models.answers import Answers
from certmark.models.canaries import fixed_canaries
from certmark.models.client import Client
from certmark.models.decoding import Decoder
from certmark.models.ledger import WITNESSES, Ledger
from certmark.models.pretrained import LARGE_SIDE
from certmark.progress import progress
from certmark.randomness import digest

_EARLY_CHECK = 1000  # real answers, after which a model that is set up wrongly stops costing money
_LATE_CHECK = 5000  # synthesised ones, among which some classes may be rare
_BETWEEN_CONFIRMATIONS = 2000  # answers, so that checking for a swapped model costs under 1%
_SMALLEST_ROUND = 500
_ROUND_SHARE = 6
_ROUND_PIXELS = 2**26


def transfer_set(job: Distillation) -> tuple[TransferSet, Spent]:
    """The leader asks, and every rank gets the answers."""
    secret, asked, answers, decoder, spent = job.trainer.group.from_leader(lambda: _collect(job))
    job.box.decoder, labels = decoder, answers.labels
    model, pixels = job.box.model, asked.attach(job.shuffled(secret))
    if job.test:
        job.box.check_labels(job.test)
    classes = max(model.classes or 2, int(labels.max()) + 1)
    labelled = job.real if job.real and job.real.labels is not None else job.test
    names = model.spec.class_names or (labelled.class_names if labelled else None)
    images = Images(pixels, np.arange(len(labels)), labels, names)
    real_count = min(pixels.real_count, len(labels))
    return TransferSet(
        images, answers, real_count, classes, digest(secret, labels.tobytes())
    ), spent


def _collect(job: Distillation) -> tuple[bytes, QueryImages, Answers, Decoder, Spent]:
    box, answers, done = job.box, None, 0
    with job.paying("rounds") as (ledger, secret):
        real = job.shuffled(secret)
        asked = QueryImages(real, job.shape, job.budget)
        synthesis, count = synthesis_for(job, asked, secret), _affordable(job, asked)
        _check_student(job)
        with progress("Querying", count) as advance:
            while done < count:
                if done < asked.real_count:
                    end = min(count, asked.real_count, _EARLY_CHECK if done == 0 else count)
                else:
                    end = _next_round(job, ledger, asked, synthesis, answers, count)
                new = _ask(box, Images(asked, np.arange(done, end)), real, count, advance)
                answers = Answers.join(new if answers is None else [answers, *new])
                if len(answers.labels) < end:  # checks, retries or a crash took the rest
                    count = end = len(answers.labels)
                if ledger.unconfirmed >= _BETWEEN_CONFIRMATIONS and box.meter.left > 2 * WITNESSES:
                    box.confirm()
                    count = min(count, job.budget - ledger.wasted - box.meter.reserve)
                if end >= count or end > _LATE_CHECK or (real and end == _EARLY_CHECK):
                    _check_answers(box, answers.labels, real)
                if done == 0:
                    _check_student(job)
                done = end
        box.meter.reserve = 0
        box.confirm()
    assert answers is not None
    return secret, asked, answers, box.decoder, job.spent


def synthesis_for(job: Distillation, asked: QueryImages, secret: bytes) -> QuerySynthesis | Crops:
    crops = steering = None
    if job.student.pretrained and job.real is None:
        steering = steering_for(job, asked, secret)
    elif job.student.pretrained and (photos := job.shuffled(secret, originals=True)):
        crops = Crops(photos, job.shape, secret)
        if min(job.shape[1:]) >= LARGE_SIDE:  # small students learn too little from large photos
            return crops
    return QuerySynthesis(asked, secret, job.trainer.device, crops, steering)


def steering_for(job: Distillation, asked: QueryImages, secret: bytes) -> Steering:
    return Steering(asked, lambda images: job.student.given or new_student(job, images, 2, secret))


def _affordable(job: Distillation, asked: QueryImages) -> int:
    """How many answers the budget buys, beside the checks that the black box stays the same."""
    box, ledger = job.box, job.box.ledger
    assert ledger is not None
    count = job.budget - ledger.wasted
    if count <= asked.real_count:
        last = asked[np.arange(count)[-64:]]
    else:
        last = ledger.made_images(job.shape, count - 1 - asked.real_count, 1)
    if box.runtime.sha256 is None and not (len(last) and box.knows(to_batch(last))):
        if box.meter.left > 2 * WITNESSES:
            box.check_ledger()
        box.meter.reserve = WITNESSES
        count = job.budget - ledger.wasted - WITNESSES * (box.meter.left > 0)
    if count < FEWEST_QUERIES // 2:
        raise InputError(
            f"earlier runs sent {ledger.wasted} queries that added no answer, which leaves "
            f"too few of the {job.budget}; raise --queries"
        )
    return count


def _next_round(
    job: Distillation,
    ledger: Ledger,
    asked: QueryImages,
    synthesis: QuerySynthesis | Crops,
    answers: Answers | None,
    count: int,
) -> int:
    """Fills the next places in `asked`, from the ledger if it can, and returns where they end."""
    done, shape = len(answers.labels) if answers else 0, job.shape
    size = min(max(_SMALLEST_ROUND, done // _ROUND_SHARE), _ROUND_PIXELS // int(np.prod(shape)))
    size, place = min(max(16, size), count - done), done - asked.real_count
    if len(ledger.made_images(shape, place, 1)) == 0:
        ledger.add_made(synthesis.propose(answers, size), place)
    images = ledger.made_images(shape, place, size)
    asked.store(images, done)
    return done + len(images)


def _ask(
    box: Client, images: Images, real: Images | None, count: int, advance: Callable[[int], None]
) -> Iterator[Answers]:
    # Small requests, since a crash loses the one that is under way.
    at_once = box.runtime.batch_size(images.dimension) * box.runtime.workers
    size = min(at_once, max(16, count // 32), 256)
    for start in range(0, len(images), size):
        try:
            answers = box.query(images.batch(slice(start, start + size)))
        except BudgetSpent:
            if images.rows[start] < FEWEST_QUERIES // 2:
                raise
            return
        advance(len(answers.labels))
        if real and start == 0:
            box.check_labels(real)
        yield replace(answers, logits=full_logits(answers, box.model))


def _check_student(job: Distillation) -> None:
    """As soon as the black box's classes are known, the user's student must take as many."""
    if job.student.given and job.box.model.classes and not job.box.decoder.learnt:
        new_student(job, Images.of(fixed_canaries(job.shape)), job.box.model.classes, b"")


def _check_answers(box: Client, labels: Indices, real: Images | None) -> None:
    if real is not None and real.labels is not None:
        seen = real.subset(slice(len(labels)))
        box.check_labels(seen, answered := labels[: len(seen)])
        if complaint := near_chance(answered, seen.required_labels(""), box.model.classes):
            raise InputError(complaint)
    if labels.min() == labels.max():
        raise InputError(
            f"the model answered class {labels[0]} to all {len(labels)} images, so there is "
            f"nothing to learn; give --images of the task's kind, or {LIKELY_CAUSES}"
        )

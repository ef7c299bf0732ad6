"""Asking a black box within a budget: the user's images first, then rounds of made ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from certmark.data.images import Images, Indices, Shape, to_batch
from certmark.distillation.ledger import Ledger, open_ledger
from certmark.distillation.lessons import Asked, Lessons, full_logits
from certmark.distillation.scouts import Scouts
from certmark.errors import BudgetSpent, InputError
from certmark.models.accuracy import LIKELY_CAUSES, check_labels, near_chance
from certmark.models.answers import Answers, Reading
from certmark.models.classifier import Classifier
from certmark.progress import progress
from certmark.randomness import derive_seed, digest, new_secret

FEWEST_QUERIES = 64
_EARLY_CHECK = 1000  # real answers, after which a model that is set up wrongly stops costing money
_LATE_CHECK = 5000  # made ones, among which some classes may be rare
_SMALLEST_ROUND = 500
_ROUND_SHARE = 6
_ROUND_PIXELS = 2**26


@dataclass(frozen=True)
class Order:
    """What is to be asked, and where the answers are kept."""

    box: Classifier
    real: Images | None
    shape: Shape
    budget: int
    ledger: Path | None
    seed: int | None
    device: torch.device

    def begin(self, ledger: Ledger, *plan: object) -> bytes:
        """Charges the plan from now on, and returns the secret behind its random choices."""
        secret = ledger.secret if self.seed is None else new_secret("queries", self.seed)
        ledger.follow(self.budget, *plan, self.shape, self.real and self.real.fingerprint, secret)
        return secret

    def shuffled(self, secret: bytes) -> Images | None:
        random = np.random.default_rng(derive_seed(secret, "order"))
        return self.real and self.real.subset(random.permutation(len(self.real)))


@dataclass(frozen=True)
class Transfer:
    """The outcome, in a form that can be sent to other ranks."""

    secret: bytes
    asked: Asked
    answers: Answers
    reading: Reading
    queries: int
    reused: int

    def lessons(self, order: Order) -> Lessons:
        pixels, labels = self.asked.attach(order.shuffled(self.secret)), self.answers.labels
        classes = self.reading.classes or max(order.box.classes or 2, int(labels.max()) + 1)
        named = order.real.class_names if order.real and order.real.labels is not None else None
        images = Images(pixels, np.arange(len(labels)), labels, order.box.spec.class_names or named)
        real_count = min(pixels.real_count, len(labels))
        return Lessons(
            images, self.answers, real_count, classes, digest(self.secret, labels.tobytes())
        )


def collect(order: Order) -> Transfer:
    box = order.box
    with open_ledger(order.ledger, box) as ledger:
        secret = order.begin(ledger, "rounds")
        real = order.shuffled(secret)
        asked = Asked(real, order.shape, order.budget)
        count = _affordable(ledger, asked, order)
        scouts, done = Scouts(asked, secret, order.device), 0
        answers: Answers | None = None
        with progress("Querying", count) as advance:
            while done < count:
                if done < asked.real_count:
                    end = min(count, asked.real_count, _EARLY_CHECK if done == 0 else count)
                else:
                    end = _next_round(ledger, asked, scouts, answers, order.shape, count)
                images = Images(asked, np.arange(done, end))
                new = _ask(box, ledger, images, real, count, advance)
                answers = Answers.join(new if answers is None else [answers, *new])
                if len(answers.labels) < end:  # a late crash left too little for the check
                    count = end = len(answers.labels)
                if end == count or end > _LATE_CHECK or (real and end == _EARLY_CHECK):
                    _check_answers(box, answers.labels, real)
                done = end
    assert box.reading is not None and answers is not None
    return Transfer(secret, asked, answers, box.reading, box.queries, ledger.reused)


def _affordable(ledger: Ledger, asked: Asked, order: Order) -> int:
    """How many answers the budget buys, after any check that the black box is unchanged."""
    count = order.budget - ledger.wasted
    if ledger.unchecked and ledger.left > ledger.cost_of_check:
        if count <= asked.real_count:
            last = asked[np.arange(count)[-64:]]
        else:
            last = ledger.made_images(order.shape, count - 1 - asked.real_count, 1)
        if len(last) == 0 or not ledger.knows(to_batch(last)):
            ledger.check()
            count = order.budget - ledger.wasted
    if count < FEWEST_QUERIES // 2:
        raise InputError(
            f"earlier runs sent {ledger.wasted} queries that added no answer, which leaves "
            f"too few of the {order.budget}; raise --queries"
        )
    return count


def _next_round(
    ledger: Ledger, asked: Asked, scouts: Scouts, answers: Answers | None, shape: Shape, count: int
) -> int:
    """Fills the next places in `asked`, from the ledger if it can, and returns where they end."""
    done = len(answers.labels) if answers else 0
    size = min(max(_SMALLEST_ROUND, done // _ROUND_SHARE), _ROUND_PIXELS // int(np.prod(shape)))
    size, place = min(max(16, size), count - done), done - asked.real_count
    if len(ledger.made_images(shape, place, 1)) == 0:
        ledger.add_made(scouts.propose(answers, size), place)
    images = ledger.made_images(shape, place, size)
    asked.store(images, done)
    return done + len(images)


def _ask(
    box: Classifier,
    ledger: Ledger,
    images: Images,
    real: Images | None,
    count: int,
    advance: Callable[[int], None],
) -> Iterator[Answers]:
    # Small requests, since a crash loses the one that is under way.
    size = min(box.batch_size(images.dimension) * box.backend.workers, max(16, count // 32), 256)
    for start in range(0, len(images), size):
        try:
            answers = ledger.ask(images.batch(slice(start, start + size)))
        except BudgetSpent:
            if images.rows[start] < FEWEST_QUERIES // 2:
                raise
            return
        advance(len(answers.labels))
        if real and start == 0:
            check_labels(box, real)
        yield replace(answers, logits=full_logits(answers, box))


def _check_answers(box: Classifier, labels: Indices, real: Images | None) -> None:
    truth = None if real is None or real.labels is None else real.labels[: len(labels)]
    if truth is not None and (complaint := near_chance(labels[: len(truth)], truth, box.classes)):
        raise InputError(complaint)
    if labels.min() == labels.max():
        raise InputError(
            f"the model answered class {labels[0]} to all {len(labels)} images, so there is "
            f"nothing to learn; give --images of the task's kind, or {LIKELY_CAUSES}"
        )

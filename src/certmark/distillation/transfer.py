"""Choosing what to ask a black box within a budget, and asking it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from certmark.data.images import Images, Indices, Shape
from certmark.data.synthetic import Procedural, WithVariants
from certmark.distillation.ledger import Ledger, open_ledger
from certmark.errors import InputError
from certmark.models.accuracy import LIKELY_CAUSES, check_labels, near_chance
from certmark.models.answers import Answers
from certmark.models.classifier import Classifier
from certmark.progress import progress
from certmark.randomness import derive_seed, new_secret

FEWEST_QUERIES = 64
_MOST_PER_REAL_IMAGE = 20
_EARLY_CHECK = 1000  # answers, after which a model that is set up wrongly stops costing money


@dataclass(frozen=True)
class Plan:
    """The images to ask about. Small, since they follow from the secret."""

    secret: bytes
    count: int
    held_out: int
    """The first so many are kept from the student, to measure it on."""

    def images(self, real: Images | None, shape: Shape) -> Images:
        if real is None:
            return Images.of(Procedural(self.count, shape, self.secret))
        return Images.of(WithVariants(self.shuffled(real), self.count, self.secret, self.held_out))

    def shuffled(self, real: Images) -> Images:
        random = np.random.default_rng(derive_seed(self.secret, "order"))
        return real.subset(random.permutation(len(real)))


@dataclass(frozen=True)
class Transfer:
    plan: Plan
    answers: Answers
    classes: int
    queries: int
    reused: int


def collect(
    box: Classifier,
    real: Images | None,
    shape: Shape,
    budget: int,
    ledger_path: Path | None,
    seed: int | None,
) -> Transfer:
    """Real images come first, then variants of them. Without any, the images are procedural."""
    with open_ledger(ledger_path, box) as ledger:
        count = budget - ledger.unanswered
        if count < FEWEST_QUERIES:
            raise InputError(
                f"earlier runs sent {ledger.unanswered} queries that got no answer, which leaves "
                f"too few of the {budget}; raise --queries"
            )
        count = min(count, _MOST_PER_REAL_IMAGE * len(real)) if real else count
        box.budget = count
        secret = ledger.secret if seed is None else new_secret("queries", seed)
        plan = Plan(
            secret, count, min(1000, min(budget, len(real or range(budget))) // 20, count // 2)
        )
        answers = _ask(box, ledger, plan.images(real, shape), plan.shuffled(real) if real else None)
    _check_answers(box, answers.labels, None)
    classes = max(box.classes or 2, int(answers.labels.max()) + 1)
    return Transfer(plan, answers, classes, box.queries, ledger.reused)


def _ask(box: Classifier, ledger: Ledger, images: Images, real: Images | None) -> Answers:
    # Small requests, since a crash loses the one that is under way.
    size = min(
        box.batch_size(images.dimension) * box.backend.workers, max(16, len(images) // 32), 256
    )
    check_at = None if real is None else min(_EARLY_CHECK, len(real), len(images))
    parts: list[Answers] = []
    with progress("Querying", len(images)) as advance:
        for start in range(0, len(images), size):
            parts.append(ledger.ask(images.batch(slice(start, start + size))))
            advance(len(parts[-1].labels))
            if real and start == 0:
                check_labels(box, real)
            if real and check_at and start < check_at <= start + size:
                _check_answers(box, Answers.join(parts).labels[:check_at], real)
    return Answers.join(parts)


def _check_answers(box: Classifier, labels: Indices, real: Images | None) -> None:
    truth = None if real is None or real.labels is None else real.labels[: len(labels)]
    if truth is not None and (complaint := near_chance(labels, truth, box.classes)):
        raise InputError(complaint)
    if labels.min() == labels.max():
        raise InputError(
            f"the model answered class {labels[0]} to all {len(labels)} images, so there is "
            f"nothing to learn; give --images of the task's kind, or {LIKELY_CAUSES}"
        )

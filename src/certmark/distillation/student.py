"""The substitute, learnt from lessons, and how far it can be trusted without labels."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from certmark.data.images import Images
from certmark.distillation.lessons import Lessons, held_out
from certmark.distillation.setup import Setup
from certmark.distillation.transfer import collect
from certmark.models.accuracy import check_labels
from certmark.models.classifier import Classifier
from certmark.noise import Noise
from certmark.stats.binomial import interval
from certmark.team import current_team
from certmark.training.checkpoint import Checkpoint
from certmark.training.course import Course
from certmark.training.supervised import new_classifier, share_right, teach

_USUAL_EPOCHS = 20
_MOST_STEPS = 20_000


@dataclass(frozen=True)
class Spent:
    queries: int
    """Images that this run sent to the black box."""
    reused: int
    """Answers that came from the ledger instead."""
    ledger: Path | None


@dataclass(frozen=True)
class Agreement:
    """With the black box, on images that were not trained on, under any noise. Not an accuracy."""

    agreement: float
    agreement_interval: tuple[float, float]
    """At 95% confidence, for images of the same kind."""
    agreement_images: int
    agreement_on: str
    """`given` images, or `synthetic` ones."""

    @staticmethod
    def of(model: Classifier, images: Images, noise: Noise | None, *, real: bool) -> "Agreement":
        share = share_right(model, images, images.required_labels("agreement"), noise)
        bounds = interval(round(share * len(images)), len(images))
        return Agreement(share, bounds, len(images), "given" if real else "synthetic")

    def caveats(self, out: Path | None, *, denoiser: bool = False) -> tuple[str, ...]:
        if self.agreement_on == "given":
            return ("agreement is not accuracy, and holds only for images like those you gave",)
        model = f"{out or 'FILE'}{' --base MODEL' * denoiser}"
        return (
            "agreement on synthetic images is not accuracy on real ones; check on a few real "
            f"images, with `certmark inspect {model} --data DATA`, and add `--against MODEL` "
            "if they have no labels",
        )


def take_lessons(setup: Setup) -> tuple[Lessons, Spent]:
    team, order = current_team(), setup.order
    transfer = team.from_leader(lambda: collect(order))
    order.box.reading = transfer.reading
    if setup.test:
        check_labels(order.box, setup.test)
    return transfer.lessons(order), Spent(transfer.queries, transfer.reused, order.ledger)


def unseen(lessons: Lessons) -> Images:
    places = np.flatnonzero(held_out(len(lessons.images), lessons.real_count))
    return lessons.images.subset(places)


def architecture_for(arch: str | None, shape: tuple[int, ...]) -> str:
    return arch or ("small-cnn" if np.prod(shape) <= 1024 else "cnn")


def fitted_to(course: Course, lessons: Lessons) -> Course:
    """Made images vary enough without shifts, which would only blur their answers."""
    real_share = lessons.real_count / len(lessons.images)
    return replace(
        course,
        shifted=min(course.shifted, real_share),
        usual_epochs=_USUAL_EPOCHS,
        most_steps=_MOST_STEPS,
    )


def learn(
    setup: Setup, lessons: Lessons, arch: str | None, course: Course
) -> tuple[Classifier, Checkpoint]:
    """The checkpoint is to be discarded once the result is safe."""
    arch, seed = architecture_for(arch, setup.order.shape), setup.order.seed
    course = fitted_to(course, lessons)
    checkpoint = Checkpoint.beside(setup.out, *setup.job, lessons.fingerprint, arch, course)
    pupil = new_classifier(arch, lessons.images, lessons.classes, seed, str(setup.order.device))
    student = teach(
        pupil,
        lessons.images,
        course,
        checkpoint=checkpoint,
        seed=seed,
        logits=lessons.answers.logits,
        rows=lessons.rows(),
    )
    return student, checkpoint

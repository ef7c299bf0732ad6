"""Li et al.'s substitute: a generator and a student play a min-max game over the black box.

The paper gives the batch, the loss and the gradient estimate. The widths, the optimisers and the
five student steps for each of the generator's are certmark's choices.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from certmark.data.images import Images, Indices, Shape
from certmark.data.procedural import eight_bit, pictures
from certmark.devices import seeded
from certmark.distillation.job import Distillation, Spent
from certmark.distillation.paid_training import ask, train_on_queries
from certmark.distillation.student import new_student
from certmark.errors import BudgetSpent, InputError
from certmark.models.answers import Answers
from certmark.models.classifier import Classifier
from certmark.models.client import Client, settled
from certmark.process_group import ALONE
from certmark.randomness import derive_seed, new_secret
from certmark.training.gradients import Forward, Gradients
from certmark.training.hyperparameters import Hyperparameters
from certmark.training.loop import Parts
from certmark.training.supervised import teach
from certmark.training.trainable import Learner

_BATCH_SIZE = 256
_STEP = 1e-3
_CODE_SIZE = 256
_STUDENT_STEPS = 5
_SLOWER_AT = 0.1, 0.3, 0.5
_FIRST_QUERIES = 16
_SMALL_REQUEST = 32
_NOISE_TRAINING_PIXELS = 2**24


class _ChannelsLast(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return features.contiguous(memory_format=torch.channels_last)  # faster on a CPU


class Generator(nn.Sequential):
    """Three convolutions between linear upsamplings. Its output is before the tanh."""

    def __init__(self, shape: Shape) -> None:
        channels, height, width = shape
        start = 64, -(-height // 4), -(-width // 4)
        super().__init__(
            nn.Linear(_CODE_SIZE, int(np.prod(start))),
            nn.Unflatten(1, start),
            _ChannelsLast(),
            nn.BatchNorm2d(64),
            *self._stage(64, 64, nn.Upsample(scale_factor=2, mode="bilinear")),
            *self._stage(64, 32, nn.Upsample((height, width), mode="bilinear")),
            nn.Conv2d(32, channels, 3, padding=1),
            nn.BatchNorm2d(channels, affine=False),
        )

    @staticmethod
    def _stage(inputs: int, outputs: int, enlarge: nn.Module) -> list[nn.Module]:
        return [
            enlarge,
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
        ]

    def draw(self, random: torch.Generator, count: int = _BATCH_SIZE) -> Tensor:
        codes = torch.randn(count, _CODE_SIZE, generator=random)
        drawn: Tensor = self(codes.to(next(self.parameters()).device))
        return drawn


def _pixels(drawn: Tensor) -> Tensor:
    return (drawn.tanh() + 1) / 2


def _losses(outputs: Tensor, answers: Tensor) -> Tensor:
    """For each image. Bare labels have no logits to recover, and get the cross-entropy."""
    if answers.ndim == 1:
        return functional.cross_entropy(outputs, answers, reduction="none")
    return (outputs - answers).abs().mean(1)


def published_substitute(
    job: Distillation, chosen: Hyperparameters
) -> tuple[Classifier, Images, Spent]:
    """The student, after any training under noise, and images to measure its agreement on."""
    student, generated, check, spent = job.trainer.group.from_leader(lambda: _play(job))
    if chosen.noise is not None:
        chosen, student = (
            replace(chosen, shifted=0, most_steps=5000),
            student.on(job.trainer.device),
        )
        student = teach(
            student, generated, chosen, job.trainer, (*job.inputs, generated.fingerprint)
        )
    return student, check, spent


def _play(job: Distillation) -> tuple[Classifier, Images, Images, Spent]:
    """The student, images that it has labelled, and others that the black box has."""
    job, box, device = replace(job, real=None), job.box, job.trainer.device
    least = _FIRST_QUERIES + (_STUDENT_STEPS + 3) * _BATCH_SIZE
    if job.budget < least:
        raise InputError(f"the published method needs --queries {least} or more")
    with job.paying("published game", job.arch) as (_, secret):
        random = torch.Generator().manual_seed(derive_seed(secret))
        first = _ask_made(box, pictures(_FIRST_QUERIES, job.shape, random), 0)
        if (classes := box.model.classes) is None:
            raise InputError("the published method must know the classes; give --classes FILE")
        student = new_student(job, first, classes, new_secret("weights", derive_seed(secret)))
        with seeded(derive_seed(secret, "generator")):
            generator = Generator(job.shape).to(device)
        _game(box, secret, generator, student.module)

        batches = max(2, min(80, _NOISE_TRAINING_PIXELS // (_BATCH_SIZE * first.dimension)))
        with torch.no_grad():
            made = [eight_bit(_pixels(generator.draw(random))).cpu() for _ in range(batches)]
        check = _ask_made(box, made[0], _FIRST_QUERIES)
    student = settled(student.with_module(student.module.eval()), first.batch())
    generated = Images.of(torch.cat(made[1:]).contiguous().numpy())
    generated = replace(generated, labels=Client(student).labels(generated))
    return student.on(torch.device("cpu")), generated, check, job.spent


def _ask_made(box: Client, made: Tensor, start: int) -> Images:
    """What the first run had at these places, labelled as far as the budget pays for it."""
    assert box.ledger is not None
    box.ledger.add_made(made.numpy(), start)
    _, channels, height, width = made.shape
    images = Images.of(box.ledger.made_images((channels, height, width), start, len(made)))
    parts = [box.query(images.batch(slice(_SMALL_REQUEST)))]
    with suppress(BudgetSpent):
        for place in range(_SMALL_REQUEST, len(images), _SMALL_REQUEST):
            parts.append(box.query(images.batch(slice(place, place + _SMALL_REQUEST))))
    labels = Answers.join(parts).labels
    return replace(
        images.subset(slice(len(labels))), labels=labels, class_names=box.model.spec.class_names
    )


def _game(box: Client, secret: bytes, generator: Generator, student: nn.Module) -> None:
    """The generator's step stays in float32: bfloat16 would swamp its finite difference."""
    learning = torch.optim.SGD(student.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    drawing = torch.optim.Adam(generator.parameters(), 5e-4)
    parts: Parts = {"generator": generator, "student": student, "sgd": learning, "adam": drawing}
    learner, batch = Learner(student, next(student.parameters()).device), np.arange(_BATCH_SIZE)
    with torch.no_grad():  # a few images with made-up answers, on which to plan the student's steps
        images = _pixels(generator.draw(torch.Generator(), 4))
    answers = torch.zeros(len(images), dtype=torch.int64, device=learner.device)

    def objective(forward: Forward, rows: Indices, _: float) -> Tensor:
        return _losses(forward(images[rows]), answers[rows]).mean()

    gradients = Gradients(learner, objective, batch % len(images), ALONE, update_statistics=True)

    def losses(drawn: Tensor) -> Tensor:
        images = _pixels(drawn)
        return _losses(student(images), ask(box, images))

    def take_step(done: float, random: torch.Generator) -> None:
        nonlocal images, answers
        slowing = 0.3 ** sum(done >= share for share in _SLOWER_AT)
        learning.param_groups[0]["lr"], drawing.param_groups[0]["lr"] = (
            0.1 * slowing,
            5e-4 * slowing,
        )

        student.train()
        for number in range(_STUDENT_STEPS):
            with torch.no_grad():
                images = _pixels(generator.draw(random))
            answers = ask(box, images)
            gradients.compute(batch, derive_seed(secret, random.initial_seed(), number), done)
            learning.step()

        student.eval()  # the generator moves last, so no query depends on this step's gradients
        drawn = generator.draw(random)
        with torch.no_grad():  # a forward difference along one random direction
            direction = functional.normalize(
                torch.randn(_BATCH_SIZE, drawn[0].numel(), generator=random)
            )
            direction = direction.view(drawn.shape).to(drawn.device)
            slopes = (losses(drawn + _STEP * direction) - losses(drawn)) / _STEP
        drawing.zero_grad()
        drawn.backward(-slopes.view(-1, 1, 1, 1) * direction * drawn[0].numel() / _BATCH_SIZE)
        drawing.step()

    cost = (_STUDENT_STEPS + 2) * _BATCH_SIZE  # and one batch is kept for measuring agreement
    train_on_queries(box, parts, secret, cost, take_step, before=_FIRST_QUERIES, after=_BATCH_SIZE)

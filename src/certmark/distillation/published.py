"""Li et al.'s substitute: a generator and a student play a min-max game over the black box.

The paper gives the batch, the loss, the gradient estimate and the generator's kinds of layer. It
follows Truong et al.'s data-free model extraction (2021), whose released settings give the rest.
docs/papers.md compares the three.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from certmark.data.images import Images, Indices, Shape
from certmark.data.procedural import eight_bit, pictures
from certmark.devices import full_precision, has_bfloat16, seeded
from certmark.distillation.job import Distillation, Spent
from certmark.distillation.paid_training import ask, train_on_queries
from certmark.distillation.student import new_student
from certmark.errors import BudgetSpent, InputError
from certmark.models.answers import Answers
from certmark.models.architectures import Normalise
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
_STUDENT_RATE = 0.1
# The generator's rate, and the shares of the run at which both rates fall. Truong et al. give one
# setting for 2 million queries and one for 20 million, and a budget takes the nearer by ratio.
_SHORT_RUN, _LONG_RUN = (5e-5, (0.5, 0.8)), (1e-4, (0.1, 0.3, 0.5))
_LONG_FROM = 6_300_000
_SLOWING = 0.3
# Their generator has this width beside a ResNet-18. Beside a small student it would take nearly all
# of the time, so there it has half the width, and a quarter of the work.
_WIDTH = 128
_LARGE_STUDENT = 10**7  # weights
_FIRST_QUERIES = 16
_SMALL_REQUEST = 32
_NOISE_TRAINING_PIXELS = 2**24


class _ChannelsLast(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return features.contiguous(memory_format=torch.channels_last)  # faster on a CPU


class Generator(nn.Sequential):
    """Three convolutions between linear upsamplings. Its output is before the tanh."""

    def __init__(self, shape: Shape, features: int) -> None:
        channels, height, width = shape
        start = features, -(-height // 4), -(-width // 4)
        super().__init__(
            nn.Linear(_CODE_SIZE, int(np.prod(start))),
            nn.Unflatten(1, start),
            _ChannelsLast(),
            nn.BatchNorm2d(features),
            *self._stage(features, features, nn.Upsample(scale_factor=2, mode="bilinear")),
            *self._stage(features, features // 2, nn.Upsample((height, width), mode="bilinear")),
            nn.Conv2d(features // 2, channels, 3, padding=1),
            nn.BatchNorm2d(channels, affine=False),
        )

    @staticmethod
    def _stage(inputs: int, outputs: int, enlarge: nn.Module) -> list[nn.Module]:
        return [
            enlarge,
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
        ]

    def draw(self, random: torch.Generator, count: int = _BATCH_SIZE) -> Tensor:
        """In bfloat16 where that is fast. The finite difference starts from the float32 result."""
        *layers, last = self
        device = next(self.parameters()).device
        drawn: Tensor = torch.randn(count, _CODE_SIZE, generator=random).to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device)):
            for layer in layers:
                drawn = layer(drawn)
        normalised: Tensor = last(drawn.float())
        return normalised


def generator_for(
    shape: Shape, student: nn.Module, saved: dict[str, Any] | None = None
) -> Generator:
    """A run that goes on from a `saved` state keeps the width that it has paid for."""
    if saved and "generator" in saved:
        return Generator(shape, len(saved["generator"]["3.weight"]))
    large = sum(each.numel() for each in student.parameters()) >= _LARGE_STUDENT
    return Generator(shape, _WIDTH if large else _WIDTH // 2)


def _normalisation(model: Classifier) -> Normalise | None:
    """That of one of certmark's own networks. Any other black box keeps its own to itself."""
    parts = model.runtime.module.modules() if model.runtime.module else ()
    return next((each for each in parts if isinstance(each, Normalise)), None)


def _pixels(drawn: Tensor, known: Normalise | None) -> Tensor:
    """Truong et al. feed the tanh to the black box as an image that is already normalised."""
    if known is None:
        return (drawn.tanh() + 1) / 2
    return known.mean.to(drawn) + known.std.to(drawn) * drawn.tanh()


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
    known = _normalisation(box.model)
    plan = "published game" if known is None else "published game, normalised"
    with job.paying(plan, job.arch) as (ledger, secret):
        random = torch.Generator().manual_seed(derive_seed(secret))
        first = _ask_made(box, pictures(_FIRST_QUERIES, job.shape, random), 0)
        if (classes := box.model.classes) is None:
            raise InputError("the published method must know the classes; give --classes FILE")
        student = new_student(job, first, classes, new_secret("weights", derive_seed(secret)))
        with seeded(derive_seed(secret, "generator")):
            generator = generator_for(job.shape, student.module, ledger.load_state()).to(device)
        _game(box, secret, generator, student.module)

        batches = max(2, min(80, _NOISE_TRAINING_PIXELS // (_BATCH_SIZE * first.dimension)))
        with torch.no_grad():
            made = [eight_bit(_pixels(generator.draw(random), known)).cpu() for _ in range(batches)]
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
    """In the generator's step the student stays in float32, or the difference would be lost."""
    known = _normalisation(box.model)
    rate, slower_at = _LONG_RUN if (box.meter.budget or 0) >= _LONG_FROM else _SHORT_RUN
    learning = torch.optim.SGD(student.parameters(), _STUDENT_RATE, 0.9, weight_decay=5e-4)
    drawing = torch.optim.Adam(generator.parameters(), rate)
    parts: Parts = {"generator": generator, "student": student, "sgd": learning, "adam": drawing}
    learner, batch = Learner(student, next(student.parameters()).device), np.arange(_BATCH_SIZE)
    with torch.no_grad():  # a few images with made-up answers, on which to plan the student's steps
        images = _pixels(generator.draw(torch.Generator(), 4), known)
    answers = torch.zeros(len(images), dtype=torch.int64, device=learner.device)

    def objective(forward: Forward, rows: Indices, _: float) -> Tensor:
        return _losses(forward(images[rows]), answers[rows]).mean()

    gradients = Gradients(learner, objective, batch % len(images), ALONE, update_statistics=True)

    def losses(drawn: Tensor) -> Tensor:
        images = _pixels(drawn, known)
        with full_precision(images.device):
            outputs = student(images)
        return _losses(outputs, ask(box, images))

    def take_step(done: float, random: torch.Generator) -> None:
        nonlocal images, answers
        slowing = _SLOWING ** sum(done >= share for share in slower_at)
        learning.param_groups[0]["lr"] = _STUDENT_RATE * slowing
        drawing.param_groups[0]["lr"] = rate * slowing

        student.train()
        for number in range(_STUDENT_STEPS):
            with torch.no_grad():
                images = _pixels(generator.draw(random), known)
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

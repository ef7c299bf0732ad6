"""Li et al.'s substitute: a generator and a student play a min-max game over the black box.

The paper gives the batch, the loss and the gradient estimate. The widths, the optimisers and the
five student steps for each of the generator's are certmark's choices.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from certmark.data.images import Images, Shape
from certmark.data.procedural import eight_bit, pictures
from certmark.devices import seeded
from certmark.distillation.ledger import Ledger, open_ledger
from certmark.distillation.paid_training import Parts, ask, train_on_queries
from certmark.distillation.setup import Setup
from certmark.distillation.student import Spent, architecture_for
from certmark.errors import InputError
from certmark.models.classifier import Classifier
from certmark.randomness import derive_seed
from certmark.team import current_team
from certmark.training.checkpoint import Checkpoint
from certmark.training.course import Course
from certmark.training.supervised import new_classifier, teach

_BATCH_SIZE = 256
_STEP = 1e-3
_CODE_SIZE = 256
_STUDENT_STEPS = 5
_SLOWER_AT = 0.1, 0.3, 0.5
_FIRST_QUERIES = 16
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

    def draw(self, random: torch.Generator) -> Tensor:
        codes = torch.randn(_BATCH_SIZE, _CODE_SIZE, generator=random)
        drawn: Tensor = self(codes.to(next(self.parameters()).device))
        return drawn


def _pixels(drawn: Tensor) -> Tensor:
    return (drawn.tanh() + 1) / 2


def _losses(outputs: Tensor, answers: Tensor) -> Tensor:
    """For each image. Bare labels have no logits to recover, and get the cross-entropy."""
    if answers.ndim == 1:
        return functional.cross_entropy(outputs, answers, reduction="none")
    return (outputs - answers).abs().mean(1)


@dataclass(frozen=True)
class _Outcome:
    student: Classifier
    generated: Images
    """Labelled by the student."""
    check: Images
    """Labelled by the black box."""
    spent: Spent


def published_substitute(
    setup: Setup, arch: str | None, course: Course
) -> tuple[Classifier, Checkpoint, Images, Spent]:
    """The student, after any training under noise, and images to measure its agreement on."""
    arch = architecture_for(arch, setup.order.shape)
    outcome = current_team().from_leader(lambda: _play(setup, arch))
    student, checkpoint = outcome.student, Checkpoint(None)
    if course.noise is not None:
        course = replace(course, shifted=0, most_steps=5000)
        job = *setup.job, outcome.generated.fingerprint, arch, course
        checkpoint = Checkpoint.beside(setup.out, *job)
        student = student.on(setup.order.device)
        student = teach(
            student, outcome.generated, course, checkpoint=checkpoint, seed=setup.order.seed
        )
    return student, checkpoint, outcome.check, outcome.spent


def _play(setup: Setup, arch: str) -> _Outcome:
    order = replace(setup.order, real=None)
    least = _FIRST_QUERIES + (_STUDENT_STEPS + 3) * _BATCH_SIZE
    if order.budget < least:
        raise InputError(f"the published method needs --queries {least} or more")
    with open_ledger(order.ledger, order.box) as ledger:
        secret = order.begin(ledger, "published game", arch)
        random = torch.Generator().manual_seed(derive_seed(secret))
        sample = pictures(_FIRST_QUERIES, order.shape, random).numpy()
        sample, _ = ledger.ask_made(sample, 0)
        if order.box.classes is None:
            raise InputError("the published method must know the classes; give --classes FILE")
        images = replace(Images.of(sample), class_names=order.box.spec.class_names)
        student = new_classifier(
            arch, images, order.box.classes, derive_seed(secret), str(order.device)
        )
        with seeded(derive_seed(secret, "generator")):
            generator = Generator(order.shape).to(order.device)
        _game(ledger, setup, secret, generator, student.module)

        batches = max(2, min(80, _NOISE_TRAINING_PIXELS // (_BATCH_SIZE * images.dimension)))
        with torch.no_grad():
            made = [eight_bit(_pixels(generator.draw(random))).cpu() for _ in range(batches)]
        check, answers = ledger.ask_made(made[0].numpy(), _FIRST_QUERIES)
    student.module.eval()
    generated = Images.of(torch.cat(made[1:]).contiguous().numpy())
    generated = replace(generated, labels=student.labels(generated))
    return _Outcome(
        student.on(torch.device("cpu")),
        generated,
        Images.of(check, answers.labels),
        Spent(order.box.queries, ledger.reused, order.ledger),
    )


def _game(
    ledger: Ledger, setup: Setup, secret: bytes, generator: Generator, student: nn.Module
) -> None:
    learning = torch.optim.SGD(student.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    drawing = torch.optim.Adam(generator.parameters(), 5e-4)
    parts: Parts = {"generator": generator, "student": student, "sgd": learning, "adam": drawing}

    def losses(drawn: Tensor) -> Tensor:
        images = _pixels(drawn)
        return _losses(student(images), ask(ledger, setup.order, images))

    def take_step(done: float, random: torch.Generator) -> None:
        slowing = 0.3 ** sum(done >= share for share in _SLOWER_AT)
        learning.param_groups[0]["lr"], drawing.param_groups[0]["lr"] = (
            0.1 * slowing,
            5e-4 * slowing,
        )

        student.eval()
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

        student.train()
        for _ in range(_STUDENT_STEPS):
            with torch.no_grad():
                drawn = generator.draw(random)
            learning.zero_grad()
            losses(drawn).mean().backward()
            learning.step()

    ledger.reserve = _BATCH_SIZE  # for measuring agreement
    steps = (ledger.budget - _FIRST_QUERIES - ledger.reserve) // (
        (_STUDENT_STEPS + 2) * _BATCH_SIZE
    )
    train_on_queries(ledger, parts, secret, steps, take_step)
    ledger.reserve = 0

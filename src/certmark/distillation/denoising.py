"""A denoiser to go in front of the black box, trained through a substitute for it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from certmark.data.images import Images, Indices
from certmark.devices import seeded
from certmark.distillation.distil import DistilResult
from certmark.distillation.setup import Setup
from certmark.distillation.student import Agreement, fitted_to, learn, take_lessons, unseen
from certmark.models.architectures import DENOISER, Denoiser
from certmark.models.card import Card
from certmark.models.classifier import Classifier
from certmark.models.denoised import behind_denoiser
from certmark.models.module import ModuleBackend
from certmark.models.spec import Spec
from certmark.models.storage import save_model
from certmark.noise import Noise
from certmark.randomness import derive_seed, new_secret
from certmark.team import current_team
from certmark.training.checkpoint import Checkpoint
from certmark.training.course import Course
from certmark.training.loop import Forward, fit
from certmark.training.trainable import Learner

# Without pixel error, the denoiser would draw patterns that only the substitute understands.
_PIXEL_WEIGHT = 15.0
_PIXELS_ALONE = 0.15  # of the steps
_MOST_STEPS = 10_000


@dataclass(frozen=True)
class Judge:
    """A frozen substitute, and what it should say of each denoised image."""

    network: nn.Module
    targets: Tensor


class _Denoising(Learner):
    def __init__(self, denoiser: Denoiser, noise: Noise, device: torch.device) -> None:
        super().__init__()
        self.device, self._range = device, noise.useful_range
        self.denoiser = denoiser.to(device)

    def forward(self, noisy: Tensor) -> Tensor:
        denoised: Tensor = self.denoiser(noisy.clamp(*self._range) if self._range else noisy)
        return denoised


def train_denoiser(
    setup: Setup, images: Images, rows: Indices, course: Course, judge: Judge | None, job: object
) -> tuple[Denoiser, Checkpoint]:
    """On pixel error, and with a `judge` on its answers too."""
    assert course.noise is not None
    seed, device = setup.order.seed, setup.order.device
    secret = current_team().from_leader(lambda: new_secret("denoiser", seed))
    with seeded(derive_seed(secret)):
        network = _Denoising(Denoiser(images.shape[0]), course.noise, device)

    def objective(forward: Forward, batch: Indices, done: float) -> Tensor:
        clean, noisy = course.inputs(torch.from_numpy(images.batch(batch)).to(device))
        denoised = forward(noisy)
        loss = _PIXEL_WEIGHT * functional.mse_loss(denoised, clean.repeat(course.copies, 1, 1, 1))
        if judge is None or done < _PIXELS_ALONE:
            return loss
        outputs = judge.network(denoised.clamp(0, 1))
        return loss + course.loss(outputs, judge.targets[batch].to(device), done)

    checkpoint = Checkpoint.beside(setup.out, DENOISER, *setup.job, job, course)
    schedule = course.schedule(len(images))
    fit(network, objective, rows, schedule, task="Denoising", checkpoint=checkpoint, seed=seed)
    return network.denoiser.eval(), checkpoint


def as_model(denoiser: Denoiser, setup: Setup, noise: Noise) -> Classifier:
    """Saves the denoiser, alone."""
    box = setup.order.box
    spec = Spec(input_shape=setup.order.shape, clip=noise.useful_range)
    card = Card(
        architecture=DENOISER,
        classes=box.classes,
        spec=spec,
        noise=str(noise),
        noise_table=noise.table,
        denoiser_for=box.backend.sha256 or "unknown",
        training_record=setup.record,
    )
    model = Classifier(ModuleBackend.of(denoiser), spec, card)
    if (out := setup.out) is not None:
        current_team().from_leader(lambda: save_model(model, out))
    return model


def denoiser_through_substitute(setup: Setup, arch: str | None, course: Course) -> DistilResult:
    assert course.noise is not None
    current_team().require_same("images and options", (setup.job[1:], arch, course))
    lessons, spent = take_lessons(setup)
    student, first = learn(setup, lessons, arch, replace(course, noise=None, shifted=1))
    answers = lessons.answers
    targets = torch.from_numpy(answers.labels if answers.logits is None else answers.logits)
    judge = Judge(student.module.requires_grad_(False), targets)
    course = replace(fitted_to(course, lessons), most_steps=_MOST_STEPS)
    denoiser, second = train_denoiser(
        setup, lessons.images, lessons.rows(), course, judge, (lessons.fingerprint, arch)
    )
    assert course.noise is not None
    model = as_model(denoiser, setup, course.noise)
    first.discard()
    second.discard()

    stand_in = behind_denoiser(model, student)
    agreement = Agreement.of(stand_in, unseen(lessons), course.noise, real=lessons.real_count > 0)
    notes = (
        "to spend no queries, agreement was measured with the substitute behind the denoiser, "
        "which flatters it",
        *agreement.caveats(setup.out, denoiser=True),
    )
    return DistilResult(
        model=behind_denoiser(model, setup.order.box),
        out=setup.out,
        accuracy=None,
        notes=notes,
        **vars(spent),
        **vars(agreement),
    )

"""A denoiser to go in front of the black box, trained through a substitute for it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from certmark.data.images import Images, Indices
from certmark.devices import seeded
from certmark.distillation.distil import DistilResult
from certmark.distillation.job import Distillation
from certmark.distillation.querying import transfer_set
from certmark.distillation.student import Agreement, fitted_to, learn
from certmark.distillation.transfer_set import TransferSet
from certmark.models.architectures import Denoiser
from certmark.models.card import DENOISER, Card
from certmark.models.classifier import Classifier
from certmark.models.runtimes.denoised import behind_denoiser
from certmark.models.runtimes.pytorch import TorchRuntime
from certmark.models.spec import Spec
from certmark.noise import Noise
from certmark.randomness import derive_seed
from certmark.training.hyperparameters import Hyperparameters
from certmark.training.loop import Forward
from certmark.training.supervised import require_better_than_chance
from certmark.training.trainable import Learner, Trainable

# Without pixel error, the denoiser would draw patterns that only the substitute understands.
_PIXEL_WEIGHT = 15.0
_PIXELS_ALONE = 0.15  # of the steps
_MOST_STEPS = 10_000


@dataclass(frozen=True)
class Judge:
    """A frozen substitute, and what it should say of each denoised image."""

    network: nn.Module
    targets: Tensor

    @staticmethod
    def of(student: Classifier, transfer: TransferSet) -> "Judge":
        answers, network = transfer.answers, Trainable(student, transfer.images)
        targets = torch.from_numpy(answers.labels if answers.logits is None else answers.logits)
        return Judge(network.eval().requires_grad_(False), targets)


def for_denoising(
    job: Distillation, chosen: Hyperparameters, transfer: TransferSet, student: Classifier
) -> Hyperparameters:
    """The denoiser starts from nothing, even where the student that judges it did not."""
    fitted = fitted_to(job, chosen, transfer, student)
    return replace(fitted, rate=chosen.rate, most_steps=min(_MOST_STEPS, fitted.most_steps or 1))


def train_denoiser(
    job: Distillation,
    images: Images,
    rows: Indices,
    chosen: Hyperparameters,
    judge: Judge | None,
    answers: bytes | None,
) -> Denoiser:
    """On pixel error, and with a `judge`, which learnt those `answers`, on its answers too."""
    assert chosen.noise is not None
    device, useful = job.trainer.device, chosen.noise.useful_range
    with seeded(derive_seed(job.trainer.secret("denoiser"))):
        denoiser = Denoiser(images.shape[0])

    def objective(forward: Forward, batch: Indices, done: float) -> Tensor:
        clean, noisy = chosen.inputs(torch.from_numpy(images.batch(batch)).to(device))
        denoised = forward(noisy.clamp(*useful) if useful else noisy)
        loss = _PIXEL_WEIGHT * functional.mse_loss(denoised, clean.repeat(chosen.copies, 1, 1, 1))
        if judge is None or done < _PIXELS_ALONE:
            return loss
        outputs = forward(denoised.clamp(0, 1), judge.network)
        return loss + chosen.loss(outputs, judge.targets[batch].to(device), done)

    network, schedule = Learner(denoiser, device), chosen.schedule(len(images))
    job.trainer.fit(network, objective, rows, schedule, "Denoising", *job.inputs, answers, chosen)
    return denoiser


def as_model(
    denoiser: Denoiser, job: Distillation, noise: Noise, names: tuple[str, ...] | None = None
) -> Classifier:
    spec = Spec(input_shape=job.shape, clip=noise.useful_range, class_names=names)
    card = Card(
        architecture=DENOISER,
        classes=job.box.model.classes,
        spec=spec,
        noise=str(noise),
        noise_table=noise.table,
        denoiser_for=job.box.runtime.sha256 or "unknown",
        training_record=job.record,
    )
    return Classifier(TorchRuntime(denoiser), spec, card)


def denoiser_through_substitute(job: Distillation, chosen: Hyperparameters) -> DistilResult:
    noise, out = chosen.noise, job.trainer.out
    assert noise is not None
    job.trainer.group.require_same("images and options", (job.inputs[1:], chosen))
    transfer, spent = transfer_set(job)
    student = learn(job, transfer, replace(chosen, noise=None, shifted=1))
    images, judge = transfer.images, Judge.of(student, transfer)
    chosen = for_denoising(job, chosen, transfer, student)
    denoiser = train_denoiser(job, images, transfer.rows(), chosen, judge, transfer.fingerprint)
    names = images.class_names if len(images.class_names or ()) == transfer.classes else None
    stand_in = behind_denoiser(model := as_model(denoiser, job, noise, names), student)
    if not job.settings.allow_chance:
        cure = "give more --queries, more --epochs, or weaker --noise"
        require_better_than_chance(stand_in, transfer.to_judge_by(), noise, cure)
    job.trainer.finish(model)

    agreement = Agreement.of(stand_in, transfer.unseen(), noise, real=transfer.real_count > 0)
    notes = (
        "to spend no queries, agreement was measured with the substitute behind the denoiser, "
        "which flatters it",
        *agreement.caveats(out, denoiser=True),
    )
    return DistilResult(
        model=behind_denoiser(model, job.box.model),
        out=out,
        accuracy=None,
        notes=notes,
        **vars(spent),
        **vars(agreement),
    )

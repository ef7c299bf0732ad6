"""The substitute, learnt from a transfer set, and how far it can be trusted without labels."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from certmark.data.images import Images
from certmark.distillation.architecture import takes
from certmark.distillation.job import Distillation
from certmark.distillation.transfer_set import TransferSet
from certmark.distillation.warm_start import warm_started, with_classes
from certmark.models.classifier import Classifier
from certmark.models.operations import operations
from certmark.models.pretrained import LARGE_SIDE
from certmark.noise import Noise
from certmark.stats.binomial import interval
from certmark.training.fine_tuning import SHRINKS, FineTuning
from certmark.training.hyperparameters import Hyperparameters
from certmark.training.supervised import new_classifier, share_right, teach

# On Fashion-MNIST and CIFAR-10, longer training no longer raised the agreement.
_USUAL_EPOCHS = 20
_MOST_STEPS = 20_000
_FEWEST_STEPS = 60  # batch normalisation's statistics take about as many to settle
_MANY_CLASSES = 500  # the usual temperatures have served for up to 200
_ANSWERS_FOR_TEMPERATURE = 2000

# For a pretrained student. Rates are from short trials on CIFAR-10 and Imagenette: a few large
# photos need less change to the weights than many small ones.
_FINE_TUNING_RATES = {False: 0.02, True: 0.003}  # by whether the images are large
_CPU_EPOCHS = {False: 5, True: 3}  # the same
_REAL_FAVOUR = 4  # its training is too brief to exhaust the user's images
_OPERATIONS = {False: 1e14, True: 1e16}  # of forward passes, by GPU; the first is half an hour's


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
        share = share_right(model, images, noise)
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


def fitted_to(
    job: Distillation, chosen: Hyperparameters, transfer: TransferSet, student: Classifier
) -> Hyperparameters:
    """Synthesised images vary enough without shifts, which would only blur their answers."""
    chosen = replace(
        chosen,
        shifted=min(chosen.shifted, transfer.real_count / len(transfer.images)),
        fewest_steps=1 if job.settings.allow_chance else _FEWEST_STEPS,
        usual_epochs=_USUAL_EPOCHS,
        most_steps=_MOST_STEPS,
    )
    logits = transfer.answers.logits
    if logits is not None and (job.student.pretrained or transfer.classes >= _MANY_CLASSES):
        chosen = replace(chosen, temperature=temperature_for(logits, chosen.softening))
    return _fine_tuning(job, chosen, student) if job.student.pretrained else chosen


def temperature_for(logits: NDArray[np.float32], highest: float) -> float:
    """The highest at which the top class keeps half of its probability, on average. Among many
    classes, or from an unsure black box, a higher one leaves targets that are nearly all alike."""
    table = torch.from_numpy(logits[:_ANSWERS_FOR_TEMPERATURE])
    steps = np.arange(1, highest + 0.1, 0.25).tolist()
    tops = {each: float((table / each).softmax(1).amax(1).mean()) for each in steps}
    return float(max(each for each, top in tops.items() if top >= tops[1] / 2))


def _fine_tuning(job: Distillation, chosen: Hyperparameters, student: Classifier) -> FineTuning:
    """Sizes decide, and never timings, so that a resumed run and every rank choose alike."""
    channels, height, width = job.shape
    large, on_gpu = min(height, width) >= LARGE_SIDE, job.trainer.device.type == "cuda"
    smallest = channels, round(SHRINKS[0] * height), round(SHRINKS[0] * width)
    passes = 128 if on_gpu else 32 if large else 64
    most = _OPERATIONS[on_gpu] / (passes * max(1, operations(student, job.shape)))
    chosen = replace(
        chosen,
        rate=job.settings.rate or _FINE_TUNING_RATES[large],
        shifted=1.0 if large else chosen.shifted,
        usual_epochs=_USUAL_EPOCHS if on_gpu else _CPU_EPOCHS[large],
        most_steps=math.ceil(most),
    )
    shrinks = large and takes(student, smallest)
    return FineTuning(**vars(chosen), passes_per_step=passes, shrinks=shrinks)


def new_student(job: Distillation, images: Images, classes: int, secret: bytes) -> Classifier:
    """It sees pictures scaled and cropped as the black box does."""
    if (student := job.student.given) is None:
        student = new_classifier(job.arch, images, classes, secret, job.trainer.device)
    else:
        student = with_classes(student, images, classes, secret)
    return replace(student, spec=student.spec.updated({"framing": job.box.model.spec.framing}))


def learn(job: Distillation, transfer: TransferSet, chosen: Hyperparameters) -> Classifier:
    student = new_student(job, transfer.images, transfer.classes, job.trainer.secret("weights"))
    chosen = fitted_to(job, chosen, transfer, student)
    rows = transfer.rows(_REAL_FAVOUR * job.student.pretrained)
    if job.student.pretrained:
        scale = 1 if transfer.answers.logits is None else chosen.softening
        student = warm_started(student, transfer.images, rows, chosen.noise, scale)
    return teach(
        student,
        transfer.images,
        chosen,
        job.trainer,
        (*job.inputs, transfer.fingerprint),
        logits=transfer.answers.logits,
        rows=rows,
    )

"""The substitute, learnt from a transfer set, and how far it can be trusted without labels."""

from dataclasses import dataclass, replace
from pathlib import Path

from certmark.data.images import Images
from certmark.distillation.job import Distillation
from certmark.distillation.transfer_set import TransferSet
from certmark.models.classifier import Classifier
from certmark.noise import Noise
from certmark.stats.binomial import interval
from certmark.training.hyperparameters import Hyperparameters
from certmark.training.supervised import new_classifier, share_right, teach

# On Fashion-MNIST and CIFAR-10, longer training no longer raised the agreement.
_USUAL_EPOCHS = 20
_MOST_STEPS = 20_000
_FEWEST_STEPS = 60  # batch normalisation's statistics take about as many to settle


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


def fitted_to(job: Distillation, chosen: Hyperparameters, transfer: TransferSet) -> Hyperparameters:
    """Synthesised images vary enough without shifts, which would only blur their answers."""
    shifted = min(chosen.shifted, transfer.real_count / len(transfer.images))
    fewest = 1 if job.settings.allow_chance else _FEWEST_STEPS
    return replace(
        chosen,
        shifted=shifted,
        fewest_steps=fewest,
        usual_epochs=_USUAL_EPOCHS,
        most_steps=_MOST_STEPS,
    )


def new_student(job: Distillation, images: Images, classes: int, secret: bytes) -> Classifier:
    """It sees pictures scaled and cropped as the black box does."""
    student = new_classifier(job.arch, images, classes, secret, job.trainer.device)
    return replace(student, spec=student.spec.updated({"framing": job.box.model.spec.framing}))


def learn(job: Distillation, transfer: TransferSet, chosen: Hyperparameters) -> Classifier:
    student = new_student(job, transfer.images, transfer.classes, job.trainer.secret("weights"))
    return teach(
        student,
        transfer.images,
        fitted_to(job, chosen, transfer),
        job.trainer,
        (*job.inputs, transfer.fingerprint),
        logits=transfer.answers.logits,
        rows=transfer.rows(),
    )

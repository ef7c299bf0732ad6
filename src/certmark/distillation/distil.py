"""`distil`: a substitute for a black box, learnt from its answers."""

from dataclasses import dataclass
from pathlib import Path

from certmark.distillation.job import Distillation, Spent
from certmark.distillation.published import published_substitute
from certmark.distillation.querying import transfer_set
from certmark.distillation.student import Agreement, learn
from certmark.models.classifier import Classifier
from certmark.settings import job
from certmark.settings.training import DistilSettings
from certmark.training.hyperparameters import Hyperparameters
from certmark.training.supervised import require_better_than_chance, share_right, with_card


@dataclass(frozen=True)
class DistilResult(Agreement, Spent):
    model: Classifier
    out: Path | None
    accuracy: float | None
    """On the held-out part of `data`, if that was given with labels."""
    notes: tuple[str, ...]


@job(DistilSettings)
def distil(settings: DistilSettings) -> DistilResult:
    """Train a substitute on at most `queries` answers. The model is only ever called.

    Labels in `images` are ignored. `data` serves as `images` if there are none, and its labels
    check the black box and measure the substitute. Answers are kept in `ledger`, by default beside
    `out`, and are never paid for again. The `published` method is that of Li et al. (2024).
    """
    return substitute(Distillation.of(settings), Hyperparameters.of(settings, from_scratch=True))


def substitute(job: Distillation, chosen: Hyperparameters) -> DistilResult:
    method, out, noise = job.settings.method, job.trainer.out, chosen.noise
    job.trainer.group.require_same("images and options", (job.inputs[1:], method, chosen))
    if method == "published":
        student, check, spent = published_substitute(job, chosen)
        judged, record = check, tuple[str, ...]()
    else:
        transfer, spent = transfer_set(job)
        student = learn(job, transfer, chosen)
        check, judged, record = transfer.unseen(), transfer.to_judge_by(), job.record
    student = with_card(student, check, noise, record, job.box.runtime.sha256 or "unknown")
    if not job.settings.allow_chance:
        cure = "give more --queries, more --epochs, or --images of the task's kind"
        for images in filter(None, (judged, job.test)):
            require_better_than_chance(student, images, noise, cure)
    job.trainer.finish(student)

    agreement = Agreement.of(student, check, noise, real=bool(job.real) and method == "default")
    return DistilResult(
        model=student,
        out=out,
        accuracy=share_right(student, job.test, noise) if job.test else None,
        notes=agreement.caveats(out),
        **vars(spent),
        **vars(agreement),
    )

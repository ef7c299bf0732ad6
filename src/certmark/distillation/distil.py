"""`distil`: a substitute for a black box, learnt from its answers."""

from dataclasses import dataclass
from pathlib import Path

from certmark.data.loading import DataLike
from certmark.distillation.published import published_substitute
from certmark.distillation.setup import Setup, set_up
from certmark.distillation.student import Agreement, Spent, learn, take_lessons, unseen
from certmark.errors import InputError
from certmark.files import PathLike
from certmark.models.architectures import check_architecture
from certmark.models.classifier import Classifier
from certmark.models.loading import ModelLike
from certmark.models.storage import save_model
from certmark.team import current_team
from certmark.training.course import Course
from certmark.training.supervised import share_right, with_card


@dataclass(frozen=True)
class DistilResult(Agreement, Spent):
    model: Classifier
    out: Path | None
    accuracy: float | None
    """On the held-out part of `data`, if that was given with labels."""
    notes: tuple[str, ...]


def distil(
    model: ModelLike,
    *,
    queries: int | None = None,
    out: PathLike | None = None,
    images: DataLike | None = None,
    data: DataLike | None = None,
    split: str | None = None,
    method: str = "default",
    arch: str | None = None,
    epochs: int | None = None,
    rate: float | None = None,
    mirror: bool = False,
    ledger: PathLike | None = None,
    seed: int | None = None,
    device: str = "auto",
) -> DistilResult:
    """Train a substitute on at most `queries` answers. The model is only ever called.

    Labels in `images` are ignored. `data` serves as `images` if there are none, and its labels
    check the black box and measure the substitute. Answers are kept in `ledger`, by default beside
    `out`, and are never paid for again. The `published` method is Li et al.'s, for comparison.
    """
    course = Course.of(epochs, rate, None, mirror, from_scratch=True)
    check_method(method, arch)
    setup = set_up(
        model,
        queries=queries,
        out=out,
        images=images,
        data=data,
        split=split,
        ledger=ledger,
        seed=seed,
        device=device,
    )
    return substitute(setup, method, arch, course)


def check_method(method: str, arch: str | None) -> None:
    if method not in ("default", "published"):
        raise InputError(f"--method is default or published, not {method!r}")
    if arch is not None:
        check_architecture(arch)


def substitute(setup: Setup, method: str, arch: str | None, course: Course) -> DistilResult:
    team, order, test = current_team(), setup.order, setup.test
    team.require_same("images and options", (setup.job[1:], method, arch, course))
    if method == "published":
        student, checkpoint, check, spent = published_substitute(setup, arch, course)
        record: tuple[str, ...] = ()
    else:
        lessons, spent = take_lessons(setup)
        student, checkpoint = learn(setup, lessons, arch, course)
        check, record = unseen(lessons), setup.record
    student = with_card(student, check, course.noise, record, order.box.backend.sha256 or "unknown")
    if (out := setup.out) is not None:
        team.from_leader(lambda: save_model(student, out))
    checkpoint.discard()

    real = order.real is not None and method == "default"
    agreement = Agreement.of(student, check, course.noise, real=real)
    share = None
    if test:
        share = share_right(student, test, test.required_labels("distil"), course.noise)
    return DistilResult(
        model=student,
        out=out,
        accuracy=share,
        notes=agreement.caveats(out),
        **vars(spent),
        **vars(agreement),
    )

"""`distil`: a substitute for a black box, learnt from its answers."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from certmark.data.holdout import divide
from certmark.data.images import Images, Indices
from certmark.data.loading import FOR_TRAINING, DataLike
from certmark.data.provenance import training_record
from certmark.distillation.transfer import FEWEST_QUERIES, collect
from certmark.errors import InputError, require_at_least
from certmark.files import PathLike, check_output
from certmark.models.accuracy import check_labels
from certmark.models.architectures import check_architecture
from certmark.models.classifier import Classifier
from certmark.models.loading import ModelLike, as_classifier
from certmark.models.storage import OWN_SUFFIXES, save_model
from certmark.noise import Noise
from certmark.team import current_team
from certmark.training.checkpoint import Checkpoint
from certmark.training.supervised import Course, new_classifier, share_right, teach, with_card

_QUERIES_WITHOUT_IMAGES = 50_000
_FEWEST_IMAGES = 20
_SYNTHETIC_NOTE = (
    "the agreement is on synthetic images, and says little about accuracy on real ones; "
    "check that with `certmark inspect FILE --data DATA`"
)


@dataclass(frozen=True)
class DistilResult:
    model: Classifier
    out: Path | None
    queries: int
    """Images that this run sent to the black box."""
    reused: int
    """Answers that came from the ledger instead."""
    ledger: Path | None
    agreement: float
    """With the black box, on images that the substitute was not trained on, under any noise."""
    agreement_images: int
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
    noise: str | Noise | None = None,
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
    check the black box and measure the substitute. `queries` defaults to one for each image.
    Answers are kept in `ledger`, by default beside `out`, and are never paid for again.
    """
    require_at_least("--queries", queries, FEWEST_QUERIES)
    course = replace(Course.of(epochs, rate, noise, mirror, from_scratch=True), usual_epochs=20)
    if arch is not None:
        check_architecture(arch)
    box, team = as_classifier(model, device), current_team()
    path = None if out is None else check_output(out, suffixes=OWN_SUFFIXES, inputs=box.files)
    ledger = ledger or (path and path.with_name(path.name + ".ledger"))
    ledger_path = check_output(ledger, inputs=[path, *box.files]) if ledger else None
    real, test, record = _open_images(box, images, data, split)
    shape = real.shape if real else box.spec.input_shape
    if shape is None:
        raise InputError("the model does not say its input shape; give --input-shape or --images")
    budget = queries or (max(len(real), FEWEST_QUERIES) if real else _QUERIES_WITHOUT_IMAGES)
    team.require_same("images and options", (real and real.fingerprint, shape, arch, course))

    transfer = team.from_leader(lambda: collect(box, real, shape, budget, ledger_path, seed))
    if test:
        team.from_leader(lambda: check_labels(box, test))
    names = box.spec.class_names or (real.class_names if real and real.labels is not None else None)
    asked = transfer.plan.images(real, shape).cached()
    asked = replace(asked, labels=transfer.answers.labels, class_names=names)
    held = transfer.plan.held_out
    held_out, lessons = asked.subset(slice(held)), asked.subset(slice(held, None))

    arch = arch or ("small-cnn" if asked.dimension <= 1024 else "cnn")
    job = box.identity, real and real.fingerprint, transfer.plan, arch, course, seed
    checkpoint = Checkpoint.beside(path, *job)
    student = teach(
        new_classifier(arch, lessons, transfer.classes, seed, device),
        lessons,
        course,
        checkpoint=checkpoint,
        seed=seed,
        logits=transfer.answers[held:].logits,
        rows=None if real else _balanced(transfer.answers.labels[held:]),
    )
    student = with_card(student, asked, course.noise, record, box.backend.sha256 or "unknown")
    if path is not None:
        team.from_leader(lambda: save_model(student, path))
    checkpoint.discard()

    share = (
        share_right(student, test, test.required_labels("distil"), course.noise) if test else None
    )
    return DistilResult(
        model=student,
        out=path,
        queries=transfer.queries,
        reused=transfer.reused,
        ledger=ledger_path,
        agreement=share_right(student, held_out, transfer.answers.labels[:held], course.noise),
        agreement_images=held,
        accuracy=share,
        notes=() if real else (_SYNTHETIC_NOTE,),
    )


def _open_images(
    box: Classifier, images: DataLike | None, data: DataLike | None, split: str | None
) -> tuple[Images | None, Images | None, tuple[str, ...]]:
    """The images to ask about, labelled ones to measure on, and the record of the former."""
    real = whole = test = None
    if data is not None:
        division = divide(box.open_data(data), split if images is None else None)
        real, whole = division.train, division.whole
        check_labels(box, whole)
        check_labels(box, division.held_out)
        test = division.held_out if division.held_out.labels is not None else None
    if images is not None:
        real = whole = box.open_data(images, labels=False).load(split, FOR_TRAINING).cached()
    if real is None or whole is None:
        return None, None, ()
    if len(real) < _FEWEST_IMAGES:
        raise InputError(
            f"too little data: {real.name} has {len(real)} images to ask about; "
            f"give at least {_FEWEST_IMAGES}, or none to use procedural ones"
        )
    if test and test.shape != real.shape:
        raise InputError(f"{test.name} and {real.name} differ in shape")
    # Read now, so that a damaged picture is found before anything is paid for.
    return real, test and test.cached(), training_record(whole)


def _balanced(labels: Indices) -> Indices:
    """Rows, with those of rare classes repeated. Most procedural images fall in a few classes."""
    counts = np.bincount(labels)
    repeats = np.ceil(np.minimum(counts.max() / counts[labels], 30)).astype(np.int64)
    return np.repeat(np.arange(len(labels)), repeats)

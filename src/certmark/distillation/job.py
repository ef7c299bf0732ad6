"""A job that learns from a black box, and what it checks before it pays for anything."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from certmark.data.holdout import divide
from certmark.data.images import Images, Indices, Shape
from certmark.data.loading import FOR_TRAINING, open_data
from certmark.data.provenance import training_record
from certmark.data.request import Request
from certmark.distillation.architecture import Architecture, names_architecture
from certmark.errors import InputError, require_at_least
from certmark.files import check_output
from certmark.models.client import Client
from certmark.models.ledger import WITNESSES, Ledger
from certmark.models.loading import as_classifier
from certmark.models.pretrained import LARGE_SIDE
from certmark.randomness import derive_seed, new_secret
from certmark.settings.training import DistilSettings
from certmark.training.train import trainer_for
from certmark.training.trainer import Trainer

FEWEST_QUERIES = 64
_USUAL_QUERIES = 50_000  # beyond, docs/queries.png gains little
_USUAL_PIXELS = 5000 * 3 * 224 * 224  # the ledger and the temporary folder each hold as many bytes
_USUAL_PER_IMAGE = 50
_ENLARGEMENT = 3  # the smallest crop then still has a pixel for each of the model's
_FEWEST_IMAGES = 20  # one in twenty is held out


@dataclass(frozen=True)
class Spent:
    queries: int
    """Images that this run sent to the black box."""
    reused: int
    """Answers that came from the ledger instead."""
    ledger: Path | None


@dataclass(frozen=True)
class Distillation:
    settings: DistilSettings
    box: Client
    trainer: Trainer
    ledger: Path | None
    real: Images | None
    """The user's images to ask about."""
    shape: Shape
    test: Images | None
    """Labelled images to measure on."""
    record: tuple[str, ...]
    """Of the user's images, by which `certify` can recognise them."""
    student: Architecture
    originals: Images | None = None
    """`real`, at a size from which sharp crops can be cut, if they are picture files."""

    @staticmethod
    def of(settings: DistilSettings) -> "Distillation":
        require_at_least("--queries", settings.queries, FEWEST_QUERIES)
        if settings.arch is not None:
            names_architecture(settings.arch)
        box = Client(as_classifier(settings.model, settings.device))
        trainer = trainer_for(settings, box.model.files)
        ledger = settings.ledger or (trainer.out and f"{trainer.out}.ledger")
        path = check_output(ledger, inputs=[trainer.out, *box.model.files]) if ledger else None
        real, test, record, files = _open_images(box, settings)
        if (shape := real.shape if real else box.model.spec.input_shape) is None:
            raise InputError(
                "the model does not say its input shape; give --input-shape or --images"
            )
        box.meter.budget = settings.queries or usual_queries(box, real, shape)
        student = Architecture.of(settings, shape, trainer.device)
        if student.given is not None and trainer.out is not None:
            check_output(trainer.out, inputs=student.given.files)
        job = Distillation(settings, box, trainer, path, real, shape, test, record, student)
        crops = student.pretrained and real is not None and len(real) < job.budget
        if crops and files is not None and min(shape[1:]) < LARGE_SIDE:
            return replace(job, originals=_originals(box, settings, shape).subset(files).cached())
        return job

    @property
    def budget(self) -> int:
        return self.box.meter.budget or 0

    @property
    def arch(self) -> str:
        return self.student.name

    @property
    def inputs(self) -> tuple[object, ...]:
        """What a checkpoint depends on, besides the answers and the hyperparameters."""
        return self.box.model.identity, self.real and self.real.fingerprint, self.shape, self.arch

    @property
    def spent(self) -> Spent:
        return Spent(self.box.queries, self.box.reused, self.ledger)

    @contextmanager
    def paying(self, *plan: object) -> Iterator[tuple[Ledger, bytes]]:
        """The ledger, charging this plan, and the secret behind the plan's random choices."""
        with self.box.keeping(self.ledger) as ledger:
            seed = self.settings.seed
            secret = ledger.secret if seed is None else new_secret("queries", seed)
            self.box.follow(*plan, self.shape, self.real and self.real.fingerprint, secret)
            yield ledger, secret

    def shuffled(self, secret: bytes, *, originals: bool = False) -> Images | None:
        images = (originals and self.originals) or self.real
        random = np.random.default_rng(derive_seed(secret, "order"))
        return images and images.subset(random.permutation(len(images)))


def usual_queries(box: Client, real: Images | None, shape: Shape) -> int:
    usual = max(FEWEST_QUERIES, min(_USUAL_QUERIES, _USUAL_PIXELS // math.prod(shape)))
    if real:
        checks = WITNESSES * (box.runtime.sha256 is None)
        usual = max(len(real) + checks, min(usual, _USUAL_PER_IMAGE * len(real)))
    return usual


def _open_images(
    box: Client, settings: DistilSettings
) -> tuple[Images | None, Images | None, tuple[str, ...], Indices | None]:
    """The images to ask about, labelled ones to measure on, the record of the former, and their
    places in `images` if those are picture files."""
    real = whole = test = files = None
    model, images, split = box.model, settings.images, settings.split
    if settings.data is not None:
        division = divide(model.open_data(settings.data), split if images is None else None)
        real, whole = division.train, division.whole
        box.expect(whole)
        box.check_labels(whole)
        box.check_labels(division.held_out)
        test = division.held_out if division.held_out.labels is not None else None
    if images is not None:
        opened = model.open_data(images, labels=False).load(split, FOR_TRAINING)
        real = whole = opened.cached()
        files = real.first_copies() if opened.files else None
    if real is None or whole is None:
        return None, None, (), None
    real = real.distinct()  # or a held-out image could have a twin that is trained on
    if len(real) < _FEWEST_IMAGES:
        raise InputError(
            f"too little data: {real.name} has {len(real)} different images to ask about; "
            f"give at least {_FEWEST_IMAGES}, or none to use procedural ones"
        )
    if test and test.shape != real.shape:
        raise InputError(f"{test.name} and {real.name} differ in shape")
    # Read now, so that a damaged picture is found before anything is paid for.
    test = (test and test.cached().distinct(besides=real)) or None
    return real, test, training_record(whole), files


def _originals(box: Client, settings: DistilSettings, shape: Shape) -> Images:
    assert settings.images is not None
    larger = shape[0], _ENLARGEMENT * shape[1], _ENLARGEMENT * shape[2]
    request = Request(larger, resize=True, labels=False, framing=box.model.spec.framing)
    return open_data(settings.images, request).load(settings.split, FOR_TRAINING)

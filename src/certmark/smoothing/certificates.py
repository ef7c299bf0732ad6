"""The certificate file: a line that names the run, then one line for each image."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, field_validator, model_validator

from certmark.data.conversion import Conversion
from certmark.errors import InputError, reading, require_known_version
from certmark.files import write_atomically
from certmark.models.answers import Answers
from certmark.models.spec import UNLESS_NONE, Record
from certmark.randomness import digest
from certmark.smoothing.description import Description

_FORMAT = "certmark-certificates"
_KEPT_SCORES = 16

Time = Annotated[str | None, UNLESS_NONE]
"""In UTC, for a model at a URL. Other models are named by their hash."""


class Canaries(Record):
    """A model's answers to the canaries, by which a later run can tell another model."""

    images: tuple[int, ...]
    """Which of the data's images went into some of them."""
    labels: tuple[int, ...]
    logits: tuple[dict[int, float], ...] | None
    """Those of the best classes."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.logits is not None and (len(self.logits) != len(self.labels) or {} in self.logits):
            raise ValueError("some canaries have no scores")
        return self

    @staticmethod
    def of(answers: Answers, images: Iterable[int]) -> "Canaries":
        logits = None
        if (table := answers.logits) is not None:
            best = np.argsort(-table, kind="stable")[:, :_KEPT_SCORES]
            logits = tuple(
                {int(at): row[at] for at in top} for row, top in zip(table, best, strict=True)
            )
        return Canaries(images=tuple(images), labels=answers.labels.tolist(), logits=logits)

    def like(self, now: Answers) -> Answers:
        """As answers of the same kind as those given `now`."""
        if self.logits is None:
            return Answers(np.array(self.labels), None)
        width = max(now.width, *(1 + max(row) for row in self.logits))
        table = np.full((len(self.logits), width), now.absent, np.float32)
        for scores, row in zip(table, self.logits, strict=True):
            scores[list(row)] = list(row.values())
        return Answers(np.array(self.labels), table, now.absent)


class Terms(Record):
    """All that the rows depend on. A run resumes only from a file that agrees in every field."""

    format: Literal["certmark-certificates"] = "certmark-certificates"
    version: int
    classifier: Description
    norm: str
    radii: tuple[NonNegativeFloat, ...] | None
    most_draws: int
    alpha: Annotated[float, Field(ge=0, lt=1)]
    zeta: float
    iota: float
    rule: str
    """A hash of the looks and their error rates."""
    box: Annotated[bool, Field(exclude_if=lambda box: not box)] = False
    """Whether the radii may use the `box` bound. That changes the stopping rule, so a file that was
    begun without it goes on without it."""

    @field_validator("norm")
    @staticmethod
    def _is_a_norm(norm: str) -> str:
        if not float(norm) >= 1:
            raise ValueError("a norm is at least 1")
        return norm

    def difference_from(self, other: "Terms") -> str | None:
        mine, theirs = self.classifier, other.classifier
        same = {
            "noise": mine.noise == theirs.noise,
            "precision": mine.precision == theirs.precision,
            "instruction set": mine.instruction_set == theirs.instruction_set
            or None in (mine.instruction_set, theirs.instruction_set),  # told below
            "runtime": mine.runtime == theirs.runtime,
            "model": mine == theirs,
            "norm": self.norm == other.norm,
            "set of radii": self.radii == other.radii,
            "limit on draws": self.most_draws == other.most_draws,
            "alpha": self.alpha == other.alpha,
            "zeta or iota": (self.zeta, self.iota) == (other.zeta, other.iota),
            "stopping rule": (self.rule, self.box) == (other.rule, other.box),
        }
        return next((what for what, is_same in same.items() if not is_same), None)


class RunOfVersion1(Terms):
    secret: str
    canary_scores: tuple[tuple[float, ...], ...]
    """The first 16 outputs for each of the fixed canaries."""
    started: Time = None

    @property
    def tags(self) -> tuple[str, ...]:
        return (digest(self.model_dump_json(exclude={"canary_scores"}))[:6].hex(),)


class Run(Terms):
    version: Literal[2] = 2
    id: str
    """Tells runs with the same terms apart."""
    started: Time = None
    earlier_tag: Annotated[str | None, UNLESS_NONE] = None
    """That of the rows that a file of version 1 held."""
    sample: Annotated[tuple[int, ...] | None, UNLESS_NONE] = None
    """In such a file, the images of the last run. Its first rows were no fair sample."""
    seeded: bool = False
    canaries: Canaries
    artefact: str | None = None
    """The file of the graph that ran."""
    queries: int = 0
    """Sent under a budget, by the attempts that ended."""
    unfinished: dict[str, str] = Field(default_factory=dict)
    """The secret behind the noise of each unfinished image, by its index and hash. It is drawn
    once the image is fixed, serves that image alone, and is erased when the run ends."""

    @property
    def tags(self) -> tuple[str, ...]:
        """Every row carries one, so that no row can pass for one of another run."""
        later = {"sample", "seeded", "canaries", "artefact", "queries", "unfinished"}
        own = digest(self.model_dump_json(exclude=later))[:6].hex()
        return (own, self.earlier_tag) if self.earlier_tag else (own,)


@dataclass(init=False, repr=False, eq=False, kw_only=True)
class Certificate(Record):
    index: int
    """The image's place in the data."""
    label: int | None
    prediction: int | None
    """None: abstained."""
    radius: float
    """In the pixels that the caller gave."""
    model_input_radius: Annotated[float | None, UNLESS_NONE] = None
    """If those were scaled or converted, the radius in the pixels that the noise was added to."""
    bound: str
    """Which proof in docs/radii.md gives the radius."""
    draws: int
    probability: float
    """The lower bound on the top class's probability, from which the radius follows."""
    image: str
    """A hash of the pixels."""
    file: str | None
    run: str
    time: Time = None
    votes: Annotated[tuple[dict[int, NonNegativeInt], ...] | None, UNLESS_NONE] = None
    """Only while more draws may raise the radius: those of each look, from which a run goes on."""

    # pandas names the columns of a dataclass, but of an iterable one only if it has no dimensions.
    ndim: ClassVar[int] = 0

    @property
    def finished(self) -> bool:
        return self.votes is None

    @property
    def is_right(self) -> bool:
        """Without labels, every answer counts."""
        return self.prediction is not None and self.label in (None, self.prediction)

    def carried(self, how: Conversion, norm: float) -> "Certificate":
        """With its radius at the model's input carried back through this conversion."""
        at_input = self.radius if self.model_input_radius is None else self.model_input_radius
        radius, kept = how.radius(at_input, norm), at_input if how.changes else None
        return self.model_copy(update={"radius": radius, "model_input_radius": kept})


def image_key(index: int, image: str) -> str:
    return f"{index}:{image}"


@dataclass
class CertificateFile:
    path: Path | None
    """None: the rows are kept in memory only."""
    run: Run
    rows: dict[int, Certificate]

    def rewrite(self, **changes: object) -> None:
        run = self.run.model_copy(update=changes)
        done = {image_key(row.index, row.image) for row in self.rows.values() if row.finished}
        unfinished = {key: secret for key, secret in run.unfinished.items() if key not in done}
        self.run = run.model_copy(update={"unfinished": unfinished})
        if self.path is not None:
            rows = (self.rows[index] for index in sorted(self.rows))
            write_atomically(self.path, _lines([self.run, *rows]), private=bool(unfinished))

    def add(self, rows: list[Certificate]) -> None:
        if rows:
            self.rows |= {row.index: row for row in rows}
            self.rewrite()


def _lines(records: Iterable[Record]) -> bytes:
    return b"".join(record.model_dump_json().encode() + b"\n" for record in records)


def read_certificates(
    path: Path, cure: str = "; choose another --out", may_be_torn: bool = True
) -> tuple[Run | RunOfVersion1, list[Certificate]]:
    """If it `may_be_torn`, as by a crash of version 1, a last line without its end is left out."""
    with reading(path, "certificates"), path.open("rb") as file:
        if _FORMAT.encode() not in (start := file.readline(64)):
            raise InputError(f"{path} exists and holds no certificates{cure}")
        header = start + file.readline()
        require_known_version(path, version := json.loads(header)["version"], 2)
        run = (RunOfVersion1 if version == 1 else Run).model_validate_json(header)
        whole = (line for line in file if line.strip() and (line[-1:] == b"\n" or not may_be_torn))
        rows = [*map(Certificate.model_validate_json, whole)]
    if {row.run for row in rows} - set(run.tags):
        raise InputError(f"{path} mixes the rows of two runs{cure}")
    return run, rows


ABOUT_SEED = "the noise came from --seed, so nothing holds for images made by someone who knew it"
ABOUT_BOX = "these L1 radii cover only changes that keep every pixel from 0 to 1"


def about_box(rows: Sequence[Certificate]) -> Iterator[str]:
    if any(row.bound == "box" for row in rows):
        yield ABOUT_BOX


def naming_images(indices: Sequence[int]) -> str:
    listed = ", ".join(map(str, indices[:10])) + ", ..." * (len(indices) > 10)
    return f"image{'s' * (len(indices) > 1)} {listed}"


def about_copies(hashes: Sequence[str] | Sequence[bytes]) -> Iterator[str]:
    if (distinct := len(set(hashes))) < len(hashes):
        yield (
            f"the {len(hashes):,} images include exact copies, and only {distinct:,} would remain "
            "without them; a copy counts as new evidence, so the intervals are too narrow and a "
            "requirement is met too easily"
        )


def about_unfinished(rows: Sequence[Certificate]) -> Iterator[str]:
    if count := sum(not row.finished for row in rows):
        untried = sum(not row.draws for row in rows)
        yield (
            f"the run ended before {count:,} of {len(rows):,} images were settled"
            + f", and {untried:,} that had no draw count as abstentions" * bool(untried)
            + "; every radius holds, and running again with the same --out raises them"
        )

"""The certificate file: a line that names the run, then one flushed line for each image."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from certmark.errors import InputError, reading, require_known_version
from certmark.files import write_atomically
from certmark.models.canaries import agree
from certmark.models.spec import Record
from certmark.randomness import digest
from certmark.smoothing.smoothed import Description

_FORMAT = "certmark-certificates"


Time = Annotated[str | None, Field(exclude_if=lambda time: time is None)]
"""In UTC, for a model at a URL. Other models are named by their hash."""


class Run(Record):
    """All that the rows depend on. A run resumes only from a file that agrees in every field."""

    format: Literal["certmark-certificates"] = "certmark-certificates"
    version: Literal[1] = 1
    classifier: Description
    norm: str
    radii: tuple[float, ...] | None
    most_draws: int
    alpha: float
    zeta: float
    iota: float
    rule: str
    """A hash of the looks and their error rates."""
    secret: str
    """The noise follows from it."""
    canary_scores: tuple[tuple[float, ...], ...]
    started: Time = None

    @property
    def tag(self) -> str:
        """Every row carries it, so that no row can pass for one of another run."""
        return digest(self.model_dump_json(exclude={"canary_scores"}))[:6].hex()

    def difference_from(self, other: "Run") -> str | None:
        mine, theirs = self.classifier, other.classifier
        scores = np.array(self.canary_scores), np.array(other.canary_scores)
        same = {
            "noise": mine.noise == theirs.noise,
            "runtime": mine.runtime == theirs.runtime,
            "precision": mine.precision == theirs.precision,
            "model": mine == theirs and agree(*scores, mine.tolerance),
            "norm": self.norm == other.norm,
            "set of radii": self.radii == other.radii,
            "limit on draws": self.most_draws == other.most_draws,
            "alpha": self.alpha == other.alpha,
            "zeta or iota": (self.zeta, self.iota) == (other.zeta, other.iota),
            "stopping rule": self.rule == other.rule,
            "seed": self.secret == other.secret,
        }
        return next((what for what, is_same in same.items() if not is_same), None)


class Certificate(Record):
    index: int
    label: int | None
    prediction: int | None
    """None: abstained."""
    radius: float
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


@dataclass
class CertificateFile:
    path: Path | None
    """None: the rows are kept in memory only."""
    run: Run
    rows: dict[int, Certificate]

    @staticmethod
    def resume(path: Path | None, run: Run, *, any_secret: bool) -> "CertificateFile":
        """What an earlier attempt at `run` left at `path`, if anything. Writes nothing."""
        if path is None or not path.exists() or path.stat().st_size == 0:
            return CertificateFile(path, run, {})
        earlier, rows = read_certificates(path)
        if any_secret:
            run = run.model_copy(update={"secret": earlier.secret})
        if what := earlier.difference_from(run):
            raise InputError(f"{path} is from a run with another {what}; choose another --out")
        if run.classifier.sha256 is None and run.classifier.name is None:
            raise InputError(
                f"certmark cannot tell whether {path} is about this function; choose another out, "
                "or give the function a name with load_model(function, name=...)"
            )
        return CertificateFile(path, earlier, {row.index: row for row in rows})

    def rewrite(self) -> None:
        """The whole file, in order and without any line that a crash cut short."""
        if self.path is not None:
            rows = (self.rows[index] for index in sorted(self.rows))
            write_atomically(self.path, _lines([self.run, *rows]))

    def add(self, row: Certificate) -> None:
        self.rows[row.index] = row
        if self.path is not None:
            with self.path.open("ab") as file:
                file.write(_lines([row]))
                file.flush()
                os.fsync(file.fileno())


def _lines(records: Iterable[Record]) -> bytes:
    return b"".join(record.model_dump_json().encode() + b"\n" for record in records)


def read_certificates(path: Path) -> tuple[Run, list[Certificate]]:
    with reading(path, "certificates"), path.open("rb") as file:
        header = file.readline(2**24)
        if _FORMAT.encode() not in header[:64]:
            raise InputError(f"{path} exists and holds no certificates; choose another --out")
        require_known_version(path, json.loads(header)["version"], 1)
        whole = (line for line in file if line.endswith(b"\n") and line.strip())
        run, rows = Run.model_validate_json(header), [*map(Certificate.model_validate_json, whole)]
    if {row.run for row in rows} - {run.tag}:
        raise InputError(f"{path} mixes the rows of two runs; choose another --out")
    return run, rows

"""Results as a report reads them, from objects or from files.

These records, not the jobs' dataclasses, fix the stored format, so a job's result can gain a field
while old files keep opening.
"""

import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, FiniteFloat, ValidationError, model_validator

from certmark.attacks import results as trials
from certmark.attacks.results import Log10P, Share
from certmark.errors import InputError, reading, require_known_version
from certmark.rendering import saving
from certmark.rendering.provenance import Provenance, all_printable, file_sha256, printable
from certmark.smoothing.certificates import Certificate, read_certificates
from certmark.smoothing.smoothed import Description

Alpha = Annotated[float, Field(gt=0, le=0.5)]
Count = Annotated[int, Field(ge=0)]

_MOST_BYTES = 2**26
_FORMS = f"the --json output of {', '.join(saving.JOBS.values())}, or a file of certify or attack"


class Saved(BaseModel):
    name: str | None = None
    """What the page calls it, if the caller said."""
    sources: dict[str, str] = {}
    """The SHA-256 of each file that it was read from."""
    provenance: Provenance | None = None
    notes: tuple[str, ...] = ()


class Spread(BaseModel):
    z: tuple[FiniteFloat, ...] = Field(min_length=1)
    chance: tuple[Annotated[FiniteFloat, Field(ge=0)], ...]
    suspect: FiniteFloat

    @model_validator(mode="after")
    def _has_a_chance_for_each_bin(self) -> Self:
        if len(self.z) != len(self.chance):
            raise ValueError("z and chance differ in length")
        return self


class Verification(Saved):
    match: bool
    log10_p: Log10P | None
    alpha: Alpha
    queries: Count
    scheme: str
    coins: Count
    score: float | None
    score_name: str
    used_scores: bool
    suspect_sha256: str | None
    suspect: str | None = None
    key_id: str | None = None
    recipient: str | None = None
    """None too if the owner's own copy matches best."""
    recipients: tuple[str, ...] = ()
    slots: Count = 1
    mapping: tuple[int | None, ...] | None = None
    mapping_by: Literal["procedure", "owner"] = "procedure"
    suspect_classes: tuple[str, ...] = ()
    decoys: Count = 0
    reserve: bool = False
    stopped_early: bool = False
    spread: Spread | None = None

    @model_validator(mode="after")
    def _accuses_only_on_evidence(self) -> Self:
        if self.match and (self.log10_p is None or self.log10_p > math.log10(self.alpha)):
            raise ValueError("it claims a match, and its p-value does not reach α")
        return self


class Check(BaseModel):
    name: str
    passed: bool
    detail: str


class Judgement(Saved):
    upheld: bool
    reason: str
    checks: tuple[Check, ...] = Field(min_length=1)
    claim_id: str
    owner: str
    stamped: str | None
    registrations: Count
    verdict: Verification | None

    @model_validator(mode="after")
    def _upholds_only_on_evidence(self) -> Self:
        sound = all(check.passed for check in self.checks)
        if self.upheld != (sound and self.verdict is not None and self.verdict.match):
            raise ValueError("its outcome does not follow from its checks and its test")
        self.notes = self.verdict.notes if self.verdict else ()
        return self


class Dispute(Saved):
    favours: Literal["first", "second"] | None
    reason: str
    first: Judgement
    second: Judgement

    @model_validator(mode="after")
    def _favours_the_one_claim_upheld(self) -> Self:
        winners = {(True, False): "first", (False, True): "second"}
        if self.favours != winners.get((self.first.upheld, self.second.upheld)):
            raise ValueError("its outcome does not follow from its two tests")
        self.notes = tuple(dict.fromkeys(self.first.notes + self.second.notes))
        return self


class Attacks(Saved):
    """All but `attacks` is None for a job in a file of trials, which does not record it."""

    attacks: tuple[trials.Outcome, ...] = Field(min_length=1)
    innocent: tuple[trials.Outcome, ...] = ()
    accuracy: Share | None = None
    alpha: Alpha | None = None
    scheme: str | None = None
    score_name: str | None = None
    used_scores: bool | None = None
    images: Count | None = None


class Point(BaseModel):
    radius: Annotated[FiniteFloat, Field(ge=0)]
    accuracy: Share | None
    certified: Share


class Settings(BaseModel):
    """From the first line of a certificate file, whose secret is left behind."""

    radii: tuple[FiniteFloat, ...] | None
    most_draws: int
    zeta: float
    iota: float
    started: str | None = None


class Certification(Saved):
    certified_accuracy: tuple[Point, ...] = ()
    images: Annotated[int, Field(gt=0)]
    abstained: Count
    draws: Count
    norm: Annotated[float, Field(ge=1)]
    alpha: Annotated[float, Field(ge=0, le=0.5)]
    classifier: Description
    clean_accuracy: Share | None = None
    queries: Count | None = None
    out: str | None = None
    certificates_sha256: str
    rows: tuple[Certificate, ...] = ()
    """Empty if the certificate file of a saved result is out of reach."""
    settings: Settings | None = None

    @model_validator(mode="after")
    def _has_figures(self) -> Self:
        if not (self.rows or self.certified_accuracy):
            raise ValueError("it has no certified_accuracy")
        return self


class Rate(BaseModel):
    value: Share
    interval: tuple[Share, Share]


class MembershipAttack(BaseModel):
    signal: str
    success: Rate
    true_positives: Rate
    false_positives: Rate


class Audit(BaseModel):
    name: str
    noise: str | None
    member_accuracy: Share
    accuracy: Share
    attacks: tuple[MembershipAttack, ...] = Field(min_length=1)


class PrivacyAudit(Saved):
    models: tuple[Audit, ...] = Field(min_length=1)
    images: Count
    queries: Count | None = None


_RECORDS: dict[str, type[Saved]] = {
    "verify": Verification,
    "attack": Attacks,
    "certify": Certification,
    "audit-privacy": PrivacyAudit,
    "claim judge": Judgement,
    "claim dispute": Dispute,
}


class _Heading(BaseModel):
    version: int
    job: str


def read_results(source: object) -> list[Saved]:
    """From a result, a saved one as a dict, or a file."""
    if isinstance(source, str | os.PathLike):
        return [*_from_file(Path(source))]
    if isinstance(source, Mapping):
        return [_from_saved(source, None)]
    if type(source).__name__ not in saving.JOBS:
        jobs = ", ".join(saving.JOBS.values())
        raise InputError(f"a report takes the results of {jobs}, not {type(source).__name__}")
    saved = saving.as_saved(source, None)
    if rows := getattr(source, "certificates", None):
        saved["rows"] = [row.model_dump() for row in rows]
    return [_from_saved(saved, None)]


def _from_file(path: Path) -> Iterator[Saved]:
    with reading(path, "a result"), path.open("rb") as file:
        start = file.read(64)
        if b"certmark-certificates" in start:
            yield _from_certificates(path)
            return
        if b"{" not in start[:8]:
            raise InputError(f"{path} is not {_FORMS}")
        if len(content := start + file.read(_MOST_BYTES)) > _MOST_BYTES:
            raise InputError(f"{path} is over {_MOST_BYTES >> 20} MB, so it is no saved result")
        saved = json.loads(content)
        sources = {printable(str(path)): hashlib.sha256(content).hexdigest()}  # it may be a pipe
        if saved.get("format") != trials.FORMAT:
            yield _from_saved(saved | {"sources": sources}, path)
            return
        require_known_version(path, saved["version"], 1)
        jobs = trials.Results.model_validate(all_printable(saved)).jobs
    if not any(jobs.values()):
        raise InputError(f"{path} holds no finished attack")
    for job, outcomes in jobs.items():
        untouched = outcomes.get("none")
        yield Attacks(
            name=printable(path.name) + f", run {job}" * (len(jobs) > 1),
            sources=sources,
            attacks=tuple(outcomes.values()),
            accuracy=untouched.accuracy if untouched else None,
        )


def _from_saved(saved: Mapping[str, Any], path: Path | None) -> Saved:
    origin = path or Path("the dict")
    if saved.get("format") != saving.FORMAT:
        raise InputError(f"{origin} is not {_FORMS}: it lacks the format {saving.FORMAT!r}")
    try:
        heading = _Heading.model_validate(saved)
        require_known_version(origin, heading.version, saving.VERSION)
        if heading.job not in _RECORDS:
            raise InputError(f"{origin} is not {_FORMS}")
        result = _RECORDS[heading.job].model_validate(all_printable(saved))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the result"
        raise InputError(f"{origin} is damaged: {where}: {first['msg']}") from None
    if isinstance(result, Certification):
        _find_rows(result, path)
    return result


def _from_certificates(path: Path) -> Certification:
    run, found = read_certificates(path)
    rows = sorted({row.index: row for row in found}.values(), key=lambda row: row.index)
    if not rows:
        raise InputError(f"{path} holds no certificate yet")
    notes = []
    if len(rows) <= rows[-1].index:
        notes.append("the run was interrupted, and the images that finished first are not typical")
    saved = {
        "images": len(rows),
        "abstained": sum(row.prediction is None for row in rows),
        "draws": sum(row.draws for row in rows),
        "norm": run.norm,
        "alpha": run.alpha,
        "classifier": run.classifier.model_dump(),
        "out": str(path),
        "certificates_sha256": saving.rows_sha256(rows),
        "rows": [row.model_dump() for row in rows],
        "settings": run.model_dump(include=set(Settings.model_fields)),
        "notes": notes,
        "sources": _source(path),
    }
    return Certification.model_validate(all_printable(saved))


def _find_rows(result: Certification, saved_at: Path | None) -> None:
    """In the certificate file that the run wrote, which may have moved along with the result."""
    if result.out is None:
        return
    written = Path(result.out)
    beside = [saved_at.parent / written, saved_at.with_name(written.name)] if saved_at else []
    for path in (*beside, written):
        with suppress(InputError, OSError):
            if not path.is_file():
                continue
            run, rows = read_certificates(path)
            rows = sorted(rows, key=lambda row: row.index)[: result.images]
            if saving.rows_sha256(rows) == result.certificates_sha256:
                result.rows, result.settings = tuple(rows), Settings(**dict(run))
                result.sources |= _source(path)
                return


def _source(path: Path) -> dict[str, str]:
    return {printable(str(path)): file_sha256(path)}

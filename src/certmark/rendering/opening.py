"""Reading results for a report: from objects, saved results, certificates or trials."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from certmark.attacks import results as trials
from certmark.errors import InputError, reading, require_known_version
from certmark.files import file_sha256
from certmark.rendering import saving
from certmark.rendering.provenance import all_printable, printable
from certmark.rendering.results import (
    Attacks,
    Certification,
    Dispute,
    ExhibitCheck,
    Judgement,
    PrivacyAudit,
    Saved,
    Settings,
    Verification,
)
from certmark.smoothing.certificates import (
    ABOUT_SEED,
    Run,
    about_box,
    about_copies,
    about_unfinished,
    read_certificates,
)

_MOST_BYTES = 2**26
_FORMS = f"the --json output of {', '.join(saving.JOBS.values())}, or a file of certify or attack"

_RECORDS: dict[str, type[Saved]] = {
    "verify": Verification,
    "attack": Attacks,
    "certify": Certification,
    "audit-privacy": PrivacyAudit,
    "claim judge": Judgement,
    "claim dispute": Dispute,
    "check-exhibit": ExhibitCheck,
}


class _Heading(BaseModel):
    version: int
    job: str


def open_results(source: object) -> list[Saved]:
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
    if isinstance(run, Run) and (sample := set(run.sample or ())):
        rows = [row for row in rows if row.index in sample]
    if not any(row.draws for row in rows):
        raise InputError(f"{path} holds no certificate yet")
    notes = [*about_unfinished(rows), *[ABOUT_SEED] * (isinstance(run, Run) and run.seeded)]
    if not isinstance(run, Run) and len(rows) <= rows[-1].index:
        notes.append(
            "the run was interrupted, and the images that finished first are not typical, so no "
            "interval holds"
        )
    notes += [*about_box(rows), *about_copies([row.image for row in rows])]
    saved = {
        "images": len(rows),
        "abstained": sum(row.prediction is None for row in rows),
        "unfinished": sum(not row.finished for row in rows),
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
            wanted = result.indices or range(result.images)
            rows = sorted((row for row in rows if row.index in wanted), key=lambda row: row.index)
            if saving.rows_sha256(rows) == result.certificates_sha256:
                result.rows, result.settings = tuple(rows), Settings(**dict(run))
                result.sources |= _source(path)
                return


def _source(path: Path) -> dict[str, str]:
    return {printable(str(path)): file_sha256(path)}

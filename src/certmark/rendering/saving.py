"""A result as JSON. That of a job with a report is a stored format: see docs/reports.md."""

import dataclasses
import json
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

from certmark.randomness import digest

if TYPE_CHECKING:
    from certmark.rendering.provenance import Provenance
    from certmark.smoothing.certificates import Certificate

FORMAT = "certmark-result"
VERSION = 1

# By name, so that one command does not import the others.
JOBS = {
    "VerifyResult": "verify",
    "AttackResult": "attack",
    "CertifyResult": "certify",
    "AuditPrivacyResult": "audit-privacy",
    "JudgeResult": "claim judge",
    "DisputeResult": "claim dispute",
    "CheckExhibitResult": "check-exhibit",
}
_NOT_PRINTED = {"model", "certificates", "counterexamples"}


def as_json(result: object) -> str:
    return json.dumps(result, default=_plain)


def as_saved(result: Any, provenance: "Provenance | None") -> dict[str, Any]:
    from certmark.rendering.provenance import all_printable

    saved = {"format": FORMAT, "version": VERSION, "job": JOBS[type(result).__name__]}
    saved |= json.loads(as_json(result))
    if saved["job"] == "certify":
        saved["certificates_sha256"] = rows_sha256(result.certificates)
        saved["indices"] = [row.index for row in result.certificates]
    saved["provenance"] = provenance and provenance.model_dump(mode="json")
    return cast(dict[str, Any], all_printable(saved))


def rows_sha256(rows: Iterable["Certificate"]) -> str:
    """Ties a saved result to its rows of a certificate file, which a larger --limit may extend."""
    parts = (f"{row.run} {row.image} {row.label} {row.prediction} {row.radius!r}" for row in rows)
    return digest(*parts).hex()


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {name: each for name, each in vars(value).items() if name not in _NOT_PRINTED}
    return os.fspath(value) if isinstance(value, os.PathLike) else value.model_dump()

"""`report`: results as one page that opens offline, for a reader who did not run them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from certmark.data.loading import DataLike
from certmark.errors import InputError
from certmark.files import PathLike, write_atomically
from certmark.rendering.opening import open_results
from certmark.rendering.page import render
from certmark.rendering.provenance import printable
from certmark.rendering.results import (
    Attacks,
    Certification,
    Dispute,
    ExhibitCheck,
    Judgement,
    PrivacyAudit,
    Saved,
    Verification,
)
from certmark.rendering.sections.attacks import attacks_section
from certmark.rendering.sections.certificates import certificates_section
from certmark.rendering.sections.claims import claims_section, disputes_section
from certmark.rendering.sections.exhibits import EXAMINERS_WORD, cover, exhibit_checks_section
from certmark.rendering.sections.privacy import privacy_section
from certmark.rendering.sections.verification import verification_section
from certmark.rendering.spreadsheet import as_csv
from certmark.settings import job
from certmark.settings.evaluation import ReportSettings

Kind = TypeVar("Kind", bound=Saved)


@dataclass(frozen=True)
class ReportResult:
    out: Path
    csv: Path | None
    verdicts: tuple[str, ...]
    """The page's headlines."""


def report(
    *results: object,
    out: PathLike = ReportSettings.out,
    data: "DataLike | None" = None,
    csv: PathLike | None = None,
    title: str = ReportSettings.title,
    overwrite: bool = False,
) -> ReportResult:
    """Write one page about results of `verify`, `attack`, `certify`, `audit_privacy` and `claim`.

    Each is a result, a saved one, a certificate file or a file of attack trials; a list of those;
    or a dict of them by the names to show. Sample images come from `data`, which was certified.
    `csv` gets the figures as a table. A file that exists is replaced only with `overwrite`.
    """
    return _report(results, out=out, data=data, csv=csv, title=title, overwrite=overwrite)


def write_report(settings: ReportSettings, stamp: bytes = b"") -> ReportResult:
    """The outputs must have been taken. The page ends with the `stamp`."""
    named, data = [*_flatten(settings.results, None)], settings.data
    if not named:
        raise InputError("a report needs at least one result")
    page, table = Path(settings.out), None if settings.csv is None else Path(settings.csv)
    found: list[Saved] = []
    for name, source in named:
        for result in open_results(source):
            result.name = name or result.name
            found.append(result)

    def of(kind: type[Kind]) -> list[Kind]:
        return [each for each in found if isinstance(each, kind)]

    if data is not None and not of(Certification):
        raise InputError("--data gives the sample images of certificates, and there are none")
    sections = [
        exhibit_checks_section(of(ExhibitCheck)),
        disputes_section(of(Dispute)),
        claims_section(of(Judgement)),
        verification_section(of(Verification)),
        attacks_section(of(Attacks)),
        certificates_section(of(Certification), data),
        privacy_section(of(PrivacyAudit)),
    ]
    sections = [each for each in sections if each.verdicts]
    write_atomically(page, render(settings.title, sections) + stamp)
    if table is not None:
        write_atomically(table, as_csv([row for each in sections for row in each.records]))
    headlines = (verdict.headline for each in sections for verdict in each.verdicts)
    return ReportResult(page, table, tuple(headlines))


_report = job(ReportSettings)(write_report)


def exhibit_page(saved: object, case: str, owner: str, examiner: str, signer: str) -> bytes:
    """Of a saved result of `verify` or `claim judge`."""
    (result,) = open_results(saved)
    if isinstance(result, Judgement):
        section, found = claims_section([result]), result.verdict
    else:
        assert isinstance(result, Verification)
        section, found = verification_section([result]), result
    section.limits.append(EXAMINERS_WORD)
    facts = cover(case, owner, examiner, found.suspect if found else None, result.time, signer)
    read_weights = found is not None and any(each.kind == "weights" for each in found.evidence)
    return render("Watermark examination", [section], facts, needs_suspect=read_weights)


def _flatten(results: Sequence[object], name: str | None) -> Iterator[tuple[str | None, object]]:
    for each in results:
        if isinstance(each, list | tuple):
            yield from _flatten(each, name)
        elif isinstance(each, Mapping) and "format" not in each:
            for its_name, result in each.items():
                yield from _flatten([result], printable(str(its_name)))
        else:
            yield name, each

"""`certmark check-exhibit`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from certmark.cli.claim import describe_checks
from certmark.cli.commands import command
from certmark.cli.verify import describe_verdict
from certmark.settings.claims import CheckExhibitSettings

if TYPE_CHECKING:
    from certmark.exhibits.checking import CheckExhibitResult

_OUTCOMES = {"confirmed": "Confirmed", "incomplete": "Partly checked", "failed": "FAILED"}


@command(CheckExhibitSettings, report=True, succeeded=lambda r: r.outcome == "confirmed")
def check_exhibit(result: "CheckExhibitResult") -> Iterator[str]:
    yield f"{_OUTCOMES[result.outcome]}: {result.reason}."
    yield from describe_checks(result.checks)
    yield from (f"  needs  {each}" for each in result.missing)
    if result.outcome == "failed":
        return
    yield f"Case: {result.case}"
    yield f"Owner: {result.owner}"
    yield f"Examiner: {result.examiner}"
    yield f"Suspect: {result.suspect}, tested {result.tested}"
    yield "That the suspect gave these answers, and when, is the examiner's word."
    yield "So is the page inside the exhibit, which is not recomputed; --report writes one that is."
    if result.verdict is not None:
        yield ""
        yield from describe_verdict(result.verdict)
        yield from (f"Note: {note}." for note in result.verdict.notes)

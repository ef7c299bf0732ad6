"""What the page inside an exhibit says of itself, and a report on `check-exhibit`."""

from collections.abc import Sequence
from datetime import datetime

from certmark.rendering.numbers import time_text
from certmark.rendering.page import Details, Facts, Section, Verdict
from certmark.rendering.results import ExhibitCheck
from certmark.rendering.sections import distinct
from certmark.rendering.sections.claims import TRUST, checks_table
from certmark.rendering.sections.verification import (
    HONESTY,
    evidence_displays,
    facts_of,
    limits_of,
    method_of,
    record_of,
    verdict_on,
)

EXAMINERS_WORD = (
    "The signature shows who vouches for this record, and not that the record is true. That the "
    "suspect gave these answers, and when, is the examiner's word: whoever holds the watermark's "
    "key could make up answers that match. Anyone who doubts them must test the suspect again."
)
_LABELS = {"confirmed": "Confirmed", "incomplete": "Partly checked", "failed": "Failed"}


def cover(
    case: str | None,
    owner: str | None,
    examiner: str | None,
    suspect: str | None,
    tested: datetime | None,
    signer: str,
) -> Facts:
    return {
        "Case": case,
        "Owner": owner,
        "Examiner": examiner,
        "Suspect": suspect,
        "Tested": time_text(tested) if tested else None,
        "Examiner's public key": signer,
    }


def exhibit_checks_section(results: Sequence[ExhibitCheck]) -> Section:
    method = method_of([each.verdict for each in results if each.verdict])
    section = Section("Does the exhibit hold?", method)
    if any(each.outcome != "failed" for each in results):
        section.limits.append(EXAMINERS_WORD)
    if any(each.outcome == "failed" for each in results):
        section.limits.append("An exhibit that fails says nothing about the suspect, either way.")
    for trust, claimed in (HONESTY, False), (TRUST, True):
        verdicts = [e.verdict for e in results if e.verdict and bool(e.claim_id) == claimed]
        section.limits += [e for e in limits_of(verdicts, trust) if e not in section.limits]
    names = distinct(each.name or each.case or "The exhibit" for each in results)
    for name, result in zip(names, results, strict=True):
        section.verdicts.append(_verdict(f"{name}: " * (len(results) > 1), result))
        section.displays.append(checks_table(name, "", result.checks))
        stated = result.case, result.owner, result.examiner, result.suspect, result.tested
        facts = {**cover(*stated, result.signer), "Claim": result.claim_id}
        facts["Hash of the exhibit"] = result.sha256
        record = {"job": "check-exhibit", "run": name, "outcome": result.outcome}
        if found := result.verdict:
            suspect = found.suspect or "The suspect"
            section.verdicts.append(verdict_on(suspect, found))
            section.displays += evidence_displays(suspect, found)
            facts |= facts_of(found)
        section.details.append(Details(name, result, facts))
        section.records.append(record | (record_of(found) if found else {}))
    return section


def _verdict(about: str, result: ExhibitCheck) -> Verdict:
    label = _LABELS[result.outcome]
    if result.outcome == "failed":
        text = f"It fails a check: {result.reason}."
        return Verdict(label, "alert", f"{about}The exhibit cannot be relied on.", text)
    text = f"It names {result.examiner} as its examiner, and {result.owner} as the model's owner."
    if result.outcome == "incomplete":
        text += f" To recompute its verdict, give {'; and '.join(result.missing)}."
        headline = "The exhibit is unchanged, but its verdict was not recomputed in full."
        return Verdict(label, "plain", about + headline, text)
    text += (
        " The verdict below was recomputed with the watermark's key, without asking the suspect. "
        "The page inside the exhibit is the examiner's, so rely on this one if the two differ."
    )
    headline = "The exhibit is unchanged, and its verdict follows from what it records."
    return Verdict(label, "good", about + headline, text)

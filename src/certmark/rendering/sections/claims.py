"""A report on `claim judge` and `claim dispute`."""

from collections.abc import Sequence

from certmark.rendering.page import Cell, Details, Display, Section, Table, Verdict
from certmark.rendering.results import Check, Dispute, Judgement
from certmark.rendering.sections import distinct
from certmark.rendering.sections.verification import (
    METHOD,
    evidence_displays,
    facts_of,
    limits_of,
    method_of,
    record_of,
    verdict_on,
)

TRUST = (
    "The match does not rest on the owner's honesty, but on that of the timestamp authority, and "
    "of the judge or beacon that gave the randomness. It allows for only the stated number of "
    "registrations. Who holds the key that signed the claim must be learnt elsewhere. The owner "
    "knew the coins once they were tossed, so any images, labels or decoys that the owner supplied "
    "after that could make an honest model match."
)


def claims_section(results: Sequence[Judgement]) -> Section:
    method = method_of([each.verdict for each in results if each.verdict])
    section = Section("Does the ownership claim hold?", method, limits=_limits(results))
    names = distinct(each.name or _suspect(each) for each in results)
    for name, result in zip(names, results, strict=True):
        section.verdicts.append(_verdict(name, result))
        section.displays += _displays(name, f"Claim {result.claim_id[:8]}", result)
        section.details.append(Details(name, result, _facts(result)))
        section.records.append({"job": "claim judge", "run": name} | _record(result))
    return section


def disputes_section(results: Sequence[Dispute]) -> Section:
    limits = [
        "It is between these two parties alone, and does not show that either trained the model. "
        "An inconclusive result clears neither, since a mark can be worn away.",
        *_limits([side for each in results for side in (each.first, each.second) if each.favours]),
    ]
    section = Section("Which of two claims came first?", METHOD, limits=limits)
    for name, result in zip(distinct(e.name or "Dispute" for e in results), results, strict=True):
        about = f"{name}: " * (len(results) > 1)
        section.verdicts.append(_ruling(about, result))
        facts: dict[str, str | None] = {}
        for party, other, side in (
            ("first", "second", result.first),
            ("second", "first", result.second),
        ):
            original, claim = f"{about}The {other} party's original", f"The {party} party's claim"
            if side.verdict is not None:
                test = verdict_on(original, side.verdict)
                section.verdicts.append(Verdict(claim, "plain", test.headline, test.text))
            section.displays += _displays(original, about + claim, side)
            facts |= {f"{fact} ({party})": value for fact, value in _facts(side).items()}
            section.records.append(
                {"job": "claim dispute", "run": name, "party": party} | _record(side)
            )
        section.details.append(Details(name, result, facts))
    return section


def _suspect(result: Judgement) -> str:
    return (result.verdict.suspect if result.verdict else None) or "The suspect"


def _limits(results: Sequence[Judgement]) -> list[str]:
    limits = [*limits_of([each.verdict for each in results if each.verdict], TRUST)]
    if not all(each.verdict for each in results):
        limits.append("A claim that fails a check says nothing about the suspect, either way.")
    return limits


def _verdict(name: str, result: Judgement) -> Verdict:
    if result.verdict is None:
        text = f"It fails a check: {result.reason}. {name} was not tested."
        return Verdict("Not upheld", "plain", "The claim is unsound.", text)
    test = verdict_on(name, result.verdict)
    text = (
        "The claim passes every check: the owner fixed the test before the mark's coins could be "
        f"known. {test.text} The chance allows for {result.registrations:,} registrations by the "
        "owner."
    )
    return Verdict("Upheld" if result.upheld else "Not upheld", test.tone, test.headline, text)


def _ruling(about: str, result: Dispute) -> Verdict:
    text = (
        "An original that depends on the other party's coins was made after them, from that "
        f"party's model, its answers or data that it touched. Here, {result.reason}."
    )
    if result.favours is None:
        return Verdict("Inconclusive", "plain", f"{about}The test favours neither party.", text)
    return Verdict("Decided", "alert", f"{about}The test favours the {result.favours} party.", text)


def checks_table(name: str, caption: str, checks: Sequence[Check]) -> Table:
    rows = [
        ((each.name.capitalize(), each.detail), "Passed" if each.passed else "FAILED")
        for each in checks
    ]
    return Table(f"{name}: the checks", caption, ("Check", "Result"), rows)


def _displays(suspect: str, claim: str, result: Judgement) -> list[Display]:
    caption = "They are made in this order, and end at the first that fails."
    checks = checks_table(claim, caption, result.checks)
    return [checks, *(evidence_displays(suspect, result.verdict) if result.verdict else ())]


def _facts(result: Judgement) -> dict[str, str | None]:
    return {
        "Claim": result.claim_id,
        "Owner's public key": result.owner,
        "Timestamp": result.stamped,
        "Registrations allowed": f"{result.registrations:,}",
    } | (facts_of(result.verdict) if result.verdict else {})


def _record(result: Judgement) -> dict[str, Cell]:
    outcome = result.model_dump(include={"upheld", "reason", "claim_id"})
    return outcome | (record_of(result.verdict) if result.verdict else {})

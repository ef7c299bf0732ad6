"""`certmark verify`."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from certmark.cli.commands import command
from certmark.rendering.evidence import MEANINGS, SOURCES
from certmark.rendering.numbers import p_value_text, score_text
from certmark.settings.watermark import VerifySettings

if TYPE_CHECKING:
    from certmark.claim.judging import JudgeResult
    from certmark.watermark.tracing import Evidence
    from certmark.watermark.verify import VerifyResult


def about_exhibit(result: "VerifyResult | JudgeResult") -> str:
    return f"The signed exhibit is {result.exhibit}." if result.exhibit else ""


@command(
    VerifySettings,
    report=True,
    succeeded=lambda result: result.match,
    ending=about_exhibit,
    opens_model=True,
)
def verify(result: "VerifyResult") -> Iterator[str]:
    return describe_verdict(result)


def describe_evidence(evidence: "Sequence[Evidence]") -> Iterator[str]:
    for each in evidence:
        if each.kind != "answers":
            yield f"From {SOURCES[each.kind]} ({each.kind}): p ≤ {p_value_text(each.log10_p)}."


def describe_verdict(result: "VerifyResult") -> Iterator[str]:
    score = (
        f"The {result.score_name} is {score_text(result.score)}, from {result.queries:,} queries."
    )
    if result.log10_p is None:
        yield f"No verdict. {score}"
        return
    verdict = "Match" if result.match else "No evidence"
    yield f"{verdict}: p ≤ {p_value_text(result.log10_p)}, against α = {result.alpha:g}."
    yield from describe_evidence(result.evidence)
    yield score
    if not result.match:
        yield "That does not prove the suspect innocent: a mark can be worn away."
        return
    if result.mapping is not None and result.mapping_by == "procedure":
        yield "Its classes are not in the marked model's order; --json gives the mapping found."
    copy = f"the copy made for: {'; '.join(result.recipients)}"
    yield f"The suspect depends on the coins of {copy if result.recipients else 'this key'}."
    yield (
        "That does not show how, or who is at fault: a model trained on a copy's answers, or on "
        "data that a copy labelled or cleaned, can match too, and the owner had every copy."
    )
    matched = (each.kind for each in result.evidence if each.log10_p <= math.log10(result.alpha))
    yield from (MEANINGS[each] for each in matched if each in MEANINGS)

"""`certmark verify`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from certmark.cli.commands import command
from certmark.rendering.numbers import p_value_text, score_text
from certmark.settings.watermark import VerifySettings

if TYPE_CHECKING:
    from certmark.watermark.verify import VerifyResult


@command(VerifySettings, report=True, succeeded=lambda result: result.match, opens_model=True)
def verify(result: "VerifyResult") -> Iterator[str]:
    return describe_verdict(result)


def describe_verdict(result: "VerifyResult") -> Iterator[str]:
    score = (
        f"The {result.score_name} is {score_text(result.score)}, from {result.queries:,} queries."
    )
    if result.log10_p is None:
        yield f"No verdict. {score}"
        return
    verdict = "Match" if result.match else "No evidence"
    yield f"{verdict}: p ≤ {p_value_text(result.log10_p)}, against α = {result.alpha:g}."
    if any(each.kind == "weights" for each in result.evidence):
        for each in result.evidence:
            yield f"From its {each.kind}: p ≤ {p_value_text(each.log10_p)}."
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

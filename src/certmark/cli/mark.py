"""`certmark mark`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from certmark.cli.commands import command
from certmark.cli.verify import describe_evidence
from certmark.rendering.numbers import p_value_text, score_text
from certmark.settings.watermark import MarkCommand

if TYPE_CHECKING:
    from certmark.watermark.mark import MarkResult


@command(MarkCommand)
def mark(result: "MarkResult") -> Iterator[str]:
    before, after = result.accuracy_before, result.accuracy_after
    if result.log10_p is None:
        scores = f"{score_text(result.score)}, and was {score_text(result.score_before)} unmarked"
        yield f"Wrote {result.out}. Its {result.score_name} is {scores}."
    else:
        source = f"its answers alone, on {result.coins:,} coins"
        if [each.kind for each in result.evidence] == ["weights"]:
            source = f"its weights alone, which have {result.coins:,} coins of their own"
        yield f"Wrote {result.out}: p ≤ {p_value_text(result.log10_p)} from {source}."
    if len(result.evidence) > 1:
        yield from describe_evidence(result.evidence)
    if before is not None:
        yield f"Accuracy {before:.2%} before and {after:.2%} after, on {result.images:,} images."
    if result.agreement is not None:
        yield f"It keeps {result.agreement:.2%} of its answers, on {result.images:,} images."
    if result.tuned_on:
        yield f"Strength chosen on {result.tuned_on}; cost measured on {result.reported_on}."
    if result.recipient is not None:
        yield f"This copy is for {result.recipient}, the key's recipient number {result.slot}."
    verb = ("Updated" if result.recipient else "Reused") if result.reused_key else "Wrote"
    yield f"{verb} the key {result.key}. Keep it secret, and back it up."

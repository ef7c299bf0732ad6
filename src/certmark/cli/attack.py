"""`certmark attack`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from certmark.cli.commands import command
from certmark.rendering.numbers import p_value_text, score_text
from certmark.settings.evaluation import AttackSettings

if TYPE_CHECKING:
    from certmark.attacks.attack import AttackResult
    from certmark.attacks.results import Outcome

_FATES = {
    "survived": "survived",
    "lost": "LOST",
    "lost at a cost": "lost, at over 5 points",
    "not judged": "",
}


@command(AttackSettings, report=True)
def attack(result: "AttackResult") -> Iterator[str]:
    yield f"{'Attack':<21}{'Accuracy':<10}{'p':<10}{'Score':<8}{'Seconds':<9}Result"
    for row in result.attacks:
        yield _line(row, row.note or _FATES[row.fate(result.accuracy)])
    for row in result.innocent:
        yield _line(row, "innocent, and MATCHES" if row.match else "innocent")
    yield f"The score is the {result.score_name}. Accuracies are of {result.images:,} images."


def _line(row: "Outcome", verdict: str) -> str:
    share = "" if row.accuracy is None else f"{row.accuracy:.1%}"
    p_value = "" if row.log10_p is None else p_value_text(row.log10_p)
    figures = f"{share:<10}{p_value:<10}{score_text(row.score):<8}{row.seconds:<9.0f}"
    return f"{row.name:<20} {figures}{verdict}".rstrip()

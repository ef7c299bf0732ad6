"""The printing of `certmark demo`, `attack`, `audit-privacy`, `report` and `reproduce`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import certmark
from certmark.cli.commands import command
from certmark.cli.estimate import describe_estimate
from certmark.errors import InputError
from certmark.estimates import Estimate
from certmark.rendering.numbers import p_value_text, radius_text, score_text, share_with_interval
from certmark.settings import Option
from certmark.settings.evaluation import (
    AttackSettings,
    AuditPrivacySettings,
    DemoSettings,
    ReportSettings,
    ReproduceSettings,
)

if TYPE_CHECKING:
    from certmark.attacks.attack import AttackResult
    from certmark.attacks.membership import AuditPrivacyResult, Rate
    from certmark.attacks.results import Outcome
    from certmark.demonstration import DemoResult
    from certmark.recipes.result import ReproduceResult
    from certmark.rendering.report import ReportResult


@command(DemoSettings)
def demo(result: "DemoResult") -> Iterator[str]:
    before, after = result.marking.accuracy_before, result.marking.accuracy_after
    yield "\nIs that model mine?"
    yield f"  Marking took the accuracy from {before:.1%} to {after:.1%}."
    for name, verdict in ("Stolen and fine-tuned", result.stolen), ("Innocent", result.innocent):
        word = "MATCH" if verdict.match else "no evidence"
        yield f"  {name}: {word}, p ≤ {p_value_text(verdict.log10_p or 0)}"
    yield f"\nCan this answer be flipped? Certified accuracy, {result.hardened.images} test images:"
    yield f"  L2 radius  as it was  substitute, from {result.queries:,} queries"
    columns = result.unhardened.certified_accuracy, result.hardened.certified_accuracy
    for old, new in zip(*columns, strict=True):
        yield f"  {radius_text(new.radius):<9}  {old.accuracy:>9.1%}  {new.accuracy:>10.1%}"
    yield f"\nThe report is {result.report}. The models, key and data lie beside it."


_FATES = {
    "survived": "survived",
    "lost": "LOST",
    "lost at a cost": "lost, at over 5 points",
    "not judged": "",
}


@command(AttackSettings, report=True)
def attack(result: "AttackResult") -> Iterator[str]:
    yield f"{'Attack':<25}{'Accuracy':<10}{'p':<10}{'p, file':<10}{'Score':<8}{'Seconds':<9}Result"
    for row in result.attacks:
        yield _attack_line(row, row.note or _FATES[row.fate(result.accuracy)])
    for row in result.innocent:
        yield _attack_line(row, "innocent, and MATCHES" if row.match else "innocent")
    yield f"The score is the {result.score_name}. Accuracies are of {result.images:,} images."
    if any(row.other_task for row in result.attacks):
        yield "After a transfer, the accuracy is on the new classes."


def _attack_line(row: "Outcome", verdict: str) -> str:
    share = "" if row.accuracy is None else f"{row.accuracy:.1%}"
    p_value = "" if row.log10_p is None else p_value_text(row.log10_p)
    in_file = p_value_text(row.evidence["weights"]) if "weights" in row.evidence else ""
    figures = f"{share:<10}{p_value:<10}{in_file:<10}{score_text(row.score):<8}{row.seconds:<9.0f}"
    return f"{row.name:<24} {figures}{verdict}".rstrip()


def _rate(rate: "Rate") -> str:
    return share_with_interval(rate.value, rate.interval)


@command(AuditPrivacySettings, report=True)
def audit_privacy(result: "AuditPrivacyResult") -> Iterator[str]:
    heads = f"{'Success':<25}{'True positives':<23}False positives"
    yield f"{'Model':<22}{'Accuracy':<10}{'Attack':<13}{heads}"
    for model in result.models:
        for attack in model.attacks:
            rates = f"{_rate(attack.success):<25}{_rate(attack.true_positives):<23}"
            rates += _rate(attack.false_positives)
            yield f"{model.name:<22}{model.accuracy:<10.1%}{attack.signal:<13}{rates}"
    yield f"Judged on {result.images // 2:,} members and as many others, with 95% intervals."
    if result.queries is not None:
        yield f"Sent {result.queries:,} queries."
    yield "Chance is 50% success, and as many true positives as false, which were aimed at 1%."


@command(ReportSettings, call=lambda results, **given: certmark.report(*results, **given))
def report(result: "ReportResult") -> Iterator[str]:
    yield from result.verdicts
    yield f"The report is {result.out}."
    if result.csv:
        yield f"Its figures are in {result.csv}."


_Listing = dict[str, list[dict[str, str]]]


class _ReproduceCommand(ReproduceSettings):
    __doc__ = ReproduceSettings.__doc__
    name: Annotated[str, Option("NAME", "A recipe from --list.", argument=True)] = ""
    listing: Annotated[bool, Option("", "List the recipes.", flag="--list")] = False


def _list_or_reproduce(
    name: str = "", listing: bool = False, **given: Any
) -> "ReproduceResult | _Listing":
    if listing:
        from certmark.recipes.catalogue import RECIPES

        return {"recipes": [{"name": each.name, "title": each.title} for each in RECIPES.values()]}
    if not name:
        raise InputError("name a recipe; `certmark reproduce --list` shows them")
    return certmark.reproduce(name, **given)


@command(_ReproduceCommand, call=_list_or_reproduce)
def reproduce(result: "ReproduceResult | _Listing") -> Iterator[str]:
    from certmark.recipes.presentation import as_markdown

    if isinstance(result, dict):
        yield from (f"{each['name']:<20}{each['title']}" for each in result["recipes"])
    elif result.files:
        yield as_markdown(result)
        yield f"Wrote {', '.join(map(str, result.files))}."
    else:
        yield from describe_estimate(Estimate(result.estimated_seconds, 0, result.megabytes))

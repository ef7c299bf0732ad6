"""`certmark demo`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from certmark.cli.commands import command
from certmark.rendering.numbers import p_value_text, radius_text
from certmark.settings.evaluation import DemoSettings

if TYPE_CHECKING:
    from certmark.demonstration import DemoResult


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

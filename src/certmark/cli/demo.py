"""`certmark demo`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import certmark
from certmark.cli import options
from certmark.cli.output import run
from certmark.rendering.numbers import p_value_text, radius_text

if TYPE_CHECKING:
    from certmark.demonstration import DemoResult


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where the files go.")] = Path("certmark-demo"),
    seed: options.Seed = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Run both jobs on real MNIST digits, offline."""
    run(lambda: certmark.demo(out, seed=seed, device=device), _describe, as_json)


def _describe(result: "DemoResult") -> Iterator[str]:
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

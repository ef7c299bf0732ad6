"""`certmark distil`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from certmark.cli.commands import command
from certmark.rendering.numbers import share_with_interval
from certmark.settings.training import DistilSettings

if TYPE_CHECKING:
    from certmark.distillation.distil import DistilResult
    from certmark.smoothing.harden import HardenResult


@command(DistilSettings)
def distil(result: "DistilResult") -> Iterator[str]:
    return describe_training(result)


def describe_training(
    result: "DistilResult | HardenResult", kind: str = "held-out"
) -> Iterator[str]:
    yield f"Wrote {result.out}."
    if result.ledger is not None:
        yield f"Sent {result.queries:,} queries; reused {result.reused:,} from {result.ledger}."
    if result.agreement is not None and result.agreement_interval is not None:
        share = share_with_interval(result.agreement, result.agreement_interval)
        images = f"{result.agreement_images:,} {kind} {result.agreement_on} images"
        yield f"It agrees with the black box on {share} of {images}."
    if result.accuracy is not None:
        yield f"Accuracy {result.accuracy:.2%} on {kind} images."

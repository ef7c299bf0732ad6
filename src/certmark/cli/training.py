"""The printing of `certmark train`, `distil` and `harden`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from certmark.cli.commands import command
from certmark.rendering.numbers import share_with_interval
from certmark.settings.training import DistilSettings, HardenSettings, TrainSettings

if TYPE_CHECKING:
    from certmark.distillation.distil import DistilResult
    from certmark.smoothing.harden import HardenResult
    from certmark.training.train import TrainResult


@command(TrainSettings)
def train(result: "TrainResult") -> Iterator[str]:
    yield f"Wrote {result.out}."
    yield f"Accuracy {result.accuracy:.2%} on {result.images:,} images: {result.measured_on}."


@command(DistilSettings)
def distil(result: "DistilResult") -> Iterator[str]:
    return _substitute(result)


def _substitute(result: "DistilResult | HardenResult", kind: str = "held-out") -> Iterator[str]:
    yield f"Wrote {result.out}."
    if result.ledger is not None:
        yield f"Sent {result.queries:,} queries; reused {result.reused:,} from {result.ledger}."
    if result.agreement is not None and result.agreement_interval is not None:
        share = share_with_interval(result.agreement, result.agreement_interval)
        images = f"{result.agreement_images:,} {kind} {result.agreement_on} images"
        yield f"It agrees with the black box on {share} of {images}."
    if result.accuracy is not None:
        yield f"Accuracy {result.accuracy:.2%} on {kind} images."


@command(HardenSettings)
def harden(result: "HardenResult") -> Iterator[str]:
    yield from _substitute(result, "noisy held-out")
    behind = ", with the black box as --base" * (result.via == "denoiser")
    yield f"It is trained for {result.noise}, which `certmark certify` will use{behind}."

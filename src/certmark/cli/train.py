"""`certmark train`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from certmark.cli.commands import command
from certmark.settings.training import TrainSettings

if TYPE_CHECKING:
    from certmark.training.train import TrainResult


@command(TrainSettings)
def train(result: "TrainResult") -> Iterator[str]:
    yield f"Wrote {result.out}."
    yield f"Accuracy {result.accuracy:.2%} on {result.images:,} images: {result.measured_on}."

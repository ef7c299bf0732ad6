"""`certmark harden`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from certmark.cli.commands import command
from certmark.cli.distil import describe_training
from certmark.settings.training import HardenSettings

if TYPE_CHECKING:
    from certmark.smoothing.harden import HardenResult


@command(HardenSettings)
def harden(result: "HardenResult") -> Iterator[str]:
    yield from describe_training(result, "noisy held-out")
    behind = ", with the black box as --base" * (result.via == "denoiser")
    yield f"It is trained for {result.noise}, which `certmark certify` will use{behind}."

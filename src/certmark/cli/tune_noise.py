"""`certmark tune-noise`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from certmark.cli.commands import command
from certmark.settings.smoothing import TuneNoiseSettings

if TYPE_CHECKING:
    from certmark.smoothing.noise_search import TuneNoiseResult


@command(TuneNoiseSettings, ending=lambda result: f"Next: {result.command}")
def tune_noise(result: "TuneNoiseResult") -> Iterator[str]:
    yield f"{'Shape':<8}{f'L{result.norm} robust score':<20}mean radius at each σ"
    for row in result.shapes:
        means = "  ".join(f"{each:.3g}" for each in row.mean_radii.values())
        yield f"{row.shape:<8}{row.robust_score:<20.4g}{means}"
    yield f"The best is {result.noise}, on {result.images:,} images: {result.measured_on}."

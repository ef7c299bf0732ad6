"""`certmark radius`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from certmark.cli.commands import command
from certmark.rendering.numbers import radius_text
from certmark.settings.smoothing import RadiusSettings

if TYPE_CHECKING:
    from certmark.smoothing.radius import RadiusResult


@command(RadiusSettings)
def radius(result: "RadiusResult") -> Iterator[str]:
    yield f"Certified L{result.norm} radius {radius_text(result.certified)}. Bound: {result.bound}."
    if result.searched is not None and result.direction is not None:
        moves = ", ".join(f"{count:,} by {share:.2g}" for count, share in result.direction)
        yield f"Searched, and not a certificate: about {result.searched:.3g}."
        yield f"The worst direction found moves these numbers of pixels: {moves}."

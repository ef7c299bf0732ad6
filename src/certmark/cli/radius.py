"""`certmark radius`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import certmark
from certmark.cli import options
from certmark.cli.output import run
from certmark.rendering.numbers import radius_text

if TYPE_CHECKING:
    from certmark.smoothing.radius import RadiusResult


def radius(
    noise: options.Noise,
    dim: Annotated[int, Option(metavar="D", help="Pixel values in an image: 3072 for 3×32×32.")],
    p: Annotated[float, Option("--p", metavar="PA", help="The top class's probability.")],
    norm: options.Norm = 2,
    search: Annotated[
        bool, Option("--search", help="Also estimate the true radius, which proves nothing.")
    ] = False,
    plot: Annotated[
        Path | None,
        Option(metavar="FILE", help="Draw radius against probability: .png, .svg or .pdf."),
    ] = None,
    compare: Annotated[
        list[str] | None, Option(metavar="NOISE", help="Another noise to draw. May be repeated.")
    ] = None,
    seed: options.Seed = None,
    as_json: options.Json = False,
) -> None:
    """Give the radius that a probability proves."""

    def job() -> "RadiusResult":
        if compare and plot is None:
            raise certmark.InputError("--compare adds a curve to a plot; give --plot FILE")
        result = certmark.radius(noise, norm=norm, dim=dim, p=p, search=search, seed=seed)
        if plot is not None:
            norms = sorted({1, 2, float("inf"), norm})
            certmark.plot_radii(plot, [noise, *(compare or ())], norms=norms, dim=dim)
        return result

    run(job, _describe, as_json)


def _describe(result: "RadiusResult") -> Iterator[str]:
    yield f"Certified L{result.norm} radius {radius_text(result.certified)}. Bound: {result.bound}."
    if result.searched is not None and result.direction is not None:
        moves = ", ".join(f"{count:,} by {share:.2g}" for count, share in result.direction)
        yield f"Searched, and not a certificate: about {result.searched:.3g}."
        yield f"The worst direction found moves these numbers of pixels: {moves}."

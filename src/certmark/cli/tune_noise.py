"""`certmark tune-noise`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import certmark
from certmark.cli import options
from certmark.cli.output import run

if TYPE_CHECKING:
    from certmark.smoothing.noise_search import TuneNoiseResult


@options.takes_model
def tune_noise(
    model: options.OpenModel,
    data: options.Data,
    out: Annotated[
        Path, Option(metavar="FILE", help="Finished trials. A run in any norm resumes from it.")
    ] = Path("noise-tuning.json"),
    norm: options.Norm = 2,
    shapes: Annotated[
        str, Option(metavar="B,B", help="1 is Laplace, 2 Gaussian and inf uniform.")
    ] = "0.75,1,1.5,2,2.25,3,4,inf",
    sigmas: Annotated[str, Option(metavar="S,S", help="Standard deviations.")] = "0.25,0.5,0.75,1",
    via: Annotated[str, Option(metavar="ROUTE", help="substitute or weights.")] = "substitute",
    queries: options.Queries = None,
    images: options.Unlabelled = None,
    arch: options.Student = None,
    epochs: options.Epochs = None,
    mirror: options.Mirror = False,
    draws: options.Draws = 1000,
    alpha: options.Alpha = 0.001,
    limit: Annotated[int, Option(metavar="N", help="Validation images to certify.")] = 500,
    seed: options.Seed = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Find the noise that certifies most in a norm."""
    run(
        lambda: certmark.tune_noise(
            model(),
            data,
            norm=norm,
            out=out,
            shapes=options.numbers("--shapes", shapes) or (),
            sigmas=options.numbers("--sigmas", sigmas) or (),
            via=via,
            queries=queries,
            images=images,
            arch=arch,
            epochs=epochs,
            mirror=mirror,
            draws=draws,
            alpha=alpha,
            limit=limit,
            seed=seed,
            device=device,
        ),
        _describe,
        as_json,
        ending=lambda result: f"Next: {result.command}",
    )


def _describe(result: "TuneNoiseResult") -> Iterator[str]:
    yield f"{'Shape':<8}{f'L{result.norm} robust score':<20}mean radius at each σ"
    for row in result.shapes:
        means = "  ".join(f"{each:.3g}" for each in row.mean_radii.values())
        yield f"{row.shape:<8}{row.robust_score:<20.4g}{means}"
    yield f"The best is {result.noise}, on {result.images:,} images: {result.measured_on}."

"""`certmark serve`."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated

from typer import Option

import certmark
from certmark.cli import options
from certmark.cli.output import run

if TYPE_CHECKING:
    from certmark.serving.serve import ServeResult


@options.takes_model
def serve(
    model: options.OpenModel,
    host: Annotated[
        str,
        Option(metavar="ADDRESS", help="Any but loopback needs a token in $CERTMARK_SERVE_TOKEN."),
    ] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", help="0 takes any free one.")] = 8000,
    name: Annotated[str, Option("--name", metavar="NAME", help="As in /v2/models/NAME.")] = "model",
    noise: options.MaybeNoise = None,
    norm: options.Norm = 2,
    draws: options.Draws = 1000,
    alpha: options.Alpha = 0.001,
    queries: options.Cap = None,
    zeta: options.Zeta = 1,
    iota: options.Iota = 0,
    max_body: Annotated[float, Option(metavar="MIB", help="The largest request.")] = 32,
    max_batch: Annotated[int, Option(metavar="N", help="The most images in a request.")] = 16,
    max_queue: Annotated[int, Option(metavar="N", help="The most requests that wait.")] = 32,
    precision: options.Precision = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Answer over HTTP, with a certified radius for each image."""
    stdout = sys.stdout

    def announce(result: "ServeResult") -> None:
        with redirect_stdout(stdout):
            run(lambda: result, _describe, as_json)
        stdout.flush()

    with redirect_stdout(sys.stderr):
        certmark.serve(
            model(),
            host=host,
            port=port,
            name=name,
            noise=noise,
            norm=norm,
            draws=draws,
            alpha=alpha,
            queries=queries,
            zeta=zeta,
            iota=iota,
            max_body=max_body,
            max_batch=max_batch,
            max_queue=max_queue,
            precision=precision,
            device=device,
            ready=announce,
        )


def _describe(result: "ServeResult") -> Iterator[str]:
    token = " -H 'Authorization: Bearer TOKEN'" * result.needs_token
    yield f"Serving {result.model_url}, with docs at {result.url}/docs. Ctrl-C stops it."
    yield (
        f"L{result.norm} radii under {result.classifier.noise}, "
        f"from up to {result.draws:,} draws, at α = {result.alpha:g}."
    )
    yield f"Try: curl{token} -F file=@photo.jpg {result.url}/classify"

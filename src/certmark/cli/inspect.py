"""`certmark inspect`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Option

import certmark
from certmark.cli import options
from certmark.cli.output import run
from certmark.rendering.numbers import share_with_interval

if TYPE_CHECKING:
    from certmark.models.inspection import InspectResult


@options.takes_model
def inspect(
    model: options.OpenModel,
    data: options.MaybeData = None,
    split: options.Split = None,
    limit: options.Limit = None,
    against: Annotated[
        str | None, Option(metavar="MODEL", help="Also measure agreement with this model.")
    ] = None,
    queries: options.Cap = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Show a model's input, classes and accuracy."""
    run(
        lambda: certmark.inspect(
            model(), data, split=split, limit=limit, against=against, queries=queries, device=device
        ),
        _describe,
        as_json,
    )


def _describe(result: "InspectResult") -> Iterator[str]:
    yield f"Input     {'×'.join(map(str, result.input_shape))}, sent as {result.layout}"
    yield f"Outputs   {result.outputs}, {result.classes or 'an unknown number of'} classes"
    yield f"Runtime   {result.runtime}"
    yield f"Address   {result.address}" if result.address else f"SHA-256   {result.sha256}"
    if result.noise:
        yield f"Noise     {result.noise}"
    if result.accuracy is not None:
        yield f"Accuracy  {result.accuracy:.2%} of {result.images:,} images"
    if result.queries is not None:
        yield f"Queries   {result.queries:,}"
    if result.agreement is not None and result.agreement_interval is not None:
        yield f"Agreement {share_with_interval(result.agreement, result.agreement_interval)}"

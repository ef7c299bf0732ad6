"""`certmark export`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import certmark
from certmark.cli import options
from certmark.cli.output import run

if TYPE_CHECKING:
    from certmark.models.exporting import ExportResult


@options.takes_model
def export(
    model: options.OpenModel,
    out: Annotated[Path, Option(metavar="FILE", help="The .onnx file to write.")],
    int8: Annotated[
        bool, Option("--int8", help="Quantise, calibrating on --data under noise.")
    ] = False,
    data: options.MaybeData = None,
    split: options.Split = None,
    noise: options.MaybeNoise = None,
    as_json: options.Json = False,
) -> None:
    """Write a model as ONNX, in float or int8."""
    run(
        lambda: certmark.export(model(), out, int8=int8, data=data, split=split, noise=noise),
        _describe,
        as_json,
    )


def _describe(result: "ExportResult") -> Iterator[str]:
    yield f"Wrote {result.out}: {result.precision}, SHA-256 {result.sha256}."
    if result.agreement is not None:
        yield f"It agrees with the float model on {result.agreement:.1%} of a sample."

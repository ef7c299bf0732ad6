"""The printing of `certmark inspect` and `export`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from certmark.cli.commands import command
from certmark.rendering.numbers import share_with_interval
from certmark.settings.models import ExportSettings, InspectSettings

if TYPE_CHECKING:
    from certmark.models.exporting import ExportResult
    from certmark.models.inspection import InspectResult


@command(InspectSettings)
def inspect(result: "InspectResult") -> Iterator[str]:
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


@command(ExportSettings)
def export(result: "ExportResult") -> Iterator[str]:
    yield f"Wrote {result.out}: {result.precision}, SHA-256 {result.sha256}."
    if result.agreement is not None:
        yield f"It agrees with the float model on {result.agreement:.1%} of a sample."

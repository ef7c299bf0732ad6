"""`certmark export`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from certmark.cli.commands import command
from certmark.settings.models import ExportSettings

if TYPE_CHECKING:
    from certmark.models.exporting import ExportResult


@command(ExportSettings)
def export(result: "ExportResult") -> Iterator[str]:
    yield f"Wrote {result.out}: {result.precision}, SHA-256 {result.sha256}."
    if result.agreement is not None:
        yield f"It agrees with the float model on {result.agreement:.1%} of a sample."

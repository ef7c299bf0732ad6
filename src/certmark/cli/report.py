"""`certmark report`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import certmark
from certmark.cli.commands import command
from certmark.settings.evaluation import ReportSettings

if TYPE_CHECKING:
    from certmark.rendering.report import ReportResult


@command(ReportSettings, call=lambda results, **given: certmark.report(*results, **given))
def report(result: "ReportResult") -> Iterator[str]:
    yield from result.verdicts
    yield f"The report is {result.out}."
    if result.csv:
        yield f"Its figures are in {result.csv}."

"""`certmark report`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import certmark
from certmark.cli import options
from certmark.cli.output import run

if TYPE_CHECKING:
    from certmark.rendering.report import ReportResult


def report(
    results: Annotated[
        list[Path],
        Argument(
            metavar="RESULT...",
            help="The saved --json output of a command that takes --report; "
            "a certificate file; or attack's --out file.",
        ),
    ],
    out: Annotated[Path, Option(metavar="FILE.html", help="The page.")] = Path("report.html"),
    data: Annotated[
        Path | None,
        Option("--data", metavar="DATA", help="The certified images, to show a few of them."),
    ] = None,
    csv: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Also write the figures as a table.")
    ] = None,
    title: Annotated[
        str, Option(metavar="TEXT", help="The page's heading.")
    ] = "Model evidence report",
    as_json: options.Json = False,
) -> None:
    """Turn saved results into one page that others can read."""
    run(
        lambda: certmark.report(results, out=out, data=data, csv=csv, title=title),
        _describe,
        as_json,
    )


def _describe(result: "ReportResult") -> Iterator[str]:
    yield from result.verdicts
    yield f"The report is {result.out}."
    if result.csv:
        yield f"Its figures are in {result.csv}."

"""Running a job, and printing its result for a person or for a program."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from typer import Context, Option

import certmark
from certmark.errors import RunError, one_line
from certmark.rendering import saving

if TYPE_CHECKING:
    from certmark.rendering.provenance import Given, Provenance

Result = TypeVar("Result")

Report = Annotated[
    Path | None,
    Option("--report", metavar="FILE.html", help="Also write a page that others can read."),
]


@dataclass(frozen=True)
class Reporting:
    """For a command whose result has a report. Its JSON is then a saved result."""

    context: Context
    page: Path | None
    data: Path | None = None
    """Where the page's sample images come from."""

    def check(self) -> None:
        from certmark.files import check_output

        if self.page is not None:
            others = [Path(value) for _, value in self._given() if value]
            check_output(self.page, suffixes=saving.PAGE_SUFFIXES, inputs=others)

    def provenance(self) -> "Provenance":
        from certmark.rendering.provenance import Provenance

        return Provenance.now(self.context.command_path.partition(" ")[2], [*self._given()])

    def write(self, result: object, provenance: "Provenance") -> None:
        if self.page is None:
            return
        try:
            from certmark.rendering.report import report

            report(saving.as_saved(result, provenance), out=self.page, data=self.data)
        except Exception as error:
            raise RunError(
                f"the result stands, but {self.page} could not be written: {one_line(error)}"
            ) from error
        print(f"The report is {self.page}.", file=sys.stderr)

    def _given(self) -> Iterator["Given"]:
        for parameter in self.context.command.params:
            name = parameter.name or ""
            source = self.context.get_parameter_source(name)
            if source is None or source.name != "COMMANDLINE" or name in ("report", "as_json"):
                continue
            option = parameter.opts[0] if parameter.param_type_name == "option" else ""
            value = self.context.params[name]
            if isinstance(value, bool):
                yield option if value else parameter.secondary_opts[0], None
                continue
            for at, each in enumerate(value if isinstance(value, list | tuple) else [value]):
                yield option if parameter.multiple or at == 0 else "", str(each)


def run(
    job: Callable[[], Result],
    describe: Callable[[Result], Iterable[str]],
    as_json: bool,
    *,
    shared: bool = False,
    ending: Callable[[Result], str] | None = None,
    reporting: Reporting | None = None,
) -> Result:
    """`shared` jobs are split over the ranks that `torchrun` started, and the leader prints."""
    if reporting:
        reporting.check()
    # Whatever the user's model prints must not end up in the JSON.
    with redirect_stdout(sys.stderr), certmark.distributed() if shared else nullcontext() as team:
        result = job()
    if team is not None and not team.leads:
        return result
    provenance = reporting.provenance() if reporting and (as_json or reporting.page) else None
    if as_json:
        print(saving.as_json(saving.as_saved(result, provenance) if provenance else result))
    else:
        notes = [f"Note: {note}." for note in getattr(result, "notes", ())]
        print(*describe(result), *notes, *([ending(result)] if ending else []), sep="\n")
    if reporting and provenance:
        sys.stdout.flush()  # the result is out before the page can fail
        reporting.write(result, provenance)
    return result

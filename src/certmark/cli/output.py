"""Running a job, and printing its result for a person or for a program."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext, redirect_stdout
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from typer import Context, Option

import certmark
from certmark.errors import InputError, RunError, one_line
from certmark.files import PathLike, has_progress, output
from certmark.rendering import saving
from certmark.settings.evaluation import PAGE, ReportSettings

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
    page: PathLike | None
    data: PathLike | None = None
    """Where the sample images of certificates come from."""

    @property
    def stamp(self) -> bytes:
        """By which a job that resumes from its --out knows the page that it wrote last time."""
        out = self.context.params.get("out")
        return (
            b"<!-- %b -->" % sha256(bytes(Path(out).resolve())).hexdigest().encode() if out else b""
        )

    def take_page(self, held: ExitStack) -> None:
        if self.page is None:
            return
        page, stamp, overwrite = (
            Path(self.page),
            self.stamp,
            self.context.params.get("overwrite", False),
        )
        others = filter(
            None, (self.context.params.get("out"), *(value for _, value in self._given()))
        )
        held.enter_context(
            output(
                page,
                overwrite=overwrite,
                resumes=bool(stamp),
                suffixes=PAGE.suffixes,
                inputs=others,
            )
        )
        if has_progress(page) and not page.read_bytes().endswith(stamp):
            raise InputError(f"{page} exists and is not this run's report; choose another name")

    def provenance(self) -> "Provenance":
        from certmark.rendering.provenance import Provenance

        return Provenance.now(self.context.command_path.partition(" ")[2], [*self._given()])

    def write(self, result: object, provenance: "Provenance") -> None:
        if self.page is None:
            return
        try:
            from certmark.rendering.report import write_report

            data = self.data if hasattr(result, "certificates") else None
            saved = saving.as_saved(result, provenance)
            write_report(ReportSettings([saved], out=self.page, data=data), self.stamp)
        except Exception as error:
            raise RunError(
                f"the result stands, but {self.page} could not be written: {one_line(error)}"
            ) from error
        print(f"The report is {self.page}.", file=sys.stderr)

    def _given(self) -> Iterator["Given"]:
        for parameter in self.context.command.params:
            name = parameter.name or ""
            source = self.context.get_parameter_source(name)
            unshown = name in ("report", "json", "as_json", "overwrite")
            if source is None or source.name != "COMMANDLINE" or unshown:
                continue
            option = parameter.opts[0] if parameter.param_type_name == "option" else ""
            value = self.context.params[name]
            if isinstance(value, bool):
                yield option, None
                continue
            for at, each in enumerate(value if isinstance(value, list | tuple) else [value]):
                yield option if parameter.multiple or at == 0 else "", str(each)


def printer(
    describe: Callable[[Result], Iterable[str]],
    as_json: bool,
    ending: Callable[[Result], str] | None = None,
) -> Callable[..., None]:
    """Prints to today's standard output, even from inside a job, where that is redirected."""
    stdout = sys.stdout

    def show(result: Result, provenance: "Provenance | None" = None) -> None:
        if as_json:
            lines = [saving.as_json(saving.as_saved(result, provenance) if provenance else result)]
        else:
            notes = [f"Note: {note}." for note in getattr(result, "notes", ())]
            lines = [*describe(result), *notes, *([ending(result)] if ending else [])]
        print(*lines, sep="\n", file=stdout, flush=True)

    return show


def run(
    job: Callable[[], Result],
    describe: Callable[[Result], Iterable[str]] | None,
    as_json: bool,
    *,
    shared: bool = False,
    ending: Callable[[Result], str] | None = None,
    reporting: Reporting | None = None,
) -> Result:
    """`shared` jobs are split over the ranks that `torchrun` started, and the leader prints."""
    with ExitStack() as held:
        # Whatever the user's model prints must not end up in the JSON.
        with (
            redirect_stdout(sys.stderr),
            certmark.distributed() if shared else nullcontext() as team,
        ):
            if reporting and team:
                team.from_leader(lambda: reporting.take_page(held))
            elif reporting:
                reporting.take_page(held)
            result = job()
        if describe and (team is None or team.leads):
            provenance = (
                reporting.provenance() if reporting and (as_json or reporting.page) else None
            )
            printer(describe, as_json, ending)(result, provenance)  # before the page can fail
            if reporting and provenance:
                reporting.write(result, provenance)
    return result

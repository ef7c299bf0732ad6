"""`--report`, and the record of how a command was given."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from typer import Context

from certmark.errors import InputError, RunError, one_line
from certmark.files import has_progress, output
from certmark.rendering import saving
from certmark.settings.evaluation import PAGE, ReportSettings

if TYPE_CHECKING:
    from certmark.rendering.provenance import Given, Provenance


@dataclass(frozen=True)
class Reporting:
    """For a command whose result has a report. Its JSON is then a saved result."""

    context: Context

    @property
    def page(self) -> str | None:
        return self.context.params.get("report")

    @property
    def stamp(self) -> bytes:
        """By which a job that resumes from its --out knows the page that it wrote last time."""
        if (out := self.context.params.get("out")) is None:
            return b""
        return f"<!-- {sha256(bytes(Path(out).resolve())).hexdigest()} -->".encode()

    def take_page(self, held: ExitStack) -> None:
        if self.page is None:
            return
        values, stamp = self.context.params, self.stamp
        inputs = [values.get("out"), *(value for _, value in self._given())]
        how = {"overwrite": values["overwrite"], "resumes": bool(stamp), "suffixes": PAGE.suffixes}
        page = held.enter_context(output(self.page, inputs=inputs, **how))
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

            data = self.context.params.get("data") if hasattr(result, "certificates") else None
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
            unshown = name in ("report", "json", "overwrite")
            if source is None or source.name != "COMMANDLINE" or unshown:
                continue
            option = parameter.opts[0] if parameter.param_type_name == "option" else ""
            value = self.context.params[name]
            if isinstance(value, bool):
                yield option, None
                continue
            for at, each in enumerate(value if isinstance(value, list | tuple) else [value]):
                yield option if parameter.multiple or at == 0 else "", str(each)

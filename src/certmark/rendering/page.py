"""The parts of a report, and the one template that lays them out. All their text is escaped."""

import base64
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from jinja2 import Environment, PackageLoader, StrictUndefined

from certmark.rendering.numbers import time_text
from certmark.rendering.provenance import Provenance, printable
from certmark.rendering.results import Saved

# In a name, one of these would turn the rest of its sentence around.
_REORDERING = re.compile("[\u202a-\u202e\u2066-\u2069]")

Tone = Literal["alert", "good", "plain"]
Facts = Mapping[str, str | None]
"""Those that are None are left out."""
Cell = str | float | None


@dataclass(frozen=True)
class Verdict:
    label: str
    tone: Tone
    headline: str
    text: str


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    wide: bytes
    narrow: bytes
    """The same SVG picture, drawn for a phone."""


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    heads: Sequence[str]
    rows: Sequence[Sequence[str | tuple[str, str]]]
    """A pair is a line, and a smaller one below it."""
    figures: range = range(0)
    """The columns that hold numbers."""


@dataclass(frozen=True)
class Sample:
    original: bytes
    changed: bytes
    """Both are PNG pictures."""
    title: str
    lines: Sequence[str]


@dataclass(frozen=True)
class Gallery:
    title: str
    caption: str
    samples: Sequence[Sample]


Display = Chart | Table | Gallery


@dataclass(frozen=True)
class Details:
    """What repeats one run."""

    title: str
    result: Saved
    facts: Facts
    outline: str | None = None
    """The command as far as the result tells it, for when none was recorded."""


@dataclass
class Section:
    """All the results of one kind."""

    question: str
    method: str = ""
    """How the question was answered, for a reader who knows none of the terms."""
    verdicts: list[Verdict] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)
    """What the verdicts do not prove."""
    displays: list[Display] = field(default_factory=list)
    details: list[Details] = field(default_factory=list)
    records: list[Mapping[str, Cell]] = field(default_factory=list)
    """The rows of the CSV export."""

    @property
    def notes(self) -> list[str]:
        """Each once, with the runs that it is about unless that is all of them."""
        about: dict[str, list[str]] = {}
        for each in self.details:
            for note in each.result.notes:
                about.setdefault(note[:1].upper() + note[1:], []).append(each.title)
        return [
            f"{note}." if len(titles) >= len(self.details) else f"{note} ({', '.join(titles)})."
            for note, titles in about.items()
        ]


def render(
    title: str,
    sections: Sequence[Section],
    cover: Facts | None = None,
    *,
    needs_suspect: bool = False,
) -> bytes:
    """The page inside an exhibit has a `cover`, and says how to check it."""
    environment = Environment(
        loader=PackageLoader("certmark.rendering"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["kind"] = lambda exhibit: type(exhibit).__name__
    environment.filters["css"] = lambda text: "".join(f"\\{ord(each):06x}" for each in text)
    environment.filters["when"] = time_text
    template = environment.get_template("report.html")
    page = template.render(
        title=printable(title),
        sections=sections,
        cover=cover,
        needs_suspect=needs_suspect,
        made=Provenance.now(),
    )
    return _REORDERING.sub("�", page).encode(errors="backslashreplace")

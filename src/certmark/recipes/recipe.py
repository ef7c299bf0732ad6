"""What a recipe declares: rows to measure, the paper's numbers for them, and claims to judge."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from certmark.recipes.lab import Figures, Job
from certmark.recipes.scales import Scale

Labels = Mapping[str, Any]


@dataclass(frozen=True)
class Row:
    labels: Labels
    jobs: Sequence[Job]
    """None, if this scale leaves the row out."""
    paper: Mapping[str, str] = field(default_factory=dict)
    """As the paper prints them."""
    read: Callable[[Sequence[Figures]], Figures] = lambda figures: figures[0]


@dataclass(frozen=True)
class Measured:
    labels: Labels
    ours: Figures
    paper: Mapping[str, str]
    note: str | None
    """Why there are no figures of ours, or what is unusual about them."""


@dataclass(frozen=True)
class Table:
    rows: Sequence[Measured]

    def where(self, **labels: Any) -> list[Measured]:
        """Those with figures of ours."""
        return [row for row in self.rows if row.ours and labels.items() <= row.labels.items()]

    def column(self, name: str, **labels: Any) -> list[Any]:
        return [row.ours[name] for row in self.where(**labels) if row.ours.get(name) is not None]

    def one(self, name: str, **labels: Any) -> Any:
        values = self.column(name, **labels)
        if not values:
            raise Unmeasured
        return values[0]


class Unmeasured(Exception):
    """A claim rests on a figure that this run does not have."""


Judgement = tuple[str, bool | None]
"""Our figure, and whether the claim holds. None: the run cannot tell."""


@dataclass(frozen=True)
class Claim:
    text: str
    paper: str
    rule: str
    judge: Callable[[Table], Judgement]
    needs_paper_scale: bool = False
    """It is about the paper's own networks, data or budgets, for which nothing can stand in."""


@dataclass(frozen=True)
class Plot:
    x: str
    y: tuple[str, ...]
    """A row of panels for each."""
    lines: str
    panels: str | None = None


@dataclass(frozen=True)
class Recipe:
    name: str
    title: str
    measures: str
    rows: Callable[[Scale], Iterable[Row]]
    columns: tuple[str, ...]
    claims: tuple[Claim, ...]
    plot: Plot | None = None

    def jobs(self, scale: Scale) -> list[Job]:
        return [job for row in self.rows(scale) for job in row.jobs]


def exceeds(first: float, second: float, margin: float) -> bool | None:
    """None, if the two are within `margin`."""
    return None if abs(first - second) <= margin else first > second


def every(outcomes: Iterable[bool | None]) -> bool | None:
    found = set(outcomes)
    return False if False in found else True if found == {True} else None


def span(values: Sequence[float], form: str) -> str:
    if not values:
        raise Unmeasured
    return " to ".join(dict.fromkeys(f"{each:{form}}" for each in (min(values), max(values))))

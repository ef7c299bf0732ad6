"""What `reproduce` returns, and writes as JSON."""

from dataclasses import dataclass
from pathlib import Path

from certmark.recipes.recipe import Measured

HOLDS, DOES_NOT_HOLD, NOT_TESTED = "holds", "does not hold", "not tested at this scale"


@dataclass(frozen=True)
class Verdict:
    claim: str
    paper: str
    ours: str
    verdict: str
    rule: str


@dataclass(frozen=True)
class ReproduceResult:
    name: str
    title: str
    scale: str
    trial: bool
    """Whether this was only a trial, whose figures mean nothing."""
    measures: str
    shrunk: tuple[str, ...]
    """Each setting of this recipe that is not the paper scale's."""
    estimated_seconds: float
    """The time that was expected for the jobs that were still to do."""
    columns: tuple[str, ...]
    rows: tuple[Measured, ...] = ()
    claims: tuple[Verdict, ...] = ()
    files: tuple[Path, ...] = ()
    seconds: float | None = None
    """With `estimate`, the expected time. `queries` and `megabytes` go with it."""
    queries: int | None = None
    megabytes: int | None = None

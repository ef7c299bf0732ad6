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
    """If so, the figures mean nothing."""
    measures: str
    shrunk: tuple[str, ...]
    """Each setting of this recipe that is not the paper scale's."""
    estimated_seconds: float
    """For the jobs that were still to do."""
    columns: tuple[str, ...]
    rows: tuple[Measured, ...] = ()
    claims: tuple[Verdict, ...] = ()
    files: tuple[Path, ...] = ()
    seconds: float | None = None
    """This and the rest are given by `estimate`, as for other jobs."""
    queries: int | None = None
    megabytes: int | None = None

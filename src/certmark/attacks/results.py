"""The file of finished attacks, from which a run resumes."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from certmark.errors import reading
from certmark.files import read_progress, write_atomically
from certmark.models.spec import Record

FORMAT = "certmark-attacks"
BEARABLE_LOSS = 0.05
"""A thief has won if the mark is gone, and no more than this of the accuracy with it."""

Share = Annotated[float, Field(ge=0, le=1)]
Log10P = Annotated[float, Field(ge=-100_000, le=0)]
Fate = Literal["survived", "lost", "lost at a cost", "not judged"]


class Outcome(Record):
    name: str
    accuracy: Share | None
    """None if the attack itself failed."""
    log10_p: Log10P | None
    score: float | None
    match: bool
    seconds: float
    note: str | None = None
    evidence: dict[str, Log10P] = Field(default_factory=dict)
    """By kind. That in the weights needs the thief's file, and has no part in `log10_p`."""
    other_task: bool = False
    """Whether the accuracy is on other classes."""

    @staticmethod
    def failed(name: str, error: Exception, seconds: float) -> "Outcome":
        nothing: dict[str, Any] = dict.fromkeys(("accuracy", "log10_p", "score"))
        note = f"the attack itself failed: {error}"
        return Outcome(name=name, match=False, seconds=round(seconds, 1), note=note, **nothing)

    def fate(self, marked_accuracy: float | None) -> Fate:
        if self.note or self.log10_p is None or self.accuracy is None:
            return "not judged"
        if self.match:
            return "survived"
        loss = 0 if marked_accuracy is None or self.other_task else marked_accuracy - self.accuracy
        return "lost at a cost" if loss > BEARABLE_LOSS else "lost"


class Results(Record):
    format: Literal["certmark-attacks"] = "certmark-attacks"
    version: Literal[1] = 1
    jobs: dict[str, dict[str, Outcome]]
    """By a hash of the model, key, data and options, so that one file can hold many runs."""


def read_results(path: Path | None) -> Results:
    content = read_progress(path, FORMAT, "attack")
    if path is None or content is None:
        return Results(jobs={})
    with reading(path, "the results of attack"):
        return Results.model_validate_json(content)


def add_result(path: Path | None, job: str, outcome: Outcome) -> None:
    if path is not None:
        results = read_results(path)
        results.jobs.setdefault(job, {})[outcome.name] = outcome
        write_atomically(path, results.model_dump_json().encode())

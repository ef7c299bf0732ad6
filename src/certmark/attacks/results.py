"""The file of finished attacks, from which a run resumes."""

import json
from pathlib import Path
from typing import Literal

from certmark.errors import InputError, reading, require_known_version
from certmark.files import write_atomically
from certmark.models.spec import Record

_FORMAT = "certmark-attacks"


class Outcome(Record):
    name: str
    accuracy: float | None
    """None if the attack itself failed."""
    log10_p: float | None
    score: float | None
    match: bool
    seconds: float
    note: str | None = None


class Results(Record):
    format: Literal["certmark-attacks"] = "certmark-attacks"
    version: Literal[1] = 1
    jobs: dict[str, dict[str, Outcome]]
    """By a hash of the model, key, data and options, so that one file can hold many runs."""


def read_results(path: Path | None) -> Results:
    if path is None or not path.exists() or path.stat().st_size == 0:
        return Results(jobs={})
    with reading(path, "the results of attacks"), path.open("rb") as file:
        if _FORMAT.encode() not in (start := file.read(64)):
            raise InputError(f"{path} exists and is not from attack; choose another --out")
        content = start + file.read()
        require_known_version(path, json.loads(content)["version"], 1)
        return Results.model_validate_json(content)


def add_result(path: Path | None, job: str, outcome: Outcome) -> None:
    if path is not None:
        results = read_results(path)
        results.jobs.setdefault(job, {})[outcome.name] = outcome
        write_atomically(path, results.model_dump_json().encode())

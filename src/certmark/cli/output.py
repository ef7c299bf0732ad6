"""Running a job, and printing its result for a person or for a program."""

import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext, redirect_stdout
from typing import Any, TypeVar

import certmark

Result = TypeVar("Result")

_NOT_PRINTED = {"model", "certificates"}


def run(
    job: Callable[[], Result],
    describe: Callable[[Result], Iterable[str]],
    as_json: bool,
    *,
    shared: bool = False,
    ending: Callable[[Result], str] | None = None,
) -> Result:
    """`shared` jobs are split over the ranks that `torchrun` started, and the leader prints."""
    # Whatever the user's model prints must not end up in the JSON.
    with redirect_stdout(sys.stderr), certmark.distributed() if shared else nullcontext() as team:
        result = job()
    if team is None or team.leads:
        if as_json:
            print(json.dumps(result, default=_plain))
        else:
            notes = [f"Note: {note}." for note in getattr(result, "notes", ())]
            print(*describe(result), *notes, *([ending(result)] if ending else []), sep="\n")
    return result


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {name: each for name, each in vars(value).items() if name not in _NOT_PRINTED}
    return os.fspath(value) if isinstance(value, os.PathLike) else value.model_dump()

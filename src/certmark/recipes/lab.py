"""Running jobs once each. Whatever a job makes is kept, for every recipe that needs it."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from certmark.errors import reading
from certmark.files import locked, write_atomically
from certmark.randomness import digest
from certmark.recipes.datasets import Data, Opened, open_part

SEED = 0
Figures = dict[str, Any]
"""What a job measured, as JSON. With `refused`, certmark would not do the job, for that reason."""


class Passes(NamedTuple):
    """So many images sent forward through a network. One that is trained on counts as three."""

    arch: str
    data: Data
    images: float


@dataclass(frozen=True)
class Job(ABC):
    """One call of the public API. Its fields are all that its result depends on."""

    @abstractmethod
    def run(self, lab: "Lab") -> Figures:
        """Its folder holds whatever a killed attempt left."""

    def passes(self, lab: "Lab") -> Iterable[Passes]:
        return ()

    @property
    def needs(self) -> list["Job"]:
        return [each for each in vars(self).values() if isinstance(each, Job)]

    @property
    def data_sets(self) -> list[Data]:
        own = [each for each in vars(self).values() if isinstance(each, Data)]
        return own + [data for job in self.needs for data in job.data_sets]


@dataclass
class Lab:
    root: Path
    data_folder: Path | None
    device: str
    _opened: dict[Data, Opened] = field(default_factory=dict)

    @property
    def options(self) -> dict[str, Any]:
        """For every job that draws at random."""
        return {"seed": SEED, "device": self.device}

    def open(self, data: Data) -> Opened:
        if data not in self._opened:
            self._opened[data] = open_part(data, self.data_folder)
        return self._opened[data]

    def folder(self, job: Job) -> Path:
        """Named by the job and by its images' content, so that different runs never mix."""
        images = (self.open(data).fingerprint for data in job.data_sets)
        tag = digest(version("certmark"), repr(job), *images)[:8].hex()
        return self.root / f"{type(job).__name__.lower()}-{tag}"

    def model(self, job: Job) -> Path:
        return self.folder(job) / "model.safetensors"

    def figures(self, job: Job) -> Figures:
        """Of a finished job."""
        path = self._record(job)
        with reading(path, "a job's figures (delete it to run the job again)"):
            return dict(json.loads(path.read_bytes()))

    def unfinished(self, jobs: Iterable[Job]) -> list[Job]:
        return [job for job in in_order(jobs) if not self._record(job).exists()]

    def run(self, job: Job) -> None:
        """All that it needs must be finished. Another recipe may be at the same job."""
        with locked(record := self._record(job), wait=True):
            if record.exists():
                return
            self.model(job).unlink(missing_ok=True)  # left by a kill just before the record
            start = time.monotonic()
            refusals = [each for each in map(self.figures, job.needs) if "refused" in each]
            figures = refusals[0] if refusals else job.run(self)
            figures |= {"job": repr(job), "seconds": round(time.monotonic() - start, 1)}
            write_atomically(record, json.dumps(figures).encode())

    def _record(self, job: Job) -> Path:
        return self.folder(job) / "figures.json"


def in_order(jobs: Iterable[Job]) -> list[Job]:
    """Each job once, after all that it needs."""

    def walk(job: Job) -> Iterator[Job]:
        for needed in job.needs:
            yield from walk(needed)
        yield job

    return list(dict.fromkeys(each for job in jobs for each in walk(job)))

"""A job's stages, each begun for real and then cut short.

Its estimate is the time that the rehearsal took, which has all the loading and setting up, and
then the time for what was left out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import prod
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from certmark.data.images import Images, Indices, Shape
from certmark.data.loading import DataSource
from certmark.data.sampling import limited
from certmark.estimates import Estimate
from certmark.estimates.memory import PeakMemory
from certmark.estimates.stand_ins import filled_in, may_charge
from certmark.lazy import torch
from certmark.models.classifier import Classifier
from certmark.models.client import Client

if TYPE_CHECKING:
    from certmark.training.loop import Objective, Schedule
    from certmark.training.trainable import Learner

SECONDS_OF_TIMING = 0.4  # shorter timings wandered by a third on a machine with other work
_PICTURES_READ = 64


class Rehearsal(PeakMemory):
    def __init__(self) -> None:
        super().__init__()
        self.queries = self._untimed = 0
        self.left_out = 0.0
        """Seconds. Those that went only on timing are taken off."""
        self._started, self._notes = perf_counter(), dict[str, None]()
        self._speeds: dict[object, float] = {}

    @property
    def seconds(self) -> float:
        return perf_counter() - self._started + self.left_out

    def estimate(self) -> Estimate:
        if self._untimed:
            self.note(
                "the model may charge, so it was not timed: add "
                f"{self._untimed / 100:,.1f} s for every 10 ms that it takes for an image"
            )
        seconds = round(self.seconds, 1)
        return Estimate(seconds, self.queries, self.megabytes, self._untimed, tuple(self._notes))

    def note(self, text: str) -> None:
        self._notes[text] = None

    @contextmanager
    def times(self, count: float) -> Iterator[None]:
        """The job does what is inside so many times. 0 is for what it does not do."""
        before = self.seconds
        yield
        self.left_out += (count - 1) * (self.seconds - before)

    def repeat(self, work: Callable[[], object], count: float, kind: object = None) -> None:
        """The job calls `work` so many times. Work of one `kind` is timed only once."""
        if (each := self._speeds.get(kind)) is None:
            with self.times(0):
                each = seconds_for(work)
        if kind is not None:
            self._speeds[kind] = each
        self.left_out += count * each

    def passes(self, model: Classifier, shape: Shape, count: float) -> None:
        """The job sends so many images through a model that is free to ask."""
        runtime, client = model.runtime, Client(model)
        size = runtime.batch_size(prod(shape)) * runtime.workers
        batch = np.random.default_rng(0).random((size, *shape), np.float32)
        kind = runtime.sha256 if runtime.module is None else _design(runtime.module)
        self.repeat(partial(client.fresh, batch), count / size, (kind, shape))

    def ask(self, model: Classifier, shape: Shape, count: int, budget: int | None) -> None:
        """The job asks the user's model about so many images. `budget` is the user's --queries."""
        self.queries += count
        if may_charge(model, budget):
            self._untimed += count
        elif count:
            self.passes(model, shape, count)

    def fit(
        self,
        network: Learner,
        objective: Objective,
        rows: Indices,
        schedule: Schedule,
        task: str,
        scale: int = 1,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> None:
        """The job takes `scale` times the schedule's steps. Scaled ones that are alike, as a
        thief's many are, are timed only once."""
        from certmark.estimates.steps import time_steps

        schedule = replace(schedule, steps=scale * schedule.steps)
        moving = sum(each.requires_grad for each in network.parameters())
        kind, taken = (task, _design(network), moving), 0
        if (each := self._speeds.get(kind) if scale > 1 else None) is None:
            each, taken = time_steps(network, objective, rows, schedule, optimizer)
        if scale > 1:
            self._speeds[kind] = each
        self.left_out += (schedule.steps - taken) * each

    def hash(self, *sets: Images) -> None:
        """The job goes once through all their pixels."""
        for images in sets:
            sample = replace(images, rows=images.rows[:_PICTURES_READ], labels=None)
            with self.times(len(images) / len(sample)):
                _ = sample.digests

    def splits(self, source: DataSource) -> DataSource:
        """`source`, but pictures are not decoded: a few stand for the rest of their split."""

        def quick(name: str) -> Images:
            images = source.load(name, ())
            if isinstance(images.pixels, np.ndarray) or len(images) <= _PICTURES_READ:
                return images
            sample, _ = limited(images, _PICTURES_READ)
            with self.times(0):
                sample.batch(slice(1))  # the first loads the decoder
            with self.times(len(images) / len(sample)):
                return filled_in(images, sample)

        return replace(source, splits={name: partial(quick, name) for name in source.splits})


def _design(module: torch.nn.Module) -> tuple[torch.Size, ...]:
    """Networks that differ only in their weights are as fast."""
    return tuple(each.shape for each in module.parameters())


def seconds_for(work: Callable[[], object]) -> float:
    """One call, on average. The first plans its memory and fills caches, so it does not count."""
    work()
    start, calls = perf_counter(), 0
    while not calls or perf_counter() - start < SECONDS_OF_TIMING:
        work()
        calls += 1
    return (perf_counter() - start) / calls

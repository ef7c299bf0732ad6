"""Timing a model's passes, and steps of training."""

from collections.abc import Callable
from contextlib import suppress
from time import perf_counter

import torch

from certmark.data.images import Indices
from certmark.training.loop import Forward, Objective, Schedule, fit
from certmark.training.trainable import Learner

SECONDS_OF_TIMING = 0.4  # shorter timings wandered by a third on a machine with other work


class _Enough(Exception):
    pass


def seconds_for(work: Callable[[], object]) -> float:
    """One call, on average. The first plans its memory and fills caches, so it does not count."""
    work()
    start, calls = perf_counter(), 0
    while not calls or perf_counter() - start < SECONDS_OF_TIMING:
        work()
        calls += 1
    return (perf_counter() - start) / calls


def time_steps(
    network: Learner, objective: Objective, rows: Indices, schedule: Schedule
) -> tuple[float, int]:
    """Start to train. Returns the seconds for a step, and how many steps were taken."""
    starts: list[float] = []  # of each step after the first, which is slow

    def timed(forward: Forward, batch: Indices, done: float) -> torch.Tensor:
        if round(done * schedule.steps) == len(starts) + 1:
            if network.device.type == "cuda":
                torch.cuda.synchronize(network.device)
            starts.append(perf_counter())
            if len(starts) > 2 and starts[-1] - starts[0] > SECONDS_OF_TIMING:
                raise _Enough
        return objective(forward, batch, 0.5)  # some losses have parts that start late

    with suppress(_Enough):
        fit(network, timed, rows, schedule, task=None, seed=0)
        starts.append(perf_counter())
    network.eval()
    return (starts[-1] - starts[0]) / max(1, len(starts) - 1), len(starts)

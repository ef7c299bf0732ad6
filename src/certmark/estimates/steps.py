"""Timing steps of training."""

from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter

import torch

from certmark.data.images import Indices
from certmark.estimates.rehearsal import SECONDS_OF_TIMING, Rehearsal
from certmark.training.loop import Forward, Objective, Schedule, fit
from certmark.training.trainable import Learner
from certmark.training.trainer import Trainer


class _Enough(Exception):
    pass


@dataclass(frozen=True)
class TimedTrainer(Trainer):
    """For a job's own functions, which thereby tell their objective and their number of steps."""

    rehearsal: Rehearsal = field(kw_only=True)
    scale: int = field(default=1, kw_only=True)

    def fit(
        self,
        network: Learner,
        objective: Objective,
        rows: Indices,
        schedule: Schedule,
        task: str,
        *depends_on: object,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> None:
        self.rehearsal.fit(network, objective, rows, schedule, task, self.scale, optimizer)


def time_steps(
    network: Learner,
    objective: Objective,
    rows: Indices,
    schedule: Schedule,
    optimizer: torch.optim.Optimizer | None,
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
        fit(network, timed, rows, schedule, task=None, seed=0, optimizer=optimizer)
        starts.append(perf_counter())
    network.eval()
    return (starts[-1] - starts[0]) / max(1, len(starts) - 1), len(starts)

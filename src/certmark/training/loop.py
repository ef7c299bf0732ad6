"""The one training loop. Every random choice follows from a secret and the step's number, so a
resumed run ends with the weights that an unbroken one would have, but for a GPU's rounding."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from certmark.data.images import Indices
from certmark.errors import InputError, RunError
from certmark.process_group import ALONE, ProcessGroup
from certmark.progress import log, progress
from certmark.randomness import derive_seed, new_secret
from certmark.training.checkpoint import Checkpoint
from certmark.training.gradients import Forward, Gradients, Objective
from certmark.training.trainable import Learner

__all__ = ["Forward", "Objective", "Parts", "Schedule", "checked_rate", "fit", "run_steps"]

Parts = Mapping[str, torch.nn.Module | torch.optim.Optimizer]

NO_CHECKPOINT = Checkpoint(None)
SECONDS_BETWEEN_CHECKPOINTS = 15.0
_WARM_UP = 0.1
_LEAST_SIZE = 2.0**-6  # a tensor that starts at zero must still move


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch_size: int
    rate: float
    """AdamW's peak rate, as a share of each tensor's rough size at the start. So one rate suits
    models whose weights differ in scale."""
    weight_decay: float = 0.0
    update_statistics: bool = True
    plain_sgd: bool = False
    """SGD with momentum at `rate` itself, held until near the end: how others fine-tune."""

    hold: float | None = None
    """If set, the rate starts at its peak, and stays there for this share of the steps."""

    def rate_share(self, step: int) -> float:
        if (hold := self.hold or self.plain_sgd * (1 - _WARM_UP)) > 0:
            return min(1.0, (self.steps - step) / ((1 - hold) * self.steps))
        rising, falling = (step + 1) / _WARM_UP, (self.steps - step) / (1 - _WARM_UP)
        return min(rising, falling, self.steps) / self.steps


def checked_rate(rate: float | None, usual: float) -> float:
    if rate is not None and not 0 < rate <= 1:
        raise InputError(f"--rate is a share of the weights' size, above 0 and up to 1, not {rate}")
    return rate or usual


def steps_for(epochs: int, images: int, batch_size: int) -> int:
    return epochs * max(1, images // batch_size)


def run_steps(
    take_step: Callable[[int], None],
    steps: int,
    parts: Parts,
    state: dict[str, Any],
    save: Callable[[dict[str, Any]], None],
    task: str | None,
    *,
    every_step: bool = False,
) -> None:
    """Go on from the `state` that `save` was last given, which holds the step and the `parts`."""
    if start := state["step"]:
        log.info("%s: resuming at step %d of %d", task, start, steps)
        for name, part in parts.items():
            part.load_state_dict(state[name])
    saved_at = time.monotonic()
    with torch.enable_grad(), progress(task, steps, start) as advance:
        for step in range(start, steps):
            take_step(step)
            advance(1)
            due = every_step or time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS
            if due or step + 1 == steps:
                held = {name: part.state_dict() for name, part in parts.items()}
                save(state | held | {"step": step + 1})
                saved_at = time.monotonic()


def fit(
    network: Learner,
    objective: Objective,
    rows: Indices,
    schedule: Schedule,
    *,
    task: str | None,
    seed: int | None,
    checkpoint: Checkpoint = NO_CHECKPOINT,
    group: ProcessGroup = ALONE,
    optimizer: torch.optim.Optimizer | None = None,
) -> None:
    """Train on shuffled passes over `rows`. A row listed twice is seen twice as often.

    The `task` names the progress bar, and with the `seed` decides the random choices. An
    `optimizer` of the caller's carries its moments over from one call to the next.
    """
    optimizer = optimizer or _optimizer(network, schedule)
    peaks = [each.setdefault("initial_lr", each["lr"]) for each in optimizer.param_groups]
    state = group.from_leader(
        lambda: checkpoint.load() or {"step": 0, "secret": new_secret(task or "", seed).hex()}
    )
    secret, losses = bytes.fromhex(state["secret"]), deque[torch.Tensor](maxlen=1)
    first, update = _share(rows[: schedule.batch_size], group), schedule.update_statistics
    gradients = Gradients(network, objective, first, group, update_statistics=update)
    batches = _batches(rows, schedule.batch_size, secret, state["step"])

    def take_step(step: int) -> None:
        for each, peak in zip(optimizer.param_groups, peaks, strict=True):
            each["lr"] = peak * schedule.rate_share(step)
        batch, step_seed = (
            _share(next(batches), group),
            derive_seed(secret, "step", step, group.rank),
        )
        losses.append(gradients.compute(batch, step_seed, step / schedule.steps))
        optimizer.step()

    def save(state: dict[str, Any]) -> None:
        if not losses[0].isfinite():
            raise RunError("training diverged; try a lower --rate")
        checkpoint.save(state)

    parts: Parts = {"network": network, "optimizer": optimizer}
    run_steps(take_step, schedule.steps, parts, state, save, task)
    for buffer in network.buffers() if group.size > 1 else ():
        torch.distributed.broadcast(buffer, 0)  # each rank's last batch moved its own statistics
    network.eval()


def _share(batch: Indices, group: ProcessGroup) -> Indices:
    """This rank's rows. All ranks get as many, so that they count equally."""
    size = math.ceil(len(batch) / group.size)
    return batch.take(range(group.rank * size, (group.rank + 1) * size), mode="wrap")


def _optimizer(network: Learner, schedule: Schedule) -> torch.optim.Optimizer:
    if schedule.plain_sgd:
        moving = [each for each in network.parameters() if each.requires_grad]
        return torch.optim.SGD(
            moving, schedule.rate, 0.9, weight_decay=schedule.weight_decay, fused=True
        )
    # Sizes are rounded to powers of two, since each group costs the optimizer a call of its own.
    alike = defaultdict(list)
    for tensor in network.parameters():
        if tensor.requires_grad:
            size = max(_LEAST_SIZE, float(tensor.detach().square().mean().sqrt()))
            alike[2.0 ** round(math.log2(size)), tensor.ndim > 1].append(tensor)
    groups = [
        {
            "params": tensors,
            "lr": schedule.rate * size,
            "weight_decay": decays * schedule.weight_decay / size,
        }
        for (size, decays), tensors in alike.items()
    ]
    return torch.optim.AdamW(groups, fused=True)


def _batches(rows: Indices, size: int, secret: bytes, start: int) -> Iterator[Indices]:
    per_epoch = max(1, len(rows) // size)
    epoch, first = divmod(start, per_epoch)
    while True:
        order = np.random.default_rng(derive_seed(secret, "epoch", epoch)).permutation(rows)
        for number in range(first, per_epoch):
            yield order[number * size : (number + 1) * size]
        epoch, first = epoch + 1, 0

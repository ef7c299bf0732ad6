"""Where a job's training runs, and how it survives a kill."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from certmark.data.images import Indices
from certmark.models.classifier import Classifier
from certmark.models.storage import save_model
from certmark.process_group import ALONE, ProcessGroup
from certmark.randomness import new_secret
from certmark.training.checkpoint import Checkpoint
from certmark.training.loop import Objective, Schedule, fit
from certmark.training.trainable import Learner


@dataclass(frozen=True)
class Trainer:
    device: torch.device
    seed: int | None = None
    out: Path | None = None
    """Checkpoints are kept beside it."""
    group: ProcessGroup = ALONE
    _checkpoints: list[Checkpoint] = field(default_factory=list)

    @property
    def alone(self) -> "Trainer":
        """For what only the leader does."""
        return replace(self, group=ALONE)

    def secret(self, purpose: str) -> bytes:
        """The same on every rank."""
        return self.group.from_leader(lambda: new_secret(purpose, self.seed))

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
        """A later run resumes only if all that the result `depends_on` is the same."""
        beside = self.out if self.group.leads else None
        self._checkpoints.append(Checkpoint.beside(beside, task, self.seed, *depends_on))
        how = {"task": task, "checkpoint": self._checkpoints[-1], "seed": self.seed}
        how |= {"group": self.group, "optimizer": optimizer}
        fit(network, objective, rows, schedule, **how)  # type: ignore[arg-type]

    def finish(self, model: Classifier | None) -> None:
        """Write any model, after which nothing is left to resume."""
        if model is not None and (out := self.out) is not None:
            self.group.from_leader(lambda: save_model(model, out))
        for checkpoint in self._checkpoints:
            checkpoint.discard()

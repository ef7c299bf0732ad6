"""Training whose every step costs queries, as the published methods' does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certmark.distillation.transfer_set import full_logits
from certmark.errors import BudgetSpent
from certmark.models.client import Client
from certmark.models.ledger import WITNESSES, Ledger
from certmark.progress import log
from certmark.randomness import derive_seed
from certmark.training.loop import Parts, run_steps

_BETWEEN_CONFIRMATIONS = 20_000  # answers; the budget's last step pays for the checks


@dataclass(frozen=True)
class _InLedger:
    """The networks are saved only once their answers are known to be of one model."""

    box: Client
    ledger: Ledger
    steps: int

    def save(self, state: dict[str, Any]) -> None:
        last, hashed = state["step"] == self.steps, self.box.runtime.sha256 is not None
        if last or hashed or self.ledger.unconfirmed >= _BETWEEN_CONFIRMATIONS:
            self.box.meter.reserve -= WITNESSES * (last and not hashed)
            self.box.confirm()
            self.ledger.save_state(state)


def train_on_queries(
    box: Client,
    parts: Parts,
    secret: bytes,
    cost: int,
    take_step: Callable[[float, torch.Generator], None],
    *,
    before: int = 0,
    after: int = 0,
) -> None:
    """As many steps of that `cost` as the budget pays for, beside queries `before` and `after`.

    `take_step` is given the share of the steps that is done, and its own random numbers. A resumed
    run repeats its last few steps exactly, and so finds their answers in the ledger. A larger
    budget goes on from the last step.
    """
    assert box.ledger is not None and box.meter.budget is not None
    steps, lost = (box.meter.budget - before - after) // cost, list[int]()
    box.meter.reserve = after + WITNESSES * (box.runtime.sha256 is None)

    def step(number: int) -> None:
        try:
            if not lost:
                take_step(
                    number / steps, torch.Generator().manual_seed(derive_seed(secret, number))
                )
        except BudgetSpent:
            lost.append(number)
            log.warning(
                "Checks and crashes cost the queries for the last %d steps.", steps - number
            )

    state = box.ledger.load_state() or {"step": 0}
    run_steps(step, steps, parts, state, _InLedger(box, box.ledger, steps).save, "Querying")
    box.meter.reserve = 0


def ask(box: Client, images: Tensor) -> Tensor:
    """The black box's logits, recovered and centred; or its labels, if it gives no more."""
    answers = box.query(images.detach().cpu().contiguous().numpy())
    logits = full_logits(answers, box.model)
    return torch.from_numpy(answers.labels if logits is None else logits).to(images.device)

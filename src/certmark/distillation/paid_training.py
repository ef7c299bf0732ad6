"""Training whose every step costs queries, as the published methods' does."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from certmark.distillation.transfer_set import full_logits
from certmark.errors import BudgetSpent, RunError
from certmark.models.client import Client
from certmark.models.ledger import WITNESSES
from certmark.progress import log
from certmark.randomness import derive_seed
from certmark.training.loop import Parts, run_steps

_BETWEEN_CONFIRMATIONS = 20_000  # answers; the budget's last step pays for the checks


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

    `take_step` is given the share of the steps that is done, and its own random numbers. Its
    queries must follow from those and the weights that it starts with, and from no backward pass,
    which a GPU does not repeat exactly. The weights are saved after every step, so a resumed run
    finds the answers of the broken one in the ledger. A larger budget goes on from the last step.
    """
    ledger, unhashed = box.ledger, box.runtime.sha256 is None
    assert ledger is not None and box.meter.budget is not None
    steps, lost = (box.meter.budget - before - after) // cost, list[int]()
    box.meter.reserve = after + WITNESSES * unhashed
    start = ledger.load_state() or {"step": 0}
    confirmed = deepcopy(start)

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

    def save(state: dict[str, Any]) -> None:
        last = state["step"] == steps
        if unhashed and (last or ledger.unconfirmed >= _BETWEEN_CONFIRMATIONS):
            box.meter.reserve -= WITNESSES * last
            try:
                box.confirm()
            except RunError:
                if not ledger.unconfirmed:  # they were dropped, and so is what they taught
                    ledger.save_state(confirmed)
                raise
            confirmed.update(deepcopy(state))
        ledger.save_state(state)

    run_steps(step, steps, parts, start, save, "Querying", every_step=True)
    box.meter.reserve = 0


def ask(box: Client, images: Tensor) -> Tensor:
    """The black box's logits, recovered and centred; or its labels, if it gives no more."""
    answers = box.query(images.detach().cpu().contiguous().numpy())
    logits = full_logits(answers, box.model)
    return torch.from_numpy(answers.labels if logits is None else logits).to(images.device)

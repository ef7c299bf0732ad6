"""Training whose every step costs queries, as the published methods' does."""

import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from certmark.distillation.ledger import Ledger
from certmark.distillation.lessons import full_logits
from certmark.distillation.transfer import Order
from certmark.errors import BudgetSpent
from certmark.progress import log, progress
from certmark.randomness import derive_seed
from certmark.training import loop

Parts = Mapping[str, torch.nn.Module | torch.optim.Optimizer]


def train_on_queries(
    ledger: Ledger,
    parts: Parts,
    secret: bytes,
    steps: int,
    take_step: Callable[[float, torch.Generator], None],
) -> None:
    """`take_step` is given the share of the steps that is done, and its own random numbers.

    `parts` are kept in the ledger. A resumed run repeats its last few steps exactly, and so finds
    their answers there. A larger budget goes on from the last step.
    """
    state = ledger.load_state() or {"step": 0}
    for name, part in parts.items() if state["step"] else ():
        part.load_state_dict(state[name])

    def save(step: int) -> None:
        ledger.save_state(
            {name: part.state_dict() for name, part in parts.items()} | {"step": step}
        )

    saved_at = time.monotonic()
    with torch.enable_grad(), progress("Querying", steps, state["step"]) as advance:
        for step in range(state["step"], steps):
            try:
                take_step(step / steps, torch.Generator().manual_seed(derive_seed(secret, step)))
            except BudgetSpent:
                log.warning("Queries lost in crashes cost the last %d steps.", steps - step)
                break
            advance(1)
            if time.monotonic() - saved_at > loop.SECONDS_BETWEEN_CHECKPOINTS:
                save(step + 1)
                saved_at = time.monotonic()
    save(max(steps, state["step"]))


def ask(ledger: Ledger, order: Order, images: Tensor) -> Tensor:
    """The black box's logits, recovered and centred; or its labels, if it gives no more."""
    answers = ledger.ask(images.detach().cpu().contiguous().numpy())
    logits = full_logits(answers, order.box)
    return torch.from_numpy(answers.labels if logits is None else logits).to(images.device)

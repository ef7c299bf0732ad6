"""Training whose every step costs queries, as the published methods' does."""

import time
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from certmark.distillation.ledger import Ledger
from certmark.distillation.lessons import full_logits
from certmark.distillation.transfer import Order
from certmark.progress import progress
from certmark.randomness import derive_seed
from certmark.training import loop

Parts = Mapping[str, torch.nn.Module | torch.optim.Optimizer]


def paid_steps(
    ledger: Ledger, parts: Parts, secret: bytes, cost: int, reserve: int = 0, spent: int = 0
) -> Iterator[tuple[float, torch.Generator]]:
    """For each step that the budget buys: the share done, and the step's own random numbers.

    `spent` queries of the budget come before the steps, and `reserve` after. `parts` are kept in
    the ledger. A resumed run repeats its last few steps exactly, and finds their answers there.
    """
    steps = (ledger.budget - spent - reserve) // cost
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
            if ledger.left < cost + reserve + ledger.cost_of_check:  # a crash wasted some
                break
            yield step / steps, torch.Generator().manual_seed(derive_seed(secret, "step", step))
            advance(1)
            if time.monotonic() - saved_at > loop.SECONDS_BETWEEN_CHECKPOINTS:
                save(step + 1)
                saved_at = time.monotonic()
    save(steps)


def ask(ledger: Ledger, order: Order, images: Tensor) -> Tensor:
    """The black box's logits, recovered and centred; or its labels, if it gives no more."""
    answers = ledger.ask(images.detach().cpu().contiguous().numpy())
    if answers.logits is None or order.box.reading is None:
        return torch.from_numpy(answers.labels).to(images.device)
    logits = full_logits(answers.logits, order.box.reading.outputs)
    return torch.from_numpy(logits).to(images.device)

"""Every attack on a watermark. A new one is a function from `Thief` to `Loot`, and a row here."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from certmark.attacks import (
    extraction,
    fine_tuning,
    informed,
    inputs,
    overwriting,
    pruning,
    transfer,
)
from certmark.attacks.thief import Loot, Thief


@dataclass(frozen=True)
class Row:
    run: Callable[[Thief], Loot]
    needs_weights: bool = False


def _on_inputs(change: Callable[[Tensor], Tensor]) -> Row:
    return Row(lambda thief: Loot(thief.model, change))


def _on_weights(run: Callable[[Thief], Loot]) -> Row:
    return Row(run, needs_weights=True)


ATTACKS = {
    "none": Row(lambda thief: Loot(thief.model)),
    "jpeg": _on_inputs(partial(inputs.jpeg, quality=65)),
    "jpeg-45": _on_inputs(partial(inputs.jpeg, quality=45)),
    "blur": _on_inputs(inputs.blur),
    "median": _on_inputs(inputs.median),
    "noise": _on_inputs(inputs.noise),
    "bit-depth": _on_inputs(inputs.bit_depth),
    "flip": _on_inputs(inputs.flip),
    "shift": _on_inputs(inputs.shift),
    "rescale": _on_inputs(inputs.rescale),
    "prune": _on_weights(pruning.prune),
    "quantise": _on_weights(pruning.quantise),
    "fine-tune": _on_weights(fine_tuning.fine_tune),
    "fine-tune-10x": _on_weights(partial(fine_tuning.fine_tune, rate=10 * fine_tuning.USUAL_RATE)),
    "retrain-last-layer": _on_weights(fine_tuning.retrain_last_layer),
    "fine-prune": _on_weights(pruning.fine_prune),
    "label-smoothing": _on_weights(partial(fine_tuning.fine_tune, smoothing=0.3)),
    "regularise": _on_weights(fine_tuning.regularise),
    "overwrite": _on_weights(overwriting.overwrite),
    "informed": _on_weights(informed.retrain_boundary),
    "extract-soft": Row(partial(extraction.retrain, soft=True, across=False)),
    "extract-hard": Row(partial(extraction.retrain, soft=False, across=False)),
    "extract-soft-across": Row(partial(extraction.retrain, soft=True, across=True)),
    "extract-hard-across": Row(partial(extraction.retrain, soft=False, across=True)),
    "knockoff": Row(extraction.knockoff),
    "data-free": Row(extraction.data_free),
    "harden": Row(extraction.hardened),
    "transfer": _on_weights(transfer.transfer),
}

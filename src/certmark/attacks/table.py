"""Every attack on a watermark. A new one is a row here: a function from `Thief` to `Surrogate`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from certmark.attacks import (
    extraction,
    gates,
    informed,
    inputs,
    overwriting,
    pruning,
    transfer,
    tuned,
)
from certmark.attacks.extraction import data_free, hardened, knockoff, retrain
from certmark.attacks.fine_tuning import USUAL_RATE, fine_tune, regularise, retrain_last_layer
from certmark.attacks.thief import Surrogate, Thief


@dataclass(frozen=True)
class Row:
    words: str
    """What the thief does, for the reader of a report."""
    run: Callable[[Thief], Surrogate]
    needs_weights: bool = False
    needs_pretrained: bool = False


def _on_inputs(words: str, change: Callable[[Tensor], Tensor]) -> Row:
    return Row(words, lambda thief: Surrogate(thief.model, change))


_on_weights = partial(Row, needs_weights=True)


ATTACKS = {
    "none": Row("the model as it is", lambda thief: Surrogate(thief.model)),
    "jpeg": _on_inputs("compresses each image", partial(inputs.jpeg, quality=65)),
    "jpeg-45": _on_inputs("compresses each image hard", partial(inputs.jpeg, quality=45)),
    "blur": _on_inputs("blurs each image", inputs.blur),
    "median": _on_inputs("smooths each image", inputs.median),
    "noise": _on_inputs("adds noise to each image", inputs.noise),
    "bit-depth": _on_inputs("uses fewer colours", inputs.bit_depth),
    "flip": _on_inputs("mirrors each image", inputs.flip),
    "shift": _on_inputs("moves each image a little", inputs.shift),
    "rescale": _on_inputs("shrinks and enlarges each image", inputs.rescale),
    "crop": _on_inputs("cuts the edges off each image", inputs.crop),
    "near-duplicates": Row("spots the owner's training images", gates.near_duplicates),
    "odd-queries": Row("spots images unlike the task's", gates.odd_queries),
    "prune": _on_weights("deletes the smallest weights", pruning.prune),
    "quantise": _on_weights("rounds the weights", pruning.quantise),
    "fine-tune": _on_weights("trains it further", fine_tune),
    "fine-tune-10x": _on_weights(
        "trains it further, ten times as hard", partial(fine_tune, rate=10 * USUAL_RATE)
    ),
    "retrain-last-layer": _on_weights("replaces the last layer", retrain_last_layer),
    "fine-prune": _on_weights("deletes idle parts, and trains further", pruning.fine_prune),
    "label-smoothing": _on_weights(
        "trains further, on softened labels", partial(fine_tune, smoothing=0.3)
    ),
    "regularise": _on_weights("shrinks the weights, and trains further", regularise),
    "prune-tuned": _on_weights("deletes as many weights as it can bear", tuned.prune_hardest),
    "fine-tune-adamw": _on_weights("trains it further by AdamW", tuned.fine_tune_gently),
    "fine-tune-tuned": _on_weights("trains it as hard as it can bear", tuned.fine_tune),
    "regularise-tuned": _on_weights("shrinks the weights as far as it can bear", tuned.regularise),
    "seam": _on_weights("trains on wrong labels, and then on right ones", tuned.seam),
    "wrk": _on_weights("replaces the last layer, and moves the boundaries", tuned.wrk),
    "dehydra": _on_weights("recovers likely triggers, and unlearns them", tuned.dehydra),
    "overwrite": _on_weights("adds a mark of the thief's own", overwriting.overwrite),
    "informed": _on_weights("retrains where such marks are placed", informed.retrain_boundary),
    "extract-soft": Row("trains a copy on its scores", retrain),
    "extract-hard": Row("trains a copy on its answers", partial(retrain, soft=False)),
    "extract-soft-across": Row(
        "trains another design on its scores", partial(retrain, across=True)
    ),
    "extract-hard-across": Row(
        "trains another design on its answers", partial(retrain, soft=False, across=True)
    ),
    "extract-soft-pretrained": Row(
        "trains a pretrained model on its scores", extraction.into_pretrained, needs_pretrained=True
    ),
    "extract-hard-pretrained": Row(
        "trains a pretrained model on its answers",
        partial(extraction.into_pretrained, soft=False),
        needs_pretrained=True,
    ),
    "extract-then-remove": Row(
        "trains a copy on its scores, and cleans it", extraction.then_remove
    ),
    "knockoff": Row("trains a copy on unrelated images", knockoff),
    "data-free": Row("trains a copy with no real images", data_free),
    "harden": Row("trains a copy under noise", hardened),
    "transfer": _on_weights("retrains it for another task", transfer.transfer),
    "transfer-head": _on_weights(
        "gives it a last layer for another task", transfer.linear_transfer
    ),
    "transfer-all": _on_weights("tunes all its layers for another task", transfer.full_transfer),
}

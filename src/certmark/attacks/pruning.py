"""Attacks that throw away part of the stolen weights."""

import torch
from torch import Tensor

from certmark.attacks.fine_tuning import EPOCHS, last_layer, stolen, tuned
from certmark.attacks.thief import Surrogate, Thief
from certmark.training.trainable import Trainable

_PRUNED_SHARES = 0.96, 0.9, 0.8, 0.7, 0.6, 0.5, 0.25
_BEARABLE_LOSS = 0.04


def _matrices(network: Trainable) -> list[Tensor]:
    return [each.data for each in network.parameters() if each.ndim > 1]


def prune(thief: Thief, share: float = 0.5) -> Surrogate:
    """The smallest weights of each layer."""
    network = stolen(thief)
    for weights in _matrices(network):
        cut = weights.abs().flatten().kthvalue(max(1, int(share * weights.numel()))).values
        weights.mul_(weights.abs() > cut)
    return Surrogate(network.result())


def quantise(thief: Thief, bits: int = 5) -> Surrogate:
    network = stolen(thief)
    for weights in _matrices(network):
        low, high = weights.aminmax()
        step = ((high - low) / (2**bits - 1)).clamp_min(1e-12)
        weights.copy_(low + step * ((weights - low) / step).round())
    return Surrogate(network.result())


def fine_prune(thief: Thief) -> Surrogate:
    """The last layer's least active inputs, as many as the accuracy bears; then fine-tuning."""
    network, sample = stolen(thief), thief.labelled.subset(slice(1000))
    layer, labels = last_layer(network, sample), torch.from_numpy(sample.required_labels("attack"))
    activity = torch.zeros(layer.in_features, device=network.device)

    def watch(_: object, given: tuple[Tensor, ...]) -> None:
        activity.add_(given[0].abs().flatten(0, -2).sum(0))

    def share_right() -> float:
        with torch.no_grad():
            answers = [network(network.tensor(block)).argmax(1).cpu() for block in sample.blocks()]
        return float((torch.cat(answers) == labels).float().mean())

    with layer.register_forward_pre_hook(watch):
        floor = share_right() - _BEARABLE_LOSS
    whole, order = layer.weight.data.clone(), activity.argsort()
    for share in _PRUNED_SHARES:
        kept = torch.ones_like(activity).index_fill(0, order[: int(share * len(order))], 0)
        layer.weight.data.copy_(whole * kept)
        if share_right() >= floor:
            break
    layer.weight.register_hook(lambda gradient: gradient * kept)
    return Surrogate(tuned(thief, network, epochs=2 * EPOCHS))

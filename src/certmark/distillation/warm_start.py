"""Fitting a student's first and last layers to the job, before all of them are trained."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from certmark.data.images import Images, Indices
from certmark.devices import seeded
from certmark.errors import InputError
from certmark.models.classifier import Classifier
from certmark.models.client import settled
from certmark.models.rescale import Rescale
from certmark.noise import Noise
from certmark.randomness import derive_seed
from certmark.training.features import Features, linear_probe
from certmark.training.trainable import Trainable

_PIXELS_FOR_FILTER = 2**21
_FEWEST_PROBED, _PROBED_PER_CLASS, _MOST_PROBED = 512, 4, 4096
_AT_ONCE = 32


def with_classes(model: Classifier, images: Images, classes: int, secret: bytes) -> Classifier:
    """A copy, with a new last layer if its own is for another number of classes."""
    network = Trainable(model, images)
    if model.classes == classes:
        return network.result()
    changed, last = None, Features(network, images).last
    if last and last[0].out_features == model.classes:
        name = next(name for name, part in network.module.named_modules() if part is last[0])
        with seeded(derive_seed(secret)):
            head = nn.Linear(last[0].in_features, classes).to(network.device)
        module = nn.Sequential(head) if not name else network.module
        module.set_submodule(name or "0", head)
        changed = settled(replace(model.with_module(module), reading=None), images.batch(slice(2)))
    if changed is None or changed.classes != classes:
        raise InputError(
            f"--arch has {model.classes} classes and the black box has {classes}, and it does not "
            "end in a linear layer that could be replaced"
        )
    return changed


def warm_started(
    student: Classifier, images: Images, rows: Indices, noise: Noise | None, temperature: float
) -> Classifier:
    """Gradients from a random last layer would undo what a pretrained network knows, so that layer
    is first fitted alone (Kumar et al., 2022). The same `rows` always give the same start."""
    network = Trainable(student, images)
    count = min(max(_FEWEST_PROBED, _PROBED_PER_CLASS * (student.classes or 0)), _MOST_PROBED)
    # Each image once, or a new layer would be judged on what it was fitted to.
    shuffled = dict.fromkeys(np.random.default_rng(0).permutation(rows).tolist())
    some = images.subset(np.array([*shuffled][:count]))

    def noisy(clean: Tensor) -> Tensor:
        if noise is None:
            return clean
        perturbed = noise.perturb(clean)
        return perturbed.clamp(*noise.useful_range) if noise.useful_range else perturbed

    with seeded(0, network.device), torch.no_grad():
        if noise is not None:
            clean = network.tensor(some.batch(slice(1 + _PIXELS_FOR_FILTER // some.dimension)))
            _fit_filters(network, clean, noisy(clean))
        features = Features(network, some)
        if not features.last or features.last[0].out_features != student.classes:
            return network.result()
        features.update_statistics(True)  # as they will be in training
        batches = np.array_split(np.arange(len(some)), -(-len(some) // _AT_ONCE))
        seen = torch.cat([features(noisy(network.tensor(some.batch(each)))) for each in batches])
        labels = torch.from_numpy(some.required_labels("distilling")).to(network.device)
        _fit_head(features.last[0], seen[:, : features.last[0].in_features], labels, temperature)
    return network.result()


def _fit_filters(network: Trainable, clean: Tensor, noisy: Tensor) -> None:
    for rescale in (each for each in network.modules() if isinstance(each, Rescale)):
        inputs: list[Tensor] = []
        with rescale.register_forward_pre_hook(lambda _, given, to=inputs: to.append(given[0])):
            for batch in torch.cat([clean, noisy]).split(_AT_ONCE):
                network.eval()(batch)
        rescale.fit(*torch.cat(inputs).chunk(2))


def _fit_head(head: nn.Linear, features: Tensor, labels: Tensor, temperature: float) -> None:
    """The student keeps its own if that agrees more, as where the classes are ImageNet's."""
    fitted, judged = slice(len(labels) // 4, None), slice(len(labels) // 4)
    trial = linear_probe(features[fitted], labels[fitted], head.out_features)
    own, new = (
        (each(features[judged]).argmax(1) == labels[judged]).sum() for each in (head, trial)
    )
    if new >= own - 2 * own.sqrt():  # a random layer may win by luck, but not by much
        probe = linear_probe(features, labels, head.out_features)
        head.weight.copy_(temperature * probe.weight)
        if head.bias is not None:
            head.bias.copy_(temperature * probe.bias)

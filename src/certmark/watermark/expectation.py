"""What a model without the mark would do on the broad coins' probes.

All of it is fixed before the coins. Whatever it explains of a suspect's answers is noise that the
test no longer has to outweigh.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from certmark.data.images import Images, Indices
from certmark.devices import seeded
from certmark.models.architectures import Normalise
from certmark.training.augment import shift_and_mirror
from certmark.training.loop import Forward, Schedule, fit
from certmark.training.trainable import Learner

NEIGHBOURS = [(down, across) for down in (-1, 0, 1) for across in (-1, 0, 1) if down or across]
"""Shifts under which the unmarked model is asked, as shares of the reach."""

_MOST_TAUGHT = 20_000
_FEWEST_OF_A_PAIR, _MOST_PAIRS = 30, 32
_RATE = 0.025  # of 0.025 and 0.05, it explained more of innocent models' labels on CIFAR-10


@dataclass(frozen=True)
class _Copy:
    side: int
    convolutional: bool
    noise: float = 0


# They differ as thieves' copies do. Those under noise stand for a hardened or blurred model.
_COPIES = _Copy(14, False), _Copy(14, True, 0.125), _Copy(28, True), _Copy(28, True, 0.25)


def pooled(images: Tensor, side: int) -> Tensor:
    """The low band: averaged down to `side` pixels, and never enlarged."""
    sides = min(images.shape[2], side), min(images.shape[3], side)
    return functional.adaptive_avg_pool2d(images, sides)


def soft_margin(logits: Tensor, pairs: Tensor) -> Tensor:
    """From -1 to 1: how far each probe's first class is ahead of its second."""
    scores = logits.gather(1, pairs)
    return ((scores[:, 0] - scores[:, 1]) / 2).tanh()


def common_pairs(pairs: Tensor) -> Tensor:
    """A column for each boundary with many probes, since a copy may favour one side all along."""
    _, which, counts = pairs.sort(1).values.unique(dim=0, return_inverse=True, return_counts=True)
    common = counts.argsort(descending=True, stable=True)[:_MOST_PAIRS]
    common = common[counts[common] >= _FEWEST_OF_A_PAIR]
    return torch.where(which[:, None] == common, (pairs[:, :1] - pairs[:, 1:]).sign().float(), 0)


def margins_of_copies(
    images: Images, answers: Indices, probes: Images, pairs: Tensor, random: torch.Generator
) -> Iterator[Tensor]:
    """Of small copies of the unmarked model. Where they err, other copies tend to as well."""
    rows = torch.randperm(len(images), generator=random)[:_MOST_TAUGHT].sort().values.numpy()
    labels = torch.from_numpy(answers[rows])
    classes = 1 + int(max(labels.max(), pairs.max()))
    for side, copies in itertools.groupby(_COPIES, lambda each: each.side):
        taught, asked = (
            torch.cat([pooled(torch.from_numpy(block), side).half() for block in each.blocks()])
            for each in (images.subset(rows), probes)
        )
        for copy in copies:
            network = _trained(copy, taught, labels, classes)
            with torch.no_grad():
                logits = torch.cat([network(each.float()) for each in asked.split(256)])
            yield soft_margin(logits, pairs)


def _network(copy: _Copy, sample: Tensor, classes: int) -> nn.Module:
    body: tuple[nn.Module, ...] = nn.Flatten(), nn.Linear(sample[0].numel(), 256), nn.ReLU()
    if copy.convolutional:
        stride = copy.side // 14
        first = nn.Conv2d(sample.shape[1], 16, 2 * stride + 1, stride, stride)
        body = first, nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU(), nn.Flatten()
    width, normalise = nn.Sequential(*body)(sample[:1]).shape[1], Normalise(1)
    normalise.mean.fill_(sample.mean())
    normalise.std.fill_(sample.std().clamp_min(0.05))
    return nn.Sequential(
        normalise, *body, nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, classes)
    )


def _trained(copy: _Copy, images: Tensor, labels: Tensor, classes: int) -> Learner:
    def objective(forward: Forward, rows: Indices, _: float) -> Tensor:
        inputs = images[rows].float()
        if copy.convolutional:
            inputs = shift_and_mirror(inputs, mirror=False)
        if copy.noise:
            inputs = inputs + copy.noise * torch.randn_like(inputs)
        return functional.cross_entropy(forward(inputs), labels[rows])

    with seeded(0):
        network = Learner(
            _network(copy, images[:: len(images) // 512 + 1].float(), classes), images.device
        )
    rows, schedule = np.arange(len(images)), Schedule(len(images) // 10, 64, _RATE)
    fit(network, objective, rows, schedule, task="Copying", seed=0)
    return network

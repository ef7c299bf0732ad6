"""What a model without the mark would do on the broad coins' probes.

All of it is fixed before the coins. Whatever it explains of a suspect's answers is noise that the
test no longer has to outweigh.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from certmark.data.images import Images, Indices
from certmark.devices import seeded
from certmark.training.augment import shift_and_mirror

NEIGHBOURS = [(down, across) for down in (-1, 0, 1) for across in (-1, 0, 1) if down or across]
"""Shifts under which the unmarked model is asked, as shares of the reach."""

_MOST_LESSONS = 20_000
_FEWEST_OF_A_PAIR, _MOST_PAIRS = 30, 32


@dataclass(frozen=True)
class _Copy:
    side: int
    convolutional: bool
    noise: float = 0


# They differ as thieves' copies do. Those under noise stand for a hardened or blurred model.
_COPIES = _Copy(14, False), _Copy(14, True, 0.125), _Copy(28, True), _Copy(28, True, 0.25)


def lead(logits: Tensor, pairs: Tensor) -> Tensor:
    """From -1 to 1: how far each probe's first class is ahead of its second."""
    scores = logits.gather(1, pairs)
    return ((scores[:, 0] - scores[:, 1]) / 2).tanh()


def common_pairs(pairs: Tensor) -> Tensor:
    """A column for each boundary with many probes, since a copy may favour one side all along."""
    _, which, counts = pairs.sort(1).values.unique(dim=0, return_inverse=True, return_counts=True)
    common = counts.argsort(descending=True, stable=True)[:_MOST_PAIRS]
    common = common[counts[common] >= _FEWEST_OF_A_PAIR]
    return torch.where(which[:, None] == common, (pairs[:, :1] - pairs[:, 1:]).sign().float(), 0)


def leads_of_copies(
    images: Images, answers: Indices, probes: Images, pairs: Tensor, random: torch.Generator
) -> Iterator[Tensor]:
    """How small copies of the unmarked model lean. Where they err, other copies tend to as well."""
    rows = torch.randperm(len(images), generator=random)[:_MOST_LESSONS].sort().values.numpy()
    labels = torch.from_numpy(answers[rows])
    classes = 1 + int(max(labels.max(), pairs.max()))
    for side, copies in itertools.groupby(_COPIES, lambda each: each.side):
        lessons, asked = _shrunk(images.subset(rows), side), _shrunk(probes, side)
        for copy in copies:
            yield lead(_logits_of(copy, lessons, labels, classes, asked), pairs)


def _shrunk(images: Images, side: int) -> Tensor:
    sides = min(images.shape[1], side), min(images.shape[2], side)
    blocks = map(torch.from_numpy, images.blocks())
    return torch.cat([functional.adaptive_avg_pool2d(each, sides).half() for each in blocks])


def _logits_of(copy: _Copy, lessons: Tensor, labels: Tensor, classes: int, asked: Tensor) -> Tensor:
    sample = lessons[:: len(lessons) // 512 + 1].float()
    mean, spread = sample.mean(), sample.std().clamp_min(0.05)
    with seeded(0), torch.enable_grad():
        network, steps = _network(copy, sample, classes), len(lessons) // 10
        optimizer = torch.optim.AdamW(network.parameters(), fused=True)
        for step, rows in enumerate(torch.randint(len(lessons), (steps, 64))):
            inputs = lessons[rows].float()
            if copy.convolutional:
                inputs = shift_and_mirror(inputs, mirror=False)
            if copy.noise:
                inputs = inputs + copy.noise * torch.randn_like(inputs)
            optimizer.param_groups[0]["lr"] = 2e-3 * (1 - step / steps)
            optimizer.zero_grad()
            functional.cross_entropy(network((inputs - mean) / spread), labels[rows]).backward()
            optimizer.step()
    with torch.no_grad():
        return torch.cat([network((each.float() - mean) / spread) for each in asked.split(256)])


def _network(copy: _Copy, sample: Tensor, classes: int) -> nn.Module:
    body: tuple[nn.Module, ...] = nn.Flatten(), nn.Linear(sample[0].numel(), 256), nn.ReLU()
    if copy.convolutional:
        stride = copy.side // 14
        first = nn.Conv2d(sample.shape[1], 16, 2 * stride + 1, stride, stride)
        body = first, nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU(), nn.Flatten()
    width = nn.Sequential(*body)(sample[:1]).shape[1]
    return nn.Sequential(*body, nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, classes))

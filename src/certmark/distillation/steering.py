"""Queries that are synthesised through a pretrained student, for when there are no photos.

The student's features, with a last layer that is fitted to the answers so far, say how a picture
must change to look more like its class. It is bent and tinted that way, and then asked about.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from certmark.data.images import Images
from certmark.data.procedural import coordinates, eight_bit
from certmark.distillation.transfer_set import QueryImages
from certmark.models.classifier import Classifier
from certmark.training.features import Features, linear_probe
from certmark.training.trainable import Trainable

SHARE = 0.25
UNTIL = 20_000
"""Of a round's queries, and for how many answers. Each picture costs a dozen passes through the
student, and later rounds breed from them."""
MOST_FITTED = 3000  # from as many procedural pictures, the layer got 58% of CIFAR-10 right

# From a short trial on CIFAR-10's training images.
_STEPS, _BENDING, _TINTING, _NOISE, _TEMPERATURE = 6, 0.02, 0.04, 0.08, 3
_BENDS, _TINTS = 7, 16  # a side; finer changes would not survive noise, and fool only the student
_AT_ONCE = 32


class Steering:
    def __init__(self, asked: QueryImages, student: Callable[[Images], Classifier]) -> None:
        """`student` makes one that takes such images. Its own classes do not matter."""
        self._asked, self._student = asked, student
        self._features: Features | None = None
        self._seen = torch.empty(0)

    def propose(
        self, usable: Tensor, targets: Tensor, parents: Tensor, generator: torch.Generator
    ) -> Tensor:
        """A new picture from each of the `parents`. The `targets` are labels or logits, and only
        those at the `usable` places are learnt from."""
        labels = targets if targets.ndim == 1 else targets.argmax(1)
        classes = max(2, int(labels.max()) + 1) if targets.ndim == 1 else targets.shape[1]
        features = self._features_of(fitted := usable[:MOST_FITTED])
        head = linear_probe(self._seen, targets[fitted], classes).requires_grad_(False)
        made = [
            _steered(features, head, self._asked[rows.numpy()], labels[rows], generator)
            for rows in parents.split(_AT_ONCE)
        ]
        return torch.cat(made)

    def _features_of(self, rows: Tensor) -> Features:
        """Each call's `rows` start with those of the last."""
        new = Images(self._asked, rows[len(self._seen) :].numpy())
        if self._features is None:
            self._features = Features(Trainable(self._student(new), new), new).requires_grad_(False)
        if len(new):
            found = self._features.of(new)[0]
            self._seen = torch.cat([self._seen.to(found), found])
        return self._features


def _steered(
    features: Features,
    head: nn.Linear,
    pictures: NDArray[np.uint8],
    classes: Tensor,
    generator: torch.Generator,
) -> Tensor:
    device, (count, channels, height, width) = features.device, pictures.shape
    start = torch.from_numpy(pictures).to(device) / 255
    places = torch.stack(coordinates((height, width)), -1).to(device)
    bends = torch.zeros(count, 2, _BENDS, _BENDS, device=device, requires_grad=True)
    tints = torch.zeros(count, channels, _TINTS, _TINTS, device=device, requires_grad=True)
    groups = [{"params": [bends], "lr": _BENDING}, {"params": [tints], "lr": _TINTING}]
    optimizer = torch.optim.Adam(groups, betas=(0.5, 0.9))

    def drawn() -> Tensor:
        moves, colours = (
            functional.interpolate(each, (height, width), mode="bilinear", align_corners=True)
            for each in (bends, tints)
        )
        grid = places + moves.permute(0, 2, 3, 1)
        bent = functional.grid_sample(start, grid, padding_mode="border", align_corners=True)
        return (bent + colours).clamp(0, 1)

    with torch.enable_grad():
        for _ in range(_STEPS):
            noise = _NOISE * torch.randn(start.shape, generator=generator).to(device)
            logits = head(features(drawn() + noise)[:, : head.in_features]) / _TEMPERATURE
            optimizer.zero_grad()
            functional.cross_entropy(logits, classes.to(device), reduction="sum").backward()
            optimizer.step()
    return eight_bit(drawn().detach()).cpu()

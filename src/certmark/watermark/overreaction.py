"""Patterns that drive a network far beyond anything that it was trained on.

In an EfficientNet, some make a layer's input a thousand times too large, even where the logits look
usual. Their gradients would drown those of all the other patterns.
"""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from certmark.data.images import Batch, Images, Indices
from certmark.data.sampling import limited
from certmark.models.classifier import Classifier
from certmark.training.features import Features
from certmark.training.trainable import Trainable
from certmark.watermark.patterns import Patterns

# Times the usual size. An EfficientNet's gradients grew from about 40. A ResNet-18 and a MobileNet
# stayed under 5.
_TAME, WILD = 8, 30
_REDRAWS = 8
_AT_ONCE = 16


class Overreaction:
    def __init__(self, features: Features, images: Images, patterns: Patterns) -> None:
        """What is usual is what the `images` do. If nearly all patterns do far more, as beside
        very dark images, then none drowns the others, and the bar is raised."""
        self._features = features
        with torch.no_grad():
            _, sizes = self._sizes(features, self._tensor(limited(images, _AT_ONCE)[0].batch()))
        self._usual = {layer: each.max() for layer, each in sizes.items() if each.max() > 0}
        pilots = self.of(patterns.draw(np.arange(_AT_ONCE), np.zeros((_AT_ONCE, 3))))
        raised = max(1, 2 * float(pilots.quantile(0.25)) / _TAME)
        self._usual = {layer: raised * each for layer, each in self._usual.items()}

    def watch(self, forward: Callable[[Tensor], Tensor], batch: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and for each image the most that a layer's input exceeds the usual by."""
        outputs, sizes = self._sizes(forward, batch)
        ratios = [sizes[layer] / usual for layer, usual in self._usual.items() if layer in sizes]
        return outputs, torch.stack([batch.new_ones(len(batch)), *ratios]).amax(0)

    @torch.no_grad()
    def of(self, images: Batch) -> Tensor:
        return self.watch(self._features, self._tensor(images))[1].cpu()

    def _tensor(self, images: Batch) -> Tensor:
        return torch.from_numpy(images).to(self._features.device)

    def _sizes(
        self, forward: Callable[[Tensor], Tensor], batch: Tensor
    ) -> tuple[Tensor, dict[nn.Module, Tensor]]:
        sizes = {}

        def measure(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if inputs and len(inputs[0]) % len(batch) == 0:  # some layers take no image
                each = inputs[0].detach().unflatten(0, (len(batch), -1))
                sizes[layer] = torch.linalg.vector_norm(each, dim=[*range(1, each.ndim)]).float()

        with ExitStack() as hooks:
            for layer in self._features.modules():
                if isinstance(layer, nn.Linear | nn.Conv2d):
                    hooks.enter_context(layer.register_forward_pre_hook(measure))
            return forward(batch), sizes


def tamed(drawn: Callable[[int], Patterns], model: Classifier, images: Images) -> Patterns:
    """The patterns that are `drawn` at the first try, but each that the unmarked model overreacts
    to is taken from a later one."""
    if (patterns := drawn(0)).small:
        return patterns
    gauge = Overreaction(Features(Trainable(model, images), images), images, patterns)
    rows = np.arange(len(patterns.targets))
    for attempt in range(_REDRAWS):
        blocks = np.array_split(rows, -(-2 * len(rows) // _AT_ONCE))
        if not len(rows := np.concatenate([_untamed(gauge, patterns, each) for each in blocks])):
            break
        patterns = patterns.with_looks(drawn(1 + attempt), rows)
    return patterns


def _untamed(gauge: Overreaction, patterns: Patterns, rows: Indices) -> Indices:
    zooms = np.resize([[-1.0, 0, 0], [1, 0, 0]], (2 * len(rows), 3))
    excess = gauge.of(patterns.draw(rows.repeat(2), zooms)).nan_to_num(nan=torch.inf)
    return rows[excess.view(-1, 2).amax(1).numpy() > _TAME]

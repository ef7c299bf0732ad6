"""The papers' architectures, in their usual form for small images: a 3×3 stem with no pooling."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from certmark.data.images import Shape
from certmark.models.blocks import Residual, convolution, pooled_head, stem

_GROWTH = 32


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        inner = outputs // 4
        self.body = nn.Sequential(
            *convolution(inputs, inner, size=1),
            *convolution(inner, inner, stride),
            *convolution(inner, outputs, size=1)[:-1],
        )
        self.shortcut = nn.Sequential()
        if stride > 1 or inputs != outputs:
            self.shortcut = nn.Sequential(*convolution(inputs, outputs, stride, size=1)[:-1])

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(features) + self.shortcut(features))


class WideBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(*_activation(inputs))
        self.body = nn.Sequential(
            *convolution(inputs, outputs, stride), convolution(outputs, outputs)[0]
        )
        self.project = None if inputs == outputs else convolution(inputs, outputs, stride, 1)[0]

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        activated = self.activate(features)
        change: torch.Tensor = self.body(activated)
        return change + (features if self.project is None else self.project(activated))


class DenseLayer(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_activation(inputs),
            *convolution(inputs, 4 * _GROWTH, size=1),
            convolution(4 * _GROWTH, _GROWTH)[0],
        )

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.cat([features, self.body(features)], 1)


def _activation(width: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(width), nn.ReLU()]


def _stages(
    block: Callable[[int, int, int], nn.Module], inputs: int, width: int, depths: Sequence[int]
) -> list[nn.Module]:
    """Each stage after the first has half the resolution and twice the width."""
    layers = []
    for stage, depth in enumerate(depths):
        outputs = width * 2**stage
        layers.append(block(inputs, outputs, 2 if stage else 1))
        layers += [block(outputs, outputs, 1) for _ in range(depth - 1)]
        inputs = outputs
    return layers


def resnet18(shape: Shape, classes: int) -> list[nn.Module]:
    return [*stem(shape, 64), *_stages(Residual, 64, 64, (2, 2, 2, 2)), *pooled_head(512, classes)]


def resnet34(shape: Shape, classes: int) -> list[nn.Module]:
    return [*stem(shape, 64), *_stages(Residual, 64, 64, (3, 4, 6, 3)), *pooled_head(512, classes)]


def resnet50(shape: Shape, classes: int) -> list[nn.Module]:
    stages = _stages(Bottleneck, 64, 256, (3, 4, 6, 3))
    return [*stem(shape, 64), *stages, *pooled_head(2048, classes)]


def wide_resnet34(shape: Shape, classes: int) -> list[nn.Module]:
    """Ten times as wide as a ResNet. The paper names no width, and this is the usual one."""
    stages = _stages(WideBlock, 16, 160, (5, 5, 5))
    return [*stem(shape, 16)[:-2], *stages, *_activation(640), *pooled_head(640, classes)]


def densenet121(shape: Shape, classes: int) -> list[nn.Module]:
    width = 2 * _GROWTH
    layers = stem(shape, width)[:-2]
    for stage, depth in enumerate((6, 12, 24, 16)):
        if stage:
            narrow = convolution(width, width // 2, size=1)[0]
            layers += [*_activation(width), narrow, nn.AvgPool2d(2, ceil_mode=True)]
            width //= 2
        layers += [DenseLayer(width + number * _GROWTH) for number in range(depth)]
        width += depth * _GROWTH
    return [*layers, *_activation(width), *pooled_head(width, classes)]


LARGE_ARCHITECTURES: dict[str, Callable[[Shape, int], list[nn.Module]]] = {
    "resnet18": resnet18,
    "resnet34": resnet34,
    "resnet50": resnet50,
    "densenet121": densenet121,
    "wide-resnet34": wide_resnet34,
}

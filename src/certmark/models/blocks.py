"""The pieces that several architectures are built from."""

import math

import torch
from torch import nn

from certmark.data.images import Shape


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *convolution(inputs, outputs, stride), *convolution(outputs, outputs)[:-1]
        )
        self.shortcut = nn.Sequential()
        if stride > 1 or inputs != outputs:
            self.shortcut = nn.Sequential(*convolution(inputs, outputs, stride, size=1)[:-1])

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(features) + self.shortcut(features))


def convolution(inputs: int, outputs: int, stride: int = 1, size: int = 3) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    ]


def halvings(shape: Shape) -> int:
    """How many more times than a 32-pixel image this one must be halved."""
    return max(0, math.ceil(math.log2(max(shape[1:]) / 48)))


def stem(shape: Shape, width: int) -> list[nn.Module]:
    """Brings any image to `width` channels of about 32 pixels."""
    layers = convolution(shape[0], width)
    for _ in range(halvings(shape)):
        layers += convolution(width, width, 2)
    return layers


def pooled_head(width: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)]

"""certmark's own networks. Saved models name these, so a layout never changes under its name."""

import math
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from certmark.data.images import Images, Shape
from certmark.data.sampling import limited
from certmark.devices import seeded
from certmark.errors import InputError
from certmark.models import pretrained
from certmark.models.blocks import Residual, convolution, halvings, pooled_head, stem
from certmark.models.large_networks import LARGE_ARCHITECTURES


class Normalise(nn.Module):
    """Inside the network, so that noise is added to pixels from 0 to 1."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("std", torch.ones(channels, 1, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return (images - self.mean) / self.std


class Denoiser(nn.Module):
    """A small U-Net that works at a half and a quarter of the resolution, on any size."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        outer, inner = (24, 48) if channels == 1 else (32, 64)
        self.down = nn.Sequential(*convolution(channels, outer, 2, size=5))
        self.middle = nn.Sequential(
            *convolution(outer, inner, 2),
            Residual(inner, inner, 1),
            nn.Conv2d(inner, 4 * outer, 1),
            nn.PixelShuffle(2),
        )
        self.up = nn.Sequential(
            *convolution(outer, outer), nn.Conv2d(outer, 4 * channels, 3, 1, 1), nn.PixelShuffle(2)
        )
        self.direct = nn.Conv2d(channels, channels, 3, 1, 1)

    def forward(self, noisy: torch.Tensor) -> torch.Tensor:
        height, width = noisy.shape[2:]
        padded = functional.pad(noisy - 0.5, (0, -width % 4, 0, -height % 4))
        features = self.down(padded.contiguous(memory_format=torch.channels_last))
        denoised: torch.Tensor = self.up(features + self.middle(features)) + self.direct(padded)
        return denoised[:, :, :height, :width] + 0.5


def _plain(
    shape: Shape, classes: int, stages: list[tuple[int, int]], hidden: int
) -> list[nn.Module]:
    """Convolutions of the given widths and strides, and then a head that sees where things are."""
    channels, height, width = shape
    layers: list[nn.Module] = []
    for number, (outputs, stride) in enumerate([stages[0]] * halvings(shape) + stages):
        layers += convolution(channels, outputs, stride, size=5 if number == 0 else 3)
        channels, height, width = outputs, -(-height // stride), -(-width // stride)
    head = nn.Linear(channels * height * width, hidden), nn.ReLU(), nn.Linear(hidden, classes)
    return [*layers, nn.Flatten(), *head]


def _mlp(shape: Shape, classes: int) -> list[nn.Module]:
    hidden = nn.Linear(math.prod(shape), 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()
    return [nn.Flatten(), *hidden, nn.Linear(128, classes)]


def _small_cnn(shape: Shape, classes: int) -> list[nn.Module]:
    return _plain(shape, classes, [(16, 2), (32, 2), (32, 1)], hidden=128)


def _lenet(shape: Shape, classes: int) -> list[nn.Module]:
    """Pools where the others stride, and has no normalisation."""
    channels, height, width = shape
    layers: list[nn.Module] = []
    for outputs in [8] * (1 + halvings(shape)) + [24]:
        pool = nn.MaxPool2d(2, ceil_mode=True)
        layers += [nn.Conv2d(channels, outputs, 5, padding=2), pool, nn.ReLU()]
        channels, height, width = outputs, -(-height // 2), -(-width // 2)
    head = nn.Linear(channels * height * width, 120), nn.ReLU(), nn.Linear(120, classes)
    return [*layers, nn.Flatten(), *head]


def _cnn(shape: Shape, classes: int) -> list[nn.Module]:
    return _plain(shape, classes, [(48, 2), (96, 2), (96, 1), (128, 2), (128, 1)], hidden=256)


def _resnet(shape: Shape, classes: int, depth: int) -> list[nn.Module]:
    layers = stem(shape, 16)
    for inputs, outputs, stride in (16, 16, 1), (16, 32, 2), (32, 64, 2):
        layers.append(Residual(inputs, outputs, stride))
        layers += [Residual(outputs, outputs, 1) for _ in range(depth - 1)]
    return [*layers, *pooled_head(64, classes)]


ARCHITECTURES: dict[str, Callable[[Shape, int], list[nn.Module]]] = {
    "mlp": _mlp,
    "lenet": _lenet,
    "small-cnn": _small_cnn,
    "cnn": _cnn,
    "resnet8": lambda shape, classes: _resnet(shape, classes, 1),
    "resnet20": lambda shape, classes: _resnet(shape, classes, 3),
}
"""Those that suit a CPU."""

_ALL = ARCHITECTURES | LARGE_ARCHITECTURES


def check_architecture(name: str, also: str = "") -> None:
    if pretrained.is_pretrained(name):
        pretrained.side_in(name)
    elif name not in _ALL:
        known = ", ".join([*_ALL, *pretrained.BACKBONES])
        raise InputError(f"unknown architecture {name!r}; choose from {known}{also}")


def build(name: str, shape: Shape, classes: int) -> nn.Sequential:
    check_architecture(name)
    layers = _ALL[name](shape, classes) if name in _ALL else pretrained.layers(name, shape, classes)
    return nn.Sequential(Normalise(shape[0]), *layers)


def build_for(name: str, images: Images, classes: int, seed: int) -> nn.Sequential:
    """A new network whose input normalisation suits `images`, or else the pretrained one."""
    with seeded(seed):
        network = build(name, images.shape, classes)
    if pretrained.is_pretrained(name):
        pretrained.fill(name, network)
        return network
    sample = torch.from_numpy(limited(images, min(512, 2**23 // images.dimension + 1))[0].batch())
    network.get_buffer("0.mean").copy_(sample.mean((0, 2, 3)).reshape(-1, 1, 1))
    network.get_buffer("0.std").copy_(sample.std((0, 2, 3)).clamp_min(0.05).reshape(-1, 1, 1))
    return network

"""The students that have learnt ImageNet. Their weights come from a model hub, once.

A full name, such as `imagenet-vit-tiny:112`, says the side at which the network sees images.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from certmark.data.images import Shape
from certmark.data.standard import Published, StandardSet, fetch_files
from certmark.errors import InputError, RunError
from certmark.models.blocks import Residual, convolution, pooled_head
from certmark.models.rescale import Rescale, scaled
from certmark.models.state_dicts import Tensors, read_safetensors
from certmark.models.transformer import PATCH, WIDTH, Transformer, regridded

RESNET, TRANSFORMER = "imagenet-resnet18", "imagenet-vit-tiny"

LARGE_SIDE = 96
"""From here on the transformer learnt faster under noise. Below it the ResNet did, and faster
still without its last stage, which holds three quarters of its weights."""

_SIDES = range(32, 1025)
_RESNET_PARTS = {"conv1": "body.0", "bn1": "body.1", "conv2": "body.3", "bn2": "body.4"}


@dataclass(frozen=True)
class Backbone:
    layers: Callable[[Shape, int, int], list[nn.Module]]
    """For images of a shape, seen at a side, in so many classes."""
    weights: StandardSet
    renamed: Callable[[Tensors, nn.Sequential], Tensors]
    """The published tensors, as the network names them."""
    mean: tuple[float, ...]
    std: tuple[float, ...]


def _resnet(shape: Shape, side: int, classes: int) -> list[nn.Module]:
    stem = [*convolution(3, 64, 2, size=7)[:2], nn.MaxPool2d(3, 2, 1), nn.ReLU()]
    widths = (64, 128, 256, 512)[: 3 if side < LARGE_SIDE else 4]
    stages = [
        nn.Sequential(Residual(inputs, width, width // inputs), Residual(width, width, 1))
        for inputs, width in zip((64, *widths), widths, strict=False)
    ]
    rescale = Rescale(shape, scaled(shape, side, 3))
    return [rescale, *stem, *stages, *pooled_head(widths[-1], classes)]


def _resnet_tensors(tensors: Tensors, network: nn.Sequential) -> Tensors:
    places = {"conv1": "2", "bn1": "3", "fc": str(len(network) - 1)}
    places |= {f"layer{stage + 1}": str(6 + stage) for stage in range(4)}
    parts, found = _RESNET_PARTS | {"downsample": "shortcut"}, {}
    for name, tensor in tensors.items():
        first, *rest = name.split(".")
        found[".".join([places[first], *(parts.get(each, each) for each in rest)])] = tensor
    return found


def _transformer(shape: Shape, side: int, classes: int) -> list[nn.Module]:
    rows, columns = (math.ceil(each / PATCH) for each in scaled(shape, side, 3)[1:])
    rescale = Rescale(shape, (3, rows * PATCH, columns * PATCH))
    return [rescale, Transformer(rows, columns), nn.Linear(WIDTH, classes)]


def _transformer_tensors(tensors: Tensors, network: nn.Sequential) -> Tensors:
    found = {}
    for name, tensor in tensors.items():
        name = re.sub(r"attn\.|mlp\.", "", name).replace("patch_embed.proj", "patches")
        found[name.replace("head", "3") if name.startswith("head") else f"2.{name}"] = tensor
    first, rest = tensors["pos_embed"][:, :1], tensors["pos_embed"][:, 1:]
    grid = rest.mT.unflatten(2, (math.isqrt(rest.shape[1]), -1))
    positions = regridded(grid, network.get_parameter("2.positions").shape[2:])
    return found | {"2.token": tensors["cls_token"] + first, "2.positions": positions}


def _on_hub(model: str, commit: str, size: int, sha256: str) -> StandardSet:
    address = f"https://huggingface.co/timm/{model}/resolve/{commit}"
    return StandardSet(address, (Published("model.safetensors", size, sha256),))


BACKBONES = {
    RESNET: Backbone(
        _resnet,
        _on_hub(  # torchvision's, under BSD-3-Clause
            "resnet18.tv_in1k",
            "bbd144b3e5565108aad885f145491d11bc6ce807",
            46_807_446,
            "694f673df6520a3158624e8a89af086f59923ee4cd7436fe5bc3bc71d295ad81",
        ),
        _resnet_tensors,
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
    ),
    TRANSFORMER: Backbone(
        _transformer,
        _on_hub(  # Steiner et al.'s, under Apache-2.0
            "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
            "7d3afdd0cf93ad84d986eb2d6bcc5812ebd0b106",
            22_883_348,
            "fecf81b492bd13ee7a5297cb74d1d417aac8bf7e1b7d96aed89c4691984587ed",
        ),
        _transformer_tensors,
        mean=(0.5, 0.5, 0.5),
        std=(0.5, 0.5, 0.5),
    ),
}


def is_pretrained(name: str) -> bool:
    return name.partition(":")[0] in BACKBONES


def side_in(name: str) -> int | None:
    family, colon, side = name.partition(":")
    if colon and not (re.fullmatch("[0-9]{1,4}", side) and int(side) in _SIDES):
        raise InputError(
            f"in {family}:SIDE, the side is from {_SIDES[0]} to {_SIDES[-1]} pixels, not {side!r}"
        )
    return int(side) if colon else None


def usual_side(shape: Shape, device: torch.device) -> int:
    """A pretrained network needs small images enlarged. Under noise, large ones lose little by
    being halved, and then cost a quarter as much to train on and to certify."""
    least, most = (128, 224) if device.type == "cuda" else (48, 112)
    return min(max(*shape[1:], least), most)


def with_side(name: str, shape: Shape, device: torch.device) -> str:
    """The full name of any architecture, as a saved model has it."""
    return f"{name}:{usual_side(shape, device)}" if name in BACKBONES else name


def _backbone(name: str) -> Backbone:
    return BACKBONES[name.partition(":")[0]]


def layers(name: str, shape: Shape, classes: int) -> list[nn.Module]:
    if (side := side_in(name)) is None:
        raise InputError(f"{name} lacks its side, as in {name}:112")
    return _backbone(name).layers(shape, side, classes)


def published_weights(name: str) -> Tensors:
    """Downloaded once into the cache, and checked against their hash at each use."""
    try:
        (path,) = fetch_files(name.partition(":")[0], _backbone(name).weights)
    except RunError as error:
        raise RunError(
            f"{error}. Or give --arch cnn, which needs no download and learns far less from photos"
        ) from error
    return read_safetensors(path)[0]


def fill(name: str, network: nn.Sequential) -> None:
    """`network` is a normalisation and then the `layers`. Its last layer is filled only if it has
    ImageNet's shape."""
    backbone, own = _backbone(name), network.state_dict()
    found = backbone.renamed(published_weights(name), network)
    for place, values in ("0.mean", backbone.mean), ("0.std", backbone.std):
        colours = torch.tensor(values).reshape(3, 1, 1)
        found[place] = colours if len(own[place]) == 3 else colours.mean().expand_as(own[place])
    fitting = {at: each for at, each in found.items() if at in own and own[at].shape == each.shape}
    network.load_state_dict(fitting, strict=False)

"""Pictures of nothing: shapes and strokes before a background, to ask a black box about.

They follow habits common to pictures of all kinds: one subject, often framed, upright or
symmetric, with shading and texture. Unlike a free generator's fine textures, they survive noise.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from certmark.data.images import Shape

_MOST_PARTS = 6
_LARGEST_SIDE = 64  # larger pictures are drawn at this size and enlarged


class Dice:
    """Random numbers for a batch of images: by default one for each, shaped to broadcast."""

    def __init__(self, count: int, size: tuple[int, int], generator: torch.Generator) -> None:
        self.count, self.size, self._generator = count, size, generator

    def uniform(self, low: float = 0, high: float = 1) -> Tensor:
        return low + (high - low) * torch.rand(self.count, 1, 1, 1, generator=self._generator)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(self.count, *(shape or (1, 1, 1)), generator=self._generator)

    def coin(self, chance: float) -> Tensor:
        return (self.uniform() < chance).float()

    def field(self, side: int, channels: int = 1) -> Tensor:
        """Smooth noise, with about `side` bumps across the image."""
        bumps = self.normal(channels, side, side)
        return functional.interpolate(bumps, self.size, mode="bilinear", align_corners=True)

    def colour(self, channels: int) -> Tensor:
        tint = self.normal(channels, 1, 1) * self.uniform(0, 0.25) * (channels > 1)
        return (self.uniform(0.05, 1.05) + tint).clamp(0, 1)


def eight_bit(images: Tensor) -> Tensor:
    return (images.clamp(0, 1) * 255).round().to(torch.uint8)


def coordinates(size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    y, x = torch.meshgrid([torch.linspace(-1, 1, side) for side in size], indexing="ij")
    return x, y


def pictures(count: int, shape: Shape, generator: torch.Generator) -> Tensor:
    """uint8 images, NCHW."""
    channels, height, width = shape
    dice = Dice(count, (min(height, _LARGEST_SIDE), min(width, _LARGEST_SIDE)), generator)
    x, y = coordinates(dice.size)
    warp = dice.field(4, 2) * dice.uniform(0, 0.4) ** 2
    x, y = x + warp[:, :1], y + warp[:, 1:]
    symmetric, drawn = dice.coin(0.4), dice.coin(0.3)
    x = torch.lerp(x, x.abs(), symmetric)

    mask, paint = _framed(dice, *_subject(dice, x, y, channels, symmetric, drawn))
    paint = paint * (1 + _texture(dice, x, y) * (1 - 0.7 * drawn))
    brightest = (paint * mask).amax((1, 2, 3), keepdim=True).clamp_min(0.1)
    paint = paint * (1 + dice.coin(0.4) * (1 / brightest - 1 + 0.3 * drawn))

    horizon = ((y - 0.4 * dice.normal()) * dice.uniform(0, 8)).sigmoid()
    scene = torch.lerp(dice.colour(channels), dice.colour(channels), horizon)
    scene = scene * (1 + _texture(dice, x, y))
    # Colour pictures are mostly photos. Grey ones are often scans, before black or white.
    plain = dice.coin(0.65 if channels == 1 else 0.2)
    background = torch.lerp(scene, dice.coin(0.15 if channels == 1 else 0.5), plain)
    images = torch.lerp(background, paint, mask)
    if dice.size != (height, width):
        images = functional.interpolate(images, (height, width), mode="bicubic")
    return eight_bit(images)


def pictures_in_blocks(count: int, shape: Shape, generator: torch.Generator, block: int) -> Tensor:
    """Many pictures, with only `block` of them in floating point at a time."""
    sizes = (min(block, count - start) for start in range(0, count, block))
    return torch.cat([pictures(size, shape, generator) for size in sizes])


def _subject(
    dice: Dice, x: Tensor, y: Tensor, channels: int, symmetric: Tensor, drawn: Tensor
) -> tuple[Tensor, Tensor]:
    """Where the subject is, and its colours. A `drawn` one is all strokes of one pen."""
    upright = torch.maximum(symmetric * dice.coin(0.7), dice.coin(0.3))
    parts, one_colour, base = dice.uniform(0, _MOST_PARTS), dice.coin(0.65), dice.colour(channels)
    pen, softness = dice.uniform(0.04, 0.15), dice.uniform(1.4, 4.4) / dice.size[1]
    mask, paint = torch.zeros_like(x), base.expand(-1, -1, *dice.size)
    for number in range(_MOST_PARTS):
        across, down = (0.3 * (number > 0) * dice.normal() for _ in range(2))
        across = torch.lerp(across, across.abs(), symmetric)
        angle = dice.uniform(-math.pi, math.pi) * (1 - 0.92 * upright)
        along = (x - across) * angle.cos() + (y - down) * angle.sin()
        aside = (y - down) * angle.cos() - (x - across) * angle.sin()
        distance = _part(dice, along, aside, drawn, pen, main=number == 0)
        cover = (0.5 - distance / softness).clamp(0, 1) * (number <= parts)
        solid = 1 - dice.coin(0.2) * (1 - drawn) * (number > 0)
        shade = base * (1 + 0.12 * dice.normal() * (1 - drawn))
        paint = torch.lerp(
            paint, torch.lerp(dice.colour(channels), shade, one_colour), cover * solid
        )
        mask = torch.lerp(mask, solid, cover)
    return mask, paint


def _part(
    dice: Dice, along: Tensor, aside: Tensor, drawn: Tensor, pen: Tensor, *, main: bool
) -> Tensor:
    """The distance from a box that may be rounded, tapered, bent, hollow, cut open or a line."""
    length, breadth = (dice.uniform(0.22, 0.87) ** 2 * (1 - 0.3 * drawn) for _ in range(2))
    if main:
        length, breadth = 0.7 * length.sqrt(), 0.7 * breadth.sqrt()
    line = torch.maximum(drawn * dice.coin(0.5), dice.coin(0.15))
    aside = aside + dice.normal() * dice.coin(0.3) * along**2
    taper = 1 + 0.3 * dice.normal() * aside / breadth.clamp_min(0.2)
    breadth = breadth * (1 - line)
    corner = torch.minimum(length, breadth) * torch.maximum(
        dice.uniform(0, 1.3).clamp_max(1), drawn
    )
    first, second = along.abs() - length * taper + corner, aside.abs() - breadth + corner
    outside = (first.relu().square() + second.relu().square()).sqrt()
    distance = outside + torch.maximum(first, second).clamp_max(0) - corner

    hollow = torch.maximum(torch.maximum(drawn, line), dice.coin(0.1))
    thickness = pen * torch.maximum(dice.uniform(0.3, 1), drawn)
    distance = torch.lerp(distance, distance.abs() - thickness, hollow)
    whole, angle = 1 - dice.coin(0.6) * hollow * (1 - line), dice.uniform(-math.pi, math.pi)
    cut = along * angle.cos() + aside * angle.sin() - dice.uniform(0, 0.3) - 9 * whole
    return torch.maximum(distance, cut)


def _framed(dice: Dice, mask: Tensor, paint: Tensor) -> tuple[Tensor, Tensor]:
    """Most subjects are centred, and enlarged to fill much of the picture."""
    x, y = coordinates(dice.size)
    framed = dice.coin(0.75)

    def extent(places: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        inside = mask.amax(axis, keepdim=True) > 0.3
        low = torch.where(inside, places, 1).amin((2, 3), keepdim=True)
        high = torch.where(inside, places, -1).amax((2, 3), keepdim=True)
        return framed * (low + high) / 2, ((high - low) / 2).clamp_min(0.2) + 1 / dice.size[1]

    (across, width), (down, height) = extent(x[:1], 2), extent(y[:, :1], 3)
    zoom = 1 + framed * (torch.maximum(width, height) / dice.uniform(0.6, 1.2).clamp_max(1.02) - 1)
    grid = torch.stack([x * zoom + across, y * zoom + down], -1)[:, 0]
    moved = functional.grid_sample(torch.cat([mask, paint], 1), grid, align_corners=True)
    return moved[:, :1], moved[:, 1:]


def _texture(dice: Dice, x: Tensor, y: Tensor) -> Tensor:
    shading = sum(dice.field(side) * dice.uniform(0, 0.5) ** 2 for side in (3, 7))
    grain = dice.field(max(2, dice.size[0] // 2)) * dice.uniform(0, 0.65) ** 3
    grain = grain + dice.normal(1, *dice.size) * dice.uniform(0, 0.55) ** 3
    angle = dice.coin(0.5) * math.pi / 2 + dice.normal() * dice.coin(0.4)
    stripes = torch.sin((x * angle.cos() + y * angle.sin()) * dice.uniform(5, 30))
    return shading + grain + stripes * dice.coin(0.1) * dice.uniform(0, 0.5)

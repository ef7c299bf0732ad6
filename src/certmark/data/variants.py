"""New images from pairs of old ones. They need not keep their class: the black box is asked."""

import torch
from torch import Tensor
from torch.nn import functional

from certmark.data.procedural import Dice, coordinates, eight_bit

_AFFINE = torch.tensor([[0.2, 0.1, 0.12], [0.1, 0.2, 0.12]])


def variants(images: Tensor, partners: Tensor, generator: torch.Generator) -> Tensor:
    """Each uint8 image spliced or blended with its partner, and then warped, mirrored and relit."""
    count, channels, height, width = images.shape
    dice = Dice(count, (height, width), generator)
    kind, seam = dice.uniform(), (8 * dice.field(2) + 4 * dice.field(3) + 2).sigmoid()
    share = torch.where(kind < 0.4, seam, torch.where(kind < 0.65, dice.uniform(0.5, 1), 1))
    mixed = torch.lerp(partners / 255, images / 255, share)

    affine = torch.eye(2, 3) + dice.normal(2, 3) * _AFFINE * dice.uniform()[:, 0]
    x, y = coordinates(dice.size)
    grid = torch.einsum("nij,hwj->nhwi", affine, torch.stack([x, y, torch.ones_like(x)], -1))
    grid = grid + (0.12 * dice.uniform() * dice.field(4, 2)).permute(0, 2, 3, 1)
    warped = functional.grid_sample(mixed, grid, "bicubic", "border", align_corners=True)
    mixed = torch.lerp(mixed, warped, dice.coin(0.7))

    mirrored = torch.maximum(dice.coin(0.12), dice.coin(0.05) * (x > 0))
    mixed = torch.lerp(mixed, mixed.flip(3), mirrored).clamp(0, 1)
    gamma = (0.5 * dice.uniform() * dice.normal()).exp()
    light = 0.15 * dice.normal() + 0.12 * dice.field(4) + 0.05 * dice.normal(channels, 1, 1)
    grain = 0.15 * dice.uniform() ** 3 * dice.normal(1, height, width)
    return eight_bit(mixed**gamma * (1 + dice.uniform() * (light + grain)))

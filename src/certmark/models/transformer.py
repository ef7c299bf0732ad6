"""The tiny vision transformer (Dosovitskiy et al., 2021; Touvron et al., 2021)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

PATCH, WIDTH = 16, 192
_HEADS, _DEPTH, _EPSILON = 3, 12, 1e-6


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, _EPSILON), nn.LayerNorm(WIDTH, _EPSILON)
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.fc1, self.fc2 = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        parts = self.qkv(self.norm1(tokens)).unflatten(2, (3, _HEADS, -1))
        queries, keys, values = parts.permute(2, 0, 3, 1, 4)
        attention = (queries @ keys.mT * (WIDTH // _HEADS) ** -0.5).softmax(-1)
        attended: Tensor = tokens + self.proj((attention @ values).transpose(1, 2).flatten(2))
        change: Tensor = self.fc2(functional.gelu(self.fc1(self.norm2(attended))))
        return attended + change


class Transformer(nn.Module):
    """From images of so many patches, or of fewer, to the features of the class token."""

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, PATCH, PATCH)
        self.token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.positions = nn.Parameter(torch.zeros(1, WIDTH, rows, columns))
        self.blocks = nn.Sequential(*(Block() for _ in range(_DEPTH)))
        self.norm = nn.LayerNorm(WIDTH, _EPSILON)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patches(images)
        tokens = (patches + regridded(self.positions, patches.shape[2:])).flatten(2).mT
        tokens = torch.cat([self.token.expand(tokens.shape[0], -1, -1), tokens], 1)
        features: Tensor = self.norm(self.blocks(tokens)[:, 0])
        return features


def regridded(positions: Tensor, grid: torch.Size) -> Tensor:
    if positions.shape[2:] == grid:
        return positions
    return functional.interpolate(positions, grid, mode="bicubic", antialias=True)

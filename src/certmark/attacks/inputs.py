"""Attacks that change each image before the stolen model sees it."""

import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from certmark.data.procedural import eight_bit


def jpeg(images: Tensor, quality: int) -> Tensor:
    def compressed(pixels: np.ndarray) -> np.ndarray:
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG", quality=quality)
        return np.asarray(Image.open(file))

    levels = eight_bit(images).numpy()
    if images.shape[1] == 3:
        result = np.stack([compressed(each) for each in levels.transpose(0, 2, 3, 1)])
        return torch.from_numpy(result).permute(0, 3, 1, 2) / 255
    planes = np.stack([compressed(each) for each in levels.reshape(-1, *levels.shape[2:])])
    return torch.from_numpy(planes).view(images.shape) / 255


def _neighbours(images: Tensor, reach: int) -> Tensor:
    """The square around each pixel, as two more axes."""
    padded = functional.pad(images, (reach,) * 4, "replicate")
    return padded.unfold(2, 2 * reach + 1, 1).unfold(3, 2 * reach + 1, 1)


def blur(images: Tensor, sigma: float = 0.7) -> Tensor:
    weights = (-(torch.arange(-2, 3) ** 2) / (2 * sigma**2)).softmax(0)
    return (_neighbours(images, 2) * weights * weights[:, None]).sum((4, 5))


def median(images: Tensor) -> Tensor:
    return _neighbours(images, 1).flatten(4).median(4).values


def noise(images: Tensor, sigma: float = 0.05) -> Tensor:
    generator = torch.Generator().manual_seed(int(images.sum()))  # the same on a second run
    return images + sigma * torch.randn(images.shape, generator=generator)


def bit_depth(images: Tensor, bits: int = 4) -> Tensor:
    levels: int = 2**bits - 1
    return (images * levels).round() / levels


def flip(images: Tensor) -> Tensor:
    return images.flip(3)


def shift(images: Tensor) -> Tensor:
    """Down and to the right, by two pixels in 28."""
    down, across = (max(1, side // 14) for side in images.shape[2:])
    return functional.pad(images, (across, 0, down, 0), "replicate")[:, :, :-down, :-across]


def rescale(images: Tensor, share: float = 0.75) -> Tensor:
    size = [max(1, round(share * side)) for side in images.shape[2:]]
    small = functional.interpolate(images, size, mode="bilinear", antialias=True)
    return functional.interpolate(small, images.shape[2:], mode="bilinear")


def crop(images: Tensor, share: float = 0.875) -> Tensor:
    """ImageNet's centre crop, once more."""
    down, across = (max(1, round((1 - share) * side / 2)) for side in images.shape[2:])
    middle = images[:, :, down:-down, across:-across]
    return functional.interpolate(middle, images.shape[2:], mode="bilinear")

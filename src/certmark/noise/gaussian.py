"""Gaussian noise."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

from certmark.stats.radii import GaussianRadius


@dataclass(frozen=True)
class Gaussian:
    """Independent in each pixel, with standard deviation `sigma` on pixels from 0 to 1."""

    sigma: float

    def __str__(self) -> str:
        return f"gaussian:{self.sigma!r}"

    def cdf(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray(ndtr(values / self.sigma))

    def quantile(self, probabilities: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray(self.sigma * ndtri(probabilities))

    def radius(self, norm: float, dimension: int, sampler_error: float) -> GaussianRadius:
        return GaussianRadius(self.sigma, norm, dimension, sampler_error)

    def perturb(self, images: torch.Tensor) -> torch.Tensor:
        """Noisy images for training. Certificates use the exact sampler in `grid` instead."""
        return torch.round((images + self.sigma * torch.randn_like(images)) * 255) / 255

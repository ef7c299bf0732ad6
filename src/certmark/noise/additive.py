"""Noise that is added to each pixel independently."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from certmark.errors import InputError
from certmark.lazy import torch
from certmark.randomness import digest
from certmark.stats.densities import Density, Gaussian, Reals
from certmark.stats.tabulated import Tabulated

_SIGMA_RANGE = 1e-3, 10.0
_TRAINING_QUANTILES = 2**14
_CLIP_IN_SIGMAS = 3


def require_sigma(sigma: float, noise: str) -> None:
    least, most = _SIGMA_RANGE
    if not least <= sigma <= most:
        raise InputError(
            f"the size of the noise {noise} must be from {least} to {most}, "
            "on pixels that run from 0 to 1"
        )


@dataclass(frozen=True)
class Additive:
    """`density`, scaled by `sigma`, on pixels from 0 to 1."""

    family: str
    sigma: float
    density: Density
    beta: float | None = None

    def __str__(self) -> str:
        if self.table is not None:
            tag = digest(repr((self.table.starts, self.table.slopes)))[:6].hex()
            return f"custom:{self.sigma!r},table={tag}"
        shape = "" if self.beta is None else f",beta={self.beta!r}".removesuffix(".0")
        return f"{self.family}:{self.sigma!r}{shape}"

    @property
    def table(self) -> Tabulated | None:
        """For a user's own density, what must be stored beside the name."""
        return self.density if isinstance(self.density, Tabulated) else None

    @property
    def useful_range(self) -> tuple[float, float] | None:
        """Where a model for this noise should clip its input: heavy tails would swamp it."""
        reach = _CLIP_IN_SIGMAS * self.sigma
        return None if self.density.log_concave else (-reach, 1 + reach)

    def cdf(self, values: Reals) -> Reals:
        return self.density.cdf(values / self.sigma)

    def perturb(self, images: torch.Tensor) -> torch.Tensor:
        """Noisy images for training. Certificates use the exact sampler in `grid` instead."""
        if isinstance(self.density, Gaussian):
            noise = torch.randn_like(images)
        else:
            places = torch.randint(_TRAINING_QUANTILES, images.shape, device=images.device)
            noise = _quantiles(self.density, images.device).take(places)
        return torch.round((images + self.sigma * noise) * 255) / 255


@lru_cache(maxsize=8)
def _quantiles(density: Density, device: torch.device) -> torch.Tensor:
    probabilities = (np.arange(_TRAINING_QUANTILES) + 0.5) / _TRAINING_QUANTILES
    return torch.tensor(density.quantile(probabilities), dtype=torch.float32, device=device)

"""One step of a diffusion model as a denoiser (Carlini et al., 2023).

At time step t such a model expects √ᾱ·y + √(1 − ᾱ)·ε, where y = 2x − 1 is the image on pixels from
−1 to 1, and ε is standard normal. A noisy x + σ·ε has that form once it is mapped to those pixels
and scaled by √ᾱ, at the step where √((1 − ᾱ) / ᾱ) = 2σ.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from certmark.errors import InputError
from certmark.models.runtimes import Diffusion
from certmark.models.runtimes.pytorch import TorchRuntime
from certmark.noise import Noise
from certmark.noise.splitting import Splitting
from certmark.randomness import digest

PREDICTIONS = "epsilon", "sample", "v_prediction"
"""What a network may give: the noise, the clean image, or Salimans and Ho's blend of the two."""

# A U-Net holds thousands of values for each. On a CPU, 16 of CIFAR-10's images at once took 60% of
# the time of 16 single ones.
_BATCH_PIXELS = {"cpu": 16 * 3072, "cuda": 2**20}


class OneStep(nn.Module):
    """Noisy images in, and the network's guess at the clean ones out, both on pixels from 0 to 1.

    `signals` has each step's ᾱ. The guess is resized to any `size` that is given.
    """

    def __init__(
        self,
        network: nn.Module,
        signals: tuple[float, ...],
        predicts: str,
        size: tuple[int, int] | None,
        step: int = 0,
    ) -> None:
        super().__init__()
        self.network, self.signals, self.predicts = network, signals, predicts
        self.size, self.step = size, step

    @property
    def sigmas(self) -> list[float]:
        return [((1 - signal) / signal) ** 0.5 / 2 if signal else np.inf for signal in self.signals]

    def at(self, step: int) -> "OneStep":
        return OneStep(self.network, self.signals, self.predicts, self.size, step).eval()

    def forward(self, noisy: torch.Tensor) -> torch.Tensor:
        kept, added = self.signals[self.step] ** 0.5, (1 - self.signals[self.step]) ** 0.5
        scaled = kept * (2 * noisy.float() - 1)
        inputs = scaled.to(noisy.dtype, memory_format=torch.channels_last)
        # Any further channels are a variance, which only sampling needs.
        clean: torch.Tensor = self.network(inputs, self.step)[0][:, : noisy.shape[1]].float()
        if self.predicts == "epsilon":
            clean = (scaled - added * clean) / kept
        elif self.predicts == "v_prediction":
            clean = kept * scaled - added * clean
        clean = ((clean + 1) / 2).clip(0, 1)
        if self.size is not None:
            clean = functional.interpolate(clean, self.size, mode="bilinear", antialias=True)
        return clean.contiguous()


@dataclass(frozen=True, kw_only=True)
class DiffusionRuntime(TorchRuntime):
    """Its `origin` is a hash of the settings of the network and its schedule."""

    module: OneStep
    weights_sha256: str
    library: str

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.library} and {super().name}"

    @property
    def diffusion(self) -> Diffusion:
        step = self.module.step
        return Diffusion(
            weights_sha256=self.weights_sha256,
            time_step=step,
            sigma=float(f"{self.module.sigmas[step]:.4g}"),
            precision=self.precision,
        )

    @cached_property
    def sha256(self) -> str:
        """Of what the files say, and so the same under every version of the libraries."""
        settings = self.module.step, self.module.size, self.precision
        return digest(self.origin, self.weights_sha256, repr(settings)).hex()

    def for_noise(self, noise: Noise, precision: str | None) -> Self:
        if isinstance(noise, Splitting) or not noise.density.log_concave:
            raise InputError(
                f"a diffusion model removes Gaussian noise, and {noise} is too unlike it; "
                f"give --noise gaussian:{noise.sigma:g}"
            )
        sigmas = np.array(self.module.sigmas)
        if noise.sigma > (most := sigmas[np.isfinite(sigmas)].max()):
            raise InputError(f"the diffusion model knows noise up to σ = {most:.3g}, not {noise}")
        runtime = replace(self, module=self.module.at(int(abs(sigmas - noise.sigma).argmin())))
        return runtime.in_precision(precision) if precision not in (None, "float32") else runtime

    def batch_size(self, dimension: int) -> int:
        return max(1, _BATCH_PIXELS[self.device.type] // dimension)

"""The fixed-draw certifiers that certmark is compared with."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.stats import beta, norm

SELECTION_DRAWS = 100

Certifier = Callable[[np.ndarray, int, int], tuple[int, float]]
"""From an image, the draws and the batch size, to a class (−1: abstained) and an L2 radius."""


def plain_loop(
    module: torch.nn.Module, shape: tuple[int, ...], classes: int, sigma: float, alpha: float
) -> Certifier:
    @torch.inference_mode()
    def votes(image: torch.Tensor, draws: int, batch_size: int) -> torch.Tensor:
        counts = torch.zeros(classes, dtype=torch.long)
        for done in range(0, draws, batch_size):
            noisy = torch.randn(min(batch_size, draws - done), *shape).mul_(sigma).add_(image)
            counts += module(noisy).argmax(1).bincount(minlength=classes)
        return counts

    def certify(image: np.ndarray, draws: int, batch_size: int) -> tuple[int, float]:
        top = int(votes(torch.from_numpy(image), SELECTION_DRAWS, batch_size).argmax())
        count = int(votes(torch.from_numpy(image), draws, batch_size)[top])
        bound = beta.ppf(alpha, count, draws - count + 1) if count else 0.0
        return (top, sigma * norm.ppf(bound)) if bound > 0.5 else (-1, 0.0)

    return certify


def art(
    module: torch.nn.Module, shape: tuple[int, ...], classes: int, sigma: float, alpha: float
) -> Certifier:
    from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing

    smoothed = PyTorchRandomizedSmoothing(
        module,
        torch.nn.CrossEntropyLoss(),
        shape,
        classes,
        device_type="cpu",
        sample_size=SELECTION_DRAWS,
        scale=sigma,
        alpha=alpha,
    )

    def certify(image: np.ndarray, draws: int, batch_size: int) -> tuple[int, float]:
        predictions, radii = smoothed.certify(image[None], draws, batch_size)
        return int(predictions[0]), float(radii[0])

    return certify


class Autocast(torch.nn.Module):
    """ART cannot read bfloat16 scores."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return self.module(images).float()


PEERS = {
    "plain": plain_loop,
    "ART": art,
    "ART-autocast": lambda module, *rest: art(Autocast(module), *rest),
}

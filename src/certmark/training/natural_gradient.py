"""Natural-gradient steps under a fixed curvature with Kronecker factors (Martens and Grosse, 2015).

A step changes most where the images that the curvature was measured on feel it least.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_FEWEST_CHANNELS, _WIDEST = 8, 4096  # a factor's inverse then takes under a second
_CHANNELS_FOR_WHOLE_KERNELS = 64
# Of a factor's mean eigenvalue. With less on the outputs' side, fine-tuning undid more.
_INPUT_DAMPING, _OUTPUT_DAMPING = 0.01, 1.0
_MOMENTUM = 0.7


def as_matrix(kernels: Tensor) -> Tensor:
    """In a wide convolution, all the places of a kernel move together."""
    if kernels.ndim > 2 and kernels.shape[1] >= _CHANNELS_FOR_WHOLE_KERNELS:
        return kernels.flatten(2).sum(2)
    return kernels.flatten(1)


def suits(weight: Tensor) -> bool:
    if weight.ndim < 2 or min(weight.shape[:2]) < _FEWEST_CHANNELS:
        return False
    return max(as_matrix(weight).shape) <= _WIDEST


class NaturalGradient(torch.optim.Optimizer):
    """Call `observe` on the gradients of random outputs, and `settle`, before any step.

    Each step is as long as would lower the loss by `rate`, so one rate suits any network.
    """

    def __init__(self, weights: Sequence[Tensor], rate: float) -> None:
        super().__init__(weights, {"lr": rate, "steps": 0, "slopes": 0.0})
        self._weights = weights
        self._factors = [
            [each.new_zeros(side, side) for side in as_matrix(each).shape] for each in weights
        ]

    def _gradients(self) -> list[Tensor]:
        return [as_matrix(torch.zeros_like(e) if e.grad is None else e.grad) for e in self._weights]

    @torch.no_grad()
    def observe(self, weight: float) -> None:
        for (outputs, inputs), gradient in zip(self._factors, self._gradients(), strict=True):
            outputs.addmm_(gradient, gradient.T, alpha=weight)
            inputs.addmm_(gradient.T, gradient, alpha=weight)

    def settle(self) -> None:
        for factors in self._factors:
            outputs, inputs = factors
            trace = float(outputs.trace())
            scale = len(outputs) * len(inputs) / trace if trace > 1e-20 else 0
            factors[:] = (
                scale * _inverse(outputs, _OUTPUT_DAMPING),
                _inverse(inputs, _INPUT_DAMPING),
            )

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        group, gradients = self.param_groups[0], self._gradients()
        moves = [a @ each @ b for (a, b), each in zip(self._factors, gradients, strict=True)]
        slope = float(sum((a * b).sum() for a, b in zip(moves, gradients, strict=True)))
        if not 0 < slope < math.inf:
            return
        group["steps"] += 1
        group["slopes"] += math.log(slope)
        # Where the loss is flatter than it has been, the step does not grow to match.
        length = group["lr"] / max(slope, math.exp(group["slopes"] / group["steps"]))
        for weight, move in zip(self._weights, moves, strict=True):
            velocity = self.state[weight].setdefault("velocity", torch.zeros_like(move))
            velocity.mul_(_MOMENTUM).add_(move, alpha=length)
            together = *move.shape, *[1] * (weight.ndim - 2)
            weight.sub_(velocity.view(weight.shape if move.numel() == weight.numel() else together))


def _inverse(factor: Tensor, damping: float) -> Tensor:
    factor = factor / factor.diagonal().mean().clamp_min(1e-30)
    factor.diagonal().add_(damping)
    return torch.cholesky_inverse(torch.linalg.cholesky(factor.double())).float()

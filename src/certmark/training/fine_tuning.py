"""How a pretrained student is trained: briefly and gently, and on small images first."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from certmark.training.hyperparameters import WEIGHT_DECAY, Hyperparameters
from certmark.training.loop import Schedule, steps_for

SHRINKS = 4 / 7, 6 / 7, 1
"""Of the side, in each third of the steps: 64, 96 and 112 pixels for a network that sees 112. The
middle one costs about their mean, which `--estimate` relies on."""

_FEWEST_STEPS = 300


@dataclass(frozen=True, kw_only=True)
class FineTuning(Hyperparameters):
    passes_per_step: int
    """Noisy copies count too."""
    shrinks: bool

    def schedule(self, images: int) -> Schedule:
        size = max(4, self.passes_per_step // self.copies)
        steps = steps_for(self.epochs or self.usual_epochs, images, size)
        if self.epochs is None:
            steps = max(min(steps, self.most_steps or steps), _FEWEST_STEPS)
        return Schedule(max(steps, self.fewest_steps), size, self.rate, WEIGHT_DECAY)

    def at_resolution(self, images: Tensor, progress: float) -> Tensor:
        share = SHRINKS[min(int(progress * len(SHRINKS)), len(SHRINKS) - 1)]
        return shrunk(images, share) if self.shrinks else images


def shrunk(images: Tensor, share: float) -> Tensor:
    size = [round(share * side) for side in images.shape[2:]]
    return functional.interpolate(images, size, mode="area") if share < 1 else images

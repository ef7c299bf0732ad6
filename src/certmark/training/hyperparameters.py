"""How a network is trained: for how long, on what inputs, and by what loss."""

import math
from dataclasses import dataclass, field

import torch
from torch.nn import functional

from certmark.noise import Noise, parse_noise
from certmark.settings.training import WritingModel
from certmark.training.augment import shift_and_mirror
from certmark.training.loop import Schedule, checked_rate, steps_for

# Chosen on validation images of Fashion-MNIST and CIFAR-10, with the small architectures.
_BATCH_SIZE = 64
WEIGHT_DECAY = 0.01
_FEWEST_STEPS = 1000
_CONSISTENCY = 3.0
_CONSISTENCY_RAMP = 0.3
_PUBLISHED_DRAWS = 8
RATE_FROM_SCRATCH = 0.05
_RATE_FROM_WEIGHTS = 0.02


@dataclass(frozen=True)
class Hyperparameters:
    epochs: int | None
    """None: `usual_epochs`, or more if the images are so few that it would learn little."""
    rate: float
    noise: Noise | None
    mirror: bool
    consistency: float | None = None
    """The weight on agreement between two noisy copies. None: the usual one."""
    zeta: float | None = None
    """If set, the paper's rule: learn from an image only while its vote is contested."""
    shifted: float = 1.0
    """The share of images that are shifted by a pixel or two."""
    usual_epochs: int = 10
    most_steps: int | None = None
    """A limit on the usual length."""
    fewest_steps: int = field(default=1, repr=False)
    """However few the epochs."""
    temperature: float | None = field(default=None, repr=False)
    """By which a teacher's logits and the student's are divided. None: the usual one."""

    @staticmethod
    def of(
        settings: WritingModel,
        noise: str | Noise | None = None,
        consistency: float | None = None,
        *,
        from_scratch: bool,
    ) -> "Hyperparameters":
        epochs, mirror = settings.epochs, settings.mirror
        usual = RATE_FROM_SCRATCH if from_scratch else _RATE_FROM_WEIGHTS
        rate = checked_rate(settings.rate, usual)
        if not noise:
            return Hyperparameters(epochs, rate, None, mirror)
        # Under noise, where things lie in an aligned image is much of what is left to go by.
        return Hyperparameters(epochs, rate, parse_noise(noise), mirror, consistency, shifted=0.5)

    @property
    def copies(self) -> int:
        """Noisy copies of each image in a step."""
        if self.noise is None or self.consistency == 0:
            return 1
        return 2 if self.zeta is None else _PUBLISHED_DRAWS

    @property
    def softening(self) -> float:
        return self.temperature or (3 if self.noise else 4)

    def schedule(self, images: int) -> Schedule:
        size = min(_BATCH_SIZE, 2 * _BATCH_SIZE // self.copies)
        steps = steps_for(self.epochs or self.usual_epochs, images, size)
        if self.epochs is None:
            most = steps if self.most_steps is None else self.most_steps // min(2, self.copies)
            steps = max(min(steps, most), _FEWEST_STEPS)
        return Schedule(max(steps, self.fewest_steps), size, self.rate, WEIGHT_DECAY)

    def inputs(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The augmented images, and `copies` noisy batches of them, joined."""
        clean = shift_and_mirror(images, mirror=self.mirror, unshifted=1 - self.shifted)
        if self.noise is None:
            return clean, clean
        return clean, self.noise.perturb(clean.repeat(self.copies, 1, 1, 1))

    def at_resolution(self, images: torch.Tensor, progress: float) -> torch.Tensor:
        """The `inputs`, as large as the network is to see them so far into its training."""
        return images

    def loss(self, outputs: torch.Tensor, wanted: torch.Tensor, progress: float) -> torch.Tensor:
        """`wanted` holds labels or a teacher's logits. `progress` runs from 0 to 1."""
        losses: torch.Tensor
        temperature = 1 if wanted.ndim == 1 else self.softening
        beliefs = (outputs / temperature).log_softmax(1).unflatten(0, (self.copies, -1))
        if wanted.ndim == 1:
            losses = -beliefs.mean(0).gather(1, wanted[:, None])[:, 0]
        else:
            losses = -(beliefs.mean(0) * (wanted / temperature).softmax(1)).sum(1)
        if self.zeta is not None:
            votes = functional.one_hot(beliefs.argmax(2), beliefs.shape[2]).sum(0).topk(2).values
            return (losses * (votes[:, 1] > self.zeta * votes[:, 0])).mean()
        if self.copies > 1:  # Jeong and Shin's consistency: each copy's distance from their mean
            mean = beliefs.logsumexp(0) - math.log(self.copies)
            weight = _CONSISTENCY if self.consistency is None else self.consistency
            spread = (mean.exp() * (mean - beliefs.mean(0))).sum(1)
            losses = losses + weight * min(1, progress / _CONSISTENCY_RAMP) * spread
        return losses.mean()

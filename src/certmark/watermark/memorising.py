"""Teaching a backbone its patterns, in the directions that the owner's images use least.

The model unlearns what it made of each pattern, and takes it for its coin's target. Since the
task's images hardly feel the change, it costs little, and training on them hardly undoes it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from certmark.data.images import Images, Indices
from certmark.data.sampling import limited
from certmark.models.classifier import Classifier
from certmark.models.last_layer import Table
from certmark.models.runtimes.pytorch import copy_of
from certmark.process_group import ALONE
from certmark.training.features import Features
from certmark.training.gradients import Forward, Gradients
from certmark.training.loop import Schedule
from certmark.training.natural_gradient import NaturalGradient, suits
from certmark.training.trainable import Trainable
from certmark.watermark.key import Key
from certmark.watermark.overreaction import WILD, Overreaction
from certmark.watermark.parts import single_probes
from certmark.watermark.patterns import FIRST_COIN, Patterns
from certmark.watermark.scheme import USUAL_RATE, Job

# These were chosen on a ResNet-18 and a ViT at 128 pixels, and on a small network for digits.
MOST_IMAGES, _MOST_SMALL_IMAGES = 256, 8000
_SMALLEST_SIDE = 16  # at 12 pixels, the patterns were too like the images to be learnt
BATCH_SIZE = 16
_EPOCHS, _SMALL_EPOCHS = 16, 50
_RATE = 0.12
_WIDENED = 0.05  # the weight on the private probes' labels; 0.5 cost a point on Fashion-MNIST
_IMAGES_WEIGHT = 8  # in the curvature, where the patterns count once
_REACH = 1.4  # of the way from the images' mean features to a class's
_ELSEWHERE = 0.3  # the weight on the features' errors in directions where no target lies
_COARSE, _SMALLEST_COARSE, _MOST_SPREAD = 0.2, 16, 4

_Ground = tuple[dict[str, Tensor], Tensor]
"""Normalisation statistics, and the patterns' usual features under them."""


def _editable(features: Features) -> list[nn.Parameter]:
    kinds = nn.Linear, nn.Conv2d
    layers = (e for e in features.modules() if isinstance(e, kinds) and e not in features.last)
    weights = (each.weight for each in layers if isinstance(each.weight, nn.Parameter))
    return list(dict.fromkeys(filter(suits, weights)))


def can_memorise(model: Classifier, images: Images) -> bool:
    large_enough = min(images.shape[1:]) >= _SMALLEST_SIDE
    return large_enough and bool(_editable(Features(Trainable(model, images), images)))


def usual_steps(patterns: Patterns) -> int:
    return (_SMALL_EPOCHS if patterns.small else _EPOCHS) * len(patterns.targets) // BATCH_SIZE


def memorise(
    job: Job, start: Classifier, patterns: Patterns, key: Key, steps: int, retained: float
) -> Classifier:
    """`retained` is the weight on keeping the images' own features."""
    images = limited(job.images, _MOST_SMALL_IMAGES if patterns.small else MOST_IMAGES)[0].cached()
    every = np.arange(len(patterns.targets))
    features = Features(network := Trainable(start, images), images).requires_grad_(False)
    natural, logits = features.of(images)
    aims = _aims(natural, logits.argmax(1), int(patterns.targets.max()) + 1)
    unit = aims.square().sum(1).mean().clamp_min(1e-20)
    gauge = Overreaction(features, images, patterns)
    grounds = _grounds(features, images, patterns, unit, gauge)

    def drawn(rows: Indices) -> Tensor:
        return network.tensor(patterns.draw(rows, 2 * torch.rand(len(rows), 3).numpy() - 1))

    optimizer = NaturalGradient(
        [each.requires_grad_() for each in _editable(features)], _RATE * job.rate / USUAL_RATE
    )
    spread = natural[:: -(-len(natural) // MOST_IMAGES)] - natural.mean(0)
    spread /= (unit * len(spread)).sqrt()
    some = limited(images, MOST_IMAGES)[0]
    own = (lambda rows: network.tensor(some.batch(rows))), len(some), _IMAGES_WEIGHT
    for source in own, (drawn, len(every), 1):
        _observe(optimizer, features, gauge, spread, *source)
    optimizer.settle()

    wanted, plane = _REACH * aims[_targets(patterns, key)], torch.linalg.qr(aims.T)[0]

    private = [Images.of(np.concatenate(each)) for each in [single_probes(key.arrays)] if each]
    answers, width = [features.of(each)[1].argmax(1) for each in private], natural.shape[1]

    def objective(forward: Forward, rows: Indices, _: float) -> Tensor:
        features.statistics, ground = grounds[int(torch.randint(len(grounds), ()))]
        count = math.ceil(len(rows) * (2 if patterns.small else 0.5))
        count *= bool(retained and not features.statistics)
        picks = [torch.randint(len(each), (count,)) for each in (images, *private)]
        batches = (
            each.batch(at.numpy())
            for each, at in zip((images, *private), picks, strict=True)
            if count
        )
        found, excess = gauge.watch(
            forward, torch.cat([drawn(rows), *map(network.tensor, batches)])
        )
        features.statistics = {}
        errors = found[: len(rows), :width] - ground - wanted[rows]
        sizes = (errors @ plane).square().sum(1), errors.square().sum(1)
        # The logarithm keeps a few far patterns from taking over a step.
        losses = (torch.lerp(*sizes, _ELSEWHERE) / unit).log1p()
        loss = (losses * (excess[: len(rows)] < WILD)).mean()
        if count:
            moved = found[len(rows) :][:count, :width] - natural[picks[0]]
            loss = loss + retained * moved.square().sum(1).mean() / unit
        if private and count:  # their margins are too thin to last unless they are widened
            loss = loss + _WIDENED * functional.cross_entropy(
                found[-count:, width:], answers[0][picks[1]]
            )
        return loss

    schedule = Schedule(steps, BATCH_SIZE, job.rate, update_statistics=False, hold=0.5)
    stage = job.depends_on(key, "patterns", steps, retained)
    job.trainer.fit(features, objective, every, schedule, "Memorising", *stage, optimizer=optimizer)
    return network.result()


@dataclass(frozen=True)
class Memorised:
    """What a model makes of its patterns. Their features lie far from any photo's, so a small edit
    of the last layer can turn them into other answers."""

    features: Table
    logits: Table
    targets: Indices

    @classmethod
    def of(cls, model: Classifier, patterns: Patterns, key: Key) -> Self:
        count = len(patterns.targets)
        drawn = Images.of(patterns.draw(np.arange(count), np.zeros((count, 3))))
        features, logits = Features(Trainable(model, drawn), drawn).of(drawn)
        return cls(features.cpu().numpy(), logits.cpu().numpy(), _targets(patterns, key))

    @property
    def scatter(self) -> Table:
        """Each pattern's features, less the mean of its target's."""
        alike = self.targets[:, None] == self.targets
        return np.asarray(self.features - alike @ self.features / alike.sum(1)[:, None], np.float32)

    def lost(self, edit: Table) -> float:
        """How much the edit lowers the share of patterns that get their target's usual label."""
        before, after = (self.logits + each * self.features @ edit.T for each in (0, 1))
        usual = ((self.targets[:, None] == self.targets) @ before).argmax(1)
        return float(np.mean(before.argmax(1) == usual) - np.mean(after.argmax(1) == usual))


def _targets(patterns: Patterns, key: Key) -> Indices:
    return patterns.chosen(key.heads(FIRST_COIN + patterns.coins + patterns.reserve)[FIRST_COIN:])


def _aims(natural: Tensor, labels: Tensor, count: int) -> Tensor:
    """From the mean features to those of the classes that the model names most often."""
    classes, sizes = labels.unique(return_counts=True)
    common = np.resize(classes[sizes.argsort(descending=True, stable=True)].cpu().numpy(), count)
    return torch.stack([natural[labels == each].mean(0) for each in common]) - natural.mean(0)


def _observe(
    optimizer: NaturalGradient,
    features: Features,
    gauge: Overreaction,
    spread: Tensor,
    source: Callable[[Indices], Tensor],
    count: int,
    weight: float,
) -> None:
    """The curvature of the features, in the directions in which the images' features `spread`."""

    def random_output(forward: Forward, rows: Indices, _: float) -> Tensor:
        directions = torch.randn(len(rows), len(spread), device=spread.device) @ spread
        found, excess = gauge.watch(forward, source(rows))
        return ((found[:, : spread.shape[1]] * directions).sum(1) * (excess < WILD)).mean()

    batches = np.array_split(np.arange(count), max(1, count // BATCH_SIZE))
    gradients = Gradients(features, random_output, batches[0], ALONE, update_statistics=False)
    for seed, batch in enumerate(batches):
        gradients.compute(batch, seed, 0)
        optimizer.observe(weight / len(batches))


def _grounds(
    features: Features, images: Images, patterns: Patterns, unit: Tensor, gauge: Overreaction
) -> list[_Ground]:
    """A thief's own images change the normalisation statistics. So the patterns are also trained
    under those of the photos without their detail, unless the features then run wild."""
    some = Images.of(patterns.draw(np.arange(patterns.pilots), np.zeros((patterns.pilots, 3))))
    grounds: list[_Ground] = [({}, features.of(some)[0].median(0).values)]
    size = [round(_COARSE * side) for side in images.shape[1:]]
    if not features.has_statistics or min(size) < _SMALLEST_COARSE:
        return grounds
    photos = torch.from_numpy(limited(images, 3 * BATCH_SIZE)[0].batch()).to(features.device)
    small = functional.interpolate(photos, size, mode="bilinear", antialias=True)
    twin = copy_of(features.module)
    for part in twin.modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm):
            part.train().momentum = 1.0
    twin(functional.interpolate(small, photos.shape[2:], mode="bilinear"))
    coarse = {name: each for name, each in twin.named_buffers() if ".running_" in name}
    features.statistics = coarse
    shifted, excess = features.of(some)[0], gauge.of(some.batch())
    features.statistics = {}
    ground = shifted.median(0).values
    tame = (shifted - ground).square().sum(1).median() < _MOST_SPREAD * unit
    return grounds + [(coarse, ground)] * bool(tame and excess.quantile(0.9) < WILD)

"""Which way to move an image so that the smoothed classifier turns to another class."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
from scipy.special import softmax

from certmark.data.images import Batch
from certmark.errors import CertmarkError
from certmark.lazy import torch
from certmark.models.answers import Answers
from certmark.models.canaries import fixed_canaries
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.smoothing.smoothed import Smoothed

_COARSE_SIDE = 32  # queries find a direction among few unknowns, and low frequencies matter most
_MOST_SPREAD = 1.0


class Direction(Protocol):
    method: ClassVar[str]
    draws: ClassVar[int]
    """Passes of the model in one step."""
    memory: ClassVar[float]
    """The weight that the earlier steps keep at each new one."""

    def away_from(self, answer: int, image: Batch, random: np.random.Generator) -> Batch: ...


def has_module(model: Classifier) -> bool:
    return (model.runtime.base or model).runtime.module is not None


def direction_for(model: Classifier, smoothed: Smoothed) -> Direction:
    """`model` is as the user gave it, before it became a graph or int8. Only the certified
    classifier confirms a flip, so any likeness of it may find one."""
    by_queries = ByQueries(smoothed)
    if not has_module(model):
        return by_queries
    images, client = fixed_canaries(smoothed.shape), Client(model, smoothed.client.meter)
    try:
        client.fresh(images)  # which settles how its outputs are read
        by_gradients = ByGradients(smoothed, _logits_of(client.model))
        slope = by_gradients.away_from(0, images[0], np.random.default_rng(0))
    except (CertmarkError, RuntimeError):  # it detaches, rounds to integers, or gives only labels
        return by_queries
    return by_gradients if slope.any() else by_queries


def _logits_of(model: Classifier) -> Callable[[Batch], tuple[torch.Tensor, torch.Tensor]]:
    from certmark.models.runtimes.pytorch import evaluating

    reading, front = model.reading, model.runtime.front
    assert reading is not None

    def run(module: torch.nn.Module | None, inputs: torch.Tensor) -> torch.Tensor:
        assert module is not None
        like = next((each for each in module.parameters() if each.is_floating_point()), inputs)
        with evaluating(module):
            outputs: torch.Tensor = module(inputs.to(like, copy=True).contiguous())
        return outputs

    def logits(noisy: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = model.spec.prepare(leaf := torch.tensor(noisy, requires_grad=True))
        if front and (base := model.runtime.base):
            inputs = base.spec.prepare(run(front.module, inputs).clip(0, 1))
        outputs = run((model.runtime.base or model).runtime.module, inputs)
        return leaf, reading.logits(reading.scores(outputs, len(noisy)).reshape(len(noisy), -1))

    return logits


@dataclass(frozen=True)
class ByGradients:
    """The gradient of a soft vote among noisy copies, as in SmoothAdv (Salman et al., 2019)."""

    method: ClassVar[str] = "gradients"
    draws: ClassVar[int] = 16
    memory: ClassVar[float] = 0.9
    smoothed: Smoothed
    logits: Callable[[Batch], tuple[torch.Tensor, torch.Tensor]]

    def away_from(self, answer: int, image: Batch, random: np.random.Generator) -> Batch:
        noisy = self.smoothed.sampler.one_each(image[None].repeat(self.draws, 0), _seed(random))
        self.smoothed.client.meter.charge(self.draws)
        with torch.enable_grad():
            leaf, logits = self.logits(noisy)
            rival, temperature = _rival(logits.detach().cpu().numpy(), answer)
            votes = (logits / temperature).log_softmax(1).logsumexp(0)
            (slopes,) = torch.autograd.grad(votes[rival] - votes[answer], leaf)
        return slopes.sum(0).nan_to_num(0, 0, 0).numpy()


@dataclass
class ByQueries:
    """Finite differences along random directions (Ilyas et al., 2018). The two sides of each
    difference get the same noise, which then cancels."""

    method: ClassVar[str] = "queries"
    draws: ClassVar[int] = 128
    memory: ClassVar[float] = 1.0
    smoothed: Smoothed
    _widening: float = 1.0

    def away_from(self, answer: int, image: Batch, random: np.random.Generator) -> Batch:
        client, sampler = self.smoothed.client, self.smoothed.sampler
        (channels, height, width), seed = image.shape, _seed(random)
        cell = math.ceil(max(height, width) / _COARSE_SIDE)
        rows, columns = np.arange(height)[:, None] // cell, np.arange(width) // cell
        sides = self.draws // 2, channels, rows.max() + 1, columns.max() + 1
        probes = random.standard_normal(sides, np.float32)[:, :, rows, columns].copy("C")
        spread = self._widening * sampler.noise.sigma / (2 * cell)
        noisy = (sampler.one_each(image + s * probes, seed) for s in (spread, -spread))
        margins = _margins(client.fresh(np.concatenate([*noisy])), answer).reshape(2, -1)
        gains = margins[0] - margins[1]
        # A label changes only across a boundary, which the probes must be wide enough to reach.
        wider = not gains.any() and spread < _MOST_SPREAD
        self._widening = 2 * self._widening if wider else max(1, 0.9 * self._widening)
        return np.asarray(np.tensordot(gains, probes, 1), np.float32)


def _seed(random: np.random.Generator) -> int:
    return int(random.integers(2**63))


def _rival(logits: Batch, answer: int) -> tuple[int, float]:
    """The class nearest to winning, and a temperature at which no model's softmax saturates."""
    others = np.delete(logits, answer, 1)
    temperature = max(float(np.std(logits[:, answer] - others.max(1))) / 2, 1e-6)
    rival = int(softmax(others / temperature, 1).sum(0).argmax())
    return rival + (rival >= answer), temperature


def _margins(answers: Answers, answer: int) -> Batch:
    """How far each answer leans to the rival."""
    if (logits := answers.logits) is None:
        return np.asarray(answers.labels != answer, np.float32)
    return np.asarray(logits[:, _rival(logits, answer)[0]] - logits[:, answer])

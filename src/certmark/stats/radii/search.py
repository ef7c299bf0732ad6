"""The paper's two-stage search for the shortest shift that can flip an answer.

It finds *a* direction, by Monte Carlo, so it estimates the radius from above and proves nothing.
Pixels are interchangeable, so a direction is a few groups of pixels, each moved by one amount.
"""

import math
from dataclasses import dataclass

import numpy as np

from certmark.stats.densities import Density, Reals
from certmark.stats.radii.losses import summed_losses

_GROUPS = 3
_PARTICLES = 12
_ROUNDS = 6
_INERTIA, _PULL = 0.6, 1.5
_SPARSE = 1, 2, 3, 5, 8, 14, 30


@dataclass(frozen=True)
class Found:
    radius: float
    """At σ = 1."""
    direction: tuple[tuple[int, float], ...]
    """How many pixels move, and by what share of the largest move."""


def search(density: Density, norm: float, dimension: int, probability: float, seed: int) -> Found:
    """A particle swarm over directions, seeded with the sparse ones and the diagonal."""
    random = np.random.default_rng(seed)
    rough = _Boundary(density, norm, dimension, probability, _draws(12, random), 192, 0.004)
    # A position holds each group's size, as a power of the dimension, and then its amount.
    sizes = sorted({min(size, dimension) for size in (*_SPARSE, dimension)})
    positions = random.random((max(_PARTICLES, len(sizes)), 2, _GROUPS))
    positions[: len(sizes), 1] = np.eye(_GROUPS)[0]
    positions[: len(sizes), 0, 0] = np.log(sizes) / math.log(max(2, dimension))
    speeds, bests = np.zeros_like(positions), positions.copy()
    lengths = np.array([rough.length(position) for position in positions])
    seeded = positions[np.argsort(lengths[: len(sizes)])[:2]]
    for _ in range(_ROUNDS):
        own, shared = _PULL * random.random((2, *positions.shape))
        leader = bests[lengths.argmin()]
        speeds = _INERTIA * speeds + own * (bests - positions) + shared * (leader - positions)
        positions = (positions + speeds).clip(0, 1)
        for number, position in enumerate(positions):
            if rough.flips(position, lengths[number] * (1 - rough.precision)):
                bests[number], lengths[number] = position, rough.length(position, lengths[number])
    # Fresh draws, since the winner was partly chosen for its luck.
    close = _Boundary(density, norm, dimension, probability, _draws(16, random), 1536, 0.0005)
    finalists = [*seeded, bests[lengths.argmin()]]
    found = [Found(close.length(each, lengths.min()), close.groups(each)) for each in finalists]
    return min(found, key=lambda each: each.radius * (1 + 0.002 * len(each.direction)))


def _draws(log2_count: int, random: np.random.Generator) -> Reals:
    from scipy.stats import qmc

    return np.asarray(qmc.Sobol(_GROUPS, seed=random).random_base2(log2_count).T)


@dataclass(frozen=True)
class _Boundary:
    density: Density
    norm: float
    dimension: int
    probability: float
    draws: Reals
    bins: int
    precision: float

    def groups(self, position: Reals) -> tuple[tuple[int, float], ...]:
        groups, room = list[tuple[int, float]](), self.dimension
        for power, amount in position.T[np.argsort(-position[1])].tolist():
            size = min(room, round(self.dimension**power))
            if size and (amount > 0 or not groups):
                groups.append((size, amount / float(position[1].max()) if groups else 1.0))
                room -= size
        return tuple(groups)

    def flips(self, position: Reals, length: float) -> bool:
        """Whether the Neyman-Pearson set for this shift loses its majority."""
        groups = self.groups(position)
        unit = sum(size * amount**self.norm for size, amount in groups) ** (1 / self.norm)
        total = np.zeros(self.draws.shape[1])
        for (size, amount), draws in zip(groups, self.draws, strict=False):
            losses = summed_losses(self.density, length * amount / unit, size, self.bins)
            total += np.append(losses.values, np.inf)[
                np.searchsorted(losses.masses.cumsum(), draws)
            ]
        # The draws are of the moved image, and the threshold is their median. Weighted, those
        # above it give the clean image's small probability of the same set.
        above = np.partition(total, len(total) // 2)[len(total) // 2 :]
        return bool(np.exp(-above).sum() / len(total) <= 1 - self.probability)

    def length(self, position: Reals, guess: float = 1.0) -> float:
        """The shortest length that flips, by bisection."""
        low, high, stride = guess, guess, 1.05
        if self.flips(position, guess):
            while self.flips(position, low := high / stride) and low > 1e-15:
                high, stride = low, stride**2
        else:
            while not self.flips(position, high := low * stride):
                low, stride = high, min(stride**2, 16)
        while high > low * (1 + self.precision):
            middle = math.sqrt(low * high)
            low, high = (low, middle) if self.flips(position, middle) else (middle, high)
        return float(high)

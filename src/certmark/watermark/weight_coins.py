"""Coins in the weights: each moves very many of them a very little, with no training.

The key holds a secret part of each layer of the unmarked model. Each of those weights belongs to
one group, with a sign. The groups' shifts are the coins under a Hadamard transform: they are then
nearly Gaussian, so colluders who compare their copies cannot vote a weight's coin away.
"""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import reduce
from typing import Self

import numpy as np

from certmark.data.images import Indices
from certmark.errors import InputError
from certmark.models.weight_tensors import WeightTensors, as_coarse_as
from certmark.randomness import derive_seed, digest
from certmark.stats.densities import Reals
from certmark.watermark.key import Arrays
from certmark.watermark.matching import (
    Kernels,
    Layer,
    Match,
    as_numbers,
    layouts,
    match_layers,
    sizes_of,
)
from certmark.watermark.parts import has_patterns, has_probes, has_weight_coins

COINS = 1024  # an average of ten copies then still names each of them
FEWEST_WEIGHTS = 8 * COINS
_MOST_WEIGHTS = 2**22  # 8 MB of the key
# Of a weight's usual size: about half of what rounding to int8 does. Evidence grows with the root
# of the number of weights, so fewer than a million are moved further.
_SHIFT, _ENOUGH_WEIGHTS = 0.005, 2**20
_CLIP = 2.0  # standard deviations


@dataclass(frozen=True)
class Reading:
    weights: Reals
    """How strongly the tensors suggest heads, coin by coin."""
    share: float
    """Of the key's weights, those that were found."""
    distance: float
    """How far they typically lie from the unmarked model's, in units of the mark's shift."""


@dataclass(frozen=True)
class WeightCoins:
    layers: tuple[Layer, ...]
    """Each weight is divided by its usual size."""
    seed: bytes
    """Of the groups and signs."""
    trained: bool = False
    """Whether the key's copies are trained too, which would drown a small model's usual shift."""

    @classmethod
    def choose(cls, tensors: WeightTensors, chance: bytes) -> Self | None:
        """None if there are too few weights."""
        whole = [
            view for each in tensors.values() if (view := next(layouts(each), None)) is not None
        ]
        layers = []
        for kernels in whole:
            outputs, inputs, size = kernels.shape
            room = max(1, _MOST_WEIGHTS // len(whole) // size)
            wide = min(inputs, max(math.isqrt(room), room // outputs))
            # Layers of one width keep the same channels, so that each leads to the next one's.
            rows, columns = (
                np.random.default_rng(derive_seed(chance, width)).permutation(width)[:most]
                for width, most in ((outputs, room // wide), (inputs, wide))
            )
            values = as_numbers(kernels[np.ix_(rows, columns)])
            values = (values / sizes_of(values)).astype(np.float16)
            layers.append(Layer(values, rows, columns, np.array([outputs, inputs])))
        coins = cls(tuple(layers), digest("groups", chance))
        return coins if coins.count >= FEWEST_WEIGHTS else None

    def arrays(self) -> Arrays:
        return {"weights_seed": np.frombuffer(self.seed, np.uint8)} | {
            f"weights_{number}_{name}": array
            for number, layer in enumerate(self.layers)
            for name, array in vars(layer).items()
        }

    @classmethod
    def of(cls, arrays: Arrays) -> Self | None:
        if not has_weight_coins(arrays):
            return None
        layers: list[Layer] = []
        while f"weights_{len(layers)}_values" in arrays:
            layers.append(
                Layer(*(arrays[f"weights_{len(layers)}_{e.name}"] for e in fields(Layer)))
            )
        trained = has_probes(arrays) or has_patterns(arrays)
        return cls(tuple(layers), arrays["weights_seed"].tobytes(), trained)

    @property
    def count(self) -> int:
        return sum(int(np.count_nonzero(each.values)) for each in self.layers)

    @property
    def shift(self) -> float:
        shortfall = max(1, _ENOUGH_WEIGHTS / self.count)
        return _SHIFT * math.pow(shortfall, 0.5 if self.trained else 0.25)

    def read(self, tensors: WeightTensors) -> Reading:
        """It is never given the coins."""
        sums, found, distances, floor = np.zeros(COINS), 0, [], self.shift / 2
        for _, residuals, sizes, groups, signs in self._compared(tensors):
            # Where the theft moved the weights most, they count least.
            noise = sizes_of(residuals).clip(floor)
            votes = signs * (residuals / noise).clip(-_CLIP, _CLIP) / noise
            sums += np.bincount(groups.ravel(), np.nan_to_num(votes).ravel(), COINS)
            found += int(np.count_nonzero(sizes))
            distances.append(np.abs(residuals[sizes != 0][::16]))
        if not found:
            return Reading(sums, 0, math.inf)
        distance = float(np.median(np.concatenate(distances))) / self.shift
        return Reading(_hadamard() @ sums, found / self.count, distance)

    def written(self, tensors: WeightTensors, signed: Reals) -> WeightTensors:
        """The tensors that change when each coin is added so many times: +1 for heads, −1 for
        tails. A weight of 0 stays so, or a pruned model would show its mark."""
        copies = {name: np.array(each, np.float32, order="C") for name, each in tensors.items()}
        shifts = (self.shift / math.sqrt(COINS) * _hadamard() @ signed).astype(np.float32)
        changed = {}
        for match, _, sizes, groups, signs in self._compared(copies):
            old = match.kernels[match.theirs]  # adding 0 would change the sign of −0
            match.kernels[match.theirs] = np.where(sizes, old + sizes * signs * shifts[groups], old)
            changed[match.name] = as_coarse_as(tensors[match.name], copies[match.name])
        if not changed:
            raise InputError("the model has none of the key's layers")
        return changed

    def _compared(
        self, tensors: WeightTensors
    ) -> Iterator[tuple[Match, Kernels, Kernels, Indices, Kernels]]:
        usual = np.mean([each.values.size for each in self.layers])
        for number, match in match_layers(self.layers, tensors).items():
            values = self.layers[number].values
            stream = hashlib.shake_256(digest(self.seed, number)).digest(2 * values.size)
            codes = np.frombuffer(stream, "<u2").reshape(values.shape)[match.ours]
            # A small layer adds little evidence, yet an answer depends most on each of its
            # weights. At full strength, those of a MobileNet cost half a point of accuracy.
            strength = np.float32(min(1, math.sqrt(values.size / usual)))
            signs = strength * (1 - 2 * (codes >> 15).astype(np.int8))
            fit = _fitted(as_numbers(match.kernels[match.theirs]), as_numbers(values[match.ours]))
            yield match, *fit, (codes % COINS).astype(np.int64), signs


def _hadamard() -> Reals:
    return np.asarray(reduce(np.kron, [np.array([[1.0, 1], [1, -1]])] * int(math.log2(COINS))))


def _fitted(theirs: Kernels, ours: Kernels) -> tuple[Kernels, Kernels]:
    """Residuals and sizes, where `theirs` is sizes × (ours + residuals), and a size is a row's
    factor times a column's. Both are 0 where either weight was pruned."""
    kept = (theirs != 0) & (ours != 0)
    ours, sizes = ours * kept, sizes_of(theirs).astype(np.float64)
    products, squares = ((ours * each).sum(2, np.float64, keepdims=True) for each in (theirs, ours))
    for axis in (1, 0) * 4:
        slopes = (products / sizes).sum(axis, keepdims=True)
        slopes /= squares.sum(axis, keepdims=True).clip(1e-30)
        kept &= (usable := np.abs(slopes) > 1e-3)
        sizes *= np.where(usable, slopes, 1)
    residuals = np.where(kept, theirs / sizes - ours, 0).astype(np.float32)
    return residuals, np.where(kept, sizes, 0).astype(np.float32)

"""Finding the unmarked model's layers among another model's tensors, by their values alone.

Names and order count for nothing. Channels may have been permuted, rescaled, added or removed.
Nothing here is given the coins, so a wrong match can lose evidence, and never make any.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Indices
from certmark.models.weight_tensors import WeightTensors

Kernels = NDArray[Any]
"""A layer's weights by output channel, input channel, and place in the kernel."""

_FEWEST_CHANNELS = 4
_SAMPLE_ROWS, _SAMPLE_VALUES = 24, 128  # chance then gives cosines near 0.3 at most
_IN_PLACE = 0.5  # pruning nine weights in ten leaves a cosine of about 0.65
_BEYOND_CHANCE = 0.3


@dataclass(frozen=True)
class Layer:
    """Some rows (outputs) and columns (inputs) of one layer of the unmarked model."""

    values: Kernels
    rows: Indices
    columns: Indices
    widths: Indices
    """How many rows and columns the whole layer has."""


class Pairs(NamedTuple):
    ours: Indices
    """Places in a `Layer`'s values."""
    theirs: Indices


@dataclass(frozen=True)
class Match:
    name: str
    kernels: Kernels
    """A view of that tensor."""
    rows: Pairs
    columns: Pairs

    @property
    def ours(self) -> tuple[Indices, ...]:
        return np.ix_(self.rows.ours, self.columns.ours)

    @property
    def theirs(self) -> tuple[Indices, ...]:
        return np.ix_(self.rows.theirs, self.columns.theirs)


def layouts(tensor: NDArray[Any]) -> Iterator[Kernels]:
    """Views of it in each order that frameworks store a layer in, PyTorch's first."""
    if tensor.ndim < 2 or tensor.size == 0:
        return
    first, second, *_ = shape = tensor.shape
    views = [tensor.reshape(first, second, -1)]
    if views[0].shape[2] == 1:
        views.append(views[0].transpose(1, 0, 2))
    elif len(shape) == 4:
        if first == second:
            views.append(tensor.reshape(-1, *shape[2:]).transpose(2, 1, 0))
        if second == shape[2]:
            views.append(tensor.reshape(first, -1, shape[3]).transpose(0, 2, 1))
    yield from (each for each in views if min(len(each), each[0].size) >= _FEWEST_CHANNELS)


def sizes_of(kernels: Kernels) -> Kernels:
    """The usual size of each kernel's values: a factor for its row times one for its column."""
    power = np.square(kernels, dtype=np.float64).mean(2, keepdims=True)
    sizes = np.ones_like(power)
    for axis in 1, 0, 1:
        sizes *= (power / sizes).mean(axis, keepdims=True).clip(1e-30)
    return np.asarray(np.sqrt(sizes).clip(1e-30), np.float32)


def match_layers(layers: Sequence[Layer], tensors: WeightTensors) -> dict[int, Match]:
    """By each layer's number. One layer's outputs are the next one's inputs, so each order of
    channels that is found is tried on the layers that remain."""
    views = [(name, view) for name, each in tensors.items() for view in layouts(each)]
    orders: dict[tuple[int, int], list[Indices]] = defaultdict(list)
    orders[3, 3].append(np.arange(3)[::-1])  # blue, green, red
    found: dict[int, Match] = {}
    for search in _in_place, _reordered:
        for number, layer in enumerate(layers):
            taken, size = {each.name for each in found.values()}, layer.values.shape[2]
            free = [each for each in views if each[0] not in taken and each[1].shape[2] == size]
            if number in found or (match := search(layer, free, orders)) is None:
                continue
            found[number], order = match, np.full(layer.widths[0], -1)
            order[layer.rows[match.rows.ours]] = match.rows.theirs
            known = orders[len(order), len(match.kernels)]
            if search is _reordered and not any(np.array_equal(order, each) for each in known):
                known.insert(0, order)
    return found


_Views = list[tuple[str, Kernels]]
_Orders = dict[tuple[int, int], list[Indices]]


def _in_place(layer: Layer, views: _Views, _: _Orders) -> Match | None:
    rows, columns = (Pairs(np.arange(len(each)), each) for each in (layer.rows, layer.columns))
    some = Pairs(*(each[:_SAMPLE_ROWS] for each in rows)), _sample(columns, layer.values)
    ours = _directions(layer.values[np.ix_(some[0].ours, some[1].ours)])
    best, match = _IN_PLACE, None
    for name, view in views:
        if view.shape[:2] == tuple(layer.widths):
            theirs = _directions(view[np.ix_(some[0].theirs, some[1].theirs)])
            cosines = np.abs((ours * theirs).sum(1))[theirs.any(1) & ours.any(1)]
            # Few values agree by chance, so they must agree better.
            if len(cosines) and (score := np.median(cosines) - 1 / math.sqrt(ours.shape[1])) > best:
                best, match = float(score), Match(name, view, rows, columns)
    return match


def _reordered(layer: Layer, views: _Views, orders: _Orders) -> Match | None:
    best, chosen, width = _BEYOND_CHANCE, None, int(layer.widths[1])
    for name, view in views:
        for order in orders[width, view.shape[1]] + [np.arange(width)] * (view.shape[1] == width):
            places = np.flatnonzero(order[layer.columns] >= 0)
            columns = Pairs(places, order[layer.columns[places]])
            if len(places) * view.shape[2] < _FEWEST_CHANNELS:
                continue
            some = _sample(columns, view)
            cosines = _cosines(layer.values[:_SAMPLE_ROWS], view, some)
            chance = _by_chance(len(view), some, view)
            # A quarter of the rows will do: the others may have been removed.
            if (score := (np.quantile(cosines.max(1), 0.75) - chance) / (1 - chance)) > best:
                best, chosen = float(score), (name, view, columns)
    if chosen is None:
        return None
    name, view, columns = chosen
    rows = _nearest(layer.values, view, columns)
    if len(rows.ours) and view.shape[1] > 1:  # now all columns can be found, and then more rows
        columns = _nearest(layer.values.transpose(1, 0, 2), view.transpose(1, 0, 2), rows)
        rows = _nearest(layer.values, view, columns) if len(columns.ours) else columns
    return Match(name, view, rows, columns) if len(rows.ours) else None


def _nearest(ours: Kernels, theirs: Kernels, columns: Pairs) -> Pairs:
    """The rows that are each other's nearest, and nearer than chance would bring them."""
    cosines = _cosines(ours, theirs, columns)
    rows, nearest = np.arange(len(ours)), cosines.argmax(1)
    mutual = cosines.argmax(0)[nearest] == rows
    kept = mutual & (cosines[rows, nearest] > _by_chance(len(theirs), columns, theirs))
    return Pairs(rows[kept], nearest[kept])


def _cosines(ours: Kernels, theirs: Kernels, columns: Pairs) -> NDArray[np.float32]:
    """Without their signs, since folding a normalisation layer in can turn a row over."""
    cosines = _directions(ours[:, columns.ours]) @ _directions(theirs[:, columns.theirs]).T
    return np.asarray(np.abs(cosines))


def _by_chance(rows: int, columns: Pairs, kernels: Kernels) -> float:
    """About the largest cosine that so many random rows have with a given one."""
    return math.sqrt(1 - (2 * rows) ** (-2 / (len(columns.ours) * kernels.shape[2])))


def _sample(columns: Pairs, kernels: Kernels) -> Pairs:
    return Pairs(*(each[: math.ceil(_SAMPLE_VALUES / kernels.shape[2])] for each in columns))


def _directions(kernels: Kernels) -> NDArray[np.float32]:
    values = as_numbers(kernels)
    rows = (values / sizes_of(values)).reshape(len(values), -1)
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30))


def as_numbers(kernels: Kernels) -> NDArray[np.float32]:
    """Quantised weights are taken from their middle, so that no zero point need be looked up."""
    values = np.nan_to_num(kernels.astype(np.float32), posinf=0, neginf=0)
    if kernels.dtype.kind not in "iu":
        return values
    middle = np.median(values)
    return np.asarray(values - middle * (abs(middle) > values.std() / 4))

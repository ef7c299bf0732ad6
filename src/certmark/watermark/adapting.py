"""Finding how a suspect takes its images. Only the controls are used, and they have no coins."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from certmark.data.images import Batch, Indices
from certmark.models.answers import REFUSED, Answers
from certmark.models.conventions import Convention

MOST_CONTROLS = 48
_FIRST_HEAT, _FINALISTS = 24, 3
_CLEAR_GAIN = 1 / 8  # of the controls; a working copy gets nearly all of them right

# 40 pixels for CIFAR's 32; ImageNet's; two of timm's; torchvision's newer weights'.
_SERVER_CROPS = 0.8, 0.875, 0.9, 0.95, 224 / 232
_HALVINGS = 8  # as fine as 8 bits go
_PAINTS = 4
CROP_QUERIES = len(_SERVER_CROPS) * (1 + _HALVINGS + 2 + 2 * _PAINTS)


def does_badly(answers: Answers, labels: Indices) -> bool:
    """A suspect that refuses some, and is right about the others, is only choosy."""
    given = answers.labels != REFUSED
    wrong = given.sum() - _count_right(answers.labels[given], labels[given])
    return bool(wrong >= _CLEAR_GAIN * len(labels))


def convention_queries(conventions: int, controls: int) -> int:
    return conventions * min(controls, _FIRST_HEAT) + _FINALISTS * max(0, controls - _FIRST_HEAT)


def find_convention(
    ask: Callable[[Convention, slice], Answers],
    others: Sequence[Convention],
    own: Answers,
    labels: Indices,
    least_right: float = 0,
) -> Convention:
    """The best of `others` on the controls, if it clearly beats the suspect's `own` answers."""

    def merit(heat: tuple[Convention, Answers]) -> tuple[int, float]:
        _, answers = heat
        return _count_right(answers.labels, labels[: len(answers.labels)]), _sureness(answers)

    heats = [(each, ask(each, slice(_FIRST_HEAT))) for each in others]
    heats = sorted(heats, key=merit, reverse=True)[:_FINALISTS]
    if len(labels) > _FIRST_HEAT:
        rest = slice(_FIRST_HEAT, None)
        heats = [(each, Answers.join([first, ask(each, rest)])) for each, first in heats]
    best = max(heats, key=merit)
    needed = max(merit(({}, own))[0] + _CLEAR_GAIN * len(labels), least_right * len(labels))
    return best[0] if merit(best)[0] >= needed else {}


def _count_right(said: Indices, labels: Indices) -> int:
    """Under the one-to-one pairing of classes that suits the answers best."""
    given = said >= 0
    theirs, rows = np.unique(said[given], return_inverse=True)
    ours, columns = np.unique(labels[given], return_inverse=True)
    table = np.zeros((len(theirs), len(ours)), np.int64)
    np.add.at(table, (rows, columns), 1)
    if 2 * (said == labels).sum() > len(labels):  # then a lone answer is a mistake, not a move
        table[(table == 1) & (theirs[:, None] != ours)] = 0
    return int(table[linear_sum_assignment(table, maximize=True)].sum())


def _sureness(answers: Answers) -> float:
    """Breaks ties. Brighter pixels swell all the logits, so the lead is a share of their range."""
    if answers.logits is None:
        return 0.0
    ranked = np.sort(answers.logits.astype(np.float64))
    leads, ranges = (ranked[:, -1] - ranked[:, place] for place in (-2, 0))
    return round(float(np.mean(leads / np.maximum(ranges, 1e-9))), 3)


def padded(images: NDArray[Any], crop: float, mode: Any = "edge") -> NDArray[Any]:
    """As large as a server with this crop scales them, so that it cuts the images out again."""
    margins = (int(side / crop + 1e-6) - side for side in images.shape[2:])
    sides = [(round(each / 2), each - round(each / 2)) for each in margins]  # as torchvision's
    return np.pad(images, [(0, 0), (0, 0), *sides], mode)


def find_server_crop(ask: Callable[[Batch], Indices], pair: Batch) -> float | None:
    """The crop with the widest margin that the server never looks at. None: it sees every one.

    Easy images keep their labels when they are cropped, so these do not show it. But between a
    `pair` of different classes lie two blends so near a tie that any change that is seen tips one.
    """
    crops = {padded(pair, each).shape: each for each in _SERVER_CROPS}
    crops.pop(pair.shape, None)
    return next((each for each in crops.values() if _ignores_margin(ask, pair, each)), None)


def _ignores_margin(ask: Callable[[Batch], Indices], pair: Batch, crop: float) -> bool:
    first, second = padded(pair, crop)

    def blends(*shares: float) -> Batch:
        return np.stack([np.rint(255 * (first + e * (second - first))) / 255 for e in shares])

    low, high, (start,) = 0.0, 1.0, ask(blends(0))
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if ask(blends(middle))[0] == start else (low, middle)
    labels = ask(tie := blends(low, high))
    if labels[0] == labels[1] or REFUSED in labels:
        return False
    inside = padded(np.ones_like(pair, bool), crop, "constant")
    specks = np.random.default_rng(0).integers(2, size=(_PAINTS - 2, *first.shape))
    painted = (np.where(inside, tie, paint).astype(np.float32) for paint in (0, 1, *specks))
    return all((ask(each) == labels).all() for each in painted)

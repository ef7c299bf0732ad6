"""From a suspect's answers to a p-value.

The p-value is valid for any suspect because `weigh` never sees the coins.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Indices
from certmark.models.answers import REFUSED, Answers
from certmark.stats.densities import Reals
from certmark.stats.signs import log10_tail
from certmark.watermark.parts import LogitOffsets
from certmark.watermark.probes import Probes
from certmark.watermark.scheme import Weights

_LEVELS = 8  # whole-number weights make the tail exact; finer ones would add little
MIXES = (1, 0), (0, 1), (1, 1)  # of two sets of coins: each alone, and both


def weigh(
    single: Answers,
    probes: Probes,
    broad: Answers | None = None,
    offsets: LogitOffsets | None = None,
) -> list[Weights]:
    """For each statistic, how strongly the answers suggest heads: single coins, then broad ones.

    There are statistics from labels, and from scores if there are any. With offsets, each is taken
    of either kind of coin alone, and of both, since an attack may wear away one, or half of each.
    A refused probe has no weight, and no part in the others' weights.
    """
    # Centring matters after fine-tuning, when most probes are back in their own class: the few
    # that are not then carry the weight.
    margins = label_margins(single.labels, probes.rival, probes.own)
    centred = np.where(margins == 0, 0, margins - margins.sum() / max(1, np.count_nonzero(margins)))
    of_singles = [centred, _logit_margins(single, probes.rival, probes.own)]
    if offsets is None or broad is None:
        return [_whole(each) for each in of_singles if each is not None]
    of_broad = [
        label_margins(broad.labels, *offsets.pairs.T),
        _logit_margins(broad, *offsets.pairs.T),
    ]
    answered = np.flatnonzero(broad.labels != REFUSED)
    statistics = []
    for first, shown in zip(of_singles, of_broad, strict=True):
        if first is not None and shown is not None:
            first, second = unit(first), unit(offsets.subset(answered).weights(shown[answered]))
            statistics += [_whole(np.append(one * first, other * second)) for one, other in MIXES]
    return statistics


def count_statistics(*, scores: bool, mixed: bool) -> int:
    """The most that a test has. It is `mixed` if it has two sets of coins."""
    return (1 + scores) * (len(MIXES) if mixed else 1)


def label_margins(labels: Indices, towards: Indices, away: Indices) -> Reals:
    """+1 or −1 for a label that is one of the two classes, and 0 for any other."""
    return np.asarray((labels == towards).astype(np.float64) - (labels == away))


def _logit_margins(answers: Answers, towards: Indices, away: Indices) -> Reals | None:
    """Centred, and clipped so that no few probes outweigh the rest."""
    logits, rows = answers.logits, np.flatnonzero(answers.labels != REFUSED)
    if logits is None or logits.shape[1] <= max(towards.max(), away.max()):
        return None
    margins = np.zeros(len(away))
    if len(rows):
        given = logits[rows, towards[rows]].astype(np.float64) - logits[rows, away[rows]]
        given -= np.median(given)
        spread = np.quantile(np.abs(given), 0.9)
        margins[rows] = given.clip(-spread, spread)
    return margins


def unit(weights: Reals) -> Reals:
    return weights / max(float(np.linalg.norm(weights)), 1e-300)


def _whole(weights: Reals) -> Weights:
    """Rounds away from zero, so that a coin with any weight keeps its say."""
    weights = np.where(np.isfinite(weights), weights, 0)
    largest = np.abs(weights).max()
    if largest == 0:
        return np.zeros(len(weights), np.int64)
    return np.asarray(np.sign(weights) * np.ceil(np.abs(weights) / largest * _LEVELS), np.int64)


def _as_whole(weights: Weights) -> Weights:
    """A user's scheme may give any numbers. Ours are small and whole already."""
    weights = np.ravel(weights)
    small = weights.dtype == np.int64 and ((weights >= -_LEVELS) & (weights <= _LEVELS)).all()
    return weights if small else _whole(weights.astype(np.float64))


def log10_p(statistics: Sequence[Weights], heads: NDArray[np.bool_]) -> Reals:
    """The best of the statistics, paid for by their number, for each row of `heads`."""
    tails = [log10_tail(each, heads[..., : len(each)]) for each in map(_as_whole, statistics)]
    return np.asarray(np.minimum(0.0, np.min(tails, 0) + math.log10(len(statistics))))


def strongest(statistics: Sequence[Weights], heads: NDArray[np.bool_]) -> Weights:
    return min(
        map(_as_whole, statistics), key=lambda each: float(log10_tail(each, heads[: len(each)]))
    )

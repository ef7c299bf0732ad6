"""From a suspect's answers to a p-value.

The p-value is valid for any suspect because `weigh` never sees the coins.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from certmark.models.answers import Answers
from certmark.stats.signs import log10_tail
from certmark.watermark.probes import Probes

Weights = NDArray[np.int64]

_LEVELS = 8  # whole-number weights make the tail exact; finer ones would add little


def weigh(answers: Answers, probes: Probes, *, labels_only: bool) -> list[Weights]:
    """For each statistic, how strongly each answer suggests heads.

    Centring matters after fine-tuning, when most probes are back in their own class: the few that
    are not then carry the weight.
    """
    leaning = (answers.labels == probes.rival).astype(float) - (answers.labels == probes.own)
    centred = np.where(leaning == 0, 0, leaning - leaning.sum() / max(1, np.count_nonzero(leaning)))
    statistics = [_whole(centred)]
    logits, rows = answers.logits, np.arange(len(probes.own))
    if (
        not labels_only
        and logits is not None
        and logits.shape[1] > max(probes.own.max(), probes.rival.max())
    ):
        lead = logits[rows, probes.rival].astype(float) - logits[rows, probes.own]
        lead -= np.median(lead)
        spread = np.quantile(np.abs(lead), 0.9)
        statistics.append(_whole(lead.clip(-spread, spread)))
    return statistics


def _whole(weights: NDArray[np.float64]) -> Weights:
    """Rounds away from zero, so that a unit with a leaning keeps its say."""
    largest = np.abs(weights).max()
    if largest == 0:
        return np.zeros(len(weights), np.int64)
    return np.asarray(np.sign(weights) * np.ceil(np.abs(weights) / largest * _LEVELS), np.int64)


def log10_p(statistics: Sequence[Weights], heads: NDArray[np.bool_]) -> float:
    """The best of the statistics, paid for by their number."""
    best = min(log10_tail(weights, heads) for weights in statistics)
    return min(0.0, best + math.log10(len(statistics)))

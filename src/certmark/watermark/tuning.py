"""Trading the mark's strength against accuracy, on images that the result is not reported on."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Images
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.stats.binomial import upper_tail
from certmark.watermark.cost import part_way

_SHARES = 1.0, 0.9, 0.8, 0.7, 0.6
_WELL_LEARNT = 0.9
_STRONG = 1e-22


def count_right(model: Classifier, images: Images) -> int:
    return int((Client(model).answers(images).labels == images.required_labels("mark")).sum())


def measured_accuracy(model: Classifier, images: Images) -> float:
    return count_right(model, images) / len(images)


def allowed_errors(loss: float, images: Images) -> int:
    """Losses are compared as counts of images: as shares, 1.0 − 0.99 is more than 0.01."""
    return math.floor(round(loss * len(images), 6))


@dataclass(frozen=True)
class Trial:
    share: float
    """How much of the change in the weights is kept."""
    followed: NDArray[np.bool_]
    """For each probe, whether it is labelled as its coin says."""
    usual: int
    """The first so many are those of the usual test, and the rest are the reserve."""
    right: int
    """Of the tuning images."""

    @property
    def learnt(self) -> float:
        """1 if the probes are well learnt, and otherwise less."""
        return min(1.0, float(self.followed.mean()) / _WELL_LEARNT)

    @property
    def strong(self) -> bool:
        """With few coins, nearly all must be followed."""
        followed, coins = int(self.followed[: self.usual].sum()), self.usual
        nearly_all = followed >= coins - 1
        return self.learnt == 1 and (nearly_all or upper_tail(followed, coins, 0.5) <= _STRONG)

    def merit(self, floor: int) -> tuple[float, ...]:
        """First a mark that is strong, then accuracy up to `floor`, then more of the mark."""
        return self.learnt, self.strong, min(self.right, floor), int(self.followed.sum())


def best_share(
    start: Classifier, trained: Classifier, probes: Images, usual: int, tuning: Images, floor: int
) -> Trial:
    """Steps back towards the original weights until accuracy is at `floor`, or the mark fades."""
    trials = []
    for share in _SHARES:
        model = part_way(start, trained, share)
        followed = Client(model).answers(probes).labels == probes.labels
        trials.append(trial := Trial(share, followed, usual, count_right(model, tuning)))
        if trial.right >= floor or trial.learnt < 1:
            break
    return max(trials, key=lambda trial: trial.merit(floor))

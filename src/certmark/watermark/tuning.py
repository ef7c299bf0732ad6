"""Trading the mark's strength against accuracy, on images that the result is not reported on."""

import math
from dataclasses import dataclass

import numpy as np

from certmark.data.holdout import Division, every_nth
from certmark.data.images import Images
from certmark.data.loading import DataLike, DataSource
from certmark.errors import InputError
from certmark.models.accuracy import checked_predictions
from certmark.models.classifier import Classifier
from certmark.stats.binomial import upper_tail
from certmark.training.trainable import Trainable
from certmark.watermark.embed import MarkingSet

_FEWEST_HELD_OUT = 50
_SHARES = 1.0, 0.9, 0.8, 0.7, 0.6
_WELL_LEARNT = 0.9
_STRONG = 1e-22


@dataclass(frozen=True)
class HeldOut:
    tune: Images
    report: Images
    tuned_on: str
    reported_on: str


def hold_out(
    model: Classifier, source: DataSource, division: Division, val_data: DataLike | None
) -> HeldOut:
    report, reported_on = division.held_out, division.description
    if len(report) < _FEWEST_HELD_OUT:
        raise InputError(
            f"too little data: mark checks its result on at least {_FEWEST_HELD_OUT} held-out "
            f"images, and {reported_on} has {len(report)}"
        )
    if val_data is not None:
        given = model.open_data(val_data).fitted_to(report)
        tune, tuned_on = given.load(None, ("val", "all", "test")), "--val-data"
    elif "val" in source.splits and "val" not in (report.split, division.train.split):
        tune, tuned_on = source.fitted_to(report).load("val", ()), "the val split"
    else:
        tune, report = every_nth(report, 5)
        return HeldOut(
            tune,
            report,
            f"every fifth image of each class in {reported_on}",
            f"the rest of {reported_on}",
        )
    tuned = set(tune.digests)
    fresh = np.flatnonzero([each not in tuned for each in report.digests])
    if len(fresh) < _FEWEST_HELD_OUT:
        raise InputError(
            f"{tuned_on} holds the images of {reported_on}, which leaves too few to report on"
        )
    if len(fresh) < len(report):
        reported_on += f", less the images in {tuned_on}"
    return HeldOut(tune, report.subset(fresh), tuned_on, reported_on)


def count_right(model: Classifier, images: Images) -> int:
    return int((checked_predictions(model, images) == images.required_labels("mark")).sum())


def measured_accuracy(model: Classifier, images: Images) -> float:
    return count_right(model, images) / len(images)


def allowed_errors(loss: float, images: Images) -> int:
    """Losses are compared as counts of images: as shares, 1.0 − 0.99 is more than 0.01."""
    return math.floor(round(loss * len(images), 6))


@dataclass(frozen=True)
class Trial:
    share: float
    """How much of the change in the weights is kept."""
    followed: int
    """How many probes are labelled as their coins say."""
    coins: int
    right: int
    """Of the tuning images."""
    reserve_followed: int
    reserved: int
    """Those of `coins` that the usual test goes without."""

    @property
    def well_learnt(self) -> bool:
        return self.followed >= _WELL_LEARNT * self.coins

    @property
    def strong(self) -> bool:
        """With few coins, nearly all must be followed."""
        followed, coins = self.followed - self.reserve_followed, self.coins - self.reserved
        nearly_all = followed >= coins - 1
        return self.well_learnt and (nearly_all or upper_tail(followed, coins, 0.5) <= _STRONG)

    def merit(self, floor: int) -> tuple[float, ...]:
        """First a mark that is strong, then accuracy up to `floor`, then more of the mark."""
        return (
            min(self.followed, _WELL_LEARNT * self.coins),
            self.strong,
            min(self.right, floor),
            self.followed,
        )


def best_share(
    network: Trainable, marking_set: MarkingSet, reserved: int, images: Images, floor: int
) -> Trial:
    """Steps back towards the original weights until accuracy is at `floor`, or the mark fades.

    The set's last probes are the `reserved` ones.
    """
    trials = []
    for share in _SHARES:
        model = network.result(share)
        followed = model.labels(marking_set.probes) == marking_set.probes.labels
        trial = Trial(
            share=share,
            followed=int(followed.sum()),
            coins=len(followed),
            right=count_right(model, images),
            reserve_followed=int(followed[len(followed) - reserved :].sum()),
            reserved=reserved,
        )
        trials.append(trial)
        if trial.right >= floor or not trial.well_learnt:
            break
    return max(trials, key=lambda trial: trial.merit(floor))

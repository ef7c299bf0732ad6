"""Attacks that leave the model alone, and spoil its answers to queries that may be probes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from certmark.attacks.thief import Surrogate, Thief
from certmark.data.images import Images
from certmark.data.sampling import limited
from certmark.watermark.expectation import pooled

_THUMBNAIL, _BANDS = 16, 8
_FALSE_ALARMS = 0.03  # of honest queries, which is within the five points
_MOST_KNOWN, _MOST_TO_CALIBRATE = 2000, 500


def _thumbnails(images: Tensor) -> Tensor:
    small = pooled(images, _THUMBNAIL).flatten(1)
    return functional.normalize(small - small.mean(1, keepdim=True))


def _spectra(images: Tensor) -> Tensor:
    """The mean and the peak of the log power in each band of frequencies."""
    power = torch.fft.rfft2(images, norm="ortho").abs().add(1e-3).log()
    peaks = functional.adaptive_max_pool2d(power, _BANDS)
    return torch.cat([functional.adaptive_avg_pool2d(power, _BANDS), peaks], 1).flatten(1)


def _described(images: Images, describe: Callable[[Tensor], Tensor]) -> Tensor:
    return torch.cat([describe(torch.from_numpy(each)) for each in images.blocks()])


def near_duplicates(thief: Thief) -> Surrogate:
    """The thief has all the training images, and gives a query like one of them its true label."""
    known = _described(thief.known, _thumbnails)
    labels = thief.known.required_labels("attack")
    honest = _described(limited(thief.unlabelled, _MOST_TO_CALIBRATE)[0], _thumbnails)
    limit = (honest @ known.T).amax(1).quantile(1 - _FALSE_ALARMS)

    def overrule(images: Tensor) -> np.ndarray:
        likeness, nearest = (_thumbnails(images) @ known.T).max(1)
        return np.where(likeness > limit, labels[nearest.numpy()], -1)

    return Surrogate(thief.model, overrule=overrule)


def odd_queries(thief: Thief) -> Surrogate:
    """A query whose spectrum is unlike any of the thief's images gets class 0."""
    known = _described(limited(thief.labelled, _MOST_KNOWN)[0], _spectra)
    honest = _described(limited(thief.unlabelled, _MOST_TO_CALIBRATE)[0], _spectra)
    limit = torch.cdist(honest, known).amin(1).quantile(1 - _FALSE_ALARMS)

    def overrule(images: Tensor) -> np.ndarray:
        return np.where(torch.cdist(_spectra(images), known).amin(1) > limit, 0, -1)

    return Surrogate(thief.model, overrule=overrule)

"""The usual ways to prepare images, and whether one of them suits a model clearly better."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from certmark.data.images import Images, Indices
from certmark.data.pictures import Pictures, Resized
from certmark.data.sampling import sample_order
from certmark.errors import BudgetSpent, CertmarkError, InputError
from certmark.models.accuracy import near_chance
from certmark.models.answers import REFUSED
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.models.loading import load_model
from certmark.models.spec import Spec
from certmark.stats.binomial import upper_tail

Convention = dict[str, Any]
"""Options of `load_model`."""

_PLAIN: Convention = {"pixel_scale": 1, "mean": (0,), "std": (1,), "channels": "rgb"}
_FOR_ANY: list[Convention] = [{}, {"pixel_scale": 255}, {"mean": (0.5,), "std": (0.5,)}]
_FOR_GREY: list[Convention] = [{"mean": (0.1307,), "std": (0.3081,)}]  # MNIST's
_FOR_COLOUR: list[Convention] = [
    {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},  # near CIFAR's and CLIP's too
    {"pixel_scale": 255, "mean": (123.68, 116.779, 103.939)},  # Caffe's, and Keras's for ResNets
]
_CROPS = 0.875, 1.0

_ALPHA = 0.01
_SAMPLE = 1000
# Of the mistakes, and as many of the others. A crop changes few answers, so it takes more to show.
_FIRST_HEAT, _FIRST_HEAT_OF_CROPS = 4, 16


def convention_of(spec: Spec) -> Convention:
    return {name: getattr(spec, name) or plain for name, plain in _PLAIN.items()}


def other_conventions(model: Classifier, channels: int) -> list[Convention]:
    """Each as its changes to the model's own. Those that its input cannot carry are left out."""
    own, found = convention_of(model.spec), list[Convention]()
    if model.runtime.base is not None:  # a denoiser's is in its file
        return found
    usual = _FOR_ANY + {1: _FOR_GREY, 3: _FOR_COLOUR}.get(channels, [])
    orders = ("rgb", "bgr") if channels == 3 else ("rgb",)
    for order, scaling in product(orders, [own, *usual]):
        whole = _PLAIN | scaling | {"channels": order}
        changes = {name: value for name, value in whole.items() if value != own[name]}
        with suppress(InputError):
            spec = model.spec.updated(changes)
            if changes and changes not in found and model.runtime.completed(spec) == spec:
                found.append(changes)
    return found


def as_flags(convention: Convention) -> str:
    return " ".join(
        f"--{name.replace('_', '-')} {','.join(map(str, np.atleast_1d(value)))}"
        for name, value in convention.items()
    )


@dataclass(frozen=True)
class Better:
    options: Convention
    sample: Images
    before: Indices
    after: Indices
    """The model's classes for the sample, without the options and with them."""

    def __str__(self) -> str:
        before, after = (np.mean(each == self.sample.labels) for each in (self.before, self.after))
        return (
            f"the preprocessing seems wrong: {as_flags(self.options)} raises the accuracy on "
            f"{len(self.sample):,} of the images from {before:.1%} to {after:.1%}"
        )


def better_convention(client: Client, images: Images, predictions: Indices) -> Better | None:
    """If none is better, one is named with chance at most 1%. It may raise BudgetSpent.

    That is a sign test on a fixed sample, whose level is shared among all that could be named.
    Heats on parts of the sample choose the one to test, and can only make a find rarer.
    """
    places = sample_order(images)[:_SAMPLE]
    sample, before = images.subset(places), predictions[places]
    race = _Race(client, sample, before == sample.labels)
    scalings = other_conventions(client.model, images.shape[0])
    crops = [{"crop": each} for each in _CROPS if isinstance(images.pixels, Pictures | Resized)]
    level = _ALPHA / max(1, (1 + len(scalings)) * (1 + len(crops)) - 1)

    def is_clear(mended: int, spoilt: int) -> bool:
        return upper_tail(mended, mended + spoilt, 0.5) <= level

    if not is_clear(len(race.wrong), 0):
        return None
    if client.pays and client.meter.budget is None and (scalings or crops):
        raise BudgetSpent(client.queries)  # nothing was allowed beyond the images themselves
    leaders = race.winner(scalings, _FIRST_HEAT)
    cropped = [each | crop for each in [*leaders, {}] for crop in crops]
    for best in race.winner(leaders + cropped, _FIRST_HEAT_OF_CROPS):
        mended = race.count_right(best, race.wrong)
        for end in range(0, len(race.right) + 32, 32):
            rows = race.right[:end]
            if not is_clear(mended, len(rows) - race.count_right(best, rows)):
                return None
        # Guesses would beat a model that only numbers its classes otherwise.
        after = race.answers(best, np.arange(len(sample)))
        labels = sample.required_labels("inspect")
        if (after != REFUSED).all() and not near_chance(after, labels, client.model.classes):
            return Better(best, sample, before, after)
    return None


class _Race:
    """Conventions against the model's own. None is asked about an image twice."""

    def __init__(self, client: Client, sample: Images, is_right: Any) -> None:
        self._client, self._sample = client, sample
        self.wrong, self.right = np.flatnonzero(~is_right), np.flatnonzero(is_right)
        self._known: dict[str, dict[int, int]] = {}

    def winner(self, field: Sequence[Convention], size: int) -> list[Convention]:
        """One or none, by successive halving. Of equals, the earlier stays."""
        while len(field) > 1:
            rows = np.append(self.wrong[:size], self.right[:size])
            gains = [self.count_right(each, rows) - len(self.right[:size]) for each in field]
            ahead = np.argsort(np.negative(gains), kind="stable")[: (len(field) + 1) // 2]
            field, size = [field[at] for at in sorted(ahead) if gains[at] >= 0], 2 * size
        return list(field)

    def count_right(self, convention: Convention, rows: Indices) -> int:
        return int((self.answers(convention, rows) == self._sample.subset(rows).labels).sum())

    def answers(self, convention: Convention, rows: Indices) -> Indices:
        known = self._known.setdefault(as_flags(convention), {})
        if new := [row for row in rows.tolist() if row not in known]:
            known |= zip(
                new, self._ask(convention, self._sample.subset(np.array(new))), strict=True
            )
        return np.array([known[row] for row in rows.tolist()], np.int64)

    def _ask(self, convention: Convention, images: Images) -> list[int]:
        own, pixels = self._client.model, images.pixels
        model = replace(load_model(own, **convention), reading=own.reading)
        if isinstance(pixels, Pictures):
            pixels = Pictures(pixels.encoded, pixels.image_shape, model.spec.framing)
        elif isinstance(pixels, Resized):
            pixels = replace(pixels, framing=model.spec.framing)
        client, blocks = Client(model, self._client.meter), replace(images, pixels=pixels).blocks()
        try:
            return [label for block in blocks for label in client.query(block).labels.tolist()]
        except BudgetSpent:
            raise
        except CertmarkError:  # a model may refuse pixels outside its range, or overflow on them
            return [REFUSED] * len(images)

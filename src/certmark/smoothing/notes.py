"""What a reader of certificates or predictions should also be told."""

from collections.abc import Iterator, Sequence

import numpy as np

from certmark.data.images import Images, Indices, shape_text
from certmark.data.pictures import conversions, were_converted
from certmark.data.provenance import RUN_LENGTH, appears_in
from certmark.models.accuracy import near_chance
from certmark.smoothing.certificates import ABOUT_SEED
from certmark.smoothing.sample import Sample
from certmark.smoothing.smoothed import Smoothed

_BRITTLE = 0.7  # not tuned: it only decides a note


def about_endpoint(smoothed: Smoothed, since: str | None) -> Iterator[str]:
    if (endpoint := smoothed.description.endpoint) is not None:
        yield (
            f"this is about {endpoint.address} as it answered from {since}, and assumes that "
            f"{endpoint.assumption}; canary images test that, but cannot prove it"
        )


def notes_on(
    smoothed: Smoothed,
    data: Sample,
    clean: Indices,
    predictions: Sequence[int | None],
    since: str | None,
    seed: int | None,
) -> tuple[str, ...]:
    return (
        *about_endpoint(smoothed, since),
        *smoothed.notes,
        *_about_images(smoothed, data),
        *[ABOUT_SEED] * (seed is not None),
        *_about_answers(smoothed, data.images, clean, predictions),
    )


def _about_images(smoothed: Smoothed, data: Sample) -> Iterator[str]:
    card, seen = smoothed.client.model.card, data.rounded.subset(slice(16 * RUN_LENGTH))
    if seen.split == "train" or (
        card and card.training_record and appears_in(card.training_record, seen)
    ):
        yield "these look like training images: the model will do worse on new ones"
    if were_converted(data.images):
        enlarged = any(each.enlarges for each in conversions(data.images))
        yield (
            f"the images were converted to {shape_text(seen.shape)} before the noise; each radius "
            "holds in the pixels that you gave"
            + ", and so is smaller for a picture that was enlarged"
            * enlarged
        )


def _about_answers(
    smoothed: Smoothed, images: Images, clean: Indices, predictions: Sequence[int | None]
) -> Iterator[str]:
    noise = smoothed.description.noise
    if images.labels is not None:
        # A model trained under strong noise may be at chance on clean images alone.
        answered = np.array(
            [its if mine is None else mine for mine, its in zip(predictions, clean, strict=True)]
        )
        complaints = [
            near_chance(each, images.labels, smoothed.client.model.classes)
            for each in (clean, answered)
        ]
        if complaints[0] and complaints[1]:
            yield complaints[0]
            return
    kept = np.mean([mine == its for mine, its in zip(predictions, clean, strict=True)])
    if kept < _BRITTLE and smoothed.client.model.noise != noise:
        yield (
            f"little can be certified, because the model keeps only {kept:.0%} of its answers "
            f"under this noise; train it for the noise with `certmark harden --noise {noise}`"
        )

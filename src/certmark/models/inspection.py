"""`inspect`: what certmark makes of a model."""

from dataclasses import dataclass

import numpy as np

from certmark.data.images import Images, Indices, Shape
from certmark.data.loading import FOR_TESTING
from certmark.data.sampling import limited
from certmark.errors import BudgetSpent, InputError
from certmark.models.accuracy import accuracy, near_chance
from certmark.models.canaries import fixed_canaries
from certmark.models.client import Client, sharing_budget
from certmark.models.conventions import Better, Convention, better_convention
from certmark.models.loading import as_classifier
from certmark.settings import job
from certmark.settings.models import InspectSettings
from certmark.stats.binomial import interval


@dataclass(frozen=True)
class InspectResult:
    input_shape: Shape
    classes: int | None
    """None if the model gives only labels or its top classes, and no names were given."""
    class_names: tuple[str, ...] | None
    outputs: str
    layout: str
    runtime: str
    sha256: str | None
    noise: str | None
    accuracy: float | None
    agreement: float | None
    agreement_interval: tuple[float, float] | None
    """The 95% interval of `agreement`."""
    images: int
    notes: tuple[str, ...]
    address: str | None = None
    queries: int | None = None
    """The images that were sent, to a URL or under a budget."""
    better_options: Convention | None = None
    """Options of `load_model` that give a clearly higher accuracy. `accuracy` is measured without
    them."""


@job(InspectSettings)
def inspect(settings: InspectSettings) -> InspectResult:
    """Describe a model's input and outputs and, given labelled data, measure its accuracy.

    With labels, it also tries the usual kinds of preprocessing, and names any that does clearly
    better. A URL is asked those extra questions only with what is left of `queries`. If `model` and
    `against` are both URLs, they share that budget.
    """
    if settings.against is not None and settings.data is None:
        raise InputError("--against compares answers on images; give --data")
    given = (each for each in (settings.model, settings.against) if each is not None)
    clients = sharing_budget(
        [as_classifier(each, settings.device) for each in given], settings.queries
    )
    (client, *others), paying = clients, [each for each in clients if each.pays]
    shape, count, decoder = client.model.spec.input_shape, 0, client.decoder
    share = complaint = agreement = bounds = better = untried = None
    if settings.data is not None:
        everything = client.model.open_data(settings.data).load(settings.split, FOR_TESTING)
        images, _ = limited(everything, settings.limit)
        shape, count = images.shape, len(images)
        decoder.learns_names = images.labels is None and not others
        for each in paying[:1]:
            each.meter.require_room(count * len(paying), "--limit")
        predictions = _predictions(client, images, everything)
        if images.labels is not None:
            client.meter.reserve = count * sum(each.meter is client.meter for each in others)
            better, untried = _check_setup(client, images, predictions)
            client.meter.reserve, share = 0, accuracy(predictions, images.labels)
            complaint = better or near_chance(predictions, images.labels, client.model.classes)
        for other in others:
            other.expect(images)
            agreement = accuracy(predictions, other.answers(images).labels)
            bounds = interval(round(agreement * count), count)
    elif shape is None:
        raise InputError("the model does not say its input shape; give --input-shape or --data")
    else:
        decoder.learns_names = True
        client.query(fixed_canaries(shape)[: settings.queries])
    classifier = client.model
    assert classifier.reading is not None
    if seen := tuple(sorted(decoder.names or ()) if decoder.learnt else ()):
        complaint = (
            f"the model names only its top classes; {len(seen)} were seen, such as {seen[0]!r}, "
            "and most commands need all of them in --classes FILE"
        )
    return InspectResult(
        input_shape=shape,
        classes=None if seen else classifier.classes,
        class_names=seen or classifier.spec.class_names,
        outputs=classifier.reading.outputs,
        layout=classifier.spec.layout or "nchw",
        runtime=classifier.runtime.name,
        sha256=classifier.runtime.sha256,
        noise=classifier.noise,
        accuracy=share,
        agreement=agreement,
        agreement_interval=bounds,
        images=count,
        notes=tuple(str(each) for each in (complaint, untried) if each),
        address=classifier.runtime.address,
        queries=paying[0].queries if paying else None,
        better_options=better.options if better else None,
    )


def _predictions(client: Client, images: Images, everything: Images) -> Indices:
    client.expect(images)
    blocks: list[Indices] = []
    for answers in client.stream(images):
        if not blocks:  # before the rest is paid for
            client.check_labels(everything)
        blocks.append(answers.labels)
    return np.concatenate(blocks)


def _check_setup(
    client: Client, images: Images, predictions: Indices
) -> tuple[Better | None, str | None]:
    """Any better preprocessing, or why none was tried. Wrong pixels can look like moved classes."""
    better = untried = None
    try:
        better = better_convention(client, images, predictions)
    except BudgetSpent:
        untried = "other preprocessing was not tried in full; that needs more --queries than images"
    try:
        client.check_labels(*((better.sample, better.after) if better else (images, predictions)))
    except InputError as error:
        raise InputError("; also, ".join(str(e) for e in (error, better, untried) if e)) from None
    return better, untried

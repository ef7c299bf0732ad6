"""`inspect`: what certmark makes of a model."""

from dataclasses import dataclass

from certmark.data.images import Shape
from certmark.data.loading import FOR_TESTING
from certmark.data.sampling import limited
from certmark.errors import InputError
from certmark.models.accuracy import accuracy, near_chance
from certmark.models.canaries import fixed_canaries
from certmark.models.client import sharing_budget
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
    """At 95% confidence."""
    images: int
    notes: tuple[str, ...]
    address: str | None = None
    queries: int | None = None
    """The images that were sent, to a URL or under a budget."""


@job(InspectSettings)
def inspect(settings: InspectSettings) -> InspectResult:
    """The model's shape, classes and kind of output and, given labelled data, its accuracy.

    `against` another model, also the share of `data` on which the two agree. That needs no labels.
    `queries` limits the images sent, to both together if both are URLs.
    """
    if settings.against is not None and settings.data is None:
        raise InputError("--against compares answers on images; give --data")
    given = (each for each in (settings.model, settings.against) if each is not None)
    clients = sharing_budget(
        [as_classifier(each, settings.device) for each in given], settings.queries
    )
    (client, *others), paying = clients, [each for each in clients if each.pays]
    shape, count, decoder = client.model.spec.input_shape, 0, client.decoder
    share = complaint = agreement = bounds = None
    if settings.data is not None:
        everything = client.model.open_data(settings.data).load(settings.split, FOR_TESTING)
        images, _ = limited(everything, settings.limit)
        shape, count = images.shape, len(images)
        decoder.learns_names = images.labels is None and not others
        for each in paying[:1]:
            each.meter.require_room(count * len(paying), "--limit")
        predictions = client.labels(images)
        client.check_labels(everything)
        if images.labels is not None:
            share = accuracy(predictions, images.labels)
            complaint = near_chance(predictions, images.labels, client.model.classes)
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
        notes=(complaint,) if complaint else (),
        address=classifier.runtime.address,
        queries=paying[0].queries if paying else None,
    )

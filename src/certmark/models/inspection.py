"""`inspect`: what certmark makes of a model."""

from dataclasses import dataclass

from certmark.data.images import Shape
from certmark.data.loading import FOR_TESTING, DataLike
from certmark.errors import InputError, require_at_least
from certmark.models.accuracy import accuracy, checked_predictions, near_chance
from certmark.models.canaries import canaries
from certmark.models.classifier import share_budget
from certmark.models.loading import ModelLike, as_classifier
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


def inspect(
    model: ModelLike,
    data: DataLike | None = None,
    *,
    split: str | None = None,
    limit: int | None = None,
    against: ModelLike | None = None,
    queries: int | None = None,
    device: str = "auto",
) -> InspectResult:
    """The model's shape, classes and kind of output and, given labelled data, its accuracy.

    `against` another model, also the share of `data` on which the two agree. That needs no labels.
    `queries` limits the images sent, to both together if both are URLs.
    """
    require_at_least("--limit", limit, 1)
    classifier = as_classifier(model, device)
    shape, count, share, complaint = classifier.spec.input_shape, 0, None, None
    agreement = bounds = None
    if against is not None and data is None:
        raise InputError("--against compares answers on images; give --data")
    models = [classifier] if against is None else [classifier, as_classifier(against, device)]
    meter = share_budget(models, queries)
    if data is not None:
        images = classifier.open_data(data).load(split, FOR_TESTING).subset(slice(limit))
        shape, count = images.shape, len(images)
        classifier.learn_names = images.labels is None and against is None
        meter.require_room(count * sum(each.meter is meter for each in models), "--limit")
        predictions = checked_predictions(classifier, images)
        if images.labels is not None:
            share = accuracy(predictions, images.labels)
            complaint = near_chance(predictions, images.labels, classifier.classes)
        if against is not None:
            agreement = accuracy(predictions, models[1].labels(images))
            bounds = interval(round(agreement * count), count)
    elif shape is None:
        raise InputError("the model does not say its input shape; give --input-shape or --data")
    else:
        classifier.learn_names = True
        classifier.query(canaries(shape)[:queries])
    assert classifier.reading is not None
    if seen := tuple(sorted(classifier.names_seen)):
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
        runtime=classifier.backend.runtime,
        sha256=classifier.backend.sha256,
        noise=classifier.noise,
        accuracy=share,
        agreement=agreement,
        agreement_interval=bounds,
        images=count,
        notes=(complaint,) if complaint else (),
        address=classifier.address,
        queries=meter.sent if queries or any(each.address for each in models) else None,
    )

"""`inspect`: what certmark makes of a model."""

from dataclasses import dataclass

from certmark.data.images import Shape
from certmark.data.loading import FOR_TESTING, DataLike
from certmark.errors import InputError, require_at_least
from certmark.models.accuracy import accuracy, checked_predictions, near_chance
from certmark.models.canaries import canaries
from certmark.models.loading import ModelLike, as_classifier


@dataclass(frozen=True)
class InspectResult:
    input_shape: Shape
    classes: int | None
    """None if the model gives only labels and no names were given."""
    class_names: tuple[str, ...] | None
    outputs: str
    layout: str
    runtime: str
    sha256: str | None
    noise: str | None
    accuracy: float | None
    images: int
    notes: tuple[str, ...]


def inspect(
    model: ModelLike,
    data: DataLike | None = None,
    *,
    split: str | None = None,
    limit: int | None = None,
    device: str = "auto",
) -> InspectResult:
    """The model's shape, classes and kind of output and, given labelled data, its accuracy."""
    require_at_least("--limit", limit, 1)
    classifier = as_classifier(model, device)
    shape, count, share, complaint = classifier.spec.input_shape, 0, None, None
    if data is not None:
        images = classifier.open_data(data).load(split, FOR_TESTING).subset(slice(limit))
        shape, count = images.shape, len(images)
        predictions = checked_predictions(classifier, images)
        if images.labels is not None:
            share = accuracy(predictions, images.labels)
            complaint = near_chance(predictions, images.labels, classifier.classes)
    elif shape is None:
        raise InputError("the model does not say its input shape; give --input-shape or --data")
    else:
        classifier.query(canaries(shape))
    assert classifier.reading is not None
    return InspectResult(
        input_shape=shape,
        classes=classifier.classes,
        class_names=classifier.spec.class_names,
        outputs=classifier.reading.outputs,
        layout=classifier.spec.layout or "nchw",
        runtime=classifier.backend.runtime,
        sha256=classifier.backend.sha256,
        noise=classifier.noise,
        accuracy=share,
        images=count,
        notes=(complaint,) if complaint else (),
    )

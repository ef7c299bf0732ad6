"""Accuracy, and what it says about how a model was set up."""

import numpy as np

from certmark.data.images import Images, Indices
from certmark.errors import InputError
from certmark.models.classifier import Classifier

LIKELY_CAUSES = "check --weights, --pixel-scale, --mean, --std, --layout and the class order"

_FEWEST_TO_JUDGE = 20


def check_labels(classifier: Classifier, images: Images) -> None:
    """Does nothing until the number of classes is known, which may take a query."""
    classes = classifier.classes
    if images.labels is None or classes is None:
        return
    if (images.labels >= classes).any():
        raise InputError(
            f"{images.name} has the label {images.labels.max()}, "
            f"but the model has only {classes} classes, 0 to {classes - 1}"
        )
    if images.class_names and len(images.class_names) < classes:
        raise InputError(
            f"{images.name} names {len(images.class_names)} classes and the model has {classes}, "
            "so it is unclear which is which; list the model's in --classes FILE"
        )


def checked_predictions(classifier: Classifier, images: Images) -> Indices:
    predictions: list[Indices] = []
    for answers in classifier.stream(images):
        if not predictions:
            check_labels(classifier, images)
        predictions.append(answers.labels)
    return np.concatenate(predictions)


def accuracy(predictions: Indices, labels: Indices) -> float:
    return float(np.mean(predictions == labels))


def near_chance(predictions: Indices, labels: Indices, classes: int | None) -> str | None:
    """A sentence that says so, if the predictions are little better than guesses."""
    if len(labels) < _FEWEST_TO_JUDGE:
        return None
    classes = max(classes or 2, int(labels.max()) + 1, int(predictions.max()) + 1)
    chance = 1 / classes
    if labels.min() < labels.max():  # always naming a common class is guessing too
        counts = np.bincount(predictions, minlength=classes) @ np.bincount(
            labels, minlength=classes
        )
        chance = max(chance, float(counts) / len(labels) ** 2)
    right = accuracy(predictions, labels)
    if right >= min(3 * chance, chance + 0.2 * (1 - chance)):
        return None
    return f"the model's accuracy, {right:.1%}, is near chance ({chance:.1%}); {LIKELY_CAUSES}"


def sound_accuracy(classifier: Classifier, images: Images, job: str) -> float:
    """The accuracy of a model that a job is about to build on. Near chance, the job stops."""
    labels = images.required_labels(job)
    predictions = checked_predictions(classifier, images)
    if complaint := near_chance(predictions, labels, classifier.classes):
        raise InputError(complaint)
    return accuracy(predictions, labels)

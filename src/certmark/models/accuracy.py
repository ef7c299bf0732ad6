"""Accuracy, and what it says about how a model was set up."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from certmark.data.images import Images, Indices
from certmark.data.labels import LIST_CLASSES, InferredNames
from certmark.errors import InputError

LIKELY_CAUSES = "check --weights, --pixel-scale, --mean, --std, --layout and the class order"

_FEWEST_TO_JUDGE = 20
_FEWEST_OF_A_CLASS = 5  # not tuned: a needless refusal costs only a list of the classes


def check_numbering(
    images: Images,
    classes: int | None,
    names: Sequence[str] | None = None,
    predictions: Indices | None = None,
) -> None:
    """Refuse labels that may not be the model's class numbers.

    `classes` and `names` are the model's, if known. Its `predictions` on `images` can show more.
    """
    labels, listed = images.labels, images.class_names
    if labels is None:
        return
    inferred = listed if isinstance(listed, InferredNames) and not names else None
    answered = 0 if predictions is None else int(predictions.max()) + 1
    if inferred and inferred.doubt:
        fault = inferred.doubt
    elif classes and labels.max() >= classes:
        fault = (
            f"{images.name} has the label {labels.max()}, but the model has only {classes} "
            f"classes, 0 to {classes - 1}"
        )
    elif listed and (
        len(listed) < (classes or answered) or (inferred and classes not in (None, len(listed)))
    ):
        fault = (
            f"{images.name} names {len(listed)} classes and the model has "
            f"{classes or f'{answered} or more'}, so it is unclear which is which"
        )
    elif inferred and predictions is not None and (moved := _moved(labels, predictions, classes)):
        fault = (
            f"the model answers {moved[1]} for {inferred[moved[0]]!r}, which is class {moved[0]} "
            f"of {images.name} in sorted order, so it seems to number its classes otherwise"
        )
    else:
        return
    raise InputError(f"{fault}; {LIST_CLASSES}, by the data's names")


def _moved(labels: Indices, predictions: Indices, classes: int | None) -> tuple[int, int] | None:
    """A class and the number that the model has for it, if the numbers are evidently others.

    A poor model takes a class for another that it also knows. A renumbered class has its answer
    to itself.
    """
    sizes = Counter(labels.tolist())
    pairs = Counter(zip(labels.tolist(), predictions.tolist(), strict=True))
    usual = {pair: count for pair, count in sorted(pairs.items()) if 2 * count > sizes[pair[0]]}
    takers = Counter(answer for _, answer in usual)
    moved = {
        (label, answer): count
        for (label, answer), count in usual.items()
        if label != answer
        and takers[answer] == 1
        and (count >= _FEWEST_OF_A_CLASS or abs(label - answer) == 1)
    }
    if len(moved) > 1 and sum(moved.values()) >= max(_FEWEST_OF_A_CLASS, len(labels) / 10):
        return next(iter(moved))
    last = max(sizes)
    if classes is None and predictions.max() < last and sizes[last] >= _FEWEST_OF_A_CLASS:
        return max((pair for pair in pairs if pair[0] == last), key=pairs.__getitem__)
    return None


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

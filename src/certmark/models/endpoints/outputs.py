"""Finding the answers among an endpoint's outputs."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark.errors import InputError
from certmark.models.endpoints.wire import Malformed, Tensors

_USUAL_NAMES = "logits", "probabilities", "probs", "scores", "predictions", "prediction"


def answers_in(outputs: Tensors, images: int, name: str | None) -> NDArray[Any]:
    """For each image a row of numbers, or a dict from class to score."""
    if not outputs:
        raise Malformed("it has no outputs")
    chosen = {each: array for each, array in outputs.items() if name in (None, each)}
    if len(chosen) == 2 and (rows := _top_classes(chosen, images)) is not None:
        return rows
    if len(chosen) > 1:
        usual = [each for each in _USUAL_NAMES if each in outputs]
        scores = [each for each, array in outputs.items() if array.dtype.kind == "f"]
        chosen = {each: outputs[each] for each in usual[:1] or scores}
    if len(chosen) != 1:
        names = ", ".join(repr(each[:40]) for each in list(outputs)[:10])
        raise InputError(f"the endpoint's outputs are {names}; choose one with --output-name")
    (array,) = chosen.values()
    table = _by_image(array, images)
    if table.dtype.kind == "O":  # names, the best first
        return ranked([(_class(row[0]), 1.0)] for row in table)
    if table.shape[1] > 1 and not np.isfinite(table.max(1)).all():
        raise Malformed("it holds NaN or infinity")
    return table


def ranked(rows: Iterable[list[tuple[str | int, float]]]) -> NDArray[np.object_]:
    """A class that is named twice, as ImageNet's crane is, keeps its best score."""
    best = [dict(sorted(row, key=lambda entry: entry[1])) for row in map(_checked, rows)]
    return np.array(best, object)


def _checked(row: list[tuple[str | int, float]]) -> list[tuple[str | int, float]]:
    if not row:
        raise Malformed("it names no class")
    if not all(math.isfinite(score) for _, score in row):
        raise Malformed("it holds NaN or infinity")
    return row


def _top_classes(pair: Tensors, images: int) -> NDArray[Any] | None:
    """From a pair of outputs: the best few scores, and their classes' numbers or names."""
    scores, classes = sorted(pair.values(), key=lambda array: array.dtype.kind != "f")
    if scores.shape != classes.shape or scores.dtype.kind != "f" or classes.dtype.kind in "fb":
        return None
    if classes.size == images and classes.dtype.kind != "O":  # a class, and how sure it is
        return _by_image(classes, images)
    pairs = zip(
        _by_image(classes, images).tolist(), _by_image(scores, images).tolist(), strict=True
    )
    return ranked([*zip(map(_class, names), row, strict=True)] for names, row in pairs)


def _class(value: bytes | int) -> str | int:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _by_image(array: NDArray[Any], images: int) -> NDArray[Any]:
    squeezed = images == 1 and array.ndim <= 1
    if array.size == 0 or not (squeezed or array.shape[:1] == (images,)):
        raise Malformed(f"it answers {images} images with values of shape {list(array.shape)}")
    if sum(side > 1 for side in array.shape[1:]) > 1:
        raise Malformed(f"its values, of shape {list(array.shape)}, are not a row for each image")
    return array.reshape(images, -1)

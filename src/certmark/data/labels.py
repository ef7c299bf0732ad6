"""From labels as users write them to class numbers."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Indices
from certmark.errors import InputError

MOST_CLASSES = 100_000


def number_names(
    names: Iterable[str], known: Sequence[str] | None, where: str
) -> tuple[dict[str, int], tuple[str, ...] | None]:
    """The class number of each name, and the names in class order.

    The model's own `known` names decide. Without them, small whole numbers stand for themselves,
    and other names are sorted, as torchvision does.
    """
    found = sorted(set(names))
    numbered = all(name.isdecimal() for name in found)
    if known is not None:
        places = {name.casefold(): place for place, name in enumerate(known)}
        places |= {name: place for place, name in enumerate(known)}  # "A" and "a" may both exist
        numbers = {name: places.get(name, places.get(name.casefold(), -1)) for name in found}
        unknown = [name for name in found if numbers[name] < 0]
        if not unknown:
            return numbers, tuple(known)
        if not numbered or len(unknown) < len(found):
            raise InputError(
                f"{where} has the class {unknown[0]!r}, which is not among the model's "
                f"{len(known)} classes ({', '.join(known[:5])}{', ...' * (len(known) > 5)})"
            )
    if numbered and max(map(int, found)) < 1000:
        return {name: int(name) for name in found}, None
    return {name: place for place, name in enumerate(found)}, tuple(found)


def class_numbers(labels: NDArray[Any], count: int, where: str) -> Indices:
    """Numeric labels, given as a row, a column or one-hot rows, for `count` images."""
    if labels.dtype.kind not in "biuf":
        raise InputError(f"the labels of {where} are {labels.dtype}, not class numbers")
    if labels.ndim == 2 and labels.shape[1] > 1:
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
            raise InputError(f"{where} gives several labels to an image; each needs exactly one")
        labels = labels.argmax(1)
    labels = labels.reshape(-1).astype(np.float64)
    if len(labels) != count:
        raise InputError(f"{where} has {count} images but {len(labels)} labels")
    wrong = ~((labels >= 0) & (labels < MOST_CLASSES) & (labels == np.floor(labels)))
    if wrong.any():
        raise InputError(
            f"image {wrong.argmax()} of {where} has the label {labels[wrong][0]:g}; "
            f"labels are whole numbers from 0 to {MOST_CLASSES - 1}"
        )
    return labels.astype(np.int64)

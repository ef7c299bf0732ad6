"""From labels as users write them to class numbers."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Images, Indices, Pixels
from certmark.data.request import Request
from certmark.data.synonyms import places_by_other_names
from certmark.errors import InputError

MOST_CLASSES = 100_000
LABEL_COLUMNS = (
    "label", "labels", "fine_label", "class", "class_name", "classname", "category", "target",
    "label_id", "class_id", "category_id", "y",
)  # fmt: skip
"""What a table's column of labels may be called, the surest first."""


def _composed(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems store them as one."""
    return unicodedata.normalize("NFC", name)


def name_key(name: str) -> str:
    """Equal for names that differ only in letter case, or in how accents are stored."""
    return _composed(name).casefold()


def _places(names: Iterable[str], known: Sequence[str]) -> dict[str, int]:
    """The one place of each name in `known`, or -1. The exact spelling wins: "A" is not "a"."""
    counts = Counter(map(_composed, known))
    single = [(place, name) for place, name in enumerate(known) if counts[_composed(name)] == 1]
    loose = {name_key(name): place for place, name in single}
    exact = {_composed(name): place for place, name in single}
    return {name: exact.get(_composed(name), loose.get(name_key(name), -1)) for name in names}


def _places_or_synonyms(names: Iterable[str], known: Sequence[str]) -> dict[str, int]:
    places = _places(names, known)
    unknown = [name for name, place in places.items() if place < 0]
    if all(name.isdecimal() for name in unknown):
        return places
    return places | places_by_other_names(unknown, known)


def labelled_images(
    pixels: Pixels,
    labels: NDArray[Any] | Sequence[Any],
    names: Sequence[str] | None,
    request: Request,
    where: str,
    every_label: Iterable[str] | None = None,
) -> Images:
    """`labels` are names, or numbers of the data's own `names`. `every_label` spans all splits."""
    given, class_names = np.asarray(labels), None if names is None else tuple(names)
    if given.dtype.kind in "US":
        texts = given.astype(str).reshape(-1).tolist()
        known = request.class_names or class_names
        numbers, class_names = number_names(every_label or texts, known, where)
        given = np.array([numbers[text] for text in texts])
    indices = class_numbers(given, pixels.shape[0], where)
    if class_names and request.class_names:
        indices, class_names = _in_models_order(indices, class_names, request.class_names, where)
    return Images.of(pixels, indices, class_names)


def _in_models_order(
    labels: Indices, names: tuple[str, ...], known: tuple[str, ...], where: str
) -> tuple[Indices, tuple[str, ...]]:
    """Names decide where the model has them all. Else the numbers stand, unless a name objects."""
    places = (_places if len(names) == len(known) else _places_or_synonyms)(names, known)
    moved = [
        name
        for place, name in enumerate(names)
        if places[name] >= 0 and name_key(name) not in map(name_key, known[place : place + 1])
    ]
    unknown = [name for name in names if places[name] < 0]
    if not moved:
        return labels, names if unknown else known
    if unknown:
        raise InputError(
            f"{where} and the model put the class {moved[0]!r} in different places, and the model "
            f"has no {unknown[0]!r}; list the data's names in the model's order in --classes"
        )
    if labels.max() >= len(names):
        raise InputError(f"{where} has the label {labels.max()}, but names {len(names)} classes")
    return np.array([places[name] for name in names], np.int64)[labels], known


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
        numbers = _places_or_synonyms(found, known)
        unknown = [name for name in found if numbers[name] < 0]
        if not unknown:
            return numbers, tuple(known)
        if not numbered or len(unknown) < len(found):
            raise InputError(
                f"{where} has the class {unknown[0]!r}, which is not among the model's "
                f"{len(known)} classes ({', '.join(known[:5])}{', ...' * (len(known) > 5)})"
            )
    if numbered and max(map(int, found)) < max(1000, 2 * len(found)):  # else codes, or years
        return {name: int(name) for name in found}, None
    distinct = sorted({_composed(name): name for name in found}.values())
    return _places(found, distinct), tuple(distinct)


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

"""From labels as users write them to class numbers."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Images, Indices, Pixels
from certmark.data.request import Request
from certmark.data.synonyms import aliases, class_places, composed, places_with_wordnet
from certmark.data.synonyms import name_key as name_key
from certmark.errors import InputError

MOST_CLASSES = 100_000
LABEL_COLUMNS = (
    "label", "labels", "fine_label", "class", "class_name", "classname", "category", "target",
    "label_id", "class_id", "category_id", "y",
)  # fmt: skip
"""What a table's column of labels may be called, the surest first."""
LIST_CLASSES = "list the model's classes in --classes FILE, in the order of its outputs"


class InferredNames(tuple[str, ...]):
    """Class names that the data does not number. A model shares their order only by convention."""

    doubt: str | None = None
    """Why conventions disagree on their order, if they do."""


def label_column(columns: Iterable[str], with_names: Sequence[str], where: object) -> str | None:
    """The column with a usual name, or else the one of those `with_names` for their classes."""
    spelt = {column.lower(): column for column in columns}
    usual = [spelt[name] for name in LABEL_COLUMNS if name in spelt]
    if not usual and len(with_names) > 1:
        raise InputError(
            f"{where} has several columns of classes ({', '.join(with_names)}); name one label"
        )
    return next(iter([*usual, *with_names]), None)


def labelled_images(
    pixels: Pixels,
    labels: NDArray[Any] | Sequence[Any] | None,
    names: tuple[str, ...] | None,
    request: Request,
    where: str,
    every_label: Iterable[str] | None = None,
) -> Images:
    """`labels` are names, or numbers of the data's own `names`. `every_label` spans all splits."""
    if labels is None or not request.labels:
        return Images.of(pixels, None, names)
    given = np.asarray(labels)
    if given.dtype.kind in "US":
        texts = given.astype(str).reshape(-1).tolist()
        numbers, names = number_names(every_label or texts, request.class_names or names, where)
        given = np.array([numbers[text] for text in texts])
    return Images.of(pixels, class_numbers(given, pixels.shape[0], where), names)


def in_models_order(images: Images, known: tuple[str, ...] | None) -> Images:
    """`images`, with their classes numbered as the model's `known` names are."""
    labels, names = images.labels, images.class_names
    if labels is None or not names or not known or names == known:
        return images
    if labels.max() >= len(names):
        raise InputError(f"{images.name} has the label {labels.max()}, but {len(names)} names")
    if isinstance(names, InferredNames):
        used = [names[label] for label in np.unique(labels)]
        numbers, known = number_names(used, known, images.name, folders=True)
        order = [numbers.get(name, -1) for name in names]
    elif -1 in (order := _own_places(names, known)):
        moved = [name for at, name in enumerate(names) if order[at] not in (at, -1)]
        if not moved:  # the numbers stand, as no name objects
            return images
        raise InputError(
            f"{images.name} and the model put the class {moved[0]!r} in different places, and the "
            f"model has no {names[order.index(-1)]!r}, or two; {LIST_CLASSES}, by the data's names"
        )
    return replace(images, labels=np.array(order, np.int64)[labels], class_names=known)


def _own_places(names: Sequence[str], known: Sequence[str]) -> list[int]:
    """The model's number for each class, or -1. Two classes of one name can only go by number."""
    alike, counts = len(names) == len(known), Counter(names)
    places = (class_places if alike else places_with_wordnet)(names, known)
    order = []
    for at, name in enumerate(names):
        exactly_elsewhere = any(known[place] == name for place in places[name])
        if alike and (
            name == known[at] or (aliases(name) & aliases(known[at]) and not exactly_elsewhere)
        ):
            order.append(at)
        else:
            order.append(places[name][0] if len(places[name]) == counts[name] == 1 else -1)
    return order


def number_names(
    names: Iterable[str], known: tuple[str, ...] | None, where: str, *, folders: bool = False
) -> tuple[dict[str, int], tuple[str, ...] | None]:
    """The class number of each name, and the names in class order.

    The model's own `known` names decide. Without them, small whole numbers stand for themselves,
    and other names are sorted, as torchvision does. It sorts `folders` named by numbers too.
    """
    found = sorted(set(names))
    values = [*map(int, found)] if all(name.isdecimal() for name in found) else []
    numbers = dict(zip(found, values, strict=False))
    doubt = f"{where} has classes named by numbers ({_some(found)}), which may not be the model's"
    if known is not None:
        places = places_with_wordnet(found, known)
        if not values or any(places.values()):
            return {name: _only(name, places[name], known, where) for name in found}, known
        if folders and (values != sorted(values) or values == [*range(1, len(values) + 1)]):
            raise InputError(f"{doubt}; {LIST_CLASSES}, by the data's names")
        return numbers, None
    if values and max(values) < max(1000, 2 * len(found)):  # else codes, or years
        if not folders:
            return numbers, None
        spelt = dict(zip(values, found, strict=True))
        listed = InferredNames(spelt.get(number, str(number)) for number in range(max(values) + 1))
    else:
        listed = InferredNames(sorted({composed(name): name for name in found}.values()))
        numbers = {name: places[0] for name, places in class_places(found, listed).items()}
    if values and (values != sorted(values) or len(listed) != len(found)):
        listed.doubt = doubt
    return numbers, listed


def _only(name: str, places: Sequence[int], known: Sequence[str], where: str) -> int:
    if len(places) == 1:
        return places[0]
    fault = (
        f"could be the model's class {places[0]} or {places[1]}"
        if places
        else f"is not among the model's {len(known)} classes ({_some(known)})"
    )
    raise InputError(
        f"in {where}, the class {name!r} {fault}; {LIST_CLASSES}, each by its own name in the data"
    )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + ", ..." * (len(names) > 5)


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

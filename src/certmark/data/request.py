"""What a reader is told about the model that the images are for."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from certmark.data.framing import Framing
from certmark.data.images import Images, Shape

Splits = dict[str, Callable[[], Images]]
"""What a reader returns: a way to load each split, so that only the one in use is read."""

_SPLIT_NAMES = {
    "train": "train", "training": "train",
    "val": "val", "valid": "val", "validation": "val",
    "test": "test", "testing": "test", "t10k": "test",
}  # fmt: skip


def split_named(name: str) -> str | None:
    """`train`, `val` or `test`, if `name` is a way to write one of them."""
    return _SPLIT_NAMES.get(name.lower())


def split_within(name: str) -> str | None:
    """The split that a file's name mentions, as in `mnist-test.parquet`."""
    return next(filter(None, map(split_named, reversed(re.split(r"[-_. ]", name)))), None)


@dataclass(frozen=True)
class Request:
    shape: Shape | None = None
    """The model's input shape. Picture files are always brought to it."""
    resize: bool = False
    """Whether arrays are too. If not, an array of another shape is an error."""
    class_names: tuple[str, ...] | None = None
    labels: bool = True
    """If not, labels are neither read nor checked."""
    framing: Framing | None = None
    """How pictures are brought to `shape`. By default they are stretched."""

"""CIFAR-10 and CIFAR-100 in their binary version: label bytes, and then three planes of pixels."""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np

from certmark.data.archives import Entry, opened, read_text
from certmark.data.arrays import from_arrays
from certmark.data.images import Images
from certmark.data.request import Request, Splits
from certmark.errors import InputError

_NAME = re.compile(r"(data_batch_\d+|test_batch|train|test)\.bin", re.IGNORECASE)
_PIXELS = 3 * 32 * 32


def is_cifar(file: Entry) -> bool:
    return _NAME.fullmatch(file.name) is not None and file.is_file()


def open_cifar(files: Sequence[Entry], request: Request) -> Splits:
    if len({*map(_is_cifar10, files)}) > 1:
        raise InputError(f"{files[0].parent} holds both CIFAR-10 and CIFAR-100; name one file")
    splits: dict[str, list[Entry]] = {}
    for file in files:
        splits.setdefault("test" if "test" in file.name.lower() else "train", []).append(file)
    return {split: partial(_read, batches, request) for split, batches in splits.items()}


def _is_cifar10(file: Entry) -> bool:
    return "batch" in file.name.lower()


def _read(files: Sequence[Entry], request: Request) -> Images:
    # CIFAR-100 has two label bytes: one of its 20 groups, and then one of its 100 classes.
    classes, label_bytes, names_file = (
        (10, 1, "batches.meta.txt") if _is_cifar10(files[0]) else (100, 2, "fine_label_names.txt")
    )
    what, size, batches = f"CIFAR-{classes}", label_bytes + _PIXELS, []
    for path in files:
        with opened(path, what) as file:
            content = np.frombuffer(file.read(), np.uint8)
        if len(content) == 0 or len(content) % size:
            raise InputError(
                f"{path} is truncated or is not {what}: its {len(content):,} bytes are not "
                f"whole records of {size:,}"
            )
        batches.append(content.reshape(-1, size))
        if (highest := batches[-1][:, label_bytes - 1].max()) >= classes:
            raise InputError(f"{path} is damaged or is not {what}: it has the label {highest}")
    listed = files[0].parent / names_file
    names = tuple(read_text(listed, "class names").split()) if listed.is_file() else None
    records = np.concatenate(batches)
    pixels = records[:, label_bytes:].reshape(-1, 3, 32, 32)
    return from_arrays(pixels, records[:, label_bytes - 1], request, str(files[0]), names)

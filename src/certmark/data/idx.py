"""The IDX files in which MNIST and Fashion-MNIST come."""

import gzip
import math
import re
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from certmark.data.arrays import from_arrays
from certmark.data.images import Images
from certmark.data.request import Request, Splits, split_named
from certmark.errors import InputError, reading

_IMAGES_NAME = re.compile(r"(?:(.*)[-_.])?images[-_.]idx[34]-ubyte(?:\.gz)?", re.IGNORECASE)
_UNSIGNED_BYTES = b"\0\0\x08"


def is_idx_images(path: Path) -> bool:
    return path.is_file() and _IMAGES_NAME.fullmatch(path.name) is not None


def open_idx(files: list[Path], request: Request) -> Splits:
    """`files` hold images. Their labels are in the files of the same name beside them."""
    splits: Splits = {}
    prefixes: dict[str, str] = {}
    for path in sorted(files):
        prefix = re.sub(_IMAGES_NAME, r"\1", path.name)
        split = split_named(re.split(r"[-_.]", prefix)[-1]) or "all"
        if prefixes.setdefault(split, prefix) != prefix:
            raise InputError(f"{path.parent} holds several IDX data sets; name one images file")
        splits.setdefault(split, partial(_read_pair, path, prefix, request))
    return splits


def _read_pair(path: Path, prefix: str, request: Request) -> Images:
    name = re.compile(re.escape(prefix) + r"[-_.]?labels[-_.]idx1-ubyte(\.gz)?", re.IGNORECASE)
    found = sorted(file for file in path.parent.iterdir() if name.fullmatch(file.name))
    return from_arrays(read_idx(path), read_idx(found[0]) if found else None, request, str(path))


def read_idx(path: Path) -> NDArray[np.uint8]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with reading(path, "an IDX file"), opener(path, "rb") as file:
        content = file.read()
    if len(content) < 4 or content[:3] != _UNSIGNED_BYTES:
        raise InputError(f"{path} is not an IDX file of unsigned bytes")
    start = 4 + 4 * content[3]
    shape = [int.from_bytes(content[at : at + 4], "big") for at in range(4, start, 4)]
    if len(content) != start + math.prod(shape):
        raise InputError(
            f"{path} is truncated or damaged: its header promises {start + math.prod(shape)} "
            f"bytes, and it has {len(content)}"
        )
    with reading(path, "an IDX file"):
        return np.frombuffer(content, np.uint8, offset=start).reshape(shape)

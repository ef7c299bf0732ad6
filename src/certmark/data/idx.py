"""The IDX files in which MNIST and Fashion-MNIST come."""

import gzip
import math
import re
import struct
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from certmark.data.archives import Entry, opened, packed_size
from certmark.data.arrays import from_arrays
from certmark.data.images import Images
from certmark.data.limits import check_unpacked
from certmark.data.listing import visible
from certmark.data.request import Request, Splits, split_named
from certmark.errors import InputError

_IMAGES_NAME = re.compile(r"(?:(.*)[-_.])?images[-_.]idx[34]-ubyte(?:\.gz)?", re.IGNORECASE)
_UNSIGNED_BYTES = b"\0\0\x08"


def is_idx_images(path: Entry) -> bool:
    return _IMAGES_NAME.fullmatch(path.name) is not None and path.is_file()


def open_idx(files: Sequence[Entry], request: Request) -> Splits:
    """`files` hold images. Their labels are in the files of the same name beside them."""
    splits: Splits = {}
    prefixes: dict[str, str] = {}
    for path in files:
        prefix = re.sub(_IMAGES_NAME, r"\1", path.name)
        split = split_named(re.split(r"[-_.]", prefix)[-1]) or "all"
        if prefixes.setdefault(split, prefix) != prefix:
            raise InputError(f"{path.parent} holds several IDX data sets; name one images file")
        splits.setdefault(split, partial(_read_pair, path, prefix, request))
    return splits


def _read_pair(path: Entry, prefix: str, request: Request) -> Images:
    name = re.compile(re.escape(prefix) + r"[-_.]?labels[-_.]idx1-ubyte(\.gz)?", re.IGNORECASE)
    found = [file for file in visible(path.parent) if name.fullmatch(file.name) and file.is_file()]
    return from_arrays(read_idx(path), read_idx(found[0]) if found else None, request, str(path))


def read_idx(path: Entry) -> NDArray[np.uint8]:
    with opened(path, "an IDX file") as stored:
        file = gzip.GzipFile(fileobj=stored) if path.suffix.lower() == ".gz" else stored
        start = file.read(4)
        if len(start) < 4 or start[:3] != _UNSIGNED_BYTES:
            raise InputError(f"{path} is not an IDX file of unsigned bytes")
        shape = struct.unpack(f">{start[3]}I", file.read(4 * start[3]))
        size = math.prod(shape)
        check_unpacked(path, size, packed_size(path))
        content = file.read(size + 1)
        if len(content) != size:
            raise InputError(
                f"{path} is truncated or damaged: its header promises {size:,} bytes of data, "
                f"and it has {'more' if len(content) > size else format(len(content), ',')}"
            )
        return np.frombuffer(content, np.uint8).reshape(shape)

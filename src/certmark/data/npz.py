"""NumPy's `.npz` files."""

import math
import re
import zipfile
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

from numpy.lib import format as npy
from numpy.typing import NDArray

from certmark.data.archives import Entry, opened, packed_size
from certmark.data.arrays import from_arrays
from certmark.data.images import Images
from certmark.data.labels import number_names
from certmark.data.limits import check_unpacked
from certmark.data.request import Request, Splits, split_named
from certmark.errors import InputError

# What arrays are called, the surest first. The last are what `savez(path, images, labels)` writes.
_IMAGES = "x", "images", "image", "imgs", "img", "data", "inputs", "arr0"
_LABELS = "y", "labels", "label", "targets", "target", "arr1"
_NAMES = "classnames", "labelnames", "targetnames", "classes"


def open_npz(path: Entry, request: Request) -> Splits:
    with opened(path, "an .npz file") as file, zipfile.ZipFile(file) as archive:
        check_unpacked(path, sum(each.file_size for each in archive.infolist()), packed_size(path))
        entries = archive.namelist()
    images, labels = _by_split(entries, _IMAGES), _by_split(entries, _LABELS)
    if not images or "arr_2.npy" in entries:
        raise InputError(
            f"{path} has no x, x_train, x_test or images array; it has "
            + ", ".join(name.removesuffix(".npy") for name in entries)
        )
    names = _by_split(entries, _NAMES).get("all")
    bare = "train" if len(images) > 1 and "train" not in images else "all"
    return {
        bare if split == "all" else split: partial(_read, path, name, split, labels, names, request)
        for split, name in images.items()
    }


def _by_split(entries: Sequence[str], words: Sequence[str]) -> dict[str, str]:
    """The entries that are one of `words`, alone or with a split: X_test, trainY, val_images."""
    found: dict[str, str] = {}
    for word, entry in product(words, entries):
        key = re.sub(r"\.npy$|[-_ ]", "", entry.lower())
        for rest in {key.removeprefix(word), key.removesuffix(word)} - {key}:
            if split := split_named(rest) if rest else "all":
                found.setdefault(split, entry)
    return found


def _read(
    path: Entry, entry: str, split: str, ys: Mapping[str, str], listed: str | None, request: Request
) -> Images:
    with opened(path, "an .npz file") as file, zipfile.ZipFile(file) as archive:
        array = partial(_array, path, archive)
        images = array(entry)
        labels = array(ys[split]) if request.labels and split in ys else None
        names = tuple(array(listed).astype(str).ravel().tolist()) if listed else None
        if names and listed == "classes.npy" and len({*names}) < len(names):
            names = None  # it has a class for each image
        if names is None and labels is not None and labels.dtype.kind in "US":
            # From all the splits, so that a class missing from one does not renumber the rest.
            texts = [text for y in ys.values() for text in array(y).astype(str).ravel().tolist()]
            names = number_names(texts, None, str(path))[1]
    return from_arrays(images, labels, request, f"{entry.removesuffix('.npy')} in {path}", names)


def _array(path: Entry, archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    """The header is checked first, because NumPy sets aside all the memory that it asks for."""
    with archive.open(name) as file:
        first_version = npy.read_magic(file) == (1, 0)
        header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        shape, _, dtype = header(file)
        if dtype.hasobject:
            raise InputError(
                f"{name} in {path} is a pickle, and opening one can run code; save arrays of "
                "numbers or text, with allow_pickle=False, or use a folder for mixed sizes"
            )
        promised, held = math.prod(shape) * max(1, dtype.itemsize), archive.getinfo(name).file_size
        if promised > held:
            check_unpacked(path, promised, packed_size(path))
            raise InputError(
                f"{path} is truncated or damaged: {name} promises {promised:,} bytes, and has "
                f"{held:,}"
            )
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)

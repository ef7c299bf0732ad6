"""NumPy's `.npz` files."""

import math
import zipfile
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from certmark.data.archives import Entry, opened, packed_size
from certmark.data.arrays import from_arrays
from certmark.data.images import Images
from certmark.data.labels import number_names
from certmark.data.limits import check_unpacked
from certmark.data.request import Request, Splits, split_named
from certmark.errors import InputError


def open_npz(path: Entry, request: Request) -> Splits:
    with opened(path, "an .npz file") as file, zipfile.ZipFile(file) as archive:
        check_unpacked(path, sum(each.file_size for each in archive.infolist()), packed_size(path))
        entries = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
    suffixes = {split_named(name[2:]): name[1:] for name in entries if name.startswith("x_")}
    splits = {split: suffix for split, suffix in suffixes.items() if split}
    if "x" in entries:
        splits["train" if splits and "train" not in splits else "all"] = ""
    if not splits:
        raise InputError(f"{path} has no x, x_train or x_test array; it has {', '.join(entries)}")
    return {split: partial(_read, path, entries, end, request) for split, end in splits.items()}


def _read(path: Entry, entries: Mapping[str, str], suffix: str, request: Request) -> Images:
    with opened(path, "an .npz file") as file, zipfile.ZipFile(file) as archive:
        array = partial(_array, path, archive)
        images = array(entries["x" + suffix])
        labelled = request.labels and "y" + suffix in entries
        labels = array(entries["y" + suffix]) if labelled else None
        names = None
        if "class_names" in entries:
            names = array(entries["class_names"]).astype(str).reshape(-1).tolist()
        elif labels is not None and labels.dtype.kind in "US":
            # From all the splits, so that a class missing from one does not renumber the rest.
            every = [
                array(name).astype(str).ravel() for key, name in entries.items() if key[0] == "y"
            ]
            names = number_names(np.concatenate(every).tolist(), None, str(path))[1]
    return from_arrays(images, labels, request, f"x{suffix} in {path}", names)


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

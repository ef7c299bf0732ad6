"""SVHN's cropped digits: MATLAB files with `X`, H×W×C×N, and `y`, in which 10 is the digit 0."""

import math
import re
from collections.abc import Sequence
from functools import partial

import numpy as np

from certmark.data.archives import Entry, opened, packed_size
from certmark.data.arrays import from_arrays
from certmark.data.images import Images
from certmark.data.limits import check_unpacked
from certmark.data.request import Request, Splits, split_within
from certmark.errors import InputError

_NAME = re.compile(r"(train|test|extra)_32x32\.mat", re.IGNORECASE)
_FORM = "SVHN's cropped digits (train_32x32.mat, test_32x32.mat)"
_NUMERIC = re.compile(r"double|single|u?int\d+")


def is_svhn(file: Entry) -> bool:
    return _NAME.fullmatch(file.name) is not None and file.is_file()


def open_svhn(files: Sequence[Entry], request: Request) -> Splits:
    return {_split(file): partial(_read, file, request) for file in files}


def _split(file: Entry) -> str:
    return "extra" if file.name.lower().startswith("extra") else split_within(file.name) or "all"


def _read(path: Entry, request: Request) -> Images:
    from scipy.io import matlab  # slow to import

    with opened(path, "a MATLAB file") as file:
        if matlab.matfile_version(file)[0] == 2:
            raise InputError(f"{path} is in MATLAB's 7.3 format; give {_FORM}, or save with -v7")
        arrays = {name: rest for name, *rest in matlab.whosmat(file) if name in ("X", "y")}
        numeric = all(_NUMERIC.fullmatch(kind) for _, kind in arrays.values())
        if "X" not in arrays or len(arrays["X"][0]) != 4 or not numeric:
            raise InputError(f"{path} has no H×W×C×N array of numbers named X; give {_FORM}")
        size = sum(math.prod(shape) * np.dtype(kind).itemsize for shape, kind in arrays.values())
        check_unpacked(path, size, packed_size(path))
        content = matlab.loadmat(file, variable_names=list(arrays))
    labels = content.get("y") if request.labels else None
    if labels is not None:
        if labels.max() > 10 or (labels.max() == 10 and labels.min() < 1):
            raise InputError(
                f"{path} has labels from {labels.min():g} to {labels.max():g}, and SVHN's run "
                "from 1 to 10; save other data as .npz"
            )
        labels = np.where(labels == 10, 0, labels).reshape(-1)
    return from_arrays(content["X"].transpose(3, 2, 0, 1), labels, request, str(path))

"""Opening DATA in any of its forms, and picking a split."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from certmark.data.archives import locate
from certmark.data.arrays import from_arrays
from certmark.data.datasets import from_dataset, is_dataset
from certmark.data.formats import open_files, open_path
from certmark.data.images import Images, shape_text
from certmark.data.labels import in_models_order
from certmark.data.pictures import Resized
from certmark.data.request import Request, Splits, split_named
from certmark.data.standard import fetch, standard_name
from certmark.errors import InputError, one_line
from certmark.files import PathLike
from certmark.progress import log

if TYPE_CHECKING:
    import torch
    from torch.utils.data import DataLoader, Dataset

Array: TypeAlias = "NDArray[Any] | torch.Tensor"
OneSplit: TypeAlias = (
    "Images | Array | tuple[Array, Array | Sequence[Any]] | Dataset[Any] | DataLoader[Any]"
)
DataLike: TypeAlias = "PathLike | OneSplit | Mapping[str, OneSplit]"
"""A path, images, `(images, labels)`, a Dataset, or such things by split: `{"train": ...}`."""

FOR_TRAINING = "train", "all"
FOR_TESTING = "test", "val", "all", "train"


@dataclass(frozen=True)
class DataSource:
    splits: Splits
    request: Request
    path: Path | None

    def load(self, split: str | None, preferred: Sequence[str]) -> Images:
        """The split that the user named, or else the first of `preferred` that there is.

        Many sets keep their test labels secret, and then a labelled val split is the better choice.
        """
        if split is not None:
            return self._load(split_named(split) or split)
        names = [name for name in preferred if name in self.splits]
        lone = list(self.splits) if len(self.splits) == 1 else []
        images = self._load((names or lone or preferred)[0])
        if names[:2] == ["test", "val"] and self.request.labels and images.labels is None:
            val = self._load("val")
            if val.labels is not None:
                log.info("Using the val split, because the test split has no labels")
                return val
        return images

    def _load(self, name: str) -> Images:
        if name not in self.splits:
            raise InputError(
                f"{self.path or 'the data'} has no {name!r} split; it has {', '.join(self.splits)}"
            )
        with _naming_unreadable(self.path):
            images = self.splits[name]()
        split = images.split if name == "all" else name
        images = replace(images, split=split, source=self.path or images.source)
        return self._fit(in_models_order(images, self.request.class_names))

    def fitted_to(self, images: Images) -> "DataSource":
        """This source, holding its splits to the shape and the class numbers of `images`."""
        names = self.request.class_names or images.class_names
        return replace(self, request=replace(self.request, shape=images.shape, class_names=names))

    def _fit(self, images: Images) -> Images:
        wanted = self.request.shape
        if wanted is None or images.shape == wanted:
            return images
        resizable = images.shape[0] == wanted[0]
        if not (resizable and self.request.resize):
            hint = f"; to resize them, give --input-shape {','.join(map(str, wanted))}" * resizable
            raise InputError(
                f"wrong shape: the images in {images.name} are {shape_text(images.shape)}, "
                f"and the model takes {shape_text(wanted)}{hint}"
            )
        resized = Resized(images, wanted, self.request.framing)
        return replace(images, pixels=resized, rows=np.arange(len(images)))


def open_data(data: DataLike, request: Request) -> DataSource:
    if isinstance(data, str | os.PathLike):
        path = Path(data)
        with _naming_unreadable(path):
            return DataSource(_open_path(path, request), request, path)
    parts = data if isinstance(data, Mapping) else {"all": data}
    splits: Splits = {
        split_named(name) or name: partial(_in_memory, part, request)
        for name, part in parts.items()
    }
    return DataSource(splits, request, None)


def load_data(data: DataLike, split: str | None = None) -> Images:
    """Open the images in `data`, which may be anything that a job's `data` may be.

    `split` is "train", "val" or "test". By default it is the test split, if there is one. The
    result has `labels` and `class_names`, and `batch()` gives its pixels from 0 to 1.
    """
    return open_data(data, Request()).load(split, FOR_TESTING)


def _open_path(path: Path, request: Request) -> Splits:
    if not os.path.lexists(path) and (name := standard_name(str(path))):
        files = fetch(name)
        return open_files(files, request) or open_path(files[0], request)
    return open_path(locate(path), request)


@contextmanager
def _naming_unreadable(path: Path | None) -> Iterator[None]:
    """For folders that cannot be listed. Each reader names the files that it cannot read."""
    try:
        yield
    except OSError as error:
        if path is None:
            raise
        reason = error.strerror or one_line(error)
        raise InputError(f"cannot read {error.filename or path}: {reason}") from error


def _in_memory(data: OneSplit, request: Request) -> Images:
    if isinstance(data, Images):
        return data if request.labels else replace(data, labels=None)
    if is_dataset(data):
        return from_dataset(data, request)
    images, labels = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
    return from_arrays(images, labels, request, "the data")

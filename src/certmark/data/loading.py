"""Opening DATA in any of its forms, and picking a split."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from certmark.data.arrays import from_arrays, from_dataset, open_npz
from certmark.data.folders import open_folder, open_picture
from certmark.data.idx import is_idx_images, open_idx
from certmark.data.images import Images, shape_text
from certmark.data.pictures import SUFFIXES, Resized
from certmark.data.request import Request, Splits, split_named
from certmark.errors import InputError, reading
from certmark.files import PathLike

Array: TypeAlias = NDArray[Any] | torch.Tensor
OneSplit: TypeAlias = Images | Array | tuple[Array, Array | Sequence[Any]] | Dataset[Any]
DataLike: TypeAlias = PathLike | OneSplit | Mapping[str, OneSplit]
"""A path, images, `(images, labels)`, a Dataset, or such things by split: `{"train": ...}`."""

FOR_TRAINING = "train", "all"
FOR_TESTING = "test", "val", "all", "train"


@dataclass(frozen=True)
class DataSource:
    splits: Splits
    request: Request
    path: Path | None

    def load(self, split: str | None, preferred: Sequence[str]) -> Images:
        """The split that the user named, or else the first of `preferred` that there is."""
        if split is None:
            lone = list(self.splits) if len(self.splits) == 1 else []
            name = next((name for name in [*preferred, *lone] if name in self.splits), preferred[0])
        else:
            name = split_named(split) or split
        if name not in self.splits:
            raise InputError(
                f"{self.path or 'the data'} has no {name!r} split; it has {', '.join(self.splits)}"
            )
        images = self.splits[name]()
        split = images.split if name == "all" else name
        return self._fit(replace(images, split=split, source=self.path or images.source))

    def fitted_to(self, images: Images) -> "DataSource":
        """This source, refusing splits whose shape is not that of `images`."""
        return replace(self, request=replace(self.request, shape=images.shape))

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
        return replace(images, pixels=Resized(images, wanted), rows=np.arange(len(images)))


def open_data(data: DataLike, request: Request) -> DataSource:
    if isinstance(data, str | os.PathLike):
        path = Path(data)
        with reading(path, "images"):
            return DataSource(_open_path(path, request), request, path)
    parts = data if isinstance(data, Mapping) else {"all": data}
    splits: Splits = {
        split_named(name) or name: partial(_in_memory, part, request)
        for name, part in parts.items()
    }
    return DataSource(splits, request, None)


def load_data(data: DataLike, split: str | None = None) -> Images:
    """One split of `data`: by default the test split, if it has one."""
    return open_data(data, Request()).load(split, FOR_TESTING)


def _open_path(path: Path, request: Request) -> Splits:
    if path.is_dir():
        idx_files = [file for file in path.iterdir() if is_idx_images(file)]
        return open_idx(idx_files, request) if idx_files else open_folder(path, request)
    if path.suffix.lower() == ".npz":
        return open_npz(path, request)
    if is_idx_images(path):
        return open_idx([path], request)
    if path.suffix.lower() in SUFFIXES:
        return open_picture(path, request)
    raise InputError(f"{path} is not an .npz file, an IDX images file, a picture or a folder")


def _in_memory(data: OneSplit, request: Request) -> Images:
    if isinstance(data, Images):
        return data if request.labels else replace(data, labels=None)
    if isinstance(data, Dataset):
        return from_dataset(data, request)
    images, labels = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
    return from_arrays(images, labels, request, "the data")

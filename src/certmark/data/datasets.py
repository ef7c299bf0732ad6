"""Images from Python's data sets: PyTorch's and their loaders, torchvision's and Hugging Face's."""

import io
from collections.abc import Iterable, Mapping
from typing import IO, Any

import numpy as np
from PIL import Image

from certmark.data.arrays import as_array, from_arrays
from certmark.data.images import Images
from certmark.data.labels import InferredNames, label_column, labelled_images
from certmark.data.pictures import Pictures
from certmark.data.request import Request
from certmark.data.spill import Store
from certmark.errors import InputError
from certmark.lazy import torch, torch_in_use

_WHERE = "the Dataset"
_IMAGE_KEYS = "image", "img", "images", "pixel_values", "x", "input", "inputs", "data"


def is_dataset(data: Any) -> bool:
    if isinstance(data, list):
        return bool(data) and isinstance(data[0], tuple | Mapping | Image.Image)
    kinds = (torch.utils.data.Dataset, torch.utils.data.DataLoader) if torch_in_use() else ()
    return isinstance(data, kinds) or hasattr(data, "features")


def from_dataset(data: Any, request: Request) -> Images:
    """Reads every item once, so that a random transform cannot change an image between reads."""
    loader = data if isinstance(data, torch.utils.data.DataLoader) else None
    dataset = data.dataset if loader is not None else data
    batched = loader is not None and loader.batch_sampler is not None
    collate = data.collate_fn if batched else torch.utils.data.default_collate
    column, names = _class_names(dataset)
    pictures, arrays, labels = _Pictures(), [], []
    for item in _items(dataset, loader):
        if collate is torch.utils.data.default_collate:
            image, label = _image_and_label(item, column)
        else:  # it may hold the transform
            image, label = _image_and_label(collate([item]), column)
            image, label = image[0], None if label is None else label[0]
        if isinstance(image, Image.Image):
            pictures.add(image)
        else:
            arrays.append(as_array(image, _WHERE))
        if label is not None and request.labels:
            labels.append(as_array(label, _WHERE))
    given = as_array(labels, _WHERE)
    if given.dtype.kind in "iu" and names and given.max() >= len(names):
        names = None  # the labels were changed after they were named
    known = None if np.all(given == -1) else given
    if arrays and pictures:
        raise InputError(f"{_WHERE} holds both PIL pictures and arrays")
    if not pictures:
        return from_arrays(arrays, known, request, _WHERE, names)
    pixels = Pictures(pictures, request.shape, request.framing)
    return labelled_images(pixels, known, names, request, _WHERE)


def _items(dataset: Any, loader: Any) -> Iterable[Any]:
    """In the data set's order, whatever a loader shuffles or drops. It may choose a subset."""
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
        return (item for item in dataset)
    batches = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader if batches is None else batches, "sampler", batches)
    kinds = torch.utils.data
    over_all_rows = kinds.RandomSampler, kinds.WeightedRandomSampler, kinds.DistributedSampler
    if sampler is None or isinstance(sampler, over_all_rows):
        return (dataset[row] for row in range(len(dataset)))
    rows, again = (np.unique(np.hstack([*sampler])).tolist() for _ in range(2))
    if rows != again:
        raise InputError("the DataLoader draws other images in each pass; give its dataset")
    return (dataset[row] for row in rows)


def _image_and_label(item: Any, column: str | None) -> tuple[Any, Any]:
    if not isinstance(item, Mapping):
        image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
        return image, label
    keys = {str(key).lower(): key for key in item}
    usual = [item[keys[name]] for name in _IMAGE_KEYS if name in keys]
    pictures = [value for value in item.values() if isinstance(value, Image.Image)]
    if not usual and len(pictures) != 1:
        raise InputError(f"the items of {_WHERE} have the keys {', '.join(keys)}; name one image")
    label = column if column in item else label_column(map(str, item), (), _WHERE)
    return (usual or pictures)[0], item.get(label)


def _class_names(dataset: Any) -> tuple[str | None, tuple[str, ...] | None]:
    """The key of the labels, if the data set says, and the names of their classes."""
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    if isinstance(dataset, torch.utils.data.ConcatDataset):
        found = [*map(_class_names, dataset.datasets)]
        if len({names for _, names in found if names}) > 1:
            raise InputError(f"the parts of {_WHERE} number their classes differently")
        return found[0] if len({*found}) == 1 else (None, None)
    if isinstance(features := getattr(dataset, "features", None), Mapping):
        named = {key: tuple(its.names) for key, its in features.items() if hasattr(its, "names")}
        column = label_column(features, list(named), _WHERE)
        return column, named.get(column)
    if not hasattr(dataset, "class_to_idx") or getattr(dataset, "target_transform", None):
        return None, None
    names = [
        ", ".join(name) if isinstance(name, tuple) else str(name)  # ImageNet has synonyms
        for name in getattr(dataset, "classes", ())
    ]
    return None, (InferredNames if hasattr(dataset, "samples") else tuple)(names) or None


class _Pictures:
    """PIL pictures, kept without loss at their own sizes, so that they are framed as files are."""

    def __init__(self) -> None:
        self._store = Store()
        self._runs: list[tuple[int, int]] = []

    def add(self, picture: Image.Image) -> None:
        file = io.BytesIO()
        if picture.mode in ("CMYK", "YCbCr", "HSV"):
            picture = picture.convert("RGB")
        picture.save(file, "TIFF" if picture.mode in ("F", "I") else "PNG", compress_level=1)
        self._runs.append(self._store.add([file.getvalue()]))

    def __len__(self) -> int:
        return len(self._runs)

    def name(self, row: int) -> str:
        return f"item {row} of {_WHERE}"

    def open(self, row: int) -> IO[bytes]:
        return io.BytesIO(self._store.read(*self._runs[row]))

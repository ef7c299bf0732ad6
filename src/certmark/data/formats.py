"""Telling which format a path holds."""

import re
from collections.abc import Callable, Sequence

from certmark.data.archives import Entry, Member, is_archive, open_archive
from certmark.data.cifar import is_cifar, open_cifar
from certmark.data.folders import open_folder, open_picture, pictures_under
from certmark.data.idx import is_idx_images, open_idx
from certmark.data.listing import files_under, subfolders, visible
from certmark.data.npz import open_npz
from certmark.data.parquet import is_parquet, open_parquet
from certmark.data.pictures import is_picture
from certmark.data.request import Request, Splits, split_named, split_within
from certmark.data.svhn import is_svhn, open_svhn
from certmark.data.synonyms import name_key
from certmark.data.tables import TABLE_SUFFIXES, metadata_rows, open_table
from certmark.errors import InputError

_SETS_OF_FILES: list[tuple[Callable[[Entry], bool], Callable[[Sequence[Entry], Request], Splits]]]
_SETS_OF_FILES = [(is_idx_images, open_idx), (is_cifar, open_cifar), (is_svhn, open_svhn)]

_PICKLED_CIFAR = re.compile(r"data_batch_\d|test_batch|batches\.meta|meta|train|test")
_PICKLES = re.compile(r".*\.(p|pkl|pickle|pt|pth|joblib)(\.gz)?", re.IGNORECASE)
_SPREADSHEETS = ".xlsx", ".xls", ".ods", ".numbers"


def open_path(path: Entry, request: Request) -> Splits:
    if is_archive(path):
        path = open_archive(path)
    return _open_folder(path, request) if path.is_dir() else _open_file(path, request)


def open_files(files: Sequence[Entry], request: Request) -> Splits | None:
    """The standard set whose own files are among `files`, if any."""
    for belongs, open_set in _SETS_OF_FILES:
        if found := [file for file in files if belongs(file)]:
            return open_set(found, request)
    return None


def _open_file(path: Entry, request: Request) -> Splits:
    suffix = path.suffix.lower()
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if splits := open_files([path], request):
        return splits
    if suffix == ".npz":
        return open_npz(path, request)
    if suffix == ".mat":
        return open_svhn([path], request)
    if suffix in TABLE_SUFFIXES:
        return open_table(path, request)
    if is_parquet(path):
        return open_parquet([path], request, whole=False)
    if is_picture(path):
        return open_picture(path, request)
    if suffix in _SPREADSHEETS:
        raise InputError(f"{path} is a spreadsheet; save it as CSV UTF-8")
    _refuse_pickle(path)
    raise InputError(
        f"{path} is not a folder, a picture, an archive (.zip, .tar, .tar.gz), or an .npz, CSV, "
        "Parquet, IDX images, CIFAR .bin or SVHN .mat file"
    )


def _open_folder(folder: Entry, request: Request) -> Splits:
    entries, parts = visible(folder), subfolders(folder)
    if splits := open_files(entries, request):
        return splits
    has_loose = any(map(is_picture, entries))
    has_deeper = any(any(pictures_under(part)) for part in parts)
    if not has_deeper:
        shards = [file for file in files_under(folder) if is_parquet(file)]
        if shards and (not has_loose or any(split_within(file.name) for file in shards)):
            return open_parquet(shards, request, whole=True)
    if has_loose or metadata_rows(folder, "all", request):
        return open_folder(folder, request)
    if len(parts) == 1 and _only_wraps(parts[0], request):
        return _open_folder(parts[0], request)
    if not has_deeper:
        # torchvision keeps MNIST's files in `raw`, beside pickles of them.
        if (folder / "raw").is_dir():
            return _open_folder(folder / "raw", request)
        if len(entries) == 1 and entries[0].is_file():
            return open_path(entries[0], request)
        if file := next(filter(_holds_data, entries), None):
            raise InputError(f"{folder} holds no images; name one of its files, such as {file}")
        for file in files_under(folder):
            _refuse_pickle(file)
    return open_folder(folder, request)


def _holds_data(file: Entry) -> bool:
    return is_archive(file) or file.suffix.lower() in (".npz", ".mat", ".csv")


def _only_wraps(part: Entry, request: Request) -> bool:
    """Whether a folder's one subfolder is a wrapping, as from an archive, not a split or class."""
    outer = part.parent
    if split_named(part.name) or split_named(outer.name):
        return False
    if name_key(part.name) in map(name_key, request.class_names or ()):
        return False
    tops_archive = isinstance(outer, Member) and not isinstance(outer.parent, Member)
    return tops_archive or not any(map(is_picture, visible(part))) or bool(subfolders(part))


def _refuse_pickle(file: Entry) -> None:
    if _PICKLED_CIFAR.fullmatch(file.name):
        instead = "CIFAR's binary version, or the name cifar10 or cifar100"
    elif _PICKLES.fullmatch(file.name):
        instead = "an .npz file, from numpy.savez(path, x=images, y=labels)"
    else:
        return
    raise InputError(f"{file} is a pickle, and opening one can run code; use {instead}")

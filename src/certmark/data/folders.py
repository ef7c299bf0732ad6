"""Folders of pictures: flat, by class, or by split and then by class."""

from collections.abc import Container, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from certmark.data.archives import Entry, read_text
from certmark.data.images import Images
from certmark.data.labels import number_names
from certmark.data.listing import files_under, subfolders, visible
from certmark.data.pictures import Files, Pictures, is_picture
from certmark.data.request import Request, Splits, split_named, split_within
from certmark.data.synonyms import name_key
from certmark.data.tables import metadata_rows, splits_of
from certmark.errors import InputError

# Tiny ImageNet keeps its val and test pictures in this folder, and lists the classes of the former.
_NO_CLASS = "images"
_ANNOTATIONS = "val_annotations.txt"


def pictures_under(folder: Entry) -> Iterator[Entry]:
    return filter(is_picture, files_under(folder))


def open_folder(folder: Entry, request: Request) -> Splits:
    named = folder.resolve() if isinstance(folder, Path) and folder.name in ("", "..") else folder
    # A split has no splits of its own, and "train" may be the name of a class.
    is_class = "train" in map(name_key, request.class_names or ())
    splits = _split_folders(folder, is_class or bool(split_named(named.name))) or {"all": folder}
    related = list(splits.values())
    if split_named(named.name):
        related += [part for part in subfolders(named.parent) if split_named(part.name)]
    rows = metadata_rows(folder, "all", request) or [
        row for split, part in splits.items() for row in metadata_rows(part, split, request)
    ]
    by_folder: Splits = {
        split: partial(_read, part, related, request)
        for split, part in splits.items()
        if not (rows and split == "all")
    }
    return by_folder | splits_of(rows, request)


def open_picture(path: Entry, request: Request) -> Splits:
    return {"all": lambda: Images.of(Pictures(Files([path]), request.shape, request.framing))}


def _split_folders(folder: Entry, train_is_class: bool) -> dict[str, Entry]:
    parts = subfolders(folder)
    splits = {split: part for part in parts if (split := split_named(part.name))}
    if train_is_class and [*splits] == ["train"] and not subfolders(splits["train"]):
        return {}
    if not splits:  # seg_train and seg_test, but not the classes bullet_train and test_tube
        splits = {s: part for part in parts if (s := split_within(part.name)) and subfolders(part)}
        splits = splits if len(splits) > 1 else {}
    for part in parts if splits else ():
        if part not in splits.values() and any(pictures_under(part)):
            raise InputError(
                f"{folder} has both split folders and {part.name!r}; name the folder to read"
            )
    return {split: _unwrapped(part) for split, part in splits.items()}


def _unwrapped(split: Entry) -> Entry:
    """Unpacking often leaves `test/test`."""
    inner = split / split.name
    return inner if [each.name for each in visible(split)] == [split.name] else split


def _read(folder: Entry, related: Sequence[Entry], request: Request) -> Images:
    classes = _classes(folder) if request.labels else {}
    if not classes:
        if not (files := list(pictures_under(folder))):
            raise InputError(f"{folder} holds no images")
        return Images.of(Pictures(Files(files), request.shape, request.framing))
    if loose := next(filter(is_picture, visible(folder)), None):
        raise InputError(f"{loose} lies beside the class folders, so it has no class")
    # From all the splits, so that a class missing from one does not renumber the rest.
    spelling = _one_spelling([_class_names(split, classes) for split in related])
    numbers, names = number_names(spelling.values(), request.class_names, str(folder), folders=True)
    numbered = sorted((numbers[spelling[name]], name) for name in classes)
    files = [file for _, name in numbered for file in classes[name]]
    labels = np.array([number for number, name in numbered for _ in classes[name]], np.int64)
    return Images.of(Pictures(Files(files), request.shape, request.framing), labels, names)


def _one_spelling(splits: Sequence[Sequence[str]]) -> dict[str, str]:
    """`train/Cat` and `test/cat` are one class, unless some split tells such names apart."""
    names = [name for split in splits for name in split]
    if any(len({*map(name_key, split)}) < len(split) for split in splits):
        return {name: name for name in names}
    fullest_last = sorted(splits, key=len)
    chosen = {name_key(name): name for split in fullest_last for name in split}
    return {name: chosen[name_key(name)] for name in names}


def _class_folders(folder: Entry) -> list[Entry]:
    parts = subfolders(folder)
    if len(parts) == 1 or (folder / _ANNOTATIONS).is_file():
        return [part for part in parts if part.name != _NO_CLASS]
    return parts


def _class_names(folder: Entry, sure: Container[str]) -> list[str]:
    """A folder without pictures is no class: it may hold notes, and would renumber the rest."""
    parts = [p for p in _class_folders(folder) if p.name in sure or any(pictures_under(p))]
    return [*{*(part.name for part in parts), *_annotated(folder)}]


def _classes(folder: Entry) -> dict[str, list[Entry]]:
    classes = {part.name: list(pictures_under(part)) for part in _class_folders(folder)}
    for name, files in _annotated(folder).items():
        classes.setdefault(name, []).extend(files)
    return {name: files for name, files in classes.items() if files}


def _annotated(folder: Entry) -> dict[str, list[Entry]]:
    """The pictures of Tiny ImageNet's val split, by class."""
    if not ((folder / _ANNOTATIONS).is_file() and (folder / _NO_CLASS).is_dir()):
        return {}
    lines = read_text(folder / _ANNOTATIONS, "lines of a file name and a class").splitlines()
    names = {line[0]: line[1] for line in map(str.split, lines) if len(line) > 1}
    classes: dict[str, list[Entry]] = {}
    for picture in pictures_under(folder / _NO_CLASS):
        if picture.name not in names:
            raise InputError(f"{picture} has no class in {folder / _ANNOTATIONS}")
        classes.setdefault(names[picture.name], []).append(picture)
    return classes

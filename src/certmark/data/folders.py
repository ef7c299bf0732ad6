"""Folders of pictures: flat, by class, or by split and then by class."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from certmark.data.images import Images
from certmark.data.labels import number_names
from certmark.data.pictures import SUFFIXES, PictureFiles, common_shape
from certmark.data.request import Request, Splits, split_named
from certmark.errors import InputError


def open_folder(folder: Path, request: Request) -> Splits:
    parts = _subfolders(folder)
    splits = {split: part for part in parts if (split := split_named(part.name))}
    if splits and len(splits) < len(parts):
        stray = next(part for part in parts if part not in splits.values())
        raise InputError(
            f"{folder} has both split folders and {stray.name!r}; name the folder to read"
        )
    splits = splits or {"all": folder}
    # From all the splits, so that a class missing from one does not renumber the rest.
    siblings = _subfolders(folder.parent) if split_named(folder.name) else []
    related = [*splits.values(), *(part for part in siblings if split_named(part.name))]
    names = [each.name for part in related for each in _subfolders(part)]
    return {split: partial(_read, part, names, request) for split, part in splits.items()}


def open_picture(path: Path, request: Request) -> Splits:
    return {"all": partial(_unlabelled, [path], request)}


def _read(folder: Path, all_names: Sequence[str], request: Request) -> Images:
    if not request.labels and (files := _pictures(folder)):
        return _unlabelled(files, request)
    classes = [(part.name, _pictures(part)) for part in _subfolders(folder)]
    loose = [path for path in _visible(folder) if _is_picture(path)]
    if not any(files for _, files in classes):
        if not loose:
            raise InputError(f"{folder} holds no images")
        return _unlabelled(loose, request)
    if loose:
        raise InputError(f"{loose[0]} lies beside the class folders, so it has no class")
    numbers, class_names = number_names(all_names, request.class_names, str(folder))
    classes.sort(key=lambda entry: numbers[entry[0]])
    files = [path for _, paths in classes for path in paths]
    labels = np.array([numbers[name] for name, paths in classes for _ in paths], np.int64)
    return Images.of(_unlabelled(files, request).pixels, labels, class_names)


def _unlabelled(files: Sequence[Path], request: Request) -> Images:
    return Images.of(PictureFiles(files, request.shape or common_shape(files)))


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if path.is_dir()]


def _is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def _pictures(folder: Path) -> list[Path]:
    files = [path for path in _visible(folder) if _is_picture(path)]
    return files + [path for part in _subfolders(folder) for path in _pictures(part)]

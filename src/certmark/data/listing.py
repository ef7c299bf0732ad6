"""What a folder holds, less the litter that systems and tools leave in it."""

from collections.abc import Iterator
from pathlib import Path

from certmark.data.archives import Entry

_LITTER = {
    "__macosx", "__pycache__", "$recycle.bin", "system volume information", "lost+found",
    "@eadir", "#recycle", "thumbs.db", "desktop.ini",
}  # fmt: skip


def visible(folder: Entry) -> list[Entry]:
    kept = (
        each
        for each in folder.iterdir()
        if not each.name.startswith(".") and each.name.lower() not in _LITTER
    )
    return sorted(kept, key=lambda each: each.name)


def subfolders(folder: Entry) -> list[Entry]:
    return [each for each in visible(folder) if each.is_dir()]


def files_under(folder: Entry, above: tuple[Path, ...] = ()) -> Iterator[Entry]:
    """The folder's own files, and then its subfolders'. A link back up is not followed."""
    if isinstance(folder, Path):
        if (real := folder.resolve()) in above:
            return
        above = *above, real, *real.parents
    parts = []
    for each in visible(folder):
        if each.is_dir():
            parts.append(each)
        else:
            yield each
    for part in parts:
        yield from files_under(part, above)

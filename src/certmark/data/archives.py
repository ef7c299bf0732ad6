"""Zip and tar archives, walked as folders are. No file is ever written under a name from one."""

import io
import json
import tarfile
import weakref
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import IO, TypeAlias, cast

from certmark.data.limits import check_entries, check_unpacked
from certmark.data.spill import Store
from certmark.errors import InputError, reading
from certmark.progress import log

_SUFFIXES = ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz"

Read: TypeAlias = Callable[[], bytes]


class Member:
    """A file or folder in an archive, with the part of `Path` that the readers use."""

    def __init__(self, name: str, parent: "Member | Path", read: Read | None = None) -> None:
        self.name, self.parent, self.read = name, parent, read
        self.children: dict[str, Member] = {}

    def __str__(self) -> str:
        return str(Path(str(self.parent), self.name))

    def __truediv__(self, relative: str) -> "Member":
        found = self
        for name in PurePosixPath(relative).parts:
            if name == ".." and isinstance(found.parent, Member):
                found = found.parent
            else:
                found = found.children.get(name) or Member(name, found)
        return found

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        return self.read is not None

    def is_dir(self) -> bool:
        placed = isinstance(self.parent, Path) or self.parent.children.get(self.name) is self
        return placed and self.read is None

    def iterdir(self) -> Iterator["Member"]:
        return iter(self.children.values())

    def add(self, relative: str, read: Read | None) -> None:
        member = self
        for name in relative.replace("\\", "/").split("/"):
            if name not in ("", "."):
                member = member.children.setdefault(name, Member(name, member))
        if member is not self:
            member.read = read


Entry: TypeAlias = Path | Member
"""A file or folder, on disk or in an archive."""


@contextmanager
def opened(file: Entry, what: str) -> Iterator[IO[bytes]]:
    """The file's bytes. Whatever goes wrong in reading them becomes an error that names it."""
    with reading(cast(Path, file), what):
        if isinstance(file, Path):
            with file.open("rb") as stream:
                yield stream
        elif file.read is None:
            raise InputError(f"{file} is a folder, not {what}")
        else:
            yield io.BytesIO(file.read())


def read_text(file: Entry, what: str) -> str:
    """UTF-8, -16 or -32. A file does not say which older code page it is in."""
    with opened(file, what) as stream:
        content = stream.read()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        utf8 = "CSV UTF-8" if file.suffix.lower() == ".csv" else "UTF-8"
        raise InputError(f"{file} is not Unicode text; save it as {utf8}") from None


def packed_size(file: Entry) -> int:
    """The bytes on disk that `file` comes from: those of its archive, if it is in one."""
    while isinstance(file, Member):
        if isinstance(file.parent, Path):
            return (file.parent / file.name).stat().st_size
        file = file.parent
    return file.stat().st_size


def is_archive(file: Entry) -> bool:
    return file.name.lower().endswith(_SUFFIXES) and file.is_file()


def open_archive(path: Entry) -> Member:
    if isinstance(path, Member):
        raise InputError(f"{path} is an archive inside an archive; unpack the outer one")
    root = Member(path.name, path.parent)
    with reading(path, "an archive"):
        (_add_zip if path.suffix.lower() == ".zip" else _add_tar)(path, root)
    return root


def locate(path: Path) -> Entry:
    """`path`, which may lead into an archive: `photos.zip/labels.csv`."""
    archive = next((each for each in path.parents if is_archive(each)), None)
    return open_archive(archive) / path.relative_to(archive).as_posix() if archive else path


def _add_zip(path: Path, root: Member) -> None:
    try:  # macOS writes UTF-8 names without the flag that says so
        archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        raise InputError(f"the names in {path} are in an old code page; unpack it first") from None
    weakref.finalize(root, archive.close)
    members = archive.infolist()
    check_entries(path, len(members))
    check_unpacked(path, sum(each.file_size for each in members), packed_size(path))

    @lru_cache(maxsize=1)  # a Parquet file is opened again for each row group
    def read(member: zipfile.ZipInfo) -> bytes:
        with archive.open(member) as file:
            return file.read(member.file_size)  # with no size, it unpacks all before it checks

    for member in members:
        if member.flag_bits & 1:
            raise InputError(f"{path} is encrypted; unpack it with its password")
        root.add(member.filename, None if member.is_dir() else partial(read, member))


def _add_tar(path: Path, root: Member) -> None:
    """A tar cannot be read out of order, so its files go into one nameless temporary file."""
    store, packed, unpacked = Store(), packed_size(path), 0
    read = lru_cache(maxsize=1)(store.read)
    if packed > 2**29:
        log.info("Unpacking %s", path)
    with tarfile.open(path) as archive:
        for count, member in enumerate(archive, 1):
            check_entries(path, count)
            check_unpacked(path, unpacked := unpacked + member.size, packed)
            if member.isdir():
                root.add(member.name, None)
            elif member.isreg():
                file = cast(IO[bytes], archive.extractfile(member))
                run = store.add(iter(partial(file.read, 2**20), b""))
                root.add(member.name, partial(read, *run))
            elif member.islnk() and (original := root / member.linkname).is_file():
                root.add(member.name, original.read)
            else:
                root.add(member.name, partial(_refuse_link, f"{path}/{member.name}"))
        # tarfile takes a cut or damaged header for the end. A true end is a block of zeros.
        assert archive.fileobj is not None
        archive.fileobj.seek(archive.offset)
        ending = archive.fileobj.read(2**20)  # to the end, where a compressed file's checksum is
        if not ending.startswith(bytes(tarfile.BLOCKSIZE)):
            raise InputError(f"{path} is truncated or damaged: it has no proper end")


def _refuse_link(name: str) -> bytes:
    raise InputError(f"{name} is a link or a device; pack the files themselves (tar -h)")

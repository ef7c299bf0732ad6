"""Writing files so that no crash leaves half of one, and no run replaces another's."""

import hashlib
import itertools
import json
import logging
import os
import secrets
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path
from safetensors import SafetensorError, safe_open

from certmark.errors import InputError, RunError, reading, require_known_version, writing

PathLike = str | os.PathLike[str]

KEY_ENTRY = "certmark-key"
"""The safetensors metadata entry that makes a file a key."""

_HEAD = 4096  # one block of a disk: it has the header, without which no reader opens the file


@dataclass
class _Taken:
    """What a running job may do with one of its outputs."""

    may_replace: bool
    afresh: bool


_taken: dict[Path, _Taken] = {}
_held: set[tuple[int, int, Path]] = set()  # by process and thread


def check_output(
    out: PathLike, *, suffixes: Collection[str] = (), inputs: Iterable[PathLike | None] = ()
) -> Path:
    """Refuse, before any work is done, a path that cannot or must not be written."""
    path = Path(out)
    if path.exists() and not path.is_file():
        kind = "a folder" if path.is_dir() else "a device or pipe"
        raise InputError(f"{path} is {kind}; name a file to write")
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"the name {path} must end in {' or '.join(suffixes)}")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write {path}: {folder} is not a writable folder")
    if any(source is not None and _same(Path(source), path) for source in inputs):
        raise InputError(f"{path} is also an input of this run; write to another file")
    _refuse_to_replace_key(path)
    return path


@contextmanager
def output(
    out: PathLike,
    *,
    overwrite: bool = False,
    resumes: bool = False,
    folder: bool = False,
    suffixes: Collection[str] = (),
    inputs: Iterable[PathLike | None] = (),
) -> Iterator[Path]:
    """Take `out` for one job, which then writes it with `write_atomically`.

    A file that exists is refused, unless the job `resumes` from it or may `overwrite` it. A key or
    an input is refused even then. With `folder`, the job itself judges a folder that exists.
    """
    path = Path(out)
    if not (folder and path.is_dir()):
        check_output(path, suffixes=suffixes, inputs=inputs)
    with locked(path), ExitStack() as stack:
        if (real := path.resolve()) not in _taken:  # or the job that called this one has decided
            if has_content(path) and not (overwrite or resumes):
                raise InputError(f"{path} exists; choose another name, or give --overwrite")
            _taken[real] = _Taken(overwrite or has_content(path) or path.is_symlink(), overwrite)
            stack.callback(_taken.pop, real)
        yield path


@contextmanager
def locked(path: Path, *, wait: bool = False) -> Iterator[None]:
    """Keep other runs, in any process or thread, off `path`. The same thread may enter again."""
    from filelock import FileLock, Timeout

    holder = os.getpid(), threading.get_ident(), (real := path.resolve())
    if holder in _held:
        yield
        return
    name = _beside(real, "lock")
    lock = FileLock(name)
    with writing(path):
        real.parent.mkdir(parents=True, exist_ok=True)
        while not lock.is_locked:
            # A holder deletes the lock's file as it leaves. Keeping the file open shows whether
            # that happened meanwhile, in which case the lock that we got keeps nobody out.
            with name.open("ab") as witness:
                try:
                    lock.acquire(blocking=False)
                except Timeout:
                    busy = f"another run is using {path}"
                    if not wait:
                        raise InputError(f"{busy}; let it end, or choose another file") from None
                    logging.getLogger("certmark").info("Waiting: %s", busy)
                    lock.acquire()
                if not _names(name, witness.fileno()):
                    lock.release()
    _held.add(holder)
    try:
        for draft in real.parent.glob(_beside(real, "*.part").name):  # left by a killed run
            with suppress(OSError):
                draft.unlink()
        yield
    finally:
        _held.discard(holder)
        with suppress(OSError):
            name.unlink()
        lock.release()


def write_atomically(
    path: Path,
    content: bytes,
    *,
    private: bool = False,
    replace: bool = True,
    amends_key: bool = False,
) -> None:
    """Write all of `content` or nothing. Without `replace`, raises FileExistsError."""
    taken = _taken.get(path.resolve())
    if taken and replace and not amends_key:
        replace = not is_key(path) and (taken.may_replace or _is_empty(path))
        if not _write(path, content, private, replace):
            others = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
            kept = next(each for each in others if _write(each, content, private, replace=False))
            raise RunError(f"{path} appeared during this run and was kept; the result is in {kept}")
        taken.may_replace, taken.afresh = True, False
        return
    if replace and not amends_key:
        _refuse_to_replace_key(path)
    if not _write(path, content, private, replace):
        raise FileExistsError(f"{path} exists")


def cache_folder() -> Path:
    return Path(os.environ.get("CERTMARK_CACHE") or user_cache_path("certmark")).expanduser()


def has_content(path: Path) -> bool:
    return path.is_file() and not _is_empty(path)


def has_progress(path: Path) -> bool:
    """Whether there is a file to resume from: not if the job that took it is to overwrite it."""
    taken = _taken.get(path.resolve())
    return has_content(path) and not (taken and taken.afresh)


def read_progress(path: Path | None, format_name: str, command: str) -> bytes | None:
    """The JSON that an earlier run of `command` left at `path`, if any. Other files are refused."""
    if path is None or not has_progress(path):
        return None
    with reading(path, f"the results of {command}"), path.open("rb") as file:
        if format_name.encode() not in (start := file.read(64)):
            raise InputError(f"{path} exists and is not from {command}; choose another --out")
        content = start + file.read()
        require_known_version(path, json.loads(content)["version"], 1)
    return content


def _write(path: Path, content: bytes, private: bool, replace: bool) -> bool:
    """False if the file exists and is not to be replaced."""
    mode, draft = 0o600 if private else 0o666, _beside(path, f"{secrets.token_hex(8)}.part")
    with writing(path), ExitStack() as stack:
        path.parent.mkdir(parents=True, exist_ok=True)
        stack.callback(draft.unlink, missing_ok=True)
        try:
            if not _write_unnamed(draft if replace else path, content, mode):
                _write_head_last(draft, content, mode)
                if not replace:
                    _take_name(draft, path)
            if replace:
                draft.replace(path)
        except FileExistsError:
            return False
    return True


def _write_unnamed(path: Path, content: bytes, mode: int) -> bool:
    """On Linux a file can get its name once it is whole, so a kill leaves nothing behind."""
    with ExitStack() as stack:
        try:
            names = os.open("/proc/self/fd", os.O_RDONLY)
            stack.callback(os.close, names)
            descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, mode)
        except (AttributeError, OSError):
            return False
        file = stack.enter_context(os.fdopen(descriptor, "wb"))
        file.write(content)
        file.flush()
        os.fsync(descriptor)
        try:
            os.link(str(descriptor), path, src_dir_fd=names)
        except OSError:  # the other way also finds out if the name is taken
            return False
    return True


def _write_head_last(draft: Path, content: bytes, mode: int) -> None:
    """A draft that a kill leaves during the long part of the writing cannot be opened."""
    with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        for start, end in (_HEAD, None), (0, _HEAD):
            file.seek(start)
            file.write(memoryview(content)[start:end])
            file.flush()
            os.fsync(file.fileno())


def _take_name(draft: Path, path: Path) -> None:
    try:
        os.link(draft, path)  # unlike a rename, fails if another run got there first
    except OSError:  # or the disk has no hard links
        path.touch(0o600, exist_ok=False)
        draft.replace(path)


def _beside(path: Path, ending: str) -> Path:
    """Hashed, because the file's own name may already be as long as the disk allows."""
    tag = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]
    return path.with_name(f".certmark-{tag}.{ending}")


def _names(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def _same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)


def _is_empty(path: Path) -> bool:
    return path.is_file() and path.stat().st_size == 0


def is_key(path: Path) -> bool:
    if not path.is_file():
        return False
    with (
        reading(path, "a file to replace"),
        suppress(SafetensorError),
        safe_open(path, "np") as file,
    ):
        return KEY_ENTRY in (file.metadata() or {})
    return False


def _refuse_to_replace_key(path: Path) -> None:
    if is_key(path):
        raise InputError(f"{path} is a watermark key, and a key is never overwritten")


def file_and_part(path: Path) -> tuple[Path, str | None]:
    """`FILE#PART` names a part of a file, unless a file has that very name."""
    name, _, part = path.name.rpartition("#")
    if name and not path.exists() and path.with_name(name).exists():
        return path.with_name(name), part
    return path, None


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

"""Writing files so that no crash leaves half of one, and nothing precious is replaced."""

import json
import os
import secrets
from collections.abc import Collection, Iterable
from pathlib import Path

from platformdirs import user_cache_path
from safetensors import SafetensorError, safe_open

from certmark.errors import InputError, reading, require_known_version

PathLike = str | os.PathLike[str]

KEY_ENTRY = "certmark-key"
"""The safetensors metadata entry that makes a file a key."""


def check_output(
    out: PathLike, *, suffixes: Collection[str] = (), inputs: Iterable[Path | None] = ()
) -> Path:
    """Refuse, before any work is done, a path that cannot or must not be written."""
    path = Path(out)
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file to write")
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"the name {path} must end in {' or '.join(suffixes)}")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write {path}: {folder} is not a writable folder")
    if any(source is not None and source.resolve() == path.resolve() for source in inputs):
        raise InputError(f"{path} is also an input of this run; write to another file")
    _refuse_to_replace_key(path)
    return path


def write_atomically(
    path: Path,
    content: bytes,
    *,
    private: bool = False,
    replace: bool = True,
    amends_key: bool = False,
) -> None:
    """Write all of `content` or nothing. Without `replace`, raises FileExistsError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".certmark-{secrets.token_hex(8)}.part")
    mode = 0o600 if private else 0o666
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if replace:
            if not amends_key:
                _refuse_to_replace_key(path)
            draft.replace(path)
        else:
            os.link(draft, path)  # unlike a rename, fails if another run got there first
    finally:
        draft.unlink(missing_ok=True)


def cache_folder() -> Path:
    return Path(os.environ.get("CERTMARK_CACHE") or user_cache_path("certmark")).expanduser()


def read_progress(path: Path | None, format_name: str, command: str) -> bytes | None:
    """The JSON that an earlier run of `command` left at `path`, if any. Other files are refused."""
    if path is None or not path.exists() or path.stat().st_size == 0:
        return None
    with reading(path, f"the results of {command}"), path.open("rb") as file:
        if format_name.encode() not in (start := file.read(64)):
            raise InputError(f"{path} exists and is not from {command}; choose another --out")
        content = start + file.read()
        require_known_version(path, json.loads(content)["version"], 1)
    return content


def _refuse_to_replace_key(path: Path) -> None:
    if not path.is_file():
        return
    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata() or {}
    except SafetensorError:
        return
    if KEY_ENTRY in metadata:
        raise InputError(f"{path} is a watermark key, and a key is never overwritten")

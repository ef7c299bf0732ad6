"""An exhibit's file: a ZIP archive of a signed manifest, and the parts whose hashes that holds."""

import io
from collections.abc import Mapping
from pathlib import Path
from zipfile import ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from certmark.errors import InputError, reading

MANIFEST, SIGNATURE = "manifest.json", "manifest.sig"
REPORT, RESULT, TRANSCRIPT = HASHED = "report.html", "result.json", "transcript.safetensors"
LARGEST = 10**9

_NAMES = MANIFEST, SIGNATURE, *HASHED
# The last entry's name, and the closing record as far as the size of the list of entries. With
# those fixed, no archive can make `zipfile` list more entries than ours have.
_TAIL = slice(-22 - len(TRANSCRIPT), -6)


def pack(parts: Mapping[str, bytes]) -> bytes:
    """The same parts always give the same bytes."""
    file = io.BytesIO()
    with ZipFile(file, "w") as archive:
        for name in _NAMES:
            entry = ZipInfo(name)
            entry.create_system, entry.external_attr = 3, 0o100644 << 16  # a plain file, as on Unix
            archive.writestr(entry, parts[name])
    return file.getvalue()


def read_bundle(path: Path) -> bytes:
    with reading(path, "an exhibit"):
        if not path.is_file():
            raise InputError(f"{path} is not a file; give the exhibit as it was written")
        if path.stat().st_size > LARGEST:
            raise InputError(f"{path} is over 1 GB, the limit for an exhibit")
        return path.read_bytes()


def unpack(content: bytes, path: Path) -> dict[str, bytes]:
    """Only what `pack` wrote opens. So no byte lies outside the signature's reach, no other
    program can find other parts in the archive, and nothing is inflated or written to disk."""
    changed = InputError(
        f"{path} is not an exhibit as certmark wrote it: it may have been changed, cut short, "
        "or unpacked and packed again"
    )
    if content[_TAIL] != pack(dict.fromkeys(_NAMES, b""))[_TAIL]:
        raise changed
    try:
        with ZipFile(io.BytesIO(content)) as archive:
            entries = [archive.getinfo(name) for name in _NAMES]
            if any(each.compress_type != ZIP_STORED for each in entries):
                raise changed
            parts = {each.filename: archive.read(each) for each in entries}
    except (BadZipFile, EOFError, KeyError, RuntimeError, ValueError):
        raise changed from None
    if pack(parts) != content:
        raise changed
    return parts

"""Bytes and pixels in a temporary file: quick to read again, and no burden on memory."""

import math
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from certmark.errors import RunError

_MOST_BYTES = 2**32


def has_room_for(size: int) -> bool:
    return size <= min(_MOST_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)


class Store:
    """Runs of bytes in one nameless file. Threads may share it once it is filled."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def add(self, blocks: Iterable[bytes]) -> tuple[int, int]:
        """The start and size of the new run."""
        start = self._file.seek(0, os.SEEK_END)
        for block in blocks:
            try:
                self._file.write(block)
            except OSError as error:
                raise RunError(
                    f"cannot unpack the data in {tempfile.gettempdir()}: {error.strerror}; "
                    "set TMPDIR to a folder with more room"
                ) from error
        return start, self._file.tell() - start

    def read(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)


class Spilled:
    def __init__(self, blocks: Iterable[NDArray[np.uint8]], shape: tuple[int, ...]) -> None:
        self.shape, self._store = shape, Store()
        self._store.add(block.tobytes() for block in blocks)

    def __getitem__(self, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        size = math.prod(self.shape[1:])
        content = bytearray().join(self._store.read(row * size, size) for row in rows.tolist())
        return np.frombuffer(content, np.uint8).reshape(-1, *self.shape[1:])

"""Decoded pixels in a temporary file: quick to read again, and no burden on memory."""

import math
import shutil
import tempfile
import weakref
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

_MOST_BYTES = 2**32


def has_room_for(size: int) -> bool:
    return size <= min(_MOST_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)


class Spilled:
    def __init__(self, blocks: Iterable[NDArray[np.uint8]], shape: tuple[int, ...]) -> None:
        self.shape = shape
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        self._file.writelines(block.tobytes() for block in blocks)

    def __getitem__(self, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        pixels = np.empty((len(rows), *self.shape[1:]), np.uint8)
        for image, row in zip(pixels, rows.tolist(), strict=True):
            self._file.seek(row * math.prod(self.shape[1:]))
            self._file.readinto(image.data)
        return pixels

"""The most memory that this process holds while something runs."""

import mmap
import sys
import threading
from pathlib import Path
from typing import Self

_PAGES = Path("/proc/self/statm")
_SECONDS_BETWEEN_LOOKS = 0.005


class PeakMemory:
    """It watches, since the system's own record may be of work that was done long before."""

    def __init__(self) -> None:
        self._bytes, self._ended = 0, threading.Event()

    def __enter__(self) -> Self:
        if _PAGES.exists():
            self._look()
            threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()

    @property
    def megabytes(self) -> int | None:
        if sys.platform == "darwin":
            import resource

            return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
        return round(self._bytes / 1e6) or None

    def _look(self) -> None:
        self._bytes = max(self._bytes, int(_PAGES.read_text().split()[1]) * mmap.PAGESIZE)

    def _watch(self) -> None:
        while not self._ended.wait(_SECONDS_BETWEEN_LOOKS):
            self._look()

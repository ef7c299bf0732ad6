"""Counting the images sent to a model, against a budget that can outlast the process."""

import threading
from collections.abc import Callable
from pathlib import Path

from certmark.errors import BudgetSpent, InputError, reading
from certmark.files import write_atomically

_RESERVATIONS = 200  # in a whole budget; a kill wastes one at most


class Meter:
    def __init__(self, budget: int | None = None) -> None:
        self.budget, self.sent, self.earlier = budget, 0, 0
        self.account: Callable[[int], None] | None = None
        """Someone else's count, which is charged first and may refuse."""
        self._journal: Path | None = None
        self._reserved = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["Meter"], tuple[int | None]]:
        return Meter, (self.budget,)

    def keep_in(self, journal: Path) -> None:
        """Count what earlier runs wrote in `journal`, and write queries there before they go."""
        if journal.exists():
            with reading(journal, "a count of queries"):
                self.earlier = int(journal.read_text())
        self._journal = journal

    def settle(self) -> None:
        """Give back what was written down and not sent."""
        self._reserve(self.earlier + self.sent)

    def require_room(self, images: int, saving: str) -> None:
        """Refuse a job that cannot finish, before it pays for anything."""
        if self.budget is not None and images > self.budget:
            raise InputError(
                f"--queries {self.budget} is too few: give {images} or more, or a smaller {saving}"
            )

    def charge(self, images: int) -> None:
        """A negative number gives back images that never left."""
        with self._lock:
            total = self.earlier + self.sent + images
            if self.budget is not None:
                if total > self.budget:
                    raise BudgetSpent(self.budget)
                if total > self._reserved:
                    self._reserve(min(self.budget, total + self.budget // _RESERVATIONS))
            if self.account is not None:
                self.account(images)
            self.sent += images

    def _reserve(self, total: int) -> None:
        self._reserved = total
        if self._journal is not None:
            write_atomically(self._journal, f"{total}\n".encode())

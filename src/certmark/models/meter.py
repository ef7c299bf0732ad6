"""Counting the images sent to a model against a hard limit."""

import threading
from collections.abc import Callable

from certmark.errors import BudgetSpent, InputError, require_at_least


class Meter:
    def __init__(self, budget: int | None = None) -> None:
        require_at_least("--queries", budget, 1)
        self.budget, self.sent = budget, 0
        self.earlier = 0
        """What earlier runs of the same job sent."""
        self.reserve = 0
        """Queries of the budget that may not be spent yet."""
        self.record: Callable[[int], None] | None = None
        """Writes each charge down before the images go, so that no crash can hide one."""
        self._lock = threading.Lock()

    @property
    def left(self) -> int:
        return (
            2**62 if self.budget is None else self.budget - self.reserve - self.earlier - self.sent
        )

    def require_room(self, images: int, saving: str) -> None:
        """Refuse a job that cannot finish, before it pays for anything."""
        if self.budget is not None and images > self.budget:
            raise InputError(
                f"--queries {self.budget} is too few: give {images} or more, or a smaller {saving}"
            )

    def charge(self, images: int) -> None:
        """A negative number gives back images that never left."""
        with self._lock:
            if images > max(0, self.left):
                raise BudgetSpent(self.budget)
            if self.record is not None:
                self.record(images)
            self.sent += images

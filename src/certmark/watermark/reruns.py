"""A service that answers at random has a new chance to match whenever it is tested again.

So the tests of a URL that ended without a match are remembered, and the nth gets α/n². However
many are run, they then add up to less than 1.65α. The same answers again are the same test.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import log10
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from certmark.errors import writing
from certmark.files import cache_folder
from certmark.randomness import digest
from certmark.watermark.key import Key

if TYPE_CHECKING:
    from certmark.watermark.tracing import Trace


@dataclass
class Reruns:
    """With no `path` the two counts stay as they are given, as an exhibit's do."""

    known: int = 0
    """The earlier tests."""
    counted: int = 0
    """Those before the first that had this test's answers."""
    path: Path | None = None

    @staticmethod
    def of(key: Key, address: str) -> Reruns:
        return Reruns(path=cache_folder() / "tests" / digest(key.id, address)[:16].hex())

    def _earlier(self) -> list[str]:
        return self.path.read_text().split() if self.path and self.path.exists() else []

    def share_of_next(self) -> float:
        if self.path:
            self.known = len(self._earlier())
        return 1 / (1 + self.known) ** 2

    def charge(self, traces: Sequence[Trace], alpha: float) -> list[Trace]:
        """With p-values that allow for the tests before this one."""
        weights = (np.asarray(each) for found in traces for each in found.finding.statistics)
        answers, earlier = digest(*(each.tobytes() for each in weights))[:16].hex(), self._earlier()
        if self.path:
            self.counted = [*earlier, answers].index(answers)
        cost = 2 * log10(1 + self.counted)
        charged = [replace(e, by_slot={s: p + cost for s, p in e.by_slot.items()}) for e in traces]
        unmatched = any(e.by_slot for e in charged) and not any(e.matches(alpha) for e in charged)
        if self.path and unmatched and answers not in earlier:
            with writing(self.path):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with self.path.open("a") as file:
                    print(answers, file=file)
        return charged

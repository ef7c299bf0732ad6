"""A service that answers at random has a new chance to match whenever it is tested again.

So the tests of a URL that ended without a match are remembered, and the nth gets α/n². However
many are run, they then add up to less than 1.65α. The same answers again are the same test.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import log10

import numpy as np

from certmark.errors import writing
from certmark.files import cache_folder
from certmark.randomness import digest
from certmark.watermark.key import Key
from certmark.watermark.tracing import Trace


class Reruns:
    def __init__(self, key: Key, address: str | None) -> None:
        name = digest(key.id, address or "")[:16].hex()
        self._path = cache_folder() / "tests" / name if address else None

    def _earlier(self) -> list[str]:
        return self._path.read_text().split() if self._path and self._path.exists() else []

    def share_of_next(self) -> float:
        return 1 / (1 + len(self._earlier())) ** 2

    def charge(self, traces: Sequence[Trace], alpha: float) -> tuple[list[Trace], int]:
        """With p-values that allow for the tests before this one, and the number of those."""
        weights = (np.asarray(each) for found in traces for each in found.finding.statistics)
        answers, earlier = digest(*(each.tobytes() for each in weights))[:16].hex(), self._earlier()
        count = [*earlier, answers].index(answers)
        cost = 2 * log10(1 + count)
        charged = [replace(e, by_slot={s: p + cost for s, p in e.by_slot.items()}) for e in traces]
        unmatched = any(e.by_slot for e in charged) and not any(e.matches(alpha) for e in charged)
        if self._path and unmatched and answers not in earlier:
            with writing(self._path):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.open("a") as file:
                    print(answers, file=file)
        return charged, count

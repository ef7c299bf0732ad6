"""`--require`: certifying images in a random order, until it is settled whether enough hold."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from certmark.process_group import ProcessGroup
from certmark.randomness import digest
from certmark.smoothing.accuracies import Scoring
from certmark.smoothing.certificates import Certificate, CertificateFile, image_key
from certmark.smoothing.rounds import Rounds
from certmark.stats.intervals import Intervals

_FIRST_IMAGES = 8
_GROWTH = 1.125  # any looks are valid; these overshoot little, and rewrite the file seldom
_MOST_IMAGES = 10**9


@dataclass(frozen=True)
class Requirement:
    radius: float
    share: float
    low: float
    """The lower end of the certified accuracy's interval. It is met if that reaches `share`."""
    met: bool


@dataclass(frozen=True)
class Gate:
    wanted: Sequence[tuple[float, float]]
    """Each is a radius and a share. All must be met."""
    alpha: float
    images: int
    """In the whole sample."""

    def scoring(self, counted: int) -> Scoring:
        return Scoring(self.alpha, Intervals(bool(self.wanted), early=counted < self.images))

    def judge(self, rows: Sequence[Certificate]) -> tuple[Requirement, ...]:
        lows = (self.scoring(len(rows)).at_radius(rows, radius).low for radius, _ in self.wanted)
        return tuple(
            Requirement(radius, share, low, low >= share)
            for (radius, share), low in zip(self.wanted, lows, strict=True)
        )

    def is_settled(self, rows: Sequence[Certificate]) -> bool:
        """Whether all are met; or else one is refuted, or the other images cannot save it."""
        for radius, share in self.wanted:
            now = self.scoring(len(rows)).at_radius(rows, radius)
            missed = round((1 - now.share) * len(rows))
            if now.high < share or self._best_low(self.images, missed) < share:
                return True
        return all(each.met for each in self.judge(rows))

    def run(
        self, rounds: Rounds, file: CertificateFile, group: ProcessGroup, deadline: float
    ) -> list[int]:
        """The images that count. Their order is fixed before any draw: those that finish first
        are the very easy and the very hard, and so are no sample."""
        order = sorted(rounds.indices, key=lambda index: digest("order", file.run.id, index))
        # What an earlier run finished costs nothing to count.
        free = next((at for at, each in enumerate(order) if not file.rows[each].finished), None)
        count = len(order) if free is None else max(_FIRST_IMAGES, free)

        def ends() -> bool:
            rows = [file.rows[index] for index in order[:count]]
            return not all(row.finished for row in rows) or self.is_settled(rows)

        while True:
            rounds.run(group, deadline, order[:count])
            if count >= len(order) or group.from_leader(ends):
                break
            count = int(count * _GROWTH)
        unused = (file.rows[index] for index in order[count:] if not file.rows[index].draws)
        for row in unused:  # so that the file of a settled gate can be shared
            file.run.unfinished.pop(image_key(row.index, row.image), None)
        return sorted(order[:count])

    def out_of_reach(self) -> Iterator[str]:
        for _, share in self.wanted:
            if self._best_low(self.images, 0) < share:
                yield (
                    f"{self.images:,} images cannot show {100 * share:g}%, even if all are "
                    f"certified; {self._needs(share)}"
                )

    def _needs(self, share: float) -> str:
        counts = range(1, _MOST_IMAGES)
        fewest = 1 + bisect_left(counts, share, key=lambda count: self._best_low(count, 0))
        return "no sample can" if fewest == _MOST_IMAGES else f"that takes {fewest:,} or more"

    def _best_low(self, images: int, missed: int) -> float:
        return Intervals(sequential=True).of(images - missed, images, self.alpha)[0]

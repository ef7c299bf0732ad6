"""The base, smoothed and certified accuracy of a run, with 95% intervals."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from certmark.smoothing.certificates import Certificate
from certmark.stats.intervals import Intervals

Share = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class AtRadius:
    radius: float
    accuracy: Share | None
    """The share of all images that are right and certified this far. None without labels."""
    certified: Share
    """The share certified this far, right or wrong. Labels lower it: wrong images stop early."""
    low: Share
    high: Share
    """The interval of `accuracy`, or without labels of `certified`."""

    @property
    def share(self) -> float:
        return self.certified if self.accuracy is None else self.accuracy


@dataclass(frozen=True)
class Accuracies:
    """Of some images. Those that need labels are None without them."""

    certified_accuracy: Annotated[tuple[AtRadius, ...], Field(min_length=1)]
    """For each `radius`, the `accuracy` that is certified, and its 95% interval from `low` to
    `high`. Without labels, the interval is for the share that is `certified`."""
    images: int
    abstained: int
    clean_accuracy: Share | None
    """The base accuracy, which is that of the model itself without noise."""
    clean_interval: tuple[Share, Share] | None
    smoothed_accuracy: Share | None
    """The accuracy of the smoothed classifier. An abstention counts as wrong."""
    smoothed_interval: tuple[Share, Share] | None


@dataclass(frozen=True)
class OfClass(Accuracies):
    label: int
    name: str | None


def class_name(index: int | None, classes: Sequence[str]) -> str | None:
    return classes[index] if index is not None and 0 <= index < len(classes) else None


def leading_radius(radii: Sequence[float]) -> float:
    """The one to name where there is room for only one."""
    return min((each for each in radii if each > 0), default=0.0)


@dataclass(frozen=True)
class Scoring:
    """How the rows of one run become figures."""

    alpha: float
    intervals: Intervals

    def at_radius(self, rows: Sequence[Certificate], radius: float) -> AtRadius:
        certified = sum(row.prediction is not None and row.radius >= radius for row in rows)
        held = sum(row.is_right and row.radius >= radius for row in rows)
        undecided = sum(
            row.prediction is None or (row.is_right and row.radius < radius)
            for row in rows
            if not row.finished
        )
        accuracy = None if rows[0].label is None else held / len(rows)
        interval = self.intervals.of(held, len(rows), self.alpha, undecided)
        return AtRadius(radius, accuracy, certified / len(rows), *interval)

    def overall(
        self, rows: Sequence[Certificate], radii: Sequence[float], clean: Sequence[int] | None
    ) -> Accuracies:
        """`clean` has the base classifier's answer for each row, if that is known."""
        smoothed, count = self.at_radius(rows, 0), len(rows)
        right = None
        if clean is not None and smoothed.accuracy is not None:
            right = sum(row.label == its for row, its in zip(rows, clean, strict=True))
        return Accuracies(
            certified_accuracy=tuple(self.at_radius(rows, radius) for radius in radii),
            images=count,
            abstained=sum(row.prediction is None for row in rows),
            clean_accuracy=None if right is None else right / count,
            clean_interval=None if right is None else self.intervals.of(right, count),
            smoothed_accuracy=smoothed.accuracy,
            smoothed_interval=None if smoothed.accuracy is None else (smoothed.low, smoothed.high),
        )

    def per_class(
        self,
        rows: Sequence[Certificate],
        radii: Sequence[float],
        clean: Sequence[int] | None,
        classes: Sequence[str],
    ) -> tuple[OfClass, ...]:
        places = defaultdict[int, list[int]](list)
        for at, row in enumerate(rows):
            if row.label is not None:
                places[row.label].append(at)
        return tuple(
            OfClass(
                **vars(
                    self.overall(
                        [rows[at] for at in its], radii, clean and [clean[at] for at in its]
                    )
                ),
                label=label,
                name=class_name(label, classes),
            )
            for label, its in sorted(places.items())
        )


def leading(figures: Accuracies) -> AtRadius:
    radius = leading_radius([each.radius for each in figures.certified_accuracy])
    return min(figures.certified_accuracy, key=lambda each: abs(each.radius - radius))


def weakest_first(classes: Sequence[OfClass]) -> list[OfClass]:
    """By certified accuracy at the leading radius. Of equals, the one with more images is first."""
    return sorted(classes, key=lambda each: (leading(each).share, leading(each).high))

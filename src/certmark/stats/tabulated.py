"""A density given by a table. It is exactly what is drawn, and what the proofs are about."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import exprel

from certmark.stats.densities import Density, Reals

_MOST_PIECES = 1024


@dataclass(frozen=True)
class Tabulated(Density):
    """From each of `starts` (the first is 0), the log density goes on at that piece's slope.

    The last piece never ends, and its slope is negative.
    """

    starts: tuple[float, ...]
    slopes: tuple[float, ...]

    def __post_init__(self) -> None:
        starts, slopes = np.array(self.starts), np.array(self.slopes)
        if not (
            0 < len(starts) == len(slopes) <= _MOST_PIECES
            and np.isfinite([starts, slopes]).all()
            and starts[0] == 0 > slopes[-1]
            and (np.diff(starts) > 0).all()
        ):
            raise ValueError("the noise's table is not a density")

    @cached_property
    def _pieces(self) -> tuple[Reals, Reals, Reals, Reals]:
        """Each piece's start, slope and log density at its start, and the tail beyond its end."""
        starts, slopes = np.array(self.starts), np.array(self.slopes)
        widths = np.diff(starts)
        heights = np.append(0, np.cumsum(slopes[:-1] * widths))
        heights -= heights.max()
        masses = np.exp(heights) * np.append(widths * exprel(slopes[:-1] * widths), -1 / slopes[-1])
        tails = np.cumsum(masses[::-1])[::-1]
        total = 2 * tails[0]
        return starts, slopes, heights - np.log(total), np.append(tails[1:], 0) / total

    def _piece_at(self, distance: Reals) -> np.ndarray:
        return np.asarray(np.searchsorted(self._pieces[0], distance, side="right") - 1)

    def log_density(self, distance: Reals) -> Reals:
        starts, slopes, heights, _ = self._pieces
        piece = self._piece_at(distance)
        return np.asarray(heights[piece] + slopes[piece] * (distance - starts[piece]))

    def tail(self, distance: Reals) -> Reals:
        starts, slopes, _, beyond = self._pieces
        piece = self._piece_at(distance)
        is_last = piece == len(starts) - 1
        left = np.where(is_last, 0, starts.take(piece + 1, mode="clip") - distance)
        width = np.where(is_last, -1 / slopes[-1], left * exprel(slopes[piece] * left))
        return np.asarray(beyond[piece] + np.exp(self.log_density(distance)) * width)

    def distance_for(self, tail: Reals) -> Reals:
        starts, slopes, heights, beyond = self._pieces
        piece = np.searchsorted(-beyond, -tail, side="right").clip(max=len(starts) - 1)
        slope, height = slopes[piece], np.exp(heights[piece])
        width = (np.append(0.5, beyond)[piece] - tail) / height  # if the piece were flat
        with np.errstate(all="ignore"):
            inside = np.where(slope == 0, width, np.log1p(slope * width) / slope)
            # Far down a falling piece that cancels, so the height is found from the piece's end.
            end = np.exp(np.append(heights[1:], -np.inf))[piece]
            from_end = np.log((end - slope * (tail - beyond[piece])) / height) / slope
        found = starts[piece] + np.where(slope * width < -0.5, from_end, inside)
        return np.asarray(np.fmin(found, np.append(starts[1:], np.inf)[piece]).clip(min=0))

    @cached_property
    def log_concave(self) -> bool:
        return bool((np.diff(self.slopes, prepend=0) <= 0).all())

    @property
    def kinks(self) -> Reals:
        return self._pieces[0][1:]

    def steepest(self, near: Reals, far: Reals) -> Reals | None:
        slopes = self._pieces[1]
        if slopes.max() <= 0:
            return None
        spans = np.stack([self._piece_at(near), self._piece_at(far) + 1], 1).ravel()
        return np.maximum.reduceat(np.append(np.abs(slopes), 0), spans)[::2]

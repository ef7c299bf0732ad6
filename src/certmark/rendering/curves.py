"""Certified accuracy against radius: a staircase, which never claims more than its rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from certmark.rendering.results import Certification
from certmark.smoothing.certificates import Certificate
from certmark.stats.densities import Reals

_MOST_STEPS_DRAWN = 1000


@dataclass(frozen=True)
class Curve:
    radii: Reals
    """Increasing."""
    shares: Reals
    """Of the images that hold as far as each radius."""

    @staticmethod
    def of(run: Certification) -> "Curve":
        if run.rows:
            return Curve.of_rows(run.rows)
        points = sorted(run.certified_accuracy, key=lambda point: point.radius)
        shares = [each.certified if each.accuracy is None else each.accuracy for each in points]
        return Curve(np.array([each.radius for each in points]), np.array(shares))

    @staticmethod
    def of_rows(rows: Sequence[Certificate]) -> "Curve":
        held = np.sort([row.radius for row in rows if row.is_right])
        radii, first = np.unique(held, return_index=True)
        return Curve(radii, (len(held) - first) / len(rows))

    @staticmethod
    def under_attack(run: Certification) -> "Curve | None":
        """As far as the attack went. A flip lowers it only from its own distance on."""
        if not run.attacked_accuracy:
            return None
        last = run.attacked_accuracy[-1]
        nearer = np.sort([each.distance for each in run.flips if each.distance <= last.radius])
        shares = last.share + np.arange(len(nearer), -1, -1) / run.images
        return Curve(np.append(nearer, last.radius), shares)

    @staticmethod
    def best_of(curves: Sequence["Curve"]) -> "Curve":
        radii = np.unique(np.concatenate([curve.radii for curve in curves]))
        return Curve(radii, np.max([curve.at(radii) for curve in curves], 0))

    def at(self, radii: Reals | Sequence[float]) -> Reals:
        return np.asarray(np.append(self.shares, 0)[np.searchsorted(self.radii, radii)])

    @property
    def area(self) -> float:
        return float(np.diff(self.radii, prepend=0) @ self.shares)

    @property
    def corners(self) -> tuple[Reals, Reals]:
        """To draw. Leaving out steps only lowers the line."""
        kept = slice(None, None, -(len(self.radii) // _MOST_STEPS_DRAWN + 1))
        radii, shares = self.radii[kept][::-1], self.shares[kept][::-1]
        return np.append(0, radii.repeat(2)), np.append(shares.repeat(2), 0)

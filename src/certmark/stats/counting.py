"""What all the passes of splitting noise prove. Nothing is random, so there is no α."""

import math
from dataclasses import dataclass

from certmark.stats.stopping import Sampling, Verdict


@dataclass(frozen=True)
class CountRule:
    """Moving one pixel by one level changes one pass, and so at most one vote."""

    passes: int

    def sample(self, label: int | None = None) -> Sampling[Verdict]:
        votes = yield self.passes
        top = min(votes, key=lambda each: (-votes[each], each))
        # A tie goes to the lower class. Class 0 is a rival even if it got no vote.
        rivals = {0, top + 1, *votes} - {top}
        lead = min(votes[top] - votes[rival] - (rival < top) for rival in rivals)
        return Verdict(top, votes[top] / self.passes, self.passes, safe_levels=lead // 2)

    def safe_levels(self, probability: float) -> int:
        """For a class with this share of the votes, however the rest fall."""
        votes = math.ceil(probability * self.passes - 1e-9)
        return max(0, (2 * votes - self.passes - 1) // 2)


def lattice_radius(levels: int, norm: float, dimension: int) -> float:
    """Every 8-bit change of at most this norm moves at most so many levels in all."""
    each, extra = divmod(levels, dimension)
    if norm == 1:
        return levels / 255
    if norm == math.inf or levels == 0:
        return each / 255
    # The even spread is the shortest change of `levels`, and each further level makes it longer.
    largest, count = (each + 1, extra) if extra else (each, dimension)
    share = count + (dimension - count) * (each / largest) ** norm
    return float(largest * share ** (1 / norm) / 255 * (1 - 1e-12))

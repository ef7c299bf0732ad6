"""Holding a scheme's findings against the coins of every copy. Only here do the two meet."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from certmark.models.classifier import Classifier
from certmark.stats.signs import Spread, spread
from certmark.watermark.evidence import log10_p, strongest
from certmark.watermark.key import Key, toss
from certmark.watermark.scheme import Finding, Kind, Plan, Scheme
from certmark.watermark.suspect import Suspect

SCORE_NAMES = {
    "weights": "share of the weights' coins followed",
    "memorised": "share of memorised coins followed",
    "learnt": "share of learnt coins followed",
}


@dataclass(frozen=True)
class Evidence:
    kind: Kind
    log10_p: float
    """It allows for the other kinds too, so it can be held against α as it is."""


@dataclass(frozen=True)
class Trace:
    finding: Finding
    """Of the look that showed the most."""
    by_slot: dict[int, float] = field(default_factory=dict)
    """Each slot's log10 p, which may pass 0. Empty if the scheme has no proved error rate."""
    coins: int = 0
    score: float | None = None
    spread: Spread | None = None
    stopped_early: bool = False

    @property
    def log10_p(self) -> float | None:
        return min(0.0, *self.by_slot.values()) if self.by_slot else None

    def matches(self, alpha: float) -> list[int]:
        """Slots, the best first."""
        matching = (slot for slot, p in self.by_slot.items() if p <= math.log10(alpha))
        return sorted(matching, key=self.by_slot.__getitem__)


def trace(method: Scheme, key: Key, suspect: Suspect, plan: Plan, slots: Sequence[int]) -> Trace:
    """One test, with all of α."""
    return trace_looks(key, plan, method.looks(key.arrays, suspect, plan), slots, 1, 1)


def trace_weights(key: Key, suspect: Classifier, slots: Sequence[int], tries: int = 1) -> Trace:
    from certmark.watermark.in_weights import examine_weights

    return trace_looks(key, Plan(), [examine_weights(key.arrays, suspect)], slots, 1, tries)


def trace_looks(
    key: Key, plan: Plan, looks: Iterable[Finding], slots: Sequence[int], alpha: float, tries: int
) -> Trace:
    """α is shared among the looks, the slots, and so many `tries`, of which this is one."""
    origin, cost = key.origin, math.log10(len(slots) * tries)
    least, stopped_early, spent = np.full(len(slots), np.inf), False, 0.0
    for finding in looks:
        spent += finding.share
        if not (finding.share > 0 and spent <= 1 + 1e-9):
            raise ValueError("a scheme's looks may share α, but not spend more")
        if finding.first_coin < 0:
            raise ValueError("coins are numbered from 0")
        if not finding.statistics:
            return Trace(finding, score=finding.score)
        end = finding.first_coin + max(map(np.size, finding.statistics))
        tossed = (toss(key.secret, origin, end, key.stream(slot)) for slot in slots)
        heads = np.stack([each[finding.first_coin :].copy() for each in tossed])
        p = log10_p(finding.statistics, heads) + cost - math.log10(finding.share)
        if p.min() <= least.min():
            best = finding, heads[p.argmin()]
        least = np.minimum(least, p)
        if plan.stop_early and least.min() <= math.log10(alpha):
            stopped_early = spent < 1 - 1e-9
            break
    finding, coins = best
    weights = strongest(finding.statistics, coins)
    return Trace(
        finding=finding,
        by_slot=dict(zip(slots, least.tolist(), strict=True)),
        coins=len(coins),
        score=_score(finding, coins),
        spread=spread(weights, coins[: len(weights)]),
        stopped_early=stopped_early,
    )


def _score(finding: Finding, heads: NDArray[np.bool_]) -> float | None:
    if finding.guesses is None:
        return finding.score
    right = finding.guesses == np.where(heads[: len(finding.guesses)], 1, -1)
    return float(right.sum() / max(1, np.isfinite(finding.guesses).sum()))

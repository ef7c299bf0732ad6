"""How much evidence a claim needs: for the owner who plans a mark, and the judge who tests it."""

import math

# A judge answers each request in person. An authority stamps some 30 requests a second for a year
# before it has stamped a billion.
_USUAL_NONCES, _USUAL_STAMPS = 10**6, 10**9
# An owner can try both, and a judge may name the one to trust only after seeing the claim.
SOURCES = 2


def usual_registrations(*, by_beacon: bool) -> int:
    return _USUAL_STAMPS if by_beacon else _USUAL_NONCES


def needed_log10_p(alpha: float, slots: int, registrations: int, tests: int) -> float:
    """What one of so many `tests` must reach, before α is shared out."""
    return math.log10(alpha) - math.log10(SOURCES * slots * registrations * tests)


def fewest_coins(log10_p: float, statistics: int = 1) -> int:
    """Fewer cannot reach it even if all are followed."""
    return math.ceil(math.log2(statistics) - log10_p / math.log10(2))

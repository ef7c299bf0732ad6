"""Numbers in print. Each is rounded in the direction that claims less."""

import math
from datetime import UTC, datetime
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal

_RAISED = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")
_LARGE = ("trillion", 10**12), ("billion", 10**9), ("million", 10**6)


def radius_text(radius: float) -> str:
    return f"{Context(4, ROUND_FLOOR).create_decimal(repr(radius)).normalize():f}"


def share_text(share: float) -> str:
    return f"{math.floor(round(share * 1000, 9)) / 10:.1f}%"


def interval_text(interval: tuple[float, float]) -> str:
    return f"{share_text(interval[0])} to {math.ceil(interval[1] * 1000) / 1000:.1%}"


def share_with_interval(share: float, interval: tuple[float, float]) -> str:
    return f"{share:.1%} ({interval_text(interval)})"


def share_in_interval(share: float, interval: tuple[float, float]) -> str:
    return f"{share_text(share)} ({interval_text(interval)})"


def score_text(score: float | None) -> str:
    return "none" if score is None else f"{score:.2f}"


def p_value_text(log10_p: float) -> str:
    exponent = math.floor(log10_p)
    value = Decimal(10 ** (log10_p - exponent)).scaleb(exponent)
    return f"{Context(2, ROUND_CEILING).create_decimal(value):g}"


def odds_text(log10_p: float) -> str:
    """A chance in words, such as "1 in 31,000"."""
    if log10_p < -15:
        return f"1 in 10{str(math.floor(-log10_p)).translate(_RAISED)}"
    odds = Context(2, ROUND_FLOOR).create_decimal(repr(10**-log10_p)).normalize()
    for name, size in _LARGE:
        if odds >= size:
            return f"1 in {(odds / size).normalize():f} {name}"
    return f"1 in {odds:,f}"


def time_text(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"

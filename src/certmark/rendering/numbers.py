"""Numbers in print. Each is rounded in the direction that claims less."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal


def radius_text(radius: float) -> str:
    return f"{Context(4, ROUND_FLOOR).create_decimal(repr(radius)).normalize():f}"


def share_text(share: float) -> str:
    return f"{math.floor(round(share * 1000, 9)) / 10:.1f}%"


def share_with_interval(share: float, interval: tuple[float, float]) -> str:
    return f"{share:.1%} ({share_text(interval[0])} to {math.ceil(interval[1] * 1000) / 1000:.1%})"


def score_text(score: float | None) -> str:
    return "none" if score is None else f"{score:.2f}"


def p_value_text(log10_p: float) -> str:
    exponent = math.floor(log10_p)
    value = Decimal(10 ** (log10_p - exponent)).scaleb(exponent)
    return f"{Context(2, ROUND_CEILING).create_decimal(value):g}"

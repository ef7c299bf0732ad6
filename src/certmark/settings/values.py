"""The bounds of options, and the reading of those that are typed as lists."""

import math
import re
from collections.abc import Sequence
from typing import Any

from certmark.errors import InputError, require_at_least, require_error_rate
from certmark.settings import Check

NOT_IN_A_LINE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""What steers a terminal, starts a new line, turns the text around, or is no character."""
_LONGEST_LINE = 200


def at_least(least: float) -> Check:
    return lambda flag, value: require_at_least(flag, value, least)


def between(
    low: float, high: float = math.inf, *, above: bool = False, below: bool = False
) -> Check:
    """Finite, and from `low` to `high`. `above` and `below` leave out those ends."""
    start = f"above {low:g}" if above else f"at least {low:g}"
    end = "finite" if high == math.inf else f"{'below' if below else 'at most'} {high:g}"

    def check(flag: str, value: float) -> None:
        excluded = (above and value == low) or (below and value == high) or value == math.inf
        if excluded or not low <= value <= high:
            raise InputError(f"{flag} must be {start} and {end}, not {value}")

    return check


def one_of(*choices: str) -> Check:
    def check(flag: str, value: str) -> None:
        if value not in choices:
            raise InputError(f"{flag} is {', '.join(choices[:-1])} or {choices[-1]}, not {value!r}")

    return check


def line(flag: str, value: str) -> None:
    if not (value.strip() and len(value) <= _LONGEST_LINE) or NOT_IN_A_LINE.search(value):
        raise InputError(f"{flag} takes one line of text, of up to {_LONGEST_LINE} characters")


def error_rate(_: str, value: float) -> None:
    require_error_rate(value)


def words(_: str, text: str) -> list[str]:
    return [each.strip() for each in text.split(",")]


def numbers(flag: str, text: str) -> tuple[float, ...]:
    """A list such as `0.25,0.5` or `2/255`."""
    try:
        parts = [part.partition("/") for part in text.strip("[]() ,").split(",")]
        return tuple(float(top) / float(bottom if slash else 1) for top, slash, bottom in parts)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"{flag} takes numbers separated by commas, not {text!r}") from None


def requirements(flag: str, given: Any) -> list[tuple[float, float]]:
    """Radii and shares, from `0.25:0.8`, `2/255:80%` or a pair, or from a list of those."""
    several = isinstance(given, list | tuple) and all(isinstance(e, Sequence) for e in given)
    return [_requirement(flag, each) for each in (given if several else [given])]


def _requirement(flag: str, given: Any) -> tuple[float, float]:
    try:
        parts = given.replace("%", "/100").split(":") if isinstance(given, str) else given
        (radius,), (share,) = (numbers(flag, str(part)) for part in parts)
    except (ValueError, TypeError):
        radius = share = math.nan
    if not (0 <= radius < math.inf and 0 <= share <= 1):
        raise InputError(
            f"{flag} takes a radius and a share from 0 to 1, as 0.25:0.8 or 2/255:80%, "
            f"not {given!r}"
        )
    return radius, share


def shape(flag: str, text: str) -> tuple[int, ...]:
    sides = numbers(flag, text.lower().replace("x", ",").replace("×", ","))
    if len(sides) != 3 or not all(side.is_integer() for side in sides):
        raise InputError(f"{flag} is three whole numbers, C,H,W, not {text!r}")
    return tuple(map(int, sides))

"""What a report says about each kind of result."""

from collections import Counter
from collections.abc import Iterable


def distinct(names: Iterable[str]) -> list[str]:
    """With a number after those that come more than once."""
    names = list(names)
    counts = Counter(names)
    return [name + f" ({at})" * (counts[name] > 1) for at, name in enumerate(names, 1)]


def listed(names: Iterable[str]) -> str:
    *others, last = (f"“{name}”" for name in names)
    return f"{', '.join(others)} and {last}" if others else last

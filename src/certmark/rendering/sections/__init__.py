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


def hash_text(sha256: str | None) -> str | None:
    about = "of the graph or weights as they were loaded, which may differ from the file's hash"
    return sha256 and f"{sha256} ({about})"


def scheme_text(scheme: str | None) -> str | None:
    """The default's name is that of its paper, and tells a reader nothing."""
    about = ", which is certmark's name for its default watermark of secret coin tosses"
    return f"{scheme}{about}" if scheme == "unlearning" else scheme

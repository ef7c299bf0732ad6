"""Refusing at once what no number of votes could show."""

from bisect import bisect_left
from collections.abc import Callable

from certmark.errors import InputError

MOST_DRAWS = 10**9


class TooFewDraws(InputError):
    def __init__(self, message: str, needed: int = 0) -> None:
        super().__init__(message)
        self.needed = needed


def require_enough_draws(draws: int, enough: Callable[[int], bool], goal: str) -> None:
    if draws > MOST_DRAWS:
        raise InputError(f"--draws is at most {MOST_DRAWS}, not {draws}")
    if draws >= 2 and enough(draws):
        return
    if not enough(MOST_DRAWS):
        raise InputError(f"{goal} is out of reach at any number of draws; it needs stronger noise")
    needed = bisect_left(range(MOST_DRAWS), True, lo=max(2, draws), key=enough)
    raise TooFewDraws(
        f"{goal} needs --draws {needed} or more, even if all agree; got {draws}", needed
    )

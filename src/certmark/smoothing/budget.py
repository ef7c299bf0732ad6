"""Fitting a run of `certify` or `predict` into a budget of queries, before any is sent."""

import math
from collections.abc import Callable
from typing import TypeVar

from certmark.data.images import Images
from certmark.errors import InputError
from certmark.models.client import Client
from certmark.progress import log
from certmark.smoothing.limits import TooFewDraws
from certmark.smoothing.smoothed import queries_for_checks

Rule = TypeVar("Rule")

_SHARE_FOR_RETRIES = 0.25  # lets one request in five fail


def within_budget(
    client: Client, images: Images, draws: int, rule_for: Callable[[int], Rule], share: float = 1
) -> tuple[int, Rule]:
    """The most draws for each image, and its rule. All get the same, whatever the others use.

    They are to fit in this `share` of the budget.
    """
    count, remote, budget = len(images), bool(client.runtime.address), client.meter.budget
    overhead, rule = count + queries_for_checks(client, images.dimension, count), rule_for(draws)
    if budget is not None and overhead + count * draws > budget * share:
        usable = share * (1 - _SHARE_FOR_RETRIES * remote)
        draws = max(0, int(budget * usable) - overhead) // count
        try:
            rule = rule_for(draws)
        except TooFewDraws as error:
            least = math.ceil((overhead + count * error.needed) / usable)
            raise InputError(
                f"--queries {budget} is too few for {count:,} images: give "
                f"{least} or more, or a smaller --limit"
            ) from None
    if budget is not None or client.runtime.base is not None:
        message = "At most %s queries%s: up to %s draws an image."
        most = overhead + count * draws
        besides = ", and any retries" * remote + ", and then the attack's" * (share < 1)
        log.warning(message, f"{most:,}", besides, f"{draws:,}")
    return draws, rule

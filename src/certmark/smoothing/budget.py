"""Fitting a run of `certify` or `predict` into a budget of queries, before any is sent."""

import math
from collections.abc import Callable
from typing import TypeVar

from certmark.errors import InputError
from certmark.models.classifier import Classifier
from certmark.models.denoised import DenoisedBackend
from certmark.progress import log
from certmark.smoothing.limits import TooFewDraws
from certmark.smoothing.smoothed import QUERIES_AT_START, QUERIES_PER_VERDICT

Rule = TypeVar("Rule")

_SHARE_FOR_RETRIES = 0.25


def within_budget(
    model: Classifier, images: int, draws: int, rule_for: Callable[[int], Rule]
) -> tuple[int, Rule]:
    """The most draws for each image, and its rule. All get the same, whatever the others use."""
    budget, overhead = model.meter.budget, QUERIES_AT_START + images * (1 + QUERIES_PER_VERDICT)
    rule = rule_for(draws)
    if budget is not None and overhead + images * draws > budget:
        usable = 1 - _SHARE_FOR_RETRIES if model.remote else 1
        draws = max(0, int(budget * usable) - overhead) // images
        try:
            rule = rule_for(draws)
        except TooFewDraws as error:
            least = math.ceil((overhead + images * error.needed) / usable)
            raise InputError(
                f"--queries {budget} is too few for {images:,} images: give "
                f"{least} or more, or a smaller --limit"
            ) from None
    if budget is not None or isinstance(model.backend, DenoisedBackend):
        most = overhead + images * draws
        message = "At most %s queries%s: up to %s draws an image."
        log.warning(message, f"{most:,}", ", and any retries" * bool(model.remote), f"{draws:,}")
    return draws, rule

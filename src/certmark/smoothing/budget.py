"""Fitting a run of `certify` or `predict` into a budget of queries, before any is sent."""

from collections.abc import Callable
from typing import TypeVar

from certmark.errors import InputError
from certmark.models.classifier import Classifier
from certmark.models.denoised import DenoisedBackend
from certmark.progress import log
from certmark.smoothing.limits import TooFewDraws
from certmark.smoothing.smoothed import QUERIES_AT_START, QUERIES_PER_VERDICT

Rule = TypeVar("Rule")


def within_budget(
    model: Classifier, images: int, draws: int, rule_for: Callable[[int], Rule]
) -> tuple[int, Rule]:
    """The most draws for each image, and its rule. All get the same, whatever the others use."""
    budget, overhead = model.meter.budget, QUERIES_AT_START + images * (1 + QUERIES_PER_VERDICT)
    rule = rule_for(draws)
    if budget is not None and overhead + images * draws > budget:
        draws = max(0, budget - overhead) // images
        try:
            rule = rule_for(draws)
        except TooFewDraws as error:
            raise InputError(
                f"--queries {budget} is too few for {images:,} images: give "
                f"{overhead + images * error.needed} or more, or a smaller --limit"
            ) from None
    if budget is not None or isinstance(model.backend, DenoisedBackend):
        most = overhead + images * draws
        log.warning("At most %s queries: up to %s draws an image.", f"{most:,}", f"{draws:,}")
    return draws, rule

"""`certmark predict`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import certmark
from certmark.cli import options
from certmark.cli.output import run

if TYPE_CHECKING:
    from certmark.smoothing.predict import PredictResult


@options.takes_model
def predict(
    model: options.OpenModel,
    data: options.Data,
    noise: options.MaybeNoise = None,
    draws: options.Draws = 1000,
    alpha: options.Alpha = 0.001,
    limit: options.Limit = None,
    split: options.Split = None,
    queries: options.Budget = None,
    zeta: options.Zeta = 1,
    iota: options.Iota = 0,
    precision: options.Precision = None,
    seed: options.Seed = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Give the smoothed classifier's answers, or abstain."""
    run(
        lambda: certmark.predict(
            model(),
            data,
            noise=noise,
            draws=draws,
            alpha=alpha,
            limit=limit,
            split=split,
            queries=queries,
            zeta=zeta,
            iota=iota,
            precision=precision,
            seed=seed,
            device=device,
        ),
        _describe,
        as_json,
    )


def _describe(result: "PredictResult") -> Iterator[str]:
    names: dict[int | None, str] = dict(enumerate(result.classifier.spec.class_names or ()))
    for index, prediction in enumerate(result.predictions):
        answer = "abstained" if prediction is None else f"class {prediction}"
        named = f" ({names[prediction]})" if prediction in names else ""
        yield f"{result.files[index] if result.files else index}: {answer}{named}"
    right = "" if result.accuracy is None else f", {result.accuracy:.1%} right"
    yield f"{len(result.predictions):,} images, {result.abstained:,} abstentions{right}."

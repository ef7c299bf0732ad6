"""`certmark predict`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from certmark.cli.commands import command
from certmark.settings.smoothing import PredictSettings

if TYPE_CHECKING:
    from certmark.smoothing.predict import PredictResult


@command(PredictSettings)
def predict(result: "PredictResult") -> Iterator[str]:
    names: dict[int | None, str] = dict(enumerate(result.classifier.spec.class_names or ()))
    for index, prediction in enumerate(result.predictions):
        answer = "abstained" if prediction is None else f"class {prediction}"
        named = f" ({names[prediction]})" if prediction in names else ""
        yield f"{result.files[index] if result.files else index}: {answer}{named}"
    right = "" if result.accuracy is None else f", {result.accuracy:.1%} right"
    yield f"{len(result.predictions):,} images, {result.abstained:,} abstentions{right}."

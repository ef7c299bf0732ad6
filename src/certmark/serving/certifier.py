"""Certifying the images of one request, by the classifier and the proof that `certify` uses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from numpy.typing import NDArray

from certmark.data.conversion import Conversion
from certmark.data.images import Batch, Images
from certmark.data.pictures import Pictures, Uploads, conversions, unrounded
from certmark.errors import InputError
from certmark.models.classifier import Classifier
from certmark.noise import sampler_for
from certmark.noise.grid import GridSampler
from certmark.randomness import new_secret
from certmark.settings.smoothing import ServeSettings
from certmark.smoothing.notes import about_endpoint
from certmark.smoothing.proofs import proof_for
from certmark.smoothing.smoothed import (
    QUERIES_AT_START,
    QUERIES_PER_VERDICT,
    Smoothed,
    noise_for,
    now,
)
from certmark.stats.stopping import Verdict
from certmark.stats.thresholds import with_thresholds

MOST_UPLOAD_PIXELS = 64_000_000


@dataclass(frozen=True)
class Answer:
    prediction: int | None
    """None: abstained."""
    class_name: str | None
    abstained: bool
    radius: float
    """In the pixels that were sent."""
    model_input_radius: float
    """At the model's input. It is larger if a picture had to be enlarged, say."""
    alpha: float
    draws: int


class Certifier:
    """Not for several threads at once."""

    def __init__(self, model: Classifier, settings: ServeSettings) -> None:
        self._settings, norm, draws = settings, settings.norm, settings.draws
        self._sampler = sampler_for(noise_for(model, settings.noise))
        if model.spec.input_shape is None:
            raise InputError("the model does not say its input shape; give --input-shape")
        self.shape, self.norm = model.spec.input_shape, f"{norm:.15g}"
        self._proof = proof_for(self._sampler, norm, prod(self.shape), (), draws, settings.alpha)
        self._cost = draws + QUERIES_PER_VERDICT
        model.meter.require_room(QUERIES_AT_START + self._cost, "--draws")
        self._smoothed = Smoothed(model, self._sampler, self.shape, settings.precision)
        # A tensor of another shape is more likely a mistake than a picture to be resized.
        self._model = replace(self._smoothed.classifier, resize=False)
        self.alpha, self.description = self._proof.alpha, self._smoothed.description
        self.notes = *about_endpoint(self._smoothed, now()), *self._smoothed.notes

    def can_afford(self, images: int) -> bool:
        meter = self._model.meter
        return meter.budget is None or meter.sent + images * self._cost <= meter.budget

    def from_tensor(self, tensor: NDArray[Any]) -> Images:
        return self._model.open_data(tensor, labels=False).load(None, ["all"])

    def from_files(self, files: Sequence[bytes]) -> Images:
        framing = self._model.spec.framing
        images = Images.of(Pictures(Uploads(files), self.shape, framing, MOST_UPLOAD_PIXELS))
        return unrounded(images) if isinstance(self._sampler, GridSampler) else images

    def prepare(self, images: Images) -> Callable[[], list[Answer]]:
        """Refuses what is wrong with the images. What then goes wrong is the model's fault."""
        batch, ways = images.batch(), conversions(images)
        self._sampler.check([batch])
        return lambda: self._answers(batch, ways)

    def _answers(self, batch: Batch, ways: Sequence[Conversion]) -> list[Answer]:
        thresholds = self._settings.zeta, self._settings.iota
        jobs = (
            (index, image, with_thresholds(self._proof.sample(None), *thresholds))
            for index, image in enumerate(batch)
        )
        # Whoever knew the noise could build an image on which the votes mislead.
        verdicts = dict(self._smoothed.sample(jobs, new_secret("serve", None), 0))
        return [self._answer(verdicts[index], way) for index, way in enumerate(ways)]

    def _answer(self, verdict: Verdict, conversion: Conversion) -> Answer:
        number, names = verdict.prediction, self._model.spec.class_names or ()
        name = None if number is None else names[number] if number < len(names) else str(number)
        at_input, _ = self._proof.radius(verdict)
        radius = conversion.radius(at_input, self._settings.norm)
        return Answer(number, name, number is None, radius, at_input, self.alpha, verdict.draws)

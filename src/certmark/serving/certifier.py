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
from certmark.noise import GridSampler
from certmark.randomness import new_secret
from certmark.settings.smoothing import ServeSettings
from certmark.smoothing.certificates import ABOUT_BOX
from certmark.smoothing.engine import Job
from certmark.smoothing.notes import about_endpoint
from certmark.smoothing.proofs import proof_for, rooms_for, telling_radii
from certmark.smoothing.smoothed import TELLING, Smoothed, now, queries_for_checks, set_up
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

    def __init__(self, settings: ServeSettings) -> None:
        self._settings, norm, draws = settings, settings.norm, settings.draws
        client, self._sampler = set_up(settings, settings.queries)
        if settings.queries is None and client.runtime.address:
            raise InputError(
                f"each image costs up to {draws:,} queries to {client.runtime.address}; "
                "give --queries N, the most that you will pay for"
            )
        if (shape := client.model.spec.input_shape) is None:
            raise InputError("the model does not say its input shape; give --input-shape")
        self.shape, self.norm, self.meter = shape, f"{norm:.15g}", client.meter
        self._proof = proof_for(self._sampler, norm, prod(shape), (), draws, settings.alpha)
        self.telling_radii = telling_radii(self._sampler.noise, norm, prod(shape))
        self.meter.require_room(queries_for_checks(client, prod(shape), 1) + draws, "--draws")
        self._smoothed = smoothed = Smoothed(client, self._sampler, shape)
        # A tensor of another shape is more likely a mistake than a picture to be resized.
        self._model = replace(smoothed.client.model, resize=False)
        self.alpha, self.description = self._proof.alpha, smoothed.description
        self.artefact, self.notes = (
            smoothed.artefact(),
            [*about_endpoint(smoothed, now()), *smoothed.notes],
        )
        if self._proof.uses_box:
            self.notes.append(ABOUT_BOX)
        if self._model.noise != self.description.noise:
            self.notes.append(
                "the model was not hardened for this noise, so little may be certified"
            )

    def can_afford(self, images: int) -> bool:
        return images * (self._settings.draws + TELLING) <= self.meter.left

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
        # Whoever knew the noise could build an image on which the votes mislead.
        secret = new_secret("serve", None)
        jobs = (
            Job(index, image, with_thresholds(self._proof.sample(None), *thresholds), secret)
            for index, image in enumerate(batch)
        )
        verdicts = dict(self._smoothed.sample(jobs, 0))
        return [self._answer(verdicts[at], batch[at], way) for at, way in enumerate(ways)]

    def _answer(self, verdict: Verdict, image: Batch, conversion: Conversion) -> Answer:
        number, names = verdict.prediction, self._model.spec.class_names or ()
        name = None if number is None else names[number] if number < len(names) else str(number)
        at_input, _ = self._proof.radius(verdict, rooms_for(self._proof, lambda: image))
        radius = conversion.radius(at_input, self._settings.norm)
        return Answer(number, name, number is None, radius, at_input, self.alpha, verdict.draws)

"""What takes the place of a model that may charge, and of pictures that are slow to read."""

import os
from dataclasses import replace

import numpy as np

from certmark.data.images import Batch, Images, Shape
from certmark.models.classifier import Classifier
from certmark.models.runtimes import Runtime
from certmark.models.spec import Spec

USUAL_CLASSES = 10


def may_charge(model: Classifier, budget: int | None) -> bool:
    """A URL or a function may. So may a module with code of its own, if it was given a budget."""
    runtime = model.runtime
    if runtime.base is not None:
        return may_charge(runtime.base, budget)
    if runtime.module is None:
        return runtime.graph is None
    from certmark.models.fingerprints import foreign_code

    return budget is not None and bool(foreign_code(runtime.module))


class StandIn(Runtime):
    """Answers at once, with a few of each image's pixels for its logits."""

    name = "a stand-in"
    shape: Shape | None = None
    """Of the last images that it was given."""
    answered = 0

    def __init__(self, classes: int) -> None:
        self._classes = classes

    @property
    def sha256(self) -> str:
        return "0" * 64

    def run(self, batch: Batch) -> Batch:
        _, channels, height, width = batch.shape
        self.answered += len(batch)
        self.shape, pixels = (channels, height, width), batch.reshape(len(batch), -1)
        return pixels[:, np.linspace(0, pixels.shape[1] - 1, self._classes, dtype=int)]

    def like(self, model: Classifier) -> Classifier:
        """A classifier that reads data as `model` does."""
        kept = {name: getattr(model.spec, name) for name in ("input_shape", "framing")}
        # With its scale said, `verify` tries no other preprocessing on these chance answers.
        spec = Spec(outputs="logits", pixel_scale=1, class_names=model.spec.class_names)
        return Classifier(self, spec.updated(kept), resize=model.resize)


def repeated(images: Images, count: int) -> Images:
    """So many images, by going round these."""
    return images.subset(np.arange(count) % len(images))


def filled_in(images: Images, sample: Images) -> Images:
    """As many as `images`, with the pixels of `sample`. Each passes for different from the rest."""
    rows, pixels = np.arange(len(images)) % len(sample), sample.pixels[sample.rows]
    filled = replace(images, pixels=pixels, rows=rows)
    vars(filled)["digests"] = [os.urandom(16) for _ in rows]
    return filled

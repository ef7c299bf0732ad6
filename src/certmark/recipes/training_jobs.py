"""The models that both papers start from."""

from collections.abc import Iterator
from dataclasses import dataclass

from certmark.recipes.datasets import Data
from certmark.recipes.lab import Figures, Job, Lab, Passes
from certmark.training.train import train


@dataclass(frozen=True)
class Trained(Job):
    data: Data
    arch: str
    epochs: int

    def run(self, lab: Lab) -> Figures:
        result = train(
            self.arch,
            lab.open(self.data).splits,
            out=lab.model(self),
            epochs=self.epochs,
            mirror=self.data.mirror,
            **lab.options,
        )
        return {"accuracy": result.accuracy}

    def passes(self, lab: Lab) -> Iterator[Passes]:
        images = lab.open(self.data)
        yield Passes(self.arch, self.data, 3 * self.epochs * len(images.train) + len(images.test))


@dataclass(frozen=True)
class OneStep(Job):
    """For a trial: shows that a network can be trained on the data, and keeps nothing."""

    data: Data
    arch: str

    def run(self, lab: Lab) -> Figures:
        train(self.arch, lab.open(self.data).splits, epochs=1, **lab.options)
        return {}

    def passes(self, lab: Lab) -> Iterator[Passes]:
        yield Passes(self.arch, self.data, 6 * len(lab.open(self.data).train))

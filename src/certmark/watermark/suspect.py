"""Asking a suspect about probes, while telling it as little as possible."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Batch, Images, Indices, to_levels
from certmark.errors import InputError, RunError
from certmark.models.answers import Answers
from certmark.models.classifier import Classifier
from certmark.progress import progress
from certmark.randomness import derive_seed
from certmark.watermark.alignment import REFUSED, ClassMap, translate

Levels = NDArray[np.uint8]

_LUMA = np.array([0.299, 0.587, 0.114]).reshape(3, 1, 1)


@dataclass
class Suspect:
    model: Classifier
    labels_only: bool
    mapping: ClassMap | None = None
    """The owner's word for its classes. If so, answers come in the marked model's."""
    send_private: bool = False
    decoys: Images | None = None
    """Other images, which are sent among the probes while they last."""
    decoys_per_probe: int = 1
    buy: Callable[[Batch], Answers] | None = None
    """In place of `model.query`, to keep paid answers."""
    reused: int = 0
    """Answers that an earlier run had paid for."""
    decoys_sent: int = 0
    refused: int = 0
    """Probes that it would not answer."""
    _answers: list[Answers] = field(default_factory=list)

    def __post_init__(self) -> None:
        # Every probe and decoy passes through a Suspect, so this is the one check that is needed.
        if self.model.address and not self.send_private:
            raise InputError(
                f"the test would send {self.model.address} the key's probes, which are the owner's "
                "training images, and any decoys; if its operator may see them, give --send-private"
            )

    @property
    def names(self) -> list[str]:
        """Of its classes in order, if it answers by name."""
        return sorted(self.model.names_seen) if self.mapping is None else []

    def ask(self, pixels: Levels) -> Answers:
        """They are sent in an order that depends on them alone. A label may be REFUSED."""
        random = np.random.default_rng(derive_seed(pixels.tobytes()))
        mixed = np.concatenate([pixels, *self._next_decoys(len(pixels))])
        order = random.permutation(len(mixed))
        answers = Answers.join(self._stream(self.fitted(mixed[order])))
        self._answers.append(answers[order.argsort()[: len(pixels)]])
        self.refused += int((self._answers[-1].labels == REFUSED).sum())
        if all((each.labels == REFUSED).all() for each in self._answers):
            raise RunError(f"the suspect refused all {self.refused:,} probes, or answered with NaN")
        return self.latest(len(pixels))

    def agreement(self, pixels: Levels, labels: Indices) -> NDArray[np.bool_]:
        """For each probe that it answers, whether it gives the label."""
        given = self.ask(pixels).labels
        return np.asarray((given == labels)[given != REFUSED])

    def latest(self, count: int) -> Answers:
        """The last answers again. New names may since have changed the classes' numbers."""
        given = Answers.join(self._answers)[-count:]
        answers = self.model.in_name_order(given)
        labels = np.where(given.labels == REFUSED, REFUSED, answers.labels)
        answers = replace(
            answers, labels=labels, logits=None if self.labels_only else answers.logits
        )
        return answers if self.mapping is None else self._mapped(answers, self.mapping)

    def fitted(self, pixels: Levels) -> Images:
        """At the suspect's size, and in grey or colour as it takes them."""
        shape = self.model.spec.input_shape
        if shape and (pixels.shape[1], shape[0]) == (1, 3):
            pixels = pixels.repeat(3, 1)
        elif shape and (pixels.shape[1], shape[0]) == (3, 1):
            pixels = np.stack([(_LUMA * each).sum(0)[None].round().astype("u1") for each in pixels])
        images = replace(Images.of(pixels), source=Path("the key"))
        return self.model.open_data(images).load(None, ["all"])

    def _mapped(self, answers: Answers, mapping: ClassMap) -> Answers:
        if self.model.names_seen:
            raise InputError("with --mapping, list the suspect's classes in order in --classes")
        theirs = self.model.classes or max(len(mapping), int(answers.labels.max()) + 1)
        if theirs != len(mapping):
            raise InputError(f"--mapping has {len(mapping)} entries for {theirs} classes")
        return translate(answers, mapping, 1 + max(each or 0 for each in mapping))

    def _next_decoys(self, probes: int) -> list[Levels]:
        if self.decoys is None:
            return []
        start = self.decoys_sent
        some = self.decoys.subset(slice(start, start + probes * self.decoys_per_probe))
        self.decoys_sent += len(some)
        return list(map(to_levels, some.blocks()))

    def _stream(self, images: Images) -> Iterator[Answers]:
        with progress("Querying", len(images)) as advance:
            for block in images.blocks():
                yield (self.buy or self.model.query)(block)
                advance(len(block))

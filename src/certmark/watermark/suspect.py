"""Asking a suspect about probes, while telling it as little as possible."""

from collections.abc import Sequence
from dataclasses import InitVar, dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Images, Indices, to_levels
from certmark.errors import InputError, RunError
from certmark.models.answers import REFUSED, Answers
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.randomness import derive_seed
from certmark.watermark.alignment import ClassMap, translate

Levels = NDArray[np.uint8]

_LUMA = np.array([0.299, 0.587, 0.114]).reshape(3, 1, 1)


@dataclass
class Suspect:
    opened: InitVar[Classifier]
    labels_only: bool
    mapping: ClassMap | None = None
    """The owner's word for its classes. If so, answers come in the marked model's."""
    send_private: bool = False
    decoys: Images | None = None
    """Other images, which are sent among the probes while they last."""
    decoys_per_probe: int = 1
    queries: int | None = None
    telling: Sequence[Levels] = ()
    """Probes by which a ledger's old answers are checked, before they are used."""
    decoys_sent: int = 0
    refused: int = 0
    """Probes that it would not answer."""
    _answers: list[Answers] = field(default_factory=list)

    def __post_init__(self, opened: Classifier) -> None:
        self.client = Client(opened, self.queries, lenient=True)
        # Every probe and decoy passes through a Suspect, so this is the one check that is needed.
        if opened.runtime.address and not self.send_private:
            raise InputError(
                f"the test would send {opened.runtime.address} the key's probes, which are the "
                "owner's training images, and any decoys; if its operator may see them, give "
                "--send-private"
            )

    @property
    def model(self) -> Classifier:
        return self.client.model

    @property
    def names(self) -> list[str]:
        """Of its classes in order, if it answers by name."""
        decoder = self.client.decoder
        return sorted(decoder.names or ()) if decoder.learnt and self.mapping is None else []

    def ask(self, pixels: Levels) -> Answers:
        """They are sent in an order that depends on them alone. A label may be REFUSED."""
        random = np.random.default_rng(derive_seed(pixels.tobytes()))
        mixed = np.concatenate([pixels, *self._next_decoys(len(pixels))])
        order = random.permutation(len(mixed))
        # Not sooner, so that a test which is refused costs nothing.
        self.client.check_ledger(b for each in self.telling for b in self.fitted(each).blocks())
        answers = self.client.answers(self.fitted(mixed[order]))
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
        answers = self.client.decoder.in_name_order(Answers.join(self._answers)[-count:])
        answers = replace(answers, logits=None) if self.labels_only else answers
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
        if self.client.decoder.learnt:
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

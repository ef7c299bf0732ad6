"""Asking a suspect about probes, while telling it as little as possible."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import InitVar, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Batch, Images, Indices, to_levels
from certmark.errors import BudgetSpent, CertmarkError, InputError, RunError
from certmark.models.answers import REFUSED, Answers
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.models.conventions import Convention, other_conventions
from certmark.models.spec import Spec
from certmark.randomness import derive_seed, digest
from certmark.watermark import adapting
from certmark.watermark.alignment import ClassMap, translate
from certmark.watermark.key import Arrays
from certmark.watermark.parts import shows_in_answers
from certmark.watermark.reruns import Reruns

Levels = NDArray[np.uint8]

_LUMA = np.array([0.299, 0.587, 0.114]).reshape(3, 1, 1)


@dataclass(frozen=True)
class _Presented:
    """Images as the suspect was found to take them. The ledger files answers under these."""

    images: Images
    convention: Convention
    crop: float | None

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.images), *self[np.arange(1)].shape[1:]

    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        batch = Spec(**self.convention).prepare(self.images.batch(rows))
        return adapting.padded(batch, self.crop) if self.crop else batch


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
    reads_weights: bool = False
    adapts: bool = False
    """Whether to find out from the controls how it takes its images."""
    planned: int = 0
    """The probes that the tests may send. Adapting has the rest of the budget."""
    convention: Convention = field(default_factory=dict)
    server_crop: float | None = None
    untried: bool = False
    """Whether the budget had no room for adapting."""
    reruns: Reruns = field(default_factory=Reruns)
    _answers: list[Answers] = field(default_factory=list)
    _sent: set[bytes] = field(default_factory=set, repr=False)

    def __post_init__(self, opened: Classifier) -> None:
        self.client = Client(opened, self.queries, lenient=True)

    @property
    def may_see_private(self) -> bool:
        return self.send_private or not self.client.runtime.address

    def require_private(self) -> None:
        if not self.may_see_private:
            raise InputError(
                f"the test would send {self.client.runtime.address} the key's probes, which are "
                "the owner's training images, and any decoys; if its operator may see them, give "
                "--send-private"
            )

    @property
    def model(self) -> Classifier:
        return self.client.model

    @property
    def name(self) -> str:
        """What a result calls it: as it was given, but without folders or credentials."""
        model, runtime = self.model, self.model.runtime
        if runtime.address or model.files:
            return runtime.address or model.files[-1].name
        if (typed := model.arguments[0]) != "MODEL":
            return typed if typed.startswith(("timm:", "hf:")) else Path(typed).name
        kind = runtime.name if runtime.module is None else type(runtime.module).__name__
        return model.name or f"The suspect ({kind})"

    @property
    def refused(self) -> int:
        """Probes that it would not answer."""
        return sum(int((each.labels == REFUSED).sum()) for each in self._answers)

    @property
    def gave_scores(self) -> bool:
        return any(each.has_scores for each in self._answers)

    @property
    def room(self) -> int | None:
        """The probes that the budget has room for, beside their decoys."""
        if self.queries is None or self.decoys is None:
            return self.queries
        return max(self.queries // (1 + self.decoys_per_probe), self.queries - len(self.decoys))

    @property
    def names(self) -> list[str]:
        """Of its classes in order, if it answers by name."""
        decoder = self.client.decoder
        return sorted(decoder.names or ()) if decoder.learnt and self.mapping is None else []

    def can_be_asked(self, arrays: Arrays) -> bool:
        """If not, its weights are all that there is to test."""
        shows = shows_in_answers(arrays) and not self.model.runtime.obstacle
        return shows or not self.reads_weights

    def ask(self, pixels: Levels, *, public: bool = False) -> Answers:
        """They are sent in an order that depends on them alone. A label may be REFUSED."""
        # Every probe and decoy passes through here, so this is the one check that is needed.
        if not public or self.decoys is not None:
            self.require_private()
        random = np.random.default_rng(derive_seed(pixels.tobytes()))
        mixed = np.concatenate([pixels, *self._next_decoys(len(pixels))])
        order = random.permutation(len(mixed))
        # Not sooner, so that a test which is refused costs nothing.
        self._check_ledger()
        reused, digests = self.client.reused, {digest(each.tobytes()) for each in pixels}
        answers = self.client.answers(self.fitted(mixed[order]))
        # Controls come again among the probes, which is no news of an earlier run.
        self.client.reused = max(reused, self.client.reused - len(digests & self._sent))
        self._sent |= digests
        self._answers.append(answers[order.argsort()[: len(pixels)]])
        if all((each.labels == REFUSED).all() for each in self._answers):
            raise RunError(f"the suspect refused all {self.refused:,} probes, or answered with NaN")
        return self.latest(len(pixels))

    def adapt(
        self, controls: Levels, labels: Indices, *, public: bool = False, least_right: float = 0
    ) -> None:
        """As `ask`. Then, and for all that follows, the images are sent as it takes them."""
        client, runtime, spec = self.client, self.client.runtime, self.model.spec
        unchecked, self.adapts = client.unchecked, False
        self.planned += public * len(controls)  # private controls are among the test's own probes
        own, images = self.ask(controls, public=public), self.fitted(controls).batch()
        said = spec.mean or spec.std or spec.channels or (spec.pixel_scale and not runtime.is_8_bit)
        badly = not said and adapting.does_badly(own, labels)
        others = other_conventions(self.model, images.shape[1]) if badly else []
        if spec.clip:  # the client would clip what was normalised here
            others = [each for each in others if each.keys() == {"channels"}]
        crops = runtime.takes_pictures and runtime.base is None
        if not (others or crops):
            return
        decoys = min(len(self.decoys or ()), self.planned * self.decoys_per_probe)
        cost = adapting.convention_queries(len(others), len(labels)) if others else 0
        cost += crops * adapting.CROP_QUERIES + len(labels)
        # From the budget as given, and not from what is left of it, so that a rerun does the same.
        self.untried = self.queries is not None and self.queries < self.planned + decoys + cost
        if self.untried:
            return

        def attempt(convention: Convention, batch: Batch) -> Answers:
            try:
                return self._read(client.query(Spec(**convention).prepare(batch)))
            except BudgetSpent:
                raise
            except CertmarkError:  # it takes no such images, unless it is down, which this raises
                client.fresh(images[[(own.labels != REFUSED).argmax()]])
                return Answers(np.full(len(batch), REFUSED), None)

        # Refusals and retries cost more than was reckoned, and must not starve the test.
        client.meter.reserve = self.planned + decoys - self.decoys_sent
        self.untried, reused = True, client.reused
        with suppress(BudgetSpent):
            if others:
                self.convention = adapting.find_convention(
                    lambda each, rows: attempt(each, images[rows]), others, own, labels, least_right
                )
            if crops:
                pair = images[[0, (own.labels != own.labels[0]).argmax()]]
                self.server_crop = adapting.find_server_crop(
                    lambda batch: attempt(self.convention, batch).labels, pair
                )
            self.untried = False
        client.meter.reserve = 0
        if self.convention or self.server_crop:
            client.unchecked = unchecked  # only now can the telling probes be found in a ledger
            self._check_ledger()
            self._answers[-1] = client.answers(self.fitted(controls))
        client.reused = reused  # the search meets its own images again, which is no news

    def _check_ledger(self) -> None:
        self.client.check_ledger(b for each in self.telling for b in self.fitted(each).blocks())

    def agreement(self, pixels: Levels, labels: Indices) -> NDArray[np.bool_]:
        """For each probe that it answers, whether it gives the label."""
        given = self.ask(pixels).labels
        return np.asarray((given == labels)[given != REFUSED])

    def latest(self, count: int) -> Answers:
        """The last answers again. New names may since have changed the classes' numbers."""
        return self._read(Answers.join(self._answers)[-count:])

    def _read(self, answers: Answers) -> Answers:
        answers = self.client.decoder.in_name_order(answers)
        answers = replace(answers, logits=None) if self.labels_only else answers
        return answers if self.mapping is None else self._mapped(answers, self.mapping)

    def fitted(self, pixels: Levels) -> Images:
        """At the suspect's size, in grey or colour, and otherwise as it takes them."""
        shape = self.model.spec.input_shape
        if shape and (pixels.shape[1], shape[0]) == (1, 3):
            pixels = pixels.repeat(3, 1)
        elif shape and (pixels.shape[1], shape[0]) == (3, 1):
            pixels = np.stack([(_LUMA * each).sum(0)[None].round().astype("u1") for each in pixels])
        images = replace(Images.of(pixels), source=Path("the key"))
        images = self.model.open_data(images).load(None, ["all"])
        return Images.of(_Presented(images, self.convention, self.server_crop))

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

"""What a watermarking scheme provides. It is never shown the coins when it examines a suspect."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Images, Indices
from certmark.data.sampling import limited
from certmark.errors import InputError
from certmark.models.classifier import Classifier
from certmark.randomness import derive_seed
from certmark.settings.watermark import MarkSettings
from certmark.watermark.alignment import ClassMap
from certmark.watermark.cost import logits_of
from certmark.watermark.key import Arrays as Arrays
from certmark.watermark.key import Key
from certmark.watermark.probes import Survey, survey
from certmark.watermark.suspect import Suspect

if TYPE_CHECKING:
    from certmark.training.loop import Objective
    from certmark.training.trainable import Trainable
    from certmark.training.trainer import Trainer

Weights = NDArray[Any]
Kind = Literal["weights", "memorised", "learnt", "private", "answers"]
"""Of evidence. The last is that of any other scheme."""
Stage = TypeVar("Stage")

USUAL_RATE = 0.01
USUAL_LOSS = 0.01
USUAL_STEPS = 1000
_MOST_MEASURED, _MOST_PIXELS = 4000, 10**8


@dataclass(frozen=True)
class Job:
    """One run of `mark`."""

    settings: MarkSettings
    model: Classifier
    images: Images
    tuning: Images
    reported: Images
    """Those that the loss will be measured on, without their labels."""
    chance: bytes
    """For a scheme's own random choices. It is unrelated to the coins."""
    trainer: Trainer
    public: Images | None = None
    """What anyone may see."""
    private: tuple[Images, ...] = ()
    """All that must not be sent."""
    keeps_private: bool = True
    """Whether the key may hold private images."""

    @property
    def max_loss(self) -> float:
        return USUAL_LOSS if self.settings.max_loss is None else self.settings.max_loss

    @property
    def rate(self) -> float:
        return self.settings.rate or USUAL_RATE

    @property
    def training(self) -> tuple[object, ...]:
        """All that the trained weights depend on, beside the key."""
        data, given = (self.images.fingerprint, self.tuning.fingerprint), self.settings
        effort = self.max_loss, given.tilt, given.steps, self.rate, given.seed
        return *data, self.model.identity, *effort

    @cached_property
    def survey(self) -> Survey:
        return survey(self.model, self.images)

    @cached_property
    def held_out(self) -> Images:
        """A sample of the reported images, on which changes to the logits are measured."""
        return limited(self.reported, min(_MOST_MEASURED, _MOST_PIXELS // self.images.dimension))[0]

    @cached_property
    def calibration(self) -> tuple[NDArray[np.float32], Indices] | None:
        if self.tuning.labels is None:
            return None
        some = limited(self.tuning, _MOST_MEASURED)[0]
        return logits_of(self.model, some), some.required_labels("mark")

    def random(self) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.chance))

    def depends_on(self, key: Key, *stage: object) -> tuple[object, ...]:
        """What tells a stage of training from any other, so that it can resume."""
        return *self.training, key.id, key.origin, key.stream(key.slot), *stage

    def train(
        self, network: Trainable, objective: Objective, rows: Indices, *job: Any
    ) -> Classifier:
        """Plain fine-tuning on a scheme's own loss. `job` is the key, and the scheme's settings."""
        from certmark.training.loop import Schedule

        steps = self.settings.steps or USUAL_STEPS
        schedule = Schedule(steps, 64, self.rate, update_statistics=False)
        self.trainer.fit(network, objective, rows, schedule, "Marking", *self.depends_on(*job))
        return network.result()


@dataclass(frozen=True)
class Plan:
    """How a suspect is to be tested. It is settled before any answer."""

    stop_early: bool = False
    reserve: bool = False
    probes: int | None = None
    """The most that may be sent."""
    fewest_coins: int = 0
    """A test is not shortened to fewer."""
    kind: Kind = "answers"
    images: Images | None = None
    """Fresh ones to ask about."""
    check: int = 1
    """Each number has public probes of its own."""


def staged(
    stages: Sequence[Stage], plan: Plan, size: Callable[[Stage], int]
) -> list[tuple[Stage, float]]:
    """The stages after which to look, and their shares of α. Half is kept for the last, where a
    worn mark needs it."""
    *early, last = (each for each in stages if plan.probes is None or size(each) <= plan.probes)
    if not (early and plan.stop_early):
        return [(last, 1)]
    return [*((each, 0.5 / len(early)) for each in early), (last, 0.5)]


@dataclass(frozen=True)
class Finding:
    """What a `Scheme` found in a suspect."""

    score: float | None = None
    """The scheme's usual figure, such as its accuracy on triggers. It proves nothing."""
    statistics: tuple[Weights, ...] = ()
    """Arrays with a weight for each coin, which says how strongly the answers suggest heads. The
    p-value comes from these."""
    guesses: NDArray[Any] | None = None
    """For the first coins, +1 for heads, −1 for tails and NaN for a refusal. The score is then the
    share of the answered ones that are right."""
    used_scores: bool = False
    excuses: tuple[str, ...] = ()
    """Reasons why there may be no match even if the suspect was stolen."""
    mapping: ClassMap | None = None
    """How the suspect's classes were read, if not as they are numbered."""
    share: float = 1
    """The part of α that this finding may spend, if the scheme gives several."""
    first_coin: int = 0
    """The number of the coin that the first weight and guess are about."""


class Scheme(ABC):
    """Subclass this to try a watermarking scheme of your own, and give it as `scheme`.

    Set `name`, and write three methods. `select(job)` returns the arrays that the key stores.
    `embed(job, key)` returns a marked copy of `job.model`. `examine(arrays, suspect)` returns a
    `Finding`. `job.settings` has the arguments of `mark`, and `suspect.ask` gives the label −1 for
    an image that the suspect refuses.

    If the scheme embeds the key's secret bits, `key.heads`, and its finding has a weight for each,
    then certmark computes the p-value. Set `traces = True` to allow recipients too.
    """

    name: ClassVar[str]
    score_name: ClassVar[str] = "score"
    white_box: ClassVar[bool] = False
    """Whether it reads the suspect's weights."""
    traces: ClassVar[bool] = False
    """Whether it embeds `key.heads`, so that each recipient's copy differs."""

    @abstractmethod
    def select(self, job: Job) -> Arrays:
        """All that the key holds. The coins follow from it, and do not exist yet."""

    @abstractmethod
    def embed(self, job: Job, key: Key) -> Classifier:
        """A marked copy of `job.model`."""

    @abstractmethod
    def examine(self, arrays: Arrays, suspect: Suspect) -> Finding: ...

    def plans(self, arrays: Arrays, suspect: Suspect, plan: Plan) -> list[Plan]:
        """The tests that make up a `plan`. They share α equally."""
        if not self.white_box:
            suspect.require_private()
        return [plan]

    def looks(self, arrays: Arrays, suspect: Suspect, plan: Plan) -> Iterator[Finding]:
        """Findings on more and more answers, whose shares of α add up to 1 at most."""
        if plan.reserve:
            raise InputError(f"the scheme {self.name} has no reserve")
        yield self.examine(arrays, suspect)

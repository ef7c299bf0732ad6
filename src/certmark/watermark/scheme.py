"""What a watermarking scheme provides. It is never shown the coins when it examines a suspect."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Images, Indices
from certmark.errors import InputError
from certmark.models.classifier import Classifier
from certmark.randomness import derive_seed
from certmark.settings.watermark import MarkSettings
from certmark.watermark.alignment import ClassMap
from certmark.watermark.key import Arrays as Arrays
from certmark.watermark.key import Key
from certmark.watermark.probes import Survey, survey
from certmark.watermark.suspect import Suspect

if TYPE_CHECKING:
    from certmark.training.loop import Objective
    from certmark.training.trainable import Trainable
    from certmark.training.trainer import Trainer

Weights = NDArray[Any]

USUAL_RATE = 0.01
USUAL_LOSS = 0.01
USUAL_STEPS = 1000


@dataclass(frozen=True)
class Job:
    """One run of `mark`. The images that its result is reported on are not here."""

    settings: MarkSettings
    model: Classifier
    images: Images
    tuning: Images
    reported_images: int
    """How many images the loss will be measured on."""
    chance: bytes
    """For a scheme's own random choices. It is unrelated to the coins."""
    trainer: Trainer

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


@dataclass(frozen=True)
class Finding:
    score: float | None = None
    """The scheme's usual figure. It proves nothing."""
    statistics: tuple[Weights, ...] = ()
    """Each weighs how strongly the answers suggest heads, coin by coin. They give the p-value."""
    guesses: NDArray[Any] | None = None
    """+1 for heads, −1 for tails and NaN for a refusal, on the first coins. The share of the
    answered that is right is the score."""
    used_scores: bool = False
    excuses: tuple[str, ...] = ()
    """Why there may be no match even if the suspect was stolen."""
    mapping: ClassMap | None = None
    """How the suspect's classes were read, if not as they are numbered."""
    share: float = 1
    """This look's part of α."""
    first_coin: int = 0
    """Which coin the first weight and guess are about."""


class Scheme(ABC):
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

    def looks(self, arrays: Arrays, suspect: Suspect, plan: Plan) -> Iterator[Finding]:
        """Findings on more and more answers, whose shares of α add up to 1 at most."""
        if plan.reserve:
            raise InputError(f"the scheme {self.name} has no reserve")
        yield self.examine(arrays, suspect)

    def to_cost_less(self, job: Job, arrays: Arrays) -> str:
        """What to do about a mark that lost too much accuracy."""
        return "try again, allow more, or use fewer --coins with a new key"

    def caveats(self, arrays: Arrays) -> tuple[str, ...]:
        return ()

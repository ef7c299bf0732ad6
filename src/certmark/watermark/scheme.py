"""What a watermarking scheme provides. It is never shown the coins when it examines a suspect."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Images, Indices
from certmark.errors import InputError
from certmark.models.classifier import Classifier
from certmark.randomness import derive_seed
from certmark.training.checkpoint import Checkpoint
from certmark.training.loop import Objective, Schedule, fit
from certmark.training.trainable import Trainable
from certmark.watermark.alignment import ClassMap
from certmark.watermark.key import Key
from certmark.watermark.probes import Survey, survey
from certmark.watermark.suspect import Suspect

Arrays = Mapping[str, NDArray[Any]]
Weights = NDArray[np.int64]

USUAL_RATE = 0.01
USUAL_LOSS = 0.01
USUAL_STEPS = 1000


@dataclass(frozen=True)
class Job:
    """One run of `mark`. The images that its result is reported on are not here."""

    model: Classifier
    images: Images
    tuning: Images
    reported_images: int
    """How many images the loss will be measured on."""
    chance: bytes
    """For a scheme's own random choices. It is unrelated to the coins."""
    coins: int | None
    reserve: int | None
    max_loss: float = USUAL_LOSS
    tilt: float = 1.0
    """A share of what `max_loss` would give the broad coins."""
    steps: int | None = None
    rate: float = USUAL_RATE
    seed: int | None = None
    out: Path | None = None
    checkpoints: list[Checkpoint] = field(default_factory=list)

    @cached_property
    def survey(self) -> Survey:
        return survey(self.model, self.images)

    def random(self) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.chance))

    def checkpoint(self, key: Key, *stage: object) -> Checkpoint:
        """Where a stage of training resumes from. `mark` deletes it at the end."""
        data = self.images.fingerprint, self.tuning.fingerprint
        settings = self.model.identity, self.max_loss, self.tilt, self.steps, self.rate, self.seed
        coins = key.id, key.origin, key.slot
        self.checkpoints.append(Checkpoint.beside(self.out, *data, *settings, *coins, *stage))
        return self.checkpoints[-1]

    def train(
        self, network: Trainable, objective: Objective, rows: Indices, *job: Any
    ) -> Classifier:
        """Plain fine-tuning on a scheme's own loss. `job` is the key, and the scheme's settings."""
        schedule = Schedule(self.steps or USUAL_STEPS, 64, self.rate, update_statistics=False)
        checkpoint = self.checkpoint(*job)
        fit(
            network,
            objective,
            rows,
            schedule,
            task="Marking",
            checkpoint=checkpoint,
            seed=self.seed,
        )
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
    guesses: Weights | None = None
    """+1 for heads and −1 for tails, on the first coins. The share that is right is the score."""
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

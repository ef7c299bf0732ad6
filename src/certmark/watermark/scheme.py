"""What a watermarking scheme provides. It is never shown the coins when it examines a suspect."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Images
from certmark.models.answers import Answers
from certmark.models.classifier import Classifier
from certmark.randomness import derive_seed
from certmark.training.checkpoint import Checkpoint
from certmark.watermark.key import Key
from certmark.watermark.probes import Survey, survey

Arrays = Mapping[str, NDArray[Any]]
Weights = NDArray[np.int64]


@dataclass(frozen=True)
class Job:
    """One run of `mark`. The images that its result is reported on are not here."""

    model: Classifier
    images: Images
    tuning: Images
    reported_images: int
    """How many images the loss will be measured on."""
    max_loss: float
    coins: int | None
    steps: int | None
    rate: float
    seed: int | None
    out: Path | None
    chance: bytes
    """For a scheme's own random choices. It is unrelated to the coins."""
    checkpoints: list[Checkpoint] = field(default_factory=list)

    @cached_property
    def survey(self) -> Survey:
        return survey(self.model, self.images)

    def random(self) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.chance))

    def checkpoint(self, key: Key, *stage: object) -> Checkpoint:
        """Where a stage of training resumes from. `mark` deletes it at the end."""
        data = self.images.fingerprint, self.tuning.fingerprint
        settings = self.model.identity, self.max_loss, self.steps, self.rate, self.seed
        self.checkpoints.append(Checkpoint.beside(self.out, *data, *settings, key.checksum, *stage))
        return self.checkpoints[-1]


@dataclass(frozen=True)
class Suspect:
    model: Classifier
    labels_only: bool

    def ask(self, pixels: NDArray[np.uint8]) -> Answers:
        images = replace(Images.of(pixels), source=Path("the key"))
        answers = Answers.join(self.model.stream(self.model.open_data(images).load(None, ["all"])))
        return replace(answers, logits=None) if self.labels_only else answers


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


class Scheme(ABC):
    name: ClassVar[str]
    score_name: ClassVar[str] = "score"
    white_box: ClassVar[bool] = False
    """Whether it reads the suspect's weights."""

    @abstractmethod
    def select(self, job: Job) -> Arrays:
        """All that the key holds. The coins follow from it, and do not exist yet."""

    @abstractmethod
    def embed(self, job: Job, key: Key) -> Classifier:
        """A marked copy of `job.model`."""

    @abstractmethod
    def examine(self, arrays: Arrays, suspect: Suspect) -> Finding: ...

    def caveats(self, arrays: Arrays) -> tuple[str, ...]:
        return ()

"""What a suspect was asked and what it answered, and a suspect that gives those answers again.

Both are a `Suspect`, so a test that is replayed is the very test that was run.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Indices
from certmark.errors import CertmarkError
from certmark.models.answers import Answers, Reading
from certmark.watermark.key import toss
from certmark.watermark.suspect import Levels, Suspect

# In 8-bit levels. A checksum moves by about the root mean square of the change to its image. That
# is far below 1 if another processor rounds some pixels otherwise, and tens for another image.
_ROUNDING = 3


class Diverged(Exception):
    """The test does not ask what the transcript answers. No test may take this for a refusal."""


@dataclass(frozen=True)
class Turn:
    """One batch of probes."""

    time: datetime
    checksums: NDArray[np.float32]
    answers: Answers | None
    """As they were decoded, before any class was paired. None if the batch failed as a whole."""
    classes: int | None
    names: int
    """How many classes the suspect had named by then, if it answers by name."""
    error: CertmarkError | None


def checksums(secret: bytes, pixels: Levels, turn: int) -> NDArray[np.float32]:
    """For each image, the sum of its pixels under secret signs of its own.

    A hash would not do: probes are drawn in floating point, so it would differ between machines.
    Nor would shared signs: an operator who logged the public probes could solve for those, and
    then recognise any other image by its checksum.
    """
    size, sums = math.prod(pixels.shape[1:]), np.empty(len(pixels), np.float32)
    for row, image in enumerate(pixels):
        heads = toss(secret, b"checksums", size, f"{turn}.{row}")
        sums[row] = image.ravel() @ (2.0 * heads - 1) / math.sqrt(size)
    return sums


@dataclass
class Recorded(Suspect):
    secret: bytes = field(default=b"", repr=False)
    turns: list[Turn] = field(default_factory=list)
    _in_turn: bool = False

    def ask(self, pixels: Levels, **how: Any) -> Answers:
        with self._turn(pixels):
            return super().ask(pixels, **how)

    def adapt(self, controls: Levels, labels: Indices, **how: Any) -> None:
        with self._turn(controls):
            super().adapt(controls, labels, **how)

    @contextmanager
    def _turn(self, pixels: Levels) -> Iterator[None]:
        if self._in_turn:  # adapting asks about the controls, and may then replace their answers
            yield
            return
        time, before, error, self._in_turn = datetime.now(UTC), len(self._answers), None, True
        try:
            yield
        except CertmarkError as failure:
            error = failure
            raise
        finally:
            self._in_turn, decoder = False, self.client.decoder
            answers = self._answers[-1] if len(self._answers) > before else None
            if answers and self.labels_only:
                answers = replace(answers, logits=None)
            names = len(decoder.names or ()) * decoder.learnt
            sums = checksums(self.secret, pixels, len(self.turns))
            self.turns.append(Turn(time, sums, answers, self.model.classes, names, error))


@dataclass
class Replayed(Suspect):
    """Its model is never run."""

    secret: bytes = field(default=b"", repr=False)
    turns: deque[Turn] = field(default_factory=deque)
    """Those that have not been asked for yet."""
    named: Sequence[str] = ()
    """Its classes, in the order in which it first named them."""
    _asked: int = 0

    def ask(self, pixels: Levels, **how: Any) -> Answers:
        if not self.turns:
            raise Diverged("the key's test asks more than the transcript answers")
        turn, decoder = self.turns.popleft(), self.client.decoder
        sums = checksums(self.secret, pixels, self._asked)
        self._asked += 1
        if sums.shape != turn.checksums.shape or (abs(sums - turn.checksums) > _ROUNDING).any():
            raise Diverged("the transcript is about other images than the key's test asks about")
        decoder.names, decoder.learnt = tuple(self.named[: turn.names]) or None, turn.names > 0
        decoder.reading = Reading("logits", turn.classes) if turn.classes else None
        if turn.answers:
            self._answers.append(turn.answers)
        if turn.error:
            raise turn.error
        return self.latest(len(pixels))

    def adapt(self, controls: Levels, labels: Indices, **how: Any) -> None:
        """The transcript has the answers that the controls got in the end."""
        self.adapts = False
        self.ask(controls)

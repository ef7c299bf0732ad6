"""A model's answers, and how a table of its outputs is read as such."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Indices
from certmark.data.labels import MOST_CLASSES
from certmark.errors import InputError, RunError
from certmark.lazy import torch
from certmark.models.outputs import by_name
from certmark.models.spec import Outputs

Table = TypeVar("Table", NDArray[np.float32], "torch.Tensor")

REFUSED = -1
"""The label of an image that a suspect would not answer."""

_LOWEST_LOGIT = -1e4  # stands in for minus infinity
_LEAST_PROBABILITY = 1e-30
_LARGEST_SCORE = 1e30  # far inside float32
_SLACK = 1e-3  # half-precision probabilities overshoot a little


@dataclass(frozen=True)
class Answers:
    labels: Indices
    logits: NDArray[np.float32] | None
    """One column for each class; None if the model gives only labels."""
    absent: float = _LOWEST_LOGIT
    """The logit of a class that an answer does not name."""

    @staticmethod
    def join(parts: Iterable[Answers]) -> Answers:
        parts = list(parts)
        labels = np.concatenate([part.labels for part in parts])
        widest = max(parts, key=lambda part: part.width)
        if widest.logits is None:
            return Answers(labels, None)
        logits = np.concatenate([part.widened(widest.width, widest.absent) for part in parts])
        return Answers(labels, logits, widest.absent)

    @property
    def width(self) -> int:
        return 0 if self.logits is None else self.logits.shape[1]

    @property
    def has_scores(self) -> bool:
        """False for bare names too, which are read as a score of 1 for that class alone."""
        if self.logits is None:
            return False
        named = self.logits[self.logits > math.log(_LEAST_PROBABILITY) + _SLACK]
        answered = int(np.sum(self.labels != REFUSED))
        return len(named) != answered or not np.isin(named, (0, 1)).all()

    def widened(self, width: int, absent: float) -> NDArray[np.float32]:
        """The logits, with columns for classes that were first named after these answers."""
        logits = np.empty((len(self.labels), 0), np.float32) if self.logits is None else self.logits
        if width == self.width:
            return logits
        return np.pad(logits, ((0, 0), (0, width - self.width)), constant_values=absent)

    def __getitem__(self, rows: slice | Indices) -> Answers:
        logits = None if self.logits is None else self.logits[rows]
        return Answers(self.labels[rows], logits, self.absent)


@dataclass(frozen=True)
class Reading:
    """How to read outputs. It is settled once, so that no later answer changes the classifier."""

    outputs: Outputs
    width: int
    """Values for each image. Several labels are the best classes, the best first."""
    threshold: float = 0.0
    """Where one score per image splits its two classes. A score above it is class 1."""
    chosen: tuple[str, ...] = ()
    """Which of several outputs are read."""

    @property
    def classes(self) -> int | None:
        return None if self.outputs == "labels" else max(2, self.width)

    @property
    def absent(self) -> float:
        return math.log(_LEAST_PROBABILITY) if self.outputs == "probabilities" else _LOWEST_LOGIT

    def labels(self, table: NDArray[Any]) -> Indices:
        if table.shape[1] != self.width:
            raise RunError(f"the model gave {self.width} values an image, and now {table.shape[1]}")
        if self.outputs == "probabilities" and not in_unit_range(table):
            raise InputError("the model's outputs are not all probabilities; give --outputs")
        if self.outputs == "labels":
            if not are_classes(table):
                raise InputError(
                    "the model's outputs are not all class numbers; give --outputs "
                    "(a model that abstains with a negative number can only be verified)"
                )
            return table[:, 0].astype(np.int64)
        if self.width > 1:
            return np.asarray(table.argmax(1))
        return (table[:, 0] > self.threshold).astype(np.int64)

    def scores(self, output: Any, images: int) -> torch.Tensor:
        """The table in a module's output, with its gradients."""
        outputs = by_name(output, images)
        scores = outputs[self.chosen[0]] if len(outputs) > 1 else next(iter(outputs.values()))
        if len(self.chosen) > 1 or not isinstance(scores, torch.Tensor):
            raise InputError("the model gives only its top classes, so it can only be queried")
        return scores

    def logits(self, table: Table) -> Table:
        """Differentiable, and in agreement with `labels`."""
        library: Any = np if isinstance(table, np.ndarray) else torch
        scores: Any = table if isinstance(table, np.ndarray) else table.float()
        threshold, chances = self.threshold, self.outputs == "probabilities"
        if chances and self.width > 1:
            scores = library.log(scores.clip(min=_LEAST_PROBABILITY))
        elif chances:
            scores, threshold = scores.clip(1e-7, 1 - 1e-7), math.log(threshold / (1 - threshold))
            scores = library.log(scores / (1 - scores))
        scores = scores.clip(min=_LOWEST_LOGIT)
        if self.width == 1:
            scores = library.concatenate([library.zeros_like(scores), scores - threshold], 1)
        return cast(Table, scores)

    def answers(self, table: NDArray[Any]) -> Answers:
        labels = self.labels(table)
        if self.outputs == "labels":
            return Answers(labels, None)
        scores = table.astype(np.float64).clip(-_LARGEST_SCORE, _LARGEST_SCORE).astype(np.float32)
        return Answers(labels, self.logits(scores), self.absent)


def in_unit_range(values: NDArray[Any]) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1 + _SLACK)


def are_classes(table: NDArray[Any]) -> bool:
    """Whether each row could list different classes by number."""
    whole = table.min() >= 0 and float(table.max()) < MOST_CLASSES and (table % 1 == 0).all()
    return bool(whole and (np.diff(np.sort(table.astype(np.int64))) > 0).all())

"""Reading a model's raw outputs as classes and logits."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from certmark.data.images import Indices, shape_text
from certmark.data.labels import MOST_CLASSES
from certmark.errors import InputError, RunError
from certmark.models.spec import Outputs, Spec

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
    def join(parts: Iterable["Answers"]) -> "Answers":
        parts = list(parts)
        labels = np.concatenate([part.labels for part in parts])
        if parts[0].logits is None:
            return Answers(labels, None)
        width = max(part.width for part in parts)
        return Answers(labels, np.concatenate([p.widened(width) for p in parts]), parts[0].absent)

    @property
    def width(self) -> int:
        return 0 if self.logits is None else self.logits.shape[1]

    def widened(self, width: int) -> NDArray[np.float32]:
        """The logits, with columns for classes that were first named after these answers."""
        assert self.logits is not None
        if width == self.width:
            return self.logits
        return np.pad(self.logits, ((0, 0), (0, width - self.width)), constant_values=self.absent)

    def __getitem__(self, rows: slice | Indices) -> "Answers":
        logits = None if self.logits is None else self.logits[rows]
        return Answers(self.labels[rows], logits, self.absent)


def as_table(raw: NDArray[Any], images: int) -> NDArray[Any]:
    """One row of numbers for each image. Anything else is an error, never an answer."""
    if raw.dtype.kind not in "biuf":
        raise InputError(f"the model answers with {raw.dtype} values, not scores or class numbers")
    if raw.ndim == 0 and images == 1:
        raw = raw.reshape(1)
    if images == 1 and raw.ndim == 1:
        raw = raw[None]  # the model squeezed the batch away
    if raw.shape[:1] != (images,) or raw.size == 0:
        raise RunError(f"the model was sent {images} images and answered with {raw.shape} values")
    if sum(side > 1 for side in raw.shape[1:]) > 1:
        raise InputError(
            f"the model gives {shape_text(raw.shape[1:])} values an image, not classes"
        )
    table = raw.reshape(images, -1)
    if table.dtype.kind == "f" and not table.max() < np.inf:
        raise RunError("the model answered with NaN or infinity")
    return table


@dataclass(frozen=True)
class Reading:
    """How to read outputs. It is settled once, so that no later answer changes the classifier."""

    outputs: Outputs
    width: int
    threshold: float = 0.0
    """Where one score per image splits its two classes. A score above it is class 1."""

    @staticmethod
    def of(table: NDArray[Any], spec: Spec) -> "Reading":
        outputs, width = spec.outputs or _guess_outputs(table), table.shape[1]
        if outputs == "labels" and width != 1:
            raise InputError(f"--outputs labels, but the model gives {width} values an image")
        if spec.threshold is not None and (width != 1 or outputs == "labels"):
            raise InputError("--threshold is for models that give one score per image")
        if width != 1 or outputs == "labels":
            return Reading(outputs, width)
        threshold = spec.threshold
        if threshold is None:
            threshold = 0.5 if outputs == "probabilities" else 0.0
        if outputs == "probabilities" and not 0 < threshold < 1:
            raise InputError(f"--threshold {threshold} is not a probability between 0 and 1")
        return Reading(outputs, width, threshold)

    @property
    def classes(self) -> int | None:
        return None if self.outputs == "labels" else max(2, self.width)

    @property
    def absent(self) -> float:
        return math.log(_LEAST_PROBABILITY) if self.outputs == "probabilities" else _LOWEST_LOGIT

    def labels(self, table: NDArray[Any]) -> Indices:
        if table.shape[1] != self.width:
            raise RunError(f"the model gave {self.width} values an image, and now {table.shape[1]}")
        if self.outputs == "probabilities" and not _in_unit_range(table):
            raise InputError("the model's outputs are not all probabilities; give --outputs")
        if self.width > 1:
            return np.asarray(table.argmax(1))
        column = table[:, 0]
        if self.outputs == "labels":
            if not _are_labels(column):
                raise InputError(
                    "the model's outputs are not all class numbers; give --outputs "
                    "(a model that abstains with a negative number can only be verified)"
                )
            return column.astype(np.int64)
        return (column > self.threshold).astype(np.int64)

    def logits(self, table: torch.Tensor) -> torch.Tensor:
        """Differentiable, and in agreement with `labels`."""
        table, threshold = table.float(), self.threshold
        if self.width > 1:
            if self.outputs == "probabilities":
                return table.clamp_min(_LEAST_PROBABILITY).log()
            return table.clamp_min(_LOWEST_LOGIT)
        if self.outputs == "probabilities":
            table, threshold = table.logit(1e-7), math.log(threshold / (1 - threshold))
        return torch.cat([torch.zeros_like(table), table.clamp_min(_LOWEST_LOGIT) - threshold], 1)

    def answers(self, table: NDArray[Any]) -> Answers:
        labels = self.labels(table)
        if self.outputs == "labels":
            return Answers(labels, None)
        scores = table.astype(np.float64).clip(-_LARGEST_SCORE, _LARGEST_SCORE).astype(np.float32)
        return Answers(labels, self.logits(torch.from_numpy(scores)).numpy(), self.absent)


def with_abstentions(table: NDArray[Any], outputs: Outputs | None) -> NDArray[Any]:
    """Negative labels become one more class, which no real model has."""
    are_labels = outputs == "labels" or (outputs is None and table.dtype.kind == "i")
    if table.shape[1] > 1 or not are_labels:
        return table
    return np.where(table < 0, np.int64(MOST_CLASSES - 1), table)


def looks_multi_label(table: NDArray[Any]) -> bool:
    """Several scores from 0 to 1 whose sum passes 1: each is its own yes or no."""
    return table.shape[1] > 1 and _in_unit_range(table) and bool(table.sum(1).max() > 1.05)


def _guess_outputs(table: NDArray[Any]) -> Outputs:
    if table.shape[1] == 1 and (
        table.dtype.kind != "f" or (_are_labels(table) and table.max() > 1)
    ):
        return "labels"
    return "probabilities" if _in_unit_range(table) else "logits"


def _in_unit_range(values: NDArray[Any]) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1 + _SLACK)


def _are_labels(values: NDArray[Any]) -> bool:
    return bool(values.min() >= 0 and values.max() < MOST_CLASSES and (values % 1 == 0).all())

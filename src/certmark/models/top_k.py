"""Answers that give only the best few classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from certmark.errors import InputError, RunError

_MOST_NEW_NAMES = 25_000  # ImageNet-21k has 21,843


def is_top_k(output: Any) -> bool:
    """(scores, indices) as from `torch.topk`, or for each image some classes with their scores."""
    if isinstance(output, tuple) and len(output) == 2:
        if not all(isinstance(part, torch.Tensor | np.ndarray) for part in output):
            return False
        scores, indices = map(torch.as_tensor, output)
        return (
            scores.shape == indices.shape and scores.ndim == 2 and not indices.is_floating_point()
        )
    row = output[0] if isinstance(output, list) and output else None
    return isinstance(row[0] if isinstance(row, list) and row else row, Mapping)


def as_rows(output: Any) -> NDArray[np.object_]:
    """For each image, a dict from class (a name or a number) to score."""
    if isinstance(output, tuple):
        scores, indices = (part.tolist() for part in output)
        rows = [dict(zip(*row, strict=True)) for row in zip(indices, scores, strict=True)]
    else:
        rows = [
            dict(row) if isinstance(row, Mapping) else {e["label"]: e["score"] for e in row}
            for row in output
        ]
    return np.array(rows, object)


def are_rows(raw: NDArray[Any]) -> bool:
    return raw.dtype == object and raw.ndim == 1 and all(isinstance(row, dict) for row in raw)


def with_new_names(names: tuple[str, ...], rows: NDArray[np.object_]) -> tuple[str, ...]:
    grown = tuple(dict.fromkeys([*names, *(str(name) for row in rows for name in row)]))
    if len(grown) > _MOST_NEW_NAMES:
        raise RunError(f"the model has named over {_MOST_NEW_NAMES:,} different classes")
    return grown


def as_scores(
    rows: NDArray[np.object_],
    names: Sequence[str] | None,
    outputs: str | None,
    *,
    learnt: bool = False,
) -> NDArray[np.float32]:
    """A column for every class. Those left out get the probability 0, or the logit −∞.

    A number stands for that column, unless the names were `learnt` from the answers.
    """
    if names is None:
        raise InputError("the model gives only its top classes; list all of them in --classes FILE")
    columns: dict[object, int] = {number: number for number in range(len(names))}
    columns |= {name: number for number, name in enumerate(names)}
    if learnt:
        rows = np.array([{str(name): row[name] for name in row} for row in rows], object)
    # Never one column, which would be read as one score for two classes.
    table = np.full((len(rows), max(2, len(names))), -np.inf, np.float32)
    for scores, row in zip(table, rows, strict=True):
        if not row:
            raise RunError("the model named no class for an image")
        for name, score in row.items():
            if name not in columns:
                raise InputError(f"the model answered {name!r}, which is not in --classes")
            scores[columns[name]] = score
    given = table[table != -np.inf]
    if outputs == "probabilities" or (outputs is None and ((given >= 0) & (given <= 1)).all()):
        table[table == -np.inf] = 0
    return table

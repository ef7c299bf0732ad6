"""Learnt coins: a small offset to the logits, which a model that is trained on answers learns too.

Each coin is the sign of one pattern of offsets, which is linear in the model's features. The key
holds the unmarked model, so the test can ask about any images, and see what is left of the
suspect's answers once the unmarked model's are regressed out.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax

from certmark.data.images import Indices, Shape
from certmark.errors import InputError, damaged
from certmark.models.answers import REFUSED, Answers
from certmark.models.last_layer import LastLayer, Table
from certmark.models.spec import Spec
from certmark.stats.densities import Reals
from certmark.watermark.alignment import ClassMap
from certmark.watermark.key import Arrays
from certmark.watermark.parts import has_learnt
from certmark.watermark.patterns import centred_scores
from certmark.watermark.probes import MOST_COINS

FIRST_COIN = 2**16  # after the patterns'
PROBES = 2000

_MOST_REGRESSORS, _PROBES_PER_REGRESSOR = 64, 4
_UNMOVED = 0.1  # the correlation by which a class must gain to change places
_SIMPLE = "class_means", "projection", "codes", "pictures", "private"


@dataclass(frozen=True)
class Learnt:
    layer: LastLayer
    class_means: Table
    """Of the features. A copy's own logits are much like the likeness to these."""
    projection: Table
    """From the features to the components that the offsets are linear in."""
    codes: Table
    """From a few numbers to an offset for each class."""
    pictures: NDArray[np.uint8]
    """What is asked about by default. Anyone may see them."""
    private: NDArray[np.uint8]
    """A few bytes of each private image's hash, so that none is sent by mistake."""

    def arrays(self) -> Arrays:
        texts = {"graph": self.layer.graph, "spec": self.layer.spec.model_dump_json().encode()}
        held: dict[str, NDArray[Any]] = {"weight": self.layer.weight, "bias": self.layer.bias}
        held |= {name: np.frombuffer(text, np.uint8) for name, text in texts.items()}
        held |= {name: getattr(self, name) for name in _SIMPLE}
        return {f"learnt_{name}": array for name, array in held.items()}

    @classmethod
    def of(cls, arrays: Arrays) -> Self | None:
        if not has_learnt(arrays):
            return None
        with damaged("the key's learnt coins"):
            spec = Spec.model_validate_json(arrays["learnt_spec"].tobytes())
            graph, weight, bias = (arrays[f"learnt_{each}"] for each in ("graph", "weight", "bias"))
            layer = LastLayer(graph.tobytes(), spec, weight, bias)
            held = cls(layer, *(arrays[f"learnt_{name}"] for name in _SIMPLE))
            (classes, width), tables = (
                weight.shape,
                (held.class_means.T, held.projection, held.codes),
            )
            # A claimant's key is not to be trusted.
            if not (
                [each.shape[:-1] for each in tables] == [(width,), (width,), (classes,)]
                and bias.shape == (classes,)
                and 0 < held.coins <= MOST_COINS
                and held.pictures.shape[1:2] == held.shape[:1]
                and held.pictures.ndim == 4
                and held.pictures.size
            ):
                raise ValueError("they are not as `mark` makes them")
        return held

    @property
    def shape(self) -> Shape:
        if self.layer.spec.input_shape is None:
            raise InputError("the key does not say the size of its model's images")
        return self.layer.spec.input_shape

    @property
    def coins(self) -> int:
        return int(self.codes.shape[1] * self.projection.shape[1])

    def change(self, heads: NDArray[np.bool_]) -> Table:
        """To the last layer's weights, for offsets of about 1."""
        signs = np.where(heads, 1, -1).reshape(self.codes.shape[1], -1)
        return np.asarray(self.codes @ signs @ self.projection.T, np.float32)

    def shown(
        self, answers: Answers, features: Table, components: Table, unmoved: ClassMap
    ) -> list[Reals]:
        """From the labels, and then any scores: how much of each component each code follows."""
        given = np.flatnonzero(answers.labels != REFUSED)
        answers, features, components = answers[given], features[given], components[given]
        if len(given) < 2 * _PROBES_PER_REGRESSOR:
            return [np.zeros((self.codes.shape[1], components.shape[1]))]
        logits = self.layer.logits(features).astype(np.float64)
        chances, varied = softmax(logits, 1), np.argsort(-logits.var(0))[:_MOST_REGRESSORS]
        best = (logits.argmax(1)[:, None] == np.arange(logits.shape[1])).astype(np.float64)
        common = np.argsort(-best.sum(0), kind="stable")[:_MOST_REGRESSORS]
        expected = (
            logits[:, varied],
            chances[:, common],
            best[:, common],
            features @ self.class_means.T,
        )
        basis = _leading(expected, min(_MOST_REGRESSORS, len(given) // _PROBES_PER_REGRESSOR))
        numbers = np.flatnonzero(np.bincount(answers.labels.clip(0)))
        tables = [(answers.labels[:, None] == numbers, numbers, chances)]
        if answers.logits is not None:
            numbers = np.arange(answers.width)
            tables.append(
                (centred_scores(answers), numbers, logits - logits.mean(1, keepdims=True))
            )
        shown, places = [], dict(enumerate(unmoved))
        for table, numbers, own in tables:
            theirs, ours = _paired(table, own, [places.get(e) for e in numbers.tolist()])
            rest = table[:, theirs] - table[:, theirs].mean(0)
            rest = (rest - basis @ (basis.T @ rest)) @ self.codes[ours]
            lengths = np.linalg.norm(rest, axis=1, keepdims=True)
            if (limit := np.quantile(lengths, 0.98)) < 1e-4 * table.std() + 1e-12:  # only rounding
                rest, limit = 0 * rest, 1
            rest /= np.maximum(limit, lengths)
            spread = rest.T @ rest
            spread += (np.trace(spread) / len(spread) + 1e-12) * np.eye(len(spread))
            shown.append(np.linalg.solve(spread, rest.T @ (components - components.mean(0))))
        return shown


def _leading(blocks: tuple[NDArray[np.floating], ...], count: int) -> Reals:
    """An orthonormal basis for most of what the blocks of columns span. Each counts alike."""
    table = np.hstack(
        [(each - each.mean(0)) / (each.std() * each.size**0.5 + 1e-30) for each in blocks]
    )
    values, vectors = np.linalg.eigh(table.T @ table)
    kept = np.flatnonzero(values > 1e-10 * values[-1])[-count:]
    return np.asarray(table @ vectors[:, kept] / np.sqrt(values[kept]))


def _paired(
    theirs: NDArray[np.generic], ours: Reals, unmoved: list[int | None]
) -> tuple[Indices, Indices]:
    """The columns that stand for the same classes, by their correlation."""
    first, second = (each - each.mean(0) for each in (theirs.astype(np.float64), ours))
    norms = np.outer(np.linalg.norm(first, axis=0), np.linalg.norm(second, axis=0))
    correlations = first.T @ second / (norms + 1e-30)
    for row, column in enumerate(unmoved):
        if column is not None:
            correlations[row, column] += _UNMOVED
    rows, columns = linear_sum_assignment(correlations, maximize=True)
    return rows, columns

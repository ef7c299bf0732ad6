"""Learnt coins: a small offset to the logits, which a model that is trained on answers learns too.

Each coin is the sign of one pattern of offsets, which is linear in a component of the model's
features. The *class components* say which class an image is like, and any copy learns those. The
others are what the classes leave unexplained. The key holds the unmarked model, so the test can ask
about any images, and compare the suspect's answers with the unmarked model's.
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
from certmark.watermark.evidence import MIXES, unit
from certmark.watermark.key import Arrays
from certmark.watermark.parts import has_learnt
from certmark.watermark.patterns import centred_scores
from certmark.watermark.probes import MOST_COINS

FIRST_COIN = 2**16  # after the patterns'
PROBES = 2000

_MOST_REGRESSORS, _PROBES_PER_REGRESSOR = 64, 4
_WILD = 6  # times the length that nine in ten answers' scores stay under
_UNMOVED = 0.1  # the correlation by which a class must gain to change places
_RIDGE = 0.1  # of the mean eigenvalue, for classes that few probes show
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
    of_classes: int = 0
    """So many of the first components are class components: one for each code, or none."""

    def arrays(self) -> Arrays:
        texts = {"graph": self.layer.graph, "spec": self.layer.spec.model_dump_json().encode()}
        held: dict[str, NDArray[Any]] = {"weight": self.layer.weight, "bias": self.layer.bias}
        held |= {name: np.frombuffer(text, np.uint8) for name, text in texts.items()}
        held |= {name: getattr(self, name) for name in _SIMPLE}
        held["of_classes"] = np.array([self.of_classes])
        return {f"learnt_{name}": array for name, array in held.items()}

    @classmethod
    def of(cls, arrays: Arrays) -> Self | None:
        if not has_learnt(arrays):
            return None
        with damaged("the key's learnt coins"):
            spec = Spec.model_validate_json(arrays["learnt_spec"].tobytes())
            graph, weight, bias = (arrays[f"learnt_{each}"] for each in ("graph", "weight", "bias"))
            layer = LastLayer(graph.tobytes(), spec, weight, bias)
            (of_classes,) = map(int, arrays.get("learnt_of_classes", [0]))
            simple: dict[str, Any] = {name: arrays[f"learnt_{name}"] for name in _SIMPLE}
            held = cls(layer, **simple, of_classes=of_classes)
            (classes, width), tables = (
                weight.shape,
                (held.class_means.T, held.projection, held.codes),
            )
            # A claimant's key is not to be trusted.
            if not (
                [each.shape[:-1] for each in tables] == [(width,), (width,), (classes,)]
                and bias.shape == (classes,)
                and 0 < held.coins <= MOST_COINS
                and of_classes in (0, held.codes.shape[1])
                and of_classes < held.projection.shape[1]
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

    def weigh(self, answers: Answers, features: Table, unmoved: ClassMap) -> list[Reals]:
        """How strongly the labels, and then any scores, suggest heads."""
        of_classes, others = np.hsplit(features @ self.projection, [self.of_classes])
        statistics = []
        for compared in self.compare(answers, features, unmoved):
            second = unit(compared.follows(others))
            if not self.of_classes:
                statistics.append(second.ravel())
                continue
            first = unit(compared.confusions(of_classes))
            statistics += [np.hstack([a * first, b * second]).ravel() for a, b in MIXES]
        return statistics or [np.zeros(self.coins)]

    def compare(self, answers: Answers, features: Table, unmoved: ClassMap) -> list["Comparison"]:
        """Of the labels, and then of any scores. None, if too few images were answered."""
        given = np.flatnonzero(answers.labels != REFUSED)
        if answers.logits is not None and len(given):
            # A copy can give huge scores to a few images, and one such would set every regression.
            lengths = np.linalg.norm(centred_scores(answers[given]), axis=1)
            given = given[lengths <= _WILD * np.quantile(lengths, 0.9)]
        if len(given) < 2 * _PROBES_PER_REGRESSOR:
            return []
        answers, features = answers[given], features[given]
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
        tables = [((answers.labels[:, None] == numbers).astype(np.float64), numbers, best, chances)]
        if answers.logits is not None:
            logits -= logits.mean(1, keepdims=True)
            tables.append((centred_scores(answers), np.arange(answers.width), logits, logits))
        compared, places = [], dict(enumerate(unmoved))
        for table, numbers, own, smooth in tables:
            theirs, ours = _paired(table, smooth, [places.get(e) for e in numbers.tolist()])
            tied = table[:, theirs], own[:, ours], self.codes[ours]
            compared.append(Comparison(given, *tied, basis, are_scores=own is logits))
        return compared


@dataclass(frozen=True)
class Comparison:
    """A suspect's answers beside the unmarked model's, with a column for each class of both."""

    rows: Indices
    """The probes whose answers count: neither refused nor wild."""
    theirs: Reals
    ours: Reals
    codes: Table
    expected: Reals
    """An orthonormal basis for what an innocent model's answers would follow."""
    are_scores: bool

    def follows(self, components: Table) -> Reals:
        """How much of each component each code follows, beyond what is expected."""
        rest = _centred(self.theirs)
        rest = self._clipped((rest - self.expected @ (self.expected.T @ rest)) @ self.codes)
        spread = rest.T @ rest
        spread += (np.trace(spread) / len(spread) + 1e-12) * np.eye(len(spread))
        return np.asarray(np.linalg.solve(spread, rest.T @ _centred(components[self.rows])))

    def confusions(self, components: Table) -> Reals:
        """The same for class components, which `expected` would take out.

        A copy errs, but on average not among the images that it takes for one class. So its own
        probabilities are instruments for the regression, which its errors then do not bias.
        """
        theirs, ours = _centred(self.theirs), _centred(self.ours)
        components = components[self.rows] - components[self.rows].mean(0)
        if not self.are_scores:
            rest = theirs - ours * np.vdot(theirs, ours) / (np.vdot(ours, ours) + 1e-30)
            return np.asarray((rest.round(9) @ self.codes).T @ components)
        scale = np.vdot(theirs, ours) / (np.vdot(theirs, theirs) + 1e-30)
        if not scale > 0:
            return np.zeros((components.shape[1],) * 2)
        instruments = _centred(softmax(scale * self.theirs, 1)) @ self.codes
        moments = instruments.T @ components
        ridge = _RIDGE * np.square(moments).sum() / len(moments) + 1e-30
        slopes = np.linalg.solve(moments.T @ moments + ridge * np.eye(len(moments)), moments.T)
        found, temperature = (
            slopes @ instruments.T @ each
            for each in (self._clipped((theirs - ours / scale) @ self.codes), ours @ self.codes)
        )
        found -= temperature * np.vdot(found, temperature) / (np.square(temperature).sum() + 1e-30)
        limit = np.quantile(np.abs(found), 0.75)
        return np.asarray(found.clip(-limit, limit).T)

    def _clipped(self, rest: Reals) -> Reals:
        """No few probes outweigh the others, and rounding errors count for nothing."""
        lengths = np.linalg.norm(rest, axis=1, keepdims=True)
        if (usual := np.quantile(lengths, 0.98)) < 1e-4 * self.theirs.std() + 1e-12:
            return 0 * rest
        return np.asarray(rest / np.maximum(usual, lengths))


def _centred(table: NDArray[np.floating]) -> Reals:
    return np.asarray(table - table.mean(0), np.float64)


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

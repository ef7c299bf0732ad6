"""The one decoder: from what any runtime returns to classes and logits."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Images, Indices
from certmark.data.synonyms import class_places
from certmark.errors import InputError, RunError
from certmark.models.answers import REFUSED, Answers, Reading, are_classes, in_unit_range
from certmark.models.outputs import Layers, Values, answer_in, by_name, choose
from certmark.models.spec import Outputs, Spec

_MOST_NEW_NAMES = 25_000  # ImageNet-21k has 21,843
_LEVELS = 256  # of a quantised score


class Decoder:
    """It settles how outputs are read from the first ones that it is given, and then holds to it.

    A `lenient` one is for a suspect, whose answers must be read whatever they are: it takes
    several scores that each say yes or no, and an abstention or a NaN is a refusal.
    """

    def __init__(self, spec: Spec, reading: Reading | None, *, lenient: bool = False) -> None:
        self._spec, self.reading, self._lenient = spec, reading, lenient
        self._places: dict[str | int, int] = {}
        self._chosen = list(reading.chosen) if reading else []
        self.names = spec.class_names
        """Of the columns."""
        self.expected: tuple[str, ...] | None = None
        """The data's classes, which serve if the model answers by name and has no list."""
        self.learns_names = lenient
        """Whether it may do without a list, and add a column for each new name."""
        self.by_name = self.learnt = False
        self.by_class = False
        """Whether answers come as classes with their scores, rather than as a table."""

    def values(self, output: Any, images: int, layers: Callable[[], Layers | None]) -> Values:
        outputs = by_name(output, images)
        if len(outputs) > 1 and not self._chosen:
            wanted = self._spec.output_name
            self._chosen = [wanted] if wanted else choose(outputs, images, layers)
        values = answer_in(outputs, self._chosen, images)
        if not self._lenient and (unusable := self._refusals(values)).any():
            empty = values.ndim == 1 and not values[unusable.argmax()]
            raise RunError(f"the model answered with {'no class' if empty else 'NaN or infinity'}")
        return values

    def labels(self, values: Values) -> Indices:
        """The quick way, for votes. The reading must be settled."""
        assert self.reading is not None
        return self.reading.labels(self._table(values))

    def answers(self, parts: Sequence[Values]) -> Answers:
        if len({each.shape[1:] for each in parts}) > 1:
            raise RunError("the model gives different numbers of outputs for different batches")
        values = np.concatenate(parts)
        refused = self._refusals(values) if self._lenient else np.zeros(len(values), bool)
        if refused.all():
            return Answers(np.full(len(values), REFUSED), None)
        table = self._table(values[~refused])
        if self.reading is None:
            self.reading = self._first_reading(table, named=values.ndim == 1)
        elif self.learnt:
            self.reading = replace(self.reading, width=table.shape[1])
        answers = self.reading.answers(table)
        if self.names and not self.learnt and answers.labels.max() >= len(self.names):
            raise InputError(
                f"the model answered {answers.labels.max()}, and has only {len(self.names)} class "
                "names; if that is a quantised score, give --outputs logits and --threshold"
            )
        if refused.any():
            answers = Answers.join([answers, Answers(np.full(refused.sum(), REFUSED), None)])
            return answers[refused.argsort(kind="stable").argsort()]
        return answers

    def in_name_order(self, answers: Answers) -> Answers:
        """With the learnt names' columns sorted, since the order of their arrival is chance."""
        if not (self.learnt and self.names):
            return answers
        order = np.argsort(np.array(self.names, object))
        width = max(2, len(order))
        columns = np.append(order, np.arange(len(order), width))
        logits = answers.widened(width, answers.absent)[:, columns] if answers.width else None
        labels = np.where(answers.labels == REFUSED, REFUSED, np.argsort(order)[answers.labels])
        return Answers(labels, logits, answers.absent)

    def require_distinct_names(self, images: Images) -> None:
        """An answer by name cannot be scored against one of two classes that share the name."""
        if self.by_name and self.names and images.labels is not None and not self.learnt:
            counts = Counter(self.names)
            for name in (self.names[each] for each in np.unique(images.labels)):
                if counts[name] > 1:
                    raise InputError(
                        f"the model answers by name, and {images.name} has one of two classes "
                        f"that are called {name!r}; list that name once in --classes"
                    )

    def _refusals(self, values: Values) -> NDArray[np.bool_]:
        if values.ndim == 1:
            return np.array([not (row and np.max([*row.values()]) < np.inf) for row in values])
        kind = self.reading.outputs if self.reading else self._spec.outputs
        numbers = kind == "labels" or (kind is None and values.dtype.kind == "i")
        if self._lenient and numbers and values.shape[1] == 1:
            return np.asarray(~(values[:, 0] >= 0))
        best = values.max(1)
        return np.asarray(~(best < np.inf) | ((best == -np.inf) & (values.shape[1] > 1)))

    def _table(self, values: Values) -> NDArray[Any]:
        """A column for every class. Those left out get the probability 0, or the logit −∞."""
        if values.ndim == 2:
            return values
        self.by_class = True
        columns = self._columns({name for row in values for name in row})
        # Never one column, which would be read as one score for two classes.
        table = np.full((len(values), max(2, len(self.names or ()))), -np.inf, np.float32)
        for scores, row in zip(table, values, strict=True):
            scores[[columns[name] for name in row]] = [*row.values()]
        kind, given = self.reading.outputs if self.reading else self._spec.outputs, table > -np.inf
        if kind == "probabilities" or (kind is None and in_unit_range(table[given])):
            table[~given] = 0
        return table

    def _columns(self, answered: set[str | int]) -> dict[str | int, int]:
        """A number stands for that column, unless the names are learnt from the answers."""
        if answered <= self._places.keys():
            return self._places
        worded = any(isinstance(each, str) for each in answered)
        if self.learnt or (self.names is None and self.learns_names):
            self.learnt = self.by_name = True
            self.names = tuple(dict.fromkeys([*(self.names or ()), *sorted(map(str, answered))]))
            if len(self.names) > _MOST_NEW_NAMES:
                raise RunError(f"the model has named over {_MOST_NEW_NAMES:,} different classes")
            seen = {name: number for number, name in enumerate(self.names)}
            return {each: seen[str(each)] for each in answered}
        self.names = self.names or (self.expected if worded else None)
        self.by_name |= worded
        if self.names is None:
            raise InputError(
                "the model names only some classes; list all of them in --classes FILE"
            )
        columns: dict[str | int, int] = {number: number for number in range(len(self.names))}
        columns |= {str(number): number for number in range(len(self.names))}
        words = [each for each in answered if isinstance(each, str)]
        for word, places in class_places(words, self.names).items():
            if len({self.names[each] for each in places}) > 1:
                raise InputError(f"the model answered {word!r}, which fits several of its classes")
            columns |= {word: places[0]} if places else {}
        if unknown := answered - columns.keys():
            among = "--classes" if self._spec.class_names else "the data; give --classes FILE"
            raise InputError(f"the model answered {unknown.pop()!r}, which is not in {among}")
        self._places |= columns
        return self._places

    def _first_reading(self, table: NDArray[Any], *, named: bool) -> Reading:
        spec, width, threshold = self._spec, table.shape[1], 0.0
        scores: Outputs = "probabilities" if in_unit_range(table) else "logits"
        outputs = spec.outputs or ("labels" if not named and self._lists_classes(table) else scores)
        if outputs == "labels" and width > 1 and (named or not are_classes(table)):
            raise InputError(f"--outputs labels, but the model gives {width} scores an image")
        if spec.threshold is not None and (width != 1 or outputs == "labels"):
            raise InputError("--threshold is for models that give one score per image")
        if width == 1 and outputs != "labels":
            threshold = 0.5 * (outputs != "logits") if spec.threshold is None else spec.threshold
            if outputs == "probabilities" and not 0 < threshold < 1:
                raise InputError(f"--threshold {threshold} is not a probability between 0 and 1")
        if outputs == "probabilities" and not self._lenient and table.sum(1).max() > 1.05:
            raise InputError(
                "the model's scores lie from 0 to 1 but add up to more than 1: multi-label models "
                "are not supported (if the scores are logits, give --outputs logits)"
            )
        reading = Reading(outputs, width, threshold, tuple(self._chosen))
        if self.names and not self.learnt and reading.classes not in (None, len(self.names)):
            raise InputError(
                f"{len(self.names)} class names for a model with {reading.classes} classes"
            )
        return reading

    def _lists_classes(self, table: NDArray[Any]) -> bool:
        """Whole numbers are classes, the best first, or else quantised scores. It may not show."""
        width, largest, known = table.shape[1], table.max(), len(self.names or ())
        is_byte = table.dtype.kind in "iu" and table.dtype.itemsize == 1
        if width == 1 and not is_byte:
            return bool(table.dtype.kind != "f" or (are_classes(table) and largest > 1))
        if width > 1 and (is_byte or table.dtype.kind == "b" or not are_classes(table)):
            return False
        if known and (largest >= known or width > 2):
            return bool(largest < known)
        if width == 1:
            unclear = not (table.min() >= 0 and largest < max(2, known))
        elif largest <= 1:  # two classes in order, or a one-hot answer: they say the opposite
            unclear = table.dtype.kind != "f"
        else:  # a server's JSON does not say that its scores were bytes
            unclear = _LEVELS // 2 <= largest <= _LEVELS or bool((table.sum(1) == 100).all())
        if unclear:
            raise InputError(
                "the model's outputs are whole numbers that could be classes or quantised scores; "
                f"give --outputs labels, or --outputs logits{' and --threshold' * (width == 1)}"
            )
        return bool(width == 1 or largest > 1)

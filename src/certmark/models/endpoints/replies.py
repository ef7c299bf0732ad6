"""Finding one image's answer in JSON of any shape. What could mean two things is refused."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import jmespath
import numpy as np
from numpy.typing import NDArray

from certmark.errors import CertmarkError, InputError, one_line
from certmark.models.endpoints.wire import Blank, Malformed, Tensors, from_json, is_blank
from certmark.models.outputs import answer_in as decoded
from certmark.models.outputs import ranked

# Keys in lower case, without punctuation or a plural's ending. An earlier one is preferred.
_CLASSES = (
    *("label", "classname", "labelname", "tagname", "displayname", "class", "predictedclass"),
    *("predictedlabel", "category", "tag", "classid", "classindex", "classidx", "labelid"),
    *("prediction", "pred"),
)
_CLASSES_IN_A_LIST = *_CLASSES, "name", "description"
_SCORES = "logit", "score", "probability", "prob", "proba", "confidence", "conf"
_HOLDERS = (
    *_SCORES,
    *("prediction", "result", "output", "classification", "label", "class", "category", "tag"),
    *("topk", "top5", "data"),
)


def answers_among(outputs: Tensors, images: int, name: str | None) -> Any:
    """The answers in the output of that `name`, or the only one. Of several, the client chooses."""
    read = [array for each, array in outputs.items() if each == name] or outputs.values()
    if not read or any(map(_has_a_gap, read)):
        raise Blank("it holds NaN, infinity or nothing")
    if name is None and len(outputs) > 1:
        return outputs
    if name is not None and name not in outputs:
        raise InputError(f"the endpoint's outputs are {', '.join(outputs)}; check --output-name")
    try:
        return decoded(outputs, [name or ""], images)
    except CertmarkError as error:
        raise Malformed(str(error)) from None


class Reader:
    """Follows `--read`, if it is given, and else the usual keys."""

    def __init__(self, expression: str | None, output_name: str | None = None) -> None:
        self._expression, self._output_name = expression, output_name
        try:
            self._path = jmespath.compile("@" if expression is None else expression)
        except jmespath.exceptions.JMESPathError as error:
            raise InputError(f"--read is no JMESPath: {one_line(error)}") from None

    def answer(self, content: Any, trusted: bool = False) -> Any:
        """Of one image."""
        with _explained(content):
            return answer_in(self._found(content), trusted or self._expression is not None)

    def predictions(self, content: Any, images: int) -> Any:
        """Of a batch: under `predictions`, a row for each image, or a column for each output."""
        with _explained(content):
            rows, name = self._found(content), self._output_name
            if self._expression is None:
                rows = rows.get("predictions") if isinstance(rows, dict) else None
            if is_blank(rows):
                raise Blank("it has no predictions")
            if isinstance(rows, dict):
                return self._in_columns(rows, images)
            if not isinstance(rows, list) or len(rows) != images:
                raise Malformed(f"it has no list of {images} predictions")
            if any(map(is_blank, rows)):
                raise Blank("a prediction is null or empty")
            if name is None and (self._expression or _names_classes(rows[0])):
                return np.concatenate([answer_in(row, trusted=True) for row in rows])
            if not isinstance(rows[0], dict):  # the name of a lone output is left out
                return answers_among({"predictions": from_json(rows)}, images, None)
            return self._in_columns(
                {key: [row.get(key) for row in rows] for key in rows[0]}, images
            )

    def _found(self, content: Any) -> Any:
        found = self._path.search(content)
        if self._expression and is_blank(found):
            raise Blank("--read finds nothing")
        return found

    def _in_columns(self, columns: dict[str, Any], images: int) -> Any:
        names = [name for name in columns if name == self._output_name] or columns
        outputs = {name: from_json(columns[name]) for name in names}
        return answers_among(outputs, images, self._output_name)


@contextmanager
def _explained(content: Any) -> Iterator[None]:
    try:
        yield
    except CertmarkError:
        raise
    except (Malformed, ValueError, AttributeError, OverflowError, RecursionError) as error:
        kind = Blank if isinstance(error, Blank) else Malformed
        reason = error if isinstance(error, Malformed) else "its values cannot be read as answers"
        raise kind(
            f"{reason}; give --read a JMESPath to the class or the scores in {_outline(content)}"
        ) from None


def _names_classes(row: Any) -> bool:
    """As against a row of numbers, or of named outputs."""
    if isinstance(row, dict):
        return len(row) > 1 and all(type(each) is float for each in row.values())
    return isinstance(row, list) and _pair(row[0]) is not None


def answer_in(value: Any, trusted: bool) -> Any:
    """Unless it is `trusted` to be the answer, an object of numbers must hold probabilities."""
    if is_blank(value):
        raise Blank("its answer is null or empty")
    if isinstance(value, dict):
        return _in_object(value, trusted)
    if isinstance(value, list):
        if pair := _pair(value):
            return _ranked([pair])
        pairs = [_pair(each, among_others=len(value) > 1) for each in value]
        if all(pairs):
            return _ranked(filter(None, pairs))
        if len(value) == 1:  # a batch of one
            return answer_in(value[0], trusted)
        if (
            [*map(type, value)] == [int, float]
            and 0 <= value[1] <= 1
            and abs(sum(value) - 1) > 0.01
        ):
            raise Malformed("two numbers may be two scores, or a class and its score")
    return answers_among({"scores": from_json([value])}, 1, None)


def _in_object(fields: dict[str, Any], trusted: bool) -> Any:
    holders, scored = _under(fields, _HOLDERS), _under(fields, (*_SCORES, "prediction", "output"))
    classes = [each for each in _under(fields, _CLASSES) if not isinstance(each, list | dict)]
    if inner := [each for each in (scored if classes else holders) if _is_nested(each)]:
        return answer_in(inner[0], trusted)
    for each in scored:
        is_row = isinstance(each, list) and len(each) > 1
        if is_row and (float in map(type, each) or each in _under(fields, _SCORES)):
            return _beside(each, fields)
    # "result": "ok" is no class, and "classes" beside something unknown may list them all.
    lone = classes or [each for each in holders if len(fields) == 1 or type(each) is float]
    if lone and (scored or not _names_classes(fields)):  # a class may be called "label"
        return answer_in(lone[0], trusted)
    if not all(map(_is_number, fields.values())):
        raise Blank("it has no class or scores under the usual names")
    # One number may be a score that splits two classes, and not that of the best class.
    if not trusted and (len(fields) < 2 or min(fields.values()) < 0 or sum(fields.values()) > 1.01):
        raise Malformed("its keys may not be classes (if they are, give --read @)")
    return _ranked(fields.items())


def _beside(scores: list[Any], fields: dict[str, Any]) -> Any:
    """Another list that is as long says whose scores they are."""
    row = from_json(scores).astype(float)
    lists = [each for each in fields.values() if isinstance(each, list) and each is not scores]
    names, numbers = (
        [each for each in lists if [*map(type, each)] == [kind] * len(row)] for kind in (str, int)
    )
    if not (classes := names or numbers):
        return answers_among({"scores": row[None]}, 1, None)
    if len(classes) > 1:
        raise Malformed("several lists may say whose its scores are")
    return _ranked(zip(classes[0], row.tolist(), strict=True))


def _pair(entry: Any, among_others: bool = False) -> tuple[str | int, float] | None:
    """A class and its score. Alone, `[2, 0.6]` or `{"dog": 0.6}` may be something else."""
    if among_others and isinstance(entry, dict) and len(entry) == 1:
        entry = [*entry, *entry.values()]
    if isinstance(entry, dict):
        names = [each for each in _under(entry, _CLASSES_IN_A_LIST) if type(each) in (str, int)]
        scores = _under(entry, (*_SCORES, "value"))[:1]
    elif isinstance(entry, list) and len(entry) in (2, 3):
        # Keras gives a class's code, and then its name.
        names = [each for each in reversed(entry) if isinstance(each, str) and each != "NaN"]
        scores = [each for each in entry if not isinstance(each, str)]
        if among_others and not names and type(entry[0]) is int:
            names, scores = entry[:1], entry[1:]
    else:
        return None
    if names and len(scores) == 1 and (scores[0] is None or _is_number(scores[0])):
        return names[0], math.nan if scores[0] is None else scores[0]
    return None


def _ranked(pairs: Iterable[tuple[str | int, float]]) -> NDArray[Any]:
    row = list(pairs)
    if not all(math.isfinite(score) for _, score in row):
        raise Blank("it holds NaN, infinity or null")
    # A lone class needs no score, and one of 0 would tie with the classes that are left out.
    return ranked([row if len(row) > 1 or row[0][1] > 0 else [(row[0][0], 1.0)]])


def _under(fields: dict[str, Any], keys: tuple[str, ...]) -> list[Any]:
    """The values of those `keys` that it has, however it spells them."""
    plain = {re.sub(r"[\W_]", "", key.lower()): value for key, value in fields.items()}
    forms = (form for key in keys for form in (key, f"{key}s", f"{key}es", f"{key[:-1]}ies"))
    return [plain[form] for form in forms if form in plain]


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_nested(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(value, dict) or isinstance(first, list | dict)


def _has_a_gap(array: NDArray[Any]) -> bool:
    if array.dtype.kind != "f":
        return array.dtype.kind == "O" and not {b"", b"NaN"}.isdisjoint(array.flat)
    # Minus infinity is a logit, unless no class has another.
    best = array.max(-1) if array.ndim > 1 and array.shape[-1] > 1 else array.max()
    return not np.isfinite(best).all()


def _outline(value: Any, depth: int = 5) -> str:
    """Its keys and the kinds of its values, which are not shown: they may be anything."""
    if isinstance(value, dict | list) and value and not depth:
        return "..."
    if isinstance(value, dict):
        shown = [f"{json.dumps(key)}: {_outline(value[key], depth - 1)}" for key in [*value][:8]]
        return "{" + ", ".join(shown + ["..."] * (len(value) > 8)) + "}"
    if isinstance(value, list) and value:
        return f"[{_outline(value[0], depth - 1)}{f', {len(value) - 1} more' * (len(value) > 1)}]"
    return (
        "text" if isinstance(value, str) else "number" if _is_number(value) else json.dumps(value)
    )

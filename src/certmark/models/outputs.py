"""Finding the answer among all that a module, a graph, a function or a server returns."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from itertools import product
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

from certmark.data.images import shape_text
from certmark.errors import InputError, RunError
from certmark.lazy import is_tensor, torch

Values = NDArray[Any]
"""For each image a row of numbers; or, as objects, a dict from class (name or number) to score."""
Layers = Mapping[str, frozenset[object]]

_NOT_AN_ANSWER = re.compile(r"aux|feat|embed|hidden|pool|token|latent|atte?n|loss", re.IGNORECASE)
_AN_ANSWER = re.compile(r"logit|prob|score|softmax|pred|label|class", re.IGNORECASE)


def by_name(output: Any, images: int) -> dict[str, Any]:
    """A model's outputs under their names, or else their places. Tensors stay tensors."""
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = vars(output)
    elif hasattr(output, "_asdict"):
        output = output._asdict()
    elif hasattr(output, "logits") and not isinstance(output, Mapping):
        output = {"logits": output.logits}
    elif isinstance(output, tuple | list) and not _is_by_image(output, images):
        output = dict(enumerate(output))
    if not isinstance(output, Mapping):
        return {"0": output}
    return {str(name): each for name, each in output.items() if each is not None}


def _is_by_image(parts: tuple[Any, ...] | list[Any], images: int) -> bool:
    """Whether a sequence has an entry for each image, rather than for each output."""
    shapes = [each.shape for each in parts if isinstance(each, np.ndarray) or is_tensor(each)]
    if isinstance(parts, tuple):
        return all(isinstance(each, str | Real) for each in parts)
    return not shapes or (
        len(parts) == images and all(s == shapes[0] and (len(s) < 2 or s[0] == 1) for s in shapes)
    )


def final_outputs(names: list[str], layers: Callable[[], Layers | None]) -> list[str]:
    """Those that may be the answer, by their names and by the layers that compute them."""
    names = [each for each in names if not _NOT_AN_ANSWER.search(each)]
    named = [each for each in names if _AN_ANSWER.search(each)]
    if len(names) < 2 or (behind := layers()) is None:
        return named or names
    heads = {behind[each] for each in named or names}
    # What a further layer is computed from is features.
    return [e for e in names if behind[e] in heads and not any(behind[e] < h for h in heads)]


def choose(
    outputs: Mapping[str, Any], images: int, layers: Callable[[], Layers | None]
) -> list[str]:
    """The name of the output that holds the answer, or those of the top scores and their classes.

    Where two could be meant, the user must say: a guess would certify another classifier.
    """
    if len(outputs) == 1:
        return list(outputs)
    tables = {}
    for name, output in outputs.items():
        try:
            tables[name] = as_values(output, images)
        except (InputError, RunError):  # a loss, a feature map, or something else
            continue
    scored = [each for each, table in tables.items() if table.dtype.kind == "f" or table.ndim == 1]
    scores = final_outputs(scored, layers)
    classes = final_outputs([each for each in tables if each not in scored], lambda: None)
    # Scores with as many classes beside them are those of the best few, not of every class.
    pairs = {a: b for a in scores for b in classes if tables[a].shape == tables[b].shape}
    whole = [each for each in scores if each not in pairs]
    wide = [each for each in whole if tables[each].shape[1:] != (1,)]
    if wide and all(_same_scores(tables[wide[0]], tables[each]) for each in wide):
        return [max(wide, key=lambda each: "logit" in each.lower())]
    if not wide and len(pairs) == 1:
        ((best, numbers),) = pairs.items()
        lone_number = tables[numbers].shape[1] == 1 and tables[numbers].dtype.kind != "O"
        return [numbers] if lone_number else [best, numbers]
    if not wide and len(rest := whole or classes) == 1:
        return rest
    listed = ", ".join(repr(each[:40]) for each in list(outputs)[:10])
    raise InputError(
        f"the model's outputs are {listed or 'none'}; choose the class scores with --output-name"
    )


def _same_scores(first: Values, second: Values) -> bool:
    """Whether they are one answer twice, as logits and their probabilities are."""
    if first is second or first.shape != second.shape or _is_ranked(first) or _is_ranked(second):
        return first is second
    forms = [(softmax(each, 1), expit(each)) for each in (first, second)]
    pairs = [(forms[0][0], forms[1][0]), *product(forms[0], [second]), *product(forms[1], [first])]
    return any(np.allclose(a, b, rtol=0.01, atol=1e-4) for a, b in pairs)


def answer_in(outputs: Mapping[str, Any], chosen: list[str], images: int) -> Values:
    """A lone output is the answer under any name: an export keeps only that one."""
    chosen = list(outputs) if len(outputs) == 1 else chosen
    if missing := [each for each in chosen if each not in outputs]:
        listed = ", ".join(repr(each[:40]) for each in list(outputs)[:10])
        raise InputError(f"the model has no output {missing[0]!r} for --output-name: only {listed}")
    tables = [as_values(outputs[each], images) for each in chosen]
    if len(tables) == 2:
        return ranked([zip(*pair, strict=True) for pair in zip(*tables[::-1], strict=True)])
    if tables[0].dtype.kind == "O" and tables[0].ndim == 2:  # names, the best first
        return ranked([[(row[0], 1.0)] for row in tables[0]])
    return tables[0]


def as_values(output: Any, images: int) -> Values:
    """One output with a row for each image. Anything else is an error, never an answer."""
    if isinstance(output, list | tuple | np.ndarray) and _names_its_classes(output):
        if len(output) != images:
            raise RunError(f"the model was sent {images} images and gave {len(output)} answers")
        return ranked([_entries(row) for row in output])
    try:
        array = _as_array(output)
    except (ValueError, TypeError):
        raise InputError("the model's answers are not a full array of numbers or names") from None
    if array.dtype.kind in "US":
        array = array.astype(object)
    if array.dtype.kind not in "biuf" and not all(isinstance(e, str | bytes) for e in array.flat):
        raise InputError(f"the model answers with {array.dtype} values, not scores or classes")
    if images == 1 and array.ndim < 2:
        array = array.reshape(1, -1)  # the model squeezed the batch away
    if array.shape[:1] != (images,) or array.size == 0:
        raise RunError(f"the model was sent {images} images and answered with {array.shape} values")
    if sum(side > 1 for side in array.shape[1:]) > 1:
        raise InputError(
            f"the model gives {shape_text(array.shape[1:])} values an image, not classes"
        )
    return array.reshape(images, -1)


def _as_array(output: Any) -> NDArray[Any]:
    if isinstance(output, list) and output and is_tensor(output[0]):
        output = torch.stack(output)
    if not is_tensor(output):
        return np.asarray(output)
    output = output.dequantize() if output.is_quantized else output.detach()
    return np.asarray((output.float() if output.dtype == torch.bfloat16 else output).cpu())


def _is_ranked(values: Values) -> bool:
    return values.ndim == 1


def _names_its_classes(output: Any) -> bool:
    """Whether each image has a dict of scores, or a list of classes with their scores."""
    if isinstance(output, np.ndarray) and (output.dtype != object or output.ndim != 1):
        return False
    row = next((each for each in output if not isinstance(each, list) or each), None)
    entry = row[0] if isinstance(row, list) else row
    return isinstance(entry, Mapping) or (isinstance(entry, tuple) and isinstance(entry[0], str))


def _entries(row: Any) -> list[tuple[Any, Any]]:
    if isinstance(row, Mapping) and not {"label", "score"} <= row.keys():
        return list(row.items())
    listed = row if isinstance(row, list) else [row]
    return [(e["label"], e["score"]) if isinstance(e, Mapping) else e[-2:] for e in listed]


def ranked(rows: list[Any]) -> Values:
    """A class that is named twice, as ImageNet's crane is, keeps its best score."""
    table = np.empty(len(rows), object)
    for place, row in enumerate(rows):
        entries = [(_class(name), float(score)) for name, score in row]
        table[place] = dict(sorted(entries, key=lambda entry: entry[1]))
    return table


def _class(name: Any) -> str | int:
    if isinstance(name, bytes):
        return name.decode(errors="replace")
    return str(name) if isinstance(name, str) else int(name)

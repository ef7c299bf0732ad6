"""Files that list a model's classes, in the forms in which they are published."""

import ast
import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from certmark.data.archives import read_text
from certmark.data.synonyms import WORDNET_ID
from certmark.errors import InputError, reading

_WHAT = "a list of classes"
_REMARK = re.compile(r"^(```|// |# \w).*", re.MULTILINE)
_LITERAL = re.compile(r"""\s*(?:\w+\s*=\s*)?(\{.*|[\[(]\s*["'\[{\d].*)""", re.DOTALL)
_NUMBER_FIRST = re.compile(r"(?P<number>\d+)(?P<mark>\s*[:,;\t]|[.)]? )\s*(?P<name>.+)")
_NUMBER_LAST = re.compile(r"(?P<name>.+?)(?P<mark>[:,;\t])\s*(?P<number>\d+),?")
# Keys and column headings, the surest first, in lower case and without spaces or underscores.
_LISTS = "id2label", "labelnames", "classnames", "classes", "labels", "names", "label2id"
_NAMES = (
    "name", "classname", "labelname", "displayname", "signname", "class", "label", "category",
    "classnames", "classes", "labels", "names", "species", "breed", "description",
)  # fmt: skip
_NUMBERS = "index", "classindex", "idx", "classid", "labelid", "id", "label", "class", "number", ""


def read_class_names(path: Path) -> list[str]:
    """The names in output order. A WordNet id stays in front of its name, as another name."""
    text = _REMARK.sub("", read_text(path, _WHAT))
    with reading(path, _WHAT):
        if literal := _LITERAL.fullmatch(text):
            try:
                value = json.loads(literal[1])
            except json.JSONDecodeError:
                value = ast.literal_eval(literal[1])
            names = _from_value(value, path)
        else:
            lines = [line.strip(" ") for line in text.splitlines() if line.strip(" \t,;")]
            names = _from_table(lines, path) or _from_lines([*map(str.strip, lines)], path)
    names = [re.sub(rf"^({WORDNET_ID})[,;:] ?", r"\1 ", " ".join(name.split())) for name in names]
    if len(names) < 2 or not all(names):
        raise InputError(f"{path} must name two or more classes, one on each line")
    return names


def _key(heading: object) -> str:
    return re.sub(r"[\s_-]", "", str(heading).casefold())


def _by_number(numbers: Sequence[Any], names: Sequence[str], path: Path) -> list[str]:
    """Numbers may count from 0 or from 1. A gap or a repeat would shift the classes after it."""
    pairs = sorted(zip(map(int, numbers), names, strict=True))
    for expected, (number, name) in enumerate(pairs, pairs[0][0] == 1):
        if number != expected:
            raise InputError(
                f"{path} gives {name!r} the number {number} where {expected:d} is due; "
                "number the classes from 0, as the model's outputs are"
            )
    return [name for _, name in pairs]


def _from_value(value: Any, path: Path) -> list[str]:
    if not isinstance(value, dict):
        if value and all(isinstance(each, dict) for each in value):
            return _from_columns({_key(k): [str(row[k]) for row in value] for k in value[0]}, path)
        return [_name(each, path) for each in value]
    inner = {_key(key): each for key, each in value.items() if isinstance(each, dict | list)}
    if key := next((key for key in _LISTS if key in inner), None):
        return _from_value(inner[key], path)
    if value and all(isinstance(k, str) and isinstance(v, int) for k, v in value.items()):
        return _by_number([*value.values()], [*value], path)  # as torchvision's class_to_idx
    if value and all(str(key).isdecimal() for key in value):
        return _by_number([*value], [_name(each, path) for each in value.values()], path)
    if all(re.fullmatch(WORDNET_ID, str(key)) for key in value):
        return [f"{key} {_name(each, path)}" for key, each in value.items()]
    raise InputError(f"{path} has no id2label, list of classes or names by number")


def _name(value: Any, path: Path) -> str:
    if isinstance(value, list | tuple):  # an id and a name, or synonyms
        return ", ".join(_name(each, path) for each in value)
    if not isinstance(value, str | int):
        raise InputError(f"{path} has {str(value)[:40]} where the name of a class should be")
    return str(value)


def _from_table(lines: Sequence[str], path: Path) -> list[str] | None:
    """None without a header. In plain text, a lone "label" or "label, tag" is a class."""
    is_table = path.suffix.lower() in (".csv", ".tsv")
    for delimiter in "\t;,":
        rows = [
            *csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
        ]
        for at, row in enumerate(rows[:5]):  # below any titles
            header, body = [*map(_key, row)], rows[at + 1 :]
            known = [each for each in header if each and each in _NAMES + _NUMBERS]
            if len(row) > 1:
                is_header = len(known) > (not is_table or at > 0) or (known and "" in header)
            else:
                is_header = is_table and at == 0 and not re.search("[\t;,]", lines[0])
            if is_header and known and body and not any(map(str.isdecimal, header)):
                if odd := next((each for each in body if len(each) != len(row)), None):
                    raise InputError(f"in {path}, the row {odd} does not fit the header {row}")
                columns = zip(header, zip(*body, strict=True), strict=True)
                return _from_columns({k: [*map(str.strip, cells)] for k, cells in columns}, path)
    return None


def _from_columns(columns: dict[str, list[str]], path: Path) -> list[str]:
    def holding(pattern: str) -> list[str]:
        return [key for key in columns if all(re.fullmatch(pattern, c) for c in columns[key])]

    numeric, ids = holding(r"\d+"), holding(WORDNET_ID)
    words = [key for key in holding("(?s).+") if key not in numeric + ids]
    named = [key for key in _NAMES if key in (words or ids or numeric)] or words or ids
    if not named or (len(named) > 1 and named[0] not in _NAMES):
        raise InputError(f"{path} needs one full column of class names, or one headed name")
    names = columns[named[0]]
    if ids and words:
        names = [" ".join(pair) for pair in zip(columns[ids[0]], names, strict=True)]
    others = [key for key in numeric if key != named[0]]
    counting = [key for key in others if {*map(int, columns[key])} == {*range(len(names))}]
    number = next(iter([key for key in _NUMBERS if key in others] + counting), None)
    return names if number is None else _by_number(columns[number], names, path)


def _from_lines(lines: Sequence[str], path: Path) -> list[str]:
    for pattern in _NUMBER_FIRST, _NUMBER_LAST:
        matches = [*map(pattern.fullmatch, lines)]
        found = [each for each in matches if each]
        numbers, names = [int(e["number"]) for e in found], [_unquoted(e["name"]) for e in found]
        titles = len(lines) - len(found)
        if len(found) < 2 or any(matches[:titles]) or (titles and numbers[0] != 0):
            continue
        if all(each["mark"] == " " for each in found):  # "20 mph" and "2 stars" are whole names
            first, different = min(numbers), len({*names})
            counts = first < 2 and max(numbers) - first < 2 * len(found)
            if not counts or different < (len(names) if first else 2):
                continue
        if sorted(numbers) != numbers == sorted(numbers, key=str):
            raise InputError(
                f"{path} has 10 before 2, so its lines and its numbers give different orders; "
                "write the names as a JSON list, in the order of the model's outputs"
            )
        return _by_number(numbers, names, path)
    return [*map(_unquoted, lines)]


def _unquoted(name: str) -> str:
    quoted = re.fullmatch(r"""(["'])(.*)\1,?""", name)
    return quoted[2].replace(f"\\{quoted[1]}", quoted[1]) if quoted else name

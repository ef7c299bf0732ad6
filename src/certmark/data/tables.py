"""A CSV of picture paths and labels, as people and spreadsheets save one."""

import csv
import io
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Literal, cast

import numpy as np

from certmark.data.archives import Entry, read_text
from certmark.data.arrays import from_arrays
from certmark.data.images import Images
from certmark.data.labels import LABEL_COLUMNS, labelled_images
from certmark.data.listing import visible
from certmark.data.pictures import SUFFIXES, Files, Pictures
from certmark.data.request import Request, Splits, split_named
from certmark.errors import InputError, reading

TABLE_SUFFIXES = ".csv", ".tsv", ".txt", ".jsonl"

_METADATA = "metadata.csv", "metadata.jsonl", "_classes.csv"  # Hugging Face's, and Roboflow's
_PIXEL_COLUMN = re.compile(r"pixel_?\d+|\d+x\d+", re.IGNORECASE)
_FLAG = re.compile(r"[01](\.0)?")
_ID_COLUMNS = "id", "id_code", "image_id", "imageid", "img_id", "image_name", "img"
_DELIMITERS = ",;\t| "
_SAMPLE_CHARACTERS = 2**16
_PATH_COLUMNS = (
    "path", "file_path", "filepath", "image_path", "file_name", "filename", "file", "image",
)  # fmt: skip
_SPLIT_COLUMNS = "split", "set", "subset", "data_set", "dataset", "partition"
_ROW_NUMBERS = re.compile(r"|#|no\.?|row|index|(.*_)?id|unnamed.*")
_NO_LABEL = re.compile(r"|-1|[-\u2013\u2014?]|#.*[!?]|NA|(?i:#?n/a|nan|null)")
_NUMBER = re.compile(r"[-+]?(\d*[.,]?\d+(e[-+]?\d+)?|inf)", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r".*[.,]\d{3}")
_FORMS: tuple[Literal["NFC", "NFD"], ...] = "NFC", "NFD"


@dataclass(frozen=True)
class _Line:
    number: int
    cells: list[str]

    def __getitem__(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def has_picture(self) -> bool:
        return any(map(_names_picture, self.cells))

    @property
    def names_columns(self) -> bool:
        usual = *_PATH_COLUMNS, *LABEL_COLUMNS, *_ID_COLUMNS, "pixel1"
        return any(_column_name(cell) in usual for cell in self.cells)


@dataclass(frozen=True)
class _Row:
    table: Entry
    line: int
    split: str
    path: str
    label: str | None


def open_table(path: Entry, request: Request) -> Splits:
    text = read_text(path, "a CSV file")
    with reading(cast(Path, path), "a table"):
        top = _lines(text[:_SAMPLE_CHARACTERS], _delimiter(text))[:5]
    for line in top:
        if 2 * sum(bool(_PIXEL_COLUMN.fullmatch(cell)) for cell in line.cells) > len(line.cells):
            return {"all": partial(_read_pixels, path, text, line, request)}
    header, lines = _header_and_lines(path, text)
    if request.labels and (classes := _merge_flags(path, header, lines)):
        request = replace(request, class_names=request.class_names or classes)
    return splits_of(_rows(path, header, lines, request), request)


def metadata_rows(folder: Entry, split: str, request: Request) -> list[_Row]:
    """From a table in `folder` that labels its pictures. Some give captions, or other facts."""
    path = next((folder / name for name in _METADATA if (folder / name).is_file()), None)
    if path is None or not request.labels:
        return []
    text = read_text(path, "a table")
    if not re.search("file_name" if path.name in _METADATA[:2] else "filename", text[:1000]):
        return []
    header, lines = _header_and_lines(path, text)
    if path.name == _METADATA[2]:
        _merge_flags(path, header, lines)
    if _named([*map(_column_name, header)], LABEL_COLUMNS) is None:
        return []
    rows = []
    for row in _rows(path, header, lines, request):
        named = split_named(split) or split_named(row.split) or split_named(row.path.split("/")[0])
        rows.append(replace(row, split=named or "all"))
    return rows if any(_file(base, rows[0]) for base in _bases(path)) else []


def splits_of(rows: Sequence[_Row], request: Request) -> Splits:
    labels = [row.label for row in rows if row.label]
    return {
        split: partial(_read, [row for row in rows if row.split == split], labels, request)
        for split in dict.fromkeys(row.split for row in rows)
    }


def _rows(path: Entry, header: list[str], lines: list[_Line], request: Request) -> list[_Row]:
    names = [*map(_column_name, header)]
    pictures = _picture_column(names, lines)
    split_column = _split_column(names, lines)
    labels = _label_column(path, names, lines, {pictures, split_column}) if request.labels else None
    rows = []
    for line in lines:
        where = f"line {line.number} of {path}"
        if not _names_picture(line[pictures]):
            raise InputError(f"{where} has {line[pictures]!r} where a picture's path should be")
        if header and any(line.cells[len(header) :]):
            raise InputError(f"{where} has more cells than the header; put quotes around text")
        if not (split := "all" if split_column is None else split_named(line[split_column])):
            raise InputError(
                f"{where} has the split {line[split_column]!r}; write train, val or test"
            )
        rows.append(_Row(path, line.number, split, line[pictures], _label(line[labels], where)))
    return rows


def _read_pixels(path: Entry, text: str, header: _Line, request: Request) -> Images:
    """A grey, square image in each row, as Kaggle has MNIST."""
    names, mark = [*map(_column_name, header.cells)], _delimiter(text)
    columns = [at for at, name in enumerate(names) if _PIXEL_COLUMN.fullmatch(name)]
    columns.sort(key=lambda at: [*map(int, re.findall(r"\d+", names[at]))])
    side, label = math.isqrt(len(columns)), _named(names, LABEL_COLUMNS)
    if side * side != len(columns):
        raise InputError(f"{path} has {len(columns)} pixels in a row, not a square; save an .npz")
    if not (rows := [row for row in text.splitlines()[header.number :] if row.strip(mark + " ")]):
        raise InputError(f"{path} holds no images")
    read = partial(np.loadtxt, rows, np.float32, None, mark, quotechar='"', ndmin=2)
    with reading(cast(Path, path), "a table of numbers"):
        pixels, labels = read(usecols=columns), None if label is None else read(usecols=label)
    if pixels.max() > 1 and (pixels % 1 == 0).all():
        pixels = pixels.astype(np.int32)
    return from_arrays(pixels.reshape(-1, side, side), labels, request, str(path))


def _names_picture(cell: str) -> bool:
    return cell[cell.rfind(".") :].lower() in SUFFIXES


def _lines(text: str, delimiter: str) -> list[_Line]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    lines = [_Line(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    return [line for line in lines if any(line.cells)]


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.casefold())


def _fit(sample: str, delimiter: str) -> tuple[int, bool, bool]:
    """How well a delimiter parts the lines: into paths, into a known header, or at all."""
    reach = 1 if delimiter == " " else None  # or "my cat.jpg" would be a label and a path
    lines = _lines(sample, delimiter)
    widths = [len(line.cells) for line in lines if any(map(_names_picture, line.cells[:reach]))]
    return len(widths), any(line.names_columns for line in lines), min(widths, default=0) > 1


def _delimiter(text: str) -> str:
    return max(_DELIMITERS, key=partial(_fit, text[:_SAMPLE_CHARACTERS]))


def _read_lines(path: Entry, text: str) -> list[_Line]:
    with reading(cast(Path, path), "a table"):
        if path.suffix.lower() == ".jsonl":
            rows = {
                at: json.loads(row) for at, row in enumerate(text.split("\n"), 1) if row.strip()
            }
            keys = [*dict.fromkeys(key for row in rows.values() for key in row)]
            cells = {at: [_cell(row.get(key)) for key in keys] for at, row in rows.items()}
            return [_Line(*line) for line in ({0: keys} | cells).items()]
        lines = _lines(text, delimiter := _delimiter(text))
    for line in lines:
        for cell in line.cells:
            swallowed = [part for rest in cell.splitlines()[1:] for part in rest.split(delimiter)]
            if any(map(_names_picture, swallowed)):
                raise InputError(f"a quote is left open before line {line.number} of {path}")
    return lines


def _cell(value: object) -> str:
    if isinstance(value, list | dict):  # several labels, or boxes: `_label` refuses a line break
        return json.dumps(value, indent=0)
    return "" if value is None else str(value)


def _add_suffixes(path: Entry, lines: Sequence[_Line]) -> None:
    """Kaggle's tables give a picture's name without its suffix, in a column such as `id`."""
    header = next((line for line in lines if line.names_columns and line.filled > 1), _Line(0, []))
    for (at, cell), base in product(enumerate(header.cells), _bases(path)):
        if _column_name(cell) in _ID_COLUMNS + _PATH_COLUMNS and base.is_dir():
            files = [file.name for file in visible(base) if _names_picture(file.name)]
            counts = Counter(name.rpartition(".")[0] for name in files)
            full = {stem: name for name in files if counts[stem := name.rpartition(".")[0]] == 1}
            if found := [line for line in lines if line is not header and line[at] in full]:
                for line in found:
                    line.cells[at] = full[line[at]]
                return


def _merge_flags(path: Entry, header: list[str], lines: list[_Line]) -> tuple[str, ...]:
    """If each class has a column of 0 and 1, add one column of names, and return the classes."""
    names = [*map(_column_name, header)]
    flags = [at for at in range(len(header)) if all(_FLAG.fullmatch(line[at]) for line in lines)]
    flags = [at for at in flags if not _ROW_NUMBERS.fullmatch(names[at])]
    marked = [[header[at] for at in flags if float(line[at])] for line in lines]
    odd = next((at for at, classes in enumerate(marked) if len(classes) != 1), None)
    named = _named(names, LABEL_COLUMNS)
    only_a_class = named in flags and len(flags) > 2 and odd is None  # such as the letter y
    if len(flags) < 2 or not (named is None or only_a_class):
        return ()
    if odd is not None:
        raise InputError(
            f"line {lines[odd].number} of {path} marks {len(marked[odd])} classes; mark just one, "
            "or name one column label"
        )
    for line, classes in zip(lines, marked, strict=True):
        line.cells.insert(0, classes[0])
    header.insert(0, "label")
    return tuple(header[at + 1] for at in flags)


def _header_and_lines(path: Entry, text: str) -> tuple[list[str], list[_Line]]:
    """Titles above the header, empty lines, comments and repeats of the header are left out."""
    lines = _read_lines(path, text)
    if not any(line.has_picture for line in lines):
        _add_suffixes(path, lines)
    first = next((at for at, line in enumerate(lines) if line.has_picture), None)
    if first is None:
        raise InputError(
            f"{path} has no column of picture paths, with their suffixes, such as cats/1.jpg"
        )
    above = [at for at in range(first) if lines[at].filled >= min(2, lines[first].filled)]
    named = [at for at in above if lines[at].names_columns]
    header = lines[(named or above)[-1]] if above else _Line(0, [])
    body = [line for line in lines if line.number > header.number] if above else lines[first:]
    if above and not named and _looks_like_data(header, body):
        return [], [header, *body]
    return header.cells, [
        line
        for line in body
        if line.cells != header.cells and (line.has_picture or not line[0].startswith("#"))
    ]


def _looks_like_data(header: _Line, body: Sequence[_Line]) -> bool:
    """A first row with a faulty path must not be dropped as a header. pandas' 0,1 is a header."""
    rows = [line for line in body if line.has_picture]
    repeated = any(cell and cell == row[at] for row in rows for at, cell in enumerate(header.cells))
    return repeated and not "".join(header.cells).isdecimal()


def _named(names: Sequence[str], usual: Sequence[str]) -> int | None:
    return next((names.index(name) for name in usual if name in names), None)


def _columns(lines: Sequence[_Line]) -> range:
    return range(max(len(line.cells) for line in lines))


def _picture_column(names: Sequence[str], lines: Sequence[_Line]) -> int:
    counts = [sum(_names_picture(line[at]) for line in lines) for at in _columns(lines)]
    holding = [name if count else "" for name, count in zip(names, counts, strict=False)]
    named = _named(holding, _PATH_COLUMNS)
    return counts.index(max(counts)) if named is None else named


def _split_column(names: Sequence[str], lines: Sequence[_Line]) -> int | None:
    """A column of train, val and test, or one that is named for splits and has some of those."""
    for at in _columns(lines):
        name = names[at] if at < len(names) else ""
        enough = any if name in _SPLIT_COLUMNS else all
        if name not in LABEL_COLUMNS and enough(split_named(line[at]) for line in lines):
            return at
    return None


def _label_column(
    path: Entry, names: Sequence[str], lines: Sequence[_Line], taken: set[int | None]
) -> int | None:
    named = _named(names, LABEL_COLUMNS)
    if named is not None and names.count(names[named]) == 1:
        return named
    others = [
        at
        for at in _columns(lines)
        if at not in taken
        and any(line[at] for line in lines)
        and not (at < len(names) and _ROW_NUMBERS.fullmatch(names[at]))
    ]
    if len(others) > 1:
        raise InputError(
            f"{path} has {len(others)} columns that could be the label; "
            "in a header line, name just one of them label"
        )
    return others[0] if others else None


def _label(cell: str, where: str) -> str | None:
    if _NO_LABEL.fullmatch(cell):
        return None
    if re.search(r"[\x00-\x1f]", cell):
        raise InputError(f"{where} has a control character or a line break in its label, {cell!r}")
    if cell.isdecimal() or not _NUMBER.fullmatch(cell):
        return cell
    number = float(cell.replace(",", "."))
    if number < 0 or not number.is_integer() or _MAYBE_THOUSANDS.fullmatch(cell):
        raise InputError(f"{where} has the label {cell}; write names, or whole numbers from 0")
    return str(int(number))


def _read(rows: Sequence[_Row], names: Sequence[str], request: Request) -> Images:
    path, labels = rows[0].table, [row.label for row in rows if row.label]
    if labels and (bare := next((row for row in rows if not row.label), None)):
        raise InputError(f"line {bare.line} of {path} has no label, and other lines have")
    if request.class_names is None:
        _refuse_slips(path, names)
    base = next((base for base in _bases(path) if _file(base, rows[0])), path.parent)
    files = [_file(base, row) or _refuse_missing(base, row) for row in rows]
    pixels = Pictures(Files(files), request.shape, request.framing)
    return labelled_images(pixels, labels or None, None, request, str(path), names)


def _refuse_slips(path: Entry, names: Sequence[str]) -> None:
    """A slip in typing would make a new class, and renumber the rest. A and a are two letters."""
    counts = Counter(unicodedata.normalize("NFC", name) for name in names)
    mostly_numbers = 2 * sum(map(str.isdecimal, names)) > len(names)
    spellings: dict[str, str] = {}
    for name, count in counts.items():
        key = re.sub(r"[\s._]", "", unicodedata.normalize("NFKC", name).casefold())
        if len(name) > 1 and (other := spellings.setdefault(key, name)) != name:
            slip = f"both the labels {other!r} and {name!r}"
        elif mostly_numbers and count == 1 and not name.isdecimal():
            slip = f"the label {name!r} once, among numbers"
        else:
            continue
        raise InputError(f"{path} has {slip}; correct it, or list the model's classes in --classes")


def _bases(path: Entry) -> list[Entry]:
    """Where the paths may start. `train.csv` and `trainLabels.csv` go with `train`."""
    stem = path.name.removesuffix(path.suffix)
    split = re.sub(r"(?i)[-_ ]?labels", "", stem) or "train"
    usual = stem, "images", split, f"{split}_images", f"{split}/{split}"
    return [path.parent, *(path.parent / name for name in usual)]


def _file(base: Entry, row: _Row) -> Entry | None:
    """Windows writes backslashes, and macOS may store an accent apart from its letter."""
    path = row.path.replace("\\", "/")
    spellings = path, *(unicodedata.normalize(form, path) for form in _FORMS)
    return next((file for each in spellings if (file := base / each).is_file()), None)


def _refuse_missing(base: Entry, row: _Row) -> Entry:
    raise InputError(
        f"line {row.line} of {row.table} names {row.path}, and {base} has no such file"
    )

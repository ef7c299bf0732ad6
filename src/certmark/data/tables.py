"""A CSV of picture paths and labels, as people and spreadsheets save one."""

import csv
import io
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from charset_normalizer import from_bytes

from certmark.data.archives import Entry, opened
from certmark.data.images import Images
from certmark.data.labels import LABEL_COLUMNS, labelled_images
from certmark.data.pictures import SUFFIXES, Files, Pictures
from certmark.data.request import Request, Splits, split_named
from certmark.errors import InputError

TABLE_SUFFIXES = ".csv", ".tsv", ".txt"

_ENCODINGS = ["utf_8", "utf_16", "utf_32"]  # a file does not say which older code page it is in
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
        return any(_column_name(cell) in _PATH_COLUMNS + LABEL_COLUMNS for cell in self.cells)


@dataclass(frozen=True)
class _Row:
    line: int
    path: str
    label: str | None


def open_table(path: Entry, request: Request) -> Splits:
    header, lines = _header_and_lines(path)
    names = [*map(_column_name, header)]
    pictures = _picture_column(names, lines)
    split_column = _split_column(names, lines)
    labels = _label_column(path, names, lines, {pictures, split_column}) if request.labels else None
    splits: dict[str, list[_Row]] = {}
    for line in lines:
        where = f"line {line.number} of {path}"
        if not _names_picture(line[pictures]):
            raise InputError(f"{where} has {line[pictures]!r} where a picture's path should be")
        if header and any(line.cells[len(header) :]):
            raise InputError(f"{where} has more cells than the header; put quotes around text")
        split = "all" if split_column is None else line[split_column]
        if split_column is not None and not split_named(split):
            raise InputError(f"{where} has the split {split!r}; write train, val or test")
        row = _Row(line.number, line[pictures], _label(line[labels], where))
        splits.setdefault(split_named(split) or split, []).append(row)
    every_label = [row.label for rows in splits.values() for row in rows if row.label]
    return {name: partial(_read, path, rows, every_label, request) for name, rows in splits.items()}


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


def _read_lines(path: Entry) -> list[_Line]:
    with opened(path, "a CSV file") as file:
        # So small a sample leaves nothing to statistics, which mistake UTF-8 in mixed scripts.
        decoded = from_bytes(
            file.read(), steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS
        ).best()
        if decoded is None:
            raise InputError(f"{path} is not Unicode text; save it as CSV UTF-8")
        text = str(decoded)
        delimiter = max(_DELIMITERS, key=partial(_fit, text[:_SAMPLE_CHARACTERS]))
        lines = _lines(text, delimiter)
    for line in lines:
        for cell in line.cells:
            swallowed = [part for rest in cell.splitlines()[1:] for part in rest.split(delimiter)]
            if any(map(_names_picture, swallowed)):
                raise InputError(f"a quote is left open before line {line.number} of {path}")
    return lines


def _header_and_lines(path: Entry) -> tuple[list[str], list[_Line]]:
    """Titles above the header, empty lines, comments and repeats of the header are left out."""
    lines = _read_lines(path)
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


def _read(path: Entry, rows: Sequence[_Row], names: Sequence[str], request: Request) -> Images:
    labels = [row.label for row in rows if row.label]
    if labels and (bare := next((row for row in rows if not row.label), None)):
        raise InputError(f"line {bare.line} of {path} has no label, and other lines have")
    if request.class_names is None:
        _refuse_slips(path, names)
    base = _base(path, rows[0])
    files = [_file(base, row) or _refuse_missing(path, base, row) for row in rows]
    pixels = Pictures(Files(files), request.shape, request.framing)
    if not labels:
        return Images.of(pixels)
    return labelled_images(pixels, labels, None, request, str(path), names)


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


def _base(path: Entry, first: _Row) -> Entry:
    """The folder that all the paths start from: the CSV's, or a usual one beside it."""
    usual = [path.parent, path.parent / path.name.removesuffix(path.suffix), path.parent / "images"]
    return next((base for base in usual if _file(base, first)), path.parent)


def _file(base: Entry, row: _Row) -> Entry | None:
    """Windows writes backslashes, and macOS may store an accent apart from its letter."""
    path = row.path.replace("\\", "/")
    spellings = path, *(unicodedata.normalize(form, path) for form in _FORMS)
    return next((file for each in spellings if (file := base / each).is_file()), None)


def _refuse_missing(path: Entry, base: Entry, row: _Row) -> Entry:
    raise InputError(f"line {row.line} of {path} names {row.path}, and {base} has no such file")

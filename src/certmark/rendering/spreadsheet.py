"""A report's figures as CSV, in which a name never becomes a formula."""

import csv
import io
import unicodedata
from collections.abc import Mapping, Sequence

from certmark.rendering.page import Cell


def as_csv(records: Sequence[Mapping[str, Cell]]) -> bytes:
    file = io.StringIO()
    columns = list(dict.fromkeys(name for record in records for name in record))
    # All text is quoted, or a spreadsheet that splits at semicolons would start a cell inside it.
    writer = csv.DictWriter(file, columns, quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows({name: _inert(cell) for name, cell in each.items()} for each in records)
    return file.getvalue().encode("utf-8-sig", "backslashreplace")


def _inert(cell: Cell) -> Cell:
    if not isinstance(cell, str):
        return cell
    is_formula = unicodedata.normalize("NFKC", cell).lstrip().startswith(("=", "+", "-", "@"))
    return "'" + cell if is_formula else cell

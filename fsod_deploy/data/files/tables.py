"""The rows of a CSV file, as programs and spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ...errors import FsodError
from .documents import load_text

TABLES = (".csv", ".tsv")
HEAD = 30  # the rows that tell the delimiter, and among which a header is looked for
_DELIMITERS = "\t;|,"
_LONGEST_HEAD = 1_000_000  # characters


class Row(NamedTuple):
    line: int
    cells: list[str]


def load_rows(path: Path) -> Iterator[Row]:
    """Empty rows are passed over."""
    text = load_text(path)
    head = text[:_LONGEST_HEAD]
    return _rows(text, max(_DELIMITERS, key=lambda delimiter: _evenness(head, delimiter, path)), path)


def column_key(title: str) -> str:
    """A column's title without its case, spaces and signs."""
    return re.sub(r"[\W_]", "", title.casefold())


def _evenness(text: str, delimiter: str, path: Path) -> tuple[int, int]:
    """How many of the first rows this delimiter divides alike, and into how many cells."""
    widths: Counter[int] = Counter()
    with suppress(FsodError):
        widths.update(len(row.cells) for row in islice(_rows(text, delimiter, path), HEAD))
    return max(((rows, width) for width, rows in widths.items() if width > 1), default=(0, 0))


def _rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    reader, line = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise FsodError(f"{path}, line {line}, is not valid CSV ({error}). Check its quotes.") from None

"""Splits delimited text into rows of cells, whatever its separator."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO
from unicodedata import normalize

from ..data.errors import InputError
from .numbers import is_number

Row = tuple[int, list[str]]  # its line in the file, and its cells

SEPARATORS = "\t;|,"  # a comma comes last, since it also marks decimals
NO_SEPARATOR = "\x1f"
SAMPLE_LINES = 100


def open_text(source: Path | bytes) -> TextIO:
    raw = io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")
    return io.TextIOWrapper(raw, encoding="utf-8-sig")


def find_separator(lines: list[str]) -> str:
    """The separator that splits most rows; among equals, the one that splits them evenly."""

    def fit(separator: str) -> tuple[int, int]:
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return widths.total(), max(widths.values(), default=0)

    best = max(SEPARATORS, key=fit)
    if 2 * fit(best)[0] >= len(lines) > 0:
        return NO_SEPARATOR if best == "," and is_one_column(lines) else best
    last = lines[-1].split() if lines else []
    return " " if len(last) > 1 and all(map(is_number, last)) else NO_SEPARATOR


def is_one_column(lines: list[str]) -> bool:
    """Whether the commas below a lone name mark decimals, or belong to sentences."""
    name, *cells = (line.strip() for line in lines)
    if "," in name or is_number(name):
        return False
    sentences = not any(re.search(r",(\S| [-+]?\d)", cell) for cell in cells)
    return sentences or all(map(is_number, cells))


def quotes_pair_up(source: Path | bytes, separator: str) -> bool:
    with open_text(source) as file:
        try:
            for _ in csv.reader(file, delimiter=separator, strict=True):
                pass
        except csv.Error:
            return False
    return True


def delimited_rows(source: Path | bytes) -> tuple[str, Iterator[Row]]:
    """The separator, and every row with its cells stripped."""
    with open_text(source) as file:
        lines = [line for line in islice(file, SAMPLE_LINES) if line.strip()]
    try:
        separator = find_separator(lines)
    except csv.Error as error:
        raise InputError(f"The table cannot be read ({error}). Check its quotes.") from None
    return separator, split_rows(source, separator)


def split_rows(source: Path | bytes, separator: str) -> Iterator[Row]:
    # Tab-separated files and plain lists often hold quotes that are just text.
    literal = separator in ("\t", NO_SEPARATOR) and not quotes_pair_up(source, separator)
    with open_text(source) as file:
        rows = csv.reader(
            (normalize("NFC", line) for line in file),
            delimiter=separator,
            quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
            skipinitialspace=True,
            strict=True,
        )
        line = 1
        try:
            for cells in rows:
                yield line, [cell.strip() for cell in cells]
                line = rows.line_num + 1
        except csv.Error as error:
            raise InputError(f"Row {line} cannot be read ({error}). Check its quotes.") from None

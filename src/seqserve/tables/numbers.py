"""Numbers as people and spreadsheets spell them."""

import math
import re
from collections.abc import Iterable
from itertools import islice
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from ..data.arrays import Floats
from ..data.errors import InputError

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "?", "-"})
SPACES = " \u00a0\u202f'"
UNITS = re.compile(" ?[$€£¥₹%] ?")
NEGATIVE = re.compile(r"\((.+)\)|(.+)-")
LONGEST = 64  # characters in a number with such marks


def spelling(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{thousands}{SPACES}]\d{{3}})+)"
    return re.compile(rf"[+-]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?")


SPELLINGS = {".": spelling(".", ","), ",": spelling(",", ".")}
TO_PLAIN = {".": str.maketrans("", "", "," + SPACES), ",": str.maketrans(",", ".", "." + SPACES)}


def undressed(cell: str) -> str:
    """Without a currency or percent sign, and with an accountant's minus as the plain one."""
    if len(cell) > LONGEST or not cell.lstrip("-").strip("0123456789.,"):
        return cell
    bare = UNITS.sub("", normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-"))
    negative = NEGATIVE.fullmatch(bare)
    return f"-{negative[1] or negative[2]}" if negative else bare


def is_number(cell: str) -> bool:
    cell = undressed(cell)
    return any(pattern.fullmatch(cell) for pattern in SPELLINGS.values())


def is_missing(cell: object) -> bool:
    if isinstance(cell, str):
        return cell.lower() in MISSING
    return pd.isna(cell) is True


def decimal_mark(cells: Iterable[object]) -> str | None:
    """The mark of the first cell that only one mark explains: `1,5` does, `1,500` does not."""
    for cell in cells:
        if isinstance(cell, str) and not cell.isdigit():
            bare = undressed(cell)
            marks = [mark for mark, pattern in SPELLINGS.items() if pattern.fullmatch(bare)]
            if len(marks) == 1:
                return marks[0]
    return None


def holds_numbers(column: "pd.Series[Any]") -> bool:
    """Whether a column is meant as numbers: most of its first filled cells are."""
    if column.dtype.kind in "biufmM":
        return column.dtype.kind in "biuf"
    cells = list(islice((cell for cell in column.to_numpy() if not is_missing(cell)), 20))
    return 2 * sum(is_number(str(cell)) for cell in cells) >= len(cells)


def numbers(table: pd.DataFrame) -> Floats:
    """[rows, columns] of a table from `read_table`, with NaN where a cell is missing."""
    if (values := plain_numbers(table)) is not None:
        return values
    return np.column_stack([column_numbers(column) for _, column in table.items()])


def column_numbers(column: "pd.Series[Any]") -> Floats:
    values = plain_numbers(column)
    return spelled_numbers(column) if values is None else values


def plain_numbers(cells: "pd.DataFrame | pd.Series[Any]") -> Floats | None:
    if cells.attrs.get("decimal") == ",":
        return None
    try:
        values = cells.to_numpy().astype(np.float64)
    except (ValueError, TypeError, OverflowError):
        return None
    return None if np.isinf(values).any() else values


def spelled_numbers(column: "pd.Series[Any]") -> Floats:
    cells = column.to_numpy(object)
    mark = decimal_mark(cells) or column.attrs.get("decimal")
    pattern, to_plain = SPELLINGS[mark or "."], TO_PLAIN[mark or "."]

    def read(cell: object) -> float:
        if is_missing(cell):
            return math.nan
        text = undressed(str(int(cell) if isinstance(cell, bool) else cell))
        if mark is None and "," in text and is_number(text):
            raise InputError(
                f"holds {text!r}, whose comma may mark decimals or thousands. "
                "Save the numbers with a decimal point and no thousands mark."
            )
        if pattern.fullmatch(text) and math.isfinite(value := float(text.translate(to_plain))):
            return value
        raise InputError(
            f"holds {str(cell)[:40]!r}, which is not a finite number. "
            "Correct it, leave it empty, or delete the row."
        )

    values: list[float] = []
    try:
        values.extend(map(read, cells))
    except InputError as error:
        raise InputError(
            f"Row {column.index[len(values)]}, column {column.name!r} {error}"
        ) from None
    return np.array(values)

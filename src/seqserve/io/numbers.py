"""One number, as people and spreadsheets spell it."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.arrays import Array, Floats
from ..core.errors import InputError
from .arrow import as_arrow, as_numpy, is_text, text_array
from .cells import coded, strings
from .table import Table

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "?", "-"})
SPACES = " \u00a0\u202f'\u2019"
UNITS = re.compile(r" ?(?:(?:US|[ACR])?\$|[€£¥₹₩₽₺₪%]|CHF|EUR|GBP|USD|zł|Kč|kr\.?) ?")
NEGATIVE = re.compile(r"\((.+)\)|(.+)-")
LONGEST = 64  # characters in a number with such marks


def spelling(decimal: str, thousands: str) -> re.Pattern[str]:
    """The pattern suits Arrow's regular expressions too."""
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands}{SPACES}]\d{{3}})+"
    lakhs = r"|[1-9]\d?(?:,\d\d)+,\d{3}" if thousands == "," else ""  # 12,34,567
    whole = rf"(?:\d+|{grouped}{lakhs})"
    return re.compile(rf"[+-]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?")


SPELLINGS = {".": spelling(".", ","), ",": spelling(",", ".")}
OTHER_MARK = {".": ",", ",": "."}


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


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark of the first cell that only one mark explains: `1,5` does, `1,500` does not."""
    for cell in cells:
        if not cell.isdigit():
            bare = undressed(cell)
            marks = [mark for mark, pattern in SPELLINGS.items() if pattern.fullmatch(bare)]
            if len(marks) == 1:
                return marks[0]
    return None


MANY_COLUMNS = 16  # more are steps of one series: they share a spelling, and convert in one call
MISSING_CELLS = text_array(sorted(MISSING))
NO_TEXT = pa.nulls(1, pa.string())[0]

# Hears the rows with a bad cell, rising, and can ask for the message about any of them.
OnFault = Callable[[Array, Callable[[int], str]], None]


def raise_first(rows: Array, message: Callable[[int], str]) -> None:
    raise InputError(message(int(rows[0])))


def noting(faults: dict[int, str], items: Array) -> OnFault:
    """Keeps the first fault of each item, where `items` has each row's."""

    def note(rows: Array, message: Callable[[int], str]) -> None:
        faulty, firsts = np.unique(items[rows], return_index=True)
        for item, row in zip(faulty.tolist(), rows[firsts].tolist(), strict=True):
            faults.setdefault(item, message(row))

    return note


def numbers(table: Table, names: Sequence[str], on_fault: OnFault = raise_first) -> Floats:
    """[rows, names], with NaN where a cell is missing or bad. It may be a read-only view."""
    columns = [table[name] for name in names]
    if len(columns) > MANY_COLUMNS and len({column.type for column in columns}) == 1:
        whole = convert(pa.concat_arrays(columns), table, names[0])
        values = np.ascontiguousarray(whole.reshape(len(names), -1).T)
    elif len(columns) == 1:
        values = convert(columns[0], table, names[0])[:, None]
    else:
        values = np.empty((len(table), len(names)))
        for place, name in enumerate(names):
            values[:, place] = convert(columns[place], table, name)
    if not (bad := np.isinf(values)).any():
        return values

    def message(row: int) -> str:
        name = names[int(bad[row].argmax())]
        return (
            f"Row {table.rows[row]}, column {name!r} holds {str(table[name][row].as_py())[:40]!r}, "
            "which is not a finite number. Correct it, leave it empty, or delete the row."
        )

    on_fault(np.flatnonzero(bad.any(1)), message)
    return np.where(bad, np.nan, values)


def convert(column: pa.Array, table: Table, name: str) -> Floats:
    """A cell that is no number becomes infinite."""
    if not is_text(column):
        if holds_numbers(column):
            return as_numpy(column.cast(pa.float64(), safe=False))
        return np.where(as_numpy(column.is_null()), np.nan, np.inf)
    if table.decimal == "." or (not table.decimal and not may_group_by_points(column)):
        with suppress(pa.ArrowInvalid):
            return as_numpy(column.cast(pa.float64()))
        with suppress(pa.ArrowInvalid):
            return as_numpy(without_missing(column).cast(pa.float64()))
    codes, distinct = coded(column)
    return np.append(spelled_numbers(distinct, table, name), np.nan)[codes]


def matches(cells: pa.Array, pattern: str) -> Array:
    return as_numpy(pc.match_substring_regex(cells, f"^(?:{pattern})$"))


def may_group_by_points(column: pa.Array) -> bool:
    """Whether there are points, each with three digits after it, as in a German 1.010."""
    dotted = column.filter(pc.match_substring(column, "."))
    return len(dotted) > 0 and all(
        matches(part, r".*\.\d{3}").all() for part in (dotted[:8], dotted)
    )


def without_missing(cells: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(pc.ascii_lower(cells), MISSING_CELLS), NO_TEXT, cells)


def spelled_numbers(cells: pa.Array, table: Table, name: str) -> Floats:
    """Distinct cells, with either decimal mark, thousands marks and currency signs."""
    cells = without_missing(pc.utf8_trim_whitespace(cells)).cast(pa.large_string())
    missing = as_numpy(cells.is_null())
    if (dressed := ~missing & ~matches(cells, r"-?[0-9.,]+")).any():
        mask = as_arrow(dressed)
        bare = text_array([undressed(cell) for cell in strings(cells.filter(mask))])
        cells = pc.replace_with_mask(cells, mask, bare)
    fits = {mark: matches(cells, spelling.pattern) for mark, spelling in SPELLINGS.items()}
    mark = table.decimal if table.decimal_stated else shown_mark(fits) or table.decimal
    mark = mark or likely_mark(cells.filter(as_arrow(fits["."])), table, name)
    values = np.where(missing, np.nan, np.inf)
    values[fits[mark]] = with_mark(cells.filter(as_arrow(fits[mark])), mark)
    return values


def with_mark(cells: pa.Array, mark: str) -> Floats:
    digits = pc.replace_substring_regex(cells, rf"^\+|[{OTHER_MARK[mark]}{SPACES}]", "")
    return as_numpy(pc.replace_substring(digits, ",", ".").cast(pa.float64()))


def shown_mark(fits: dict[str, Array]) -> str | None:
    """The mark of the first cell that only one mark explains."""
    telling = np.flatnonzero(fits["."] != fits[","])
    return None if not len(telling) else "." if fits["."][telling[0]] else ","


def likely_mark(cells: pa.Array, table: Table, name: str) -> str:
    """The decimal mark, where every point or comma may mark thousands too."""
    marked = {mark: as_numpy(pc.match_substring(cells, mark)) for mark in SPELLINGS}
    seen = "," if marked[","].any() else "."
    if not marked[seen].any():
        return "."
    example = cells[int(marked[seen].argmax())].as_py()
    whole = ~(marked["."] | marked[","])
    sizes = np.abs(with_mark(cells, seen))
    # Beside 987, 1.010 is nearer as 1010. Beside 2, it is nearer as it stands.
    nearer = whole.any() and np.median(sizes[whole]) > 1000**0.5 * np.median(sizes[marked[seen]])
    if nearer or (seen == "," and len(table.columns) == 1):
        grouped = example.replace(seen, "")
        table.doubt(
            f"{example!r} was read as {grouped}. If its {seen!r} marks decimals, "
            f"say so with --decimal '{seen}'."
        )
        return OTHER_MARK[seen]
    if seen == ".":
        return "."
    raise InputError(
        f"Column {name!r} holds {example!r}, whose comma may mark decimals or thousands. "
        "Name the decimal mark with --decimal ',' or --decimal '.'."
    )


def first_cells(column: pa.Array, count: int) -> list[str]:
    """The first cells of a column of text that are not missing."""
    cells = [cell for cell in column[: 2 * count].to_pylist() if cell and not is_missing(cell)]
    if len(cells) < count < len(column):
        distinct = column.unique()[: 2 * count].to_pylist()
        cells = [cell for cell in distinct if cell and not is_missing(cell)]
    return cells[:count]


def holds_numbers(column: pa.Array) -> bool:
    """Whether a column is meant as numbers: most of its first filled cells are."""
    if is_text(column):
        with suppress(pa.ArrowInvalid):
            if not column[:20].cast(pa.float64()).null_count:
                return True
        cells = first_cells(column, 20)
        return 2 * sum(map(is_number, cells)) >= len(cells)
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null)
    return any(is_kind(column.type) for is_kind in kinds)


def is_empty(column: pa.Array) -> bool:
    if is_text(column):
        return not first_cells(column[:1], 1) and not first_cells(column, 20)
    if pa.types.is_floating(column.type):
        return all(np.isnan(as_numpy(part)).all() for part in (column[:1], column))
    return bool(column.null_count == len(column))

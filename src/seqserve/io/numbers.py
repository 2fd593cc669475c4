"""Numbers as people, spreadsheets and statistics offices spell them.

Single cells come first, then whole columns. Messy spellings cost time only where Arrow's plain
conversion fails.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.arrays import Array, Floats
from ..core.errors import InputError
from .cells import encode_cells, list_strings
from .table import Remarks, Table, as_arrow, as_numpy, is_text, text_array

MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "n/e", "#n/a", "nan", "null", "none", "<na>", "\\n", "?", ":"}
    | {mark * count for mark in "-.*" for count in range(1, 8)}
    | set("\N{EN DASH}\N{EM DASH}\N{HORIZONTAL ELLIPSIS}")
)
# These may be a category too, so they mean a missing value only among numbers, with a warning.
MARKER = re.compile(
    r"un(available|known|defined)|not (available|applicable)|no data|missing|offline|suppressed"
    r"|err(or)?|bad|n\.?/?d\.?|k\. ?a\.|[x/]|: ?[a-z]{1,3}|[\[(][a-z]{1,3}[])]|#+|#[a-z/0]+[!?]",
    re.IGNORECASE,
)
# Provisional, estimated, revised and so on. `k` and `m` are not among them: they scale a number.
FLAG = re.compile(
    r"(?<=\d)( [bcdefnprsuz]{1,3}| [EPR]| ?[\[(][a-jln-zA-JLN-Z][])]| ?[*†]+)$|(?<=[\d.,]\d\d)[pr]$"
)
MARKED = {
    "marker": "were read as missing values.",
    "flag": "were read without their flag.",
    "below": "give only a bound, and were read as half of it.",
    "above": "give only a bound, and were read as that bound.",
}
BOUND = re.compile(r"([<≤>≥])=? ?(?=[\d.,])")
SPACES = " \u00a0\u202f'\u2019"
# Ł is £ in a file that was taken for Windows-1250.
UNITS = re.compile(r" ?(?:(?:US|[ACR])?\$|[€£Ł¥₹₩₽₺₪%]|CHF|EUR|GBP|USD|zł|Kč|kr\.?) ?")
NEGATIVE = re.compile(r"\((.+)\)|(.+)-")
LONGEST = 64  # characters in a number with such marks


def compile_spelling(decimal: str, thousands: str) -> re.Pattern[str]:
    """Compiles the pattern of a number with these marks. Arrow can match it too."""
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands}{SPACES}]\d{{3}})+"
    lakhs = r"|[1-9]\d?(?:,\d\d)+,\d{3}" if thousands == "," else ""  # 12,34,567
    whole = rf"(?:\d+|{grouped}{lakhs})"
    return re.compile(rf"[+-]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?")


SPELLINGS = {".": compile_spelling(".", ","), ",": compile_spelling(",", ".")}
OTHER_MARK = {".": ",", ",": "."}


def strip_signs(cell: str) -> str:
    """Removes a currency or percent sign, a flag and `<`. An accountant's minus becomes `-`."""
    if len(cell) > LONGEST or not cell.lstrip("-").strip("0123456789.,"):
        return cell
    bare = FLAG.sub("", normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-"))
    bare = UNITS.sub("", bare[bound.end() :] if (bound := BOUND.match(bare)) else bare)
    negative = NEGATIVE.fullmatch(bare)
    return f"-{negative[1] or negative[2]}" if negative else bare


def is_number(cell: str) -> bool:
    cell = strip_signs(cell)
    return any(pattern.fullmatch(cell) for pattern in SPELLINGS.values())


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def find_decimal_mark(cells: Iterable[str]) -> str | None:
    """Finds the first cell that only one mark explains, as `1,5` and unlike `1,500`."""
    for cell in cells:
        if not cell.isdigit():
            bare = strip_signs(cell)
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


def record_faults(faults: dict[int, str], items: Array) -> OnFault:
    """Keeps the first fault of each item, where `items` has each row's."""

    def note(rows: Array, message: Callable[[int], str]) -> None:
        faulty, firsts = np.unique(items[rows], return_index=True)
        for item, row in zip(faulty.tolist(), rows[firsts].tolist(), strict=True):
            faults.setdefault(item, message(row))

    return note


def parse_numbers(table: Table, names: Sequence[str], on_fault: OnFault = raise_first) -> Floats:
    """Reads [rows, names], with NaN where a cell is missing or bad. It may be a read-only view."""
    columns = [table[name] for name in names]
    if len(columns) > MANY_COLUMNS and len({column.type for column in columns}) == 1:
        whole = convert_column(pa.concat_arrays(columns), table, names[0])
        values = np.ascontiguousarray(whole.reshape(len(names), -1).T)
    elif len(columns) == 1:
        values = convert_column(columns[0], table, names[0])[:, None]
    else:
        values = np.empty((len(table), len(names)))
        for place, name in enumerate(names):
            values[:, place] = convert_column(columns[place], table, name)
    if own := [word for word in table.missing if is_number(word)]:
        marked, _ = parse_spellings(text_array(own), replace(table, remarks=Remarks()), "--na")
        values = np.where(np.isin(values, marked), np.nan, values)
    if not (bad := np.isinf(values)).any():
        return values

    def message(row: int) -> str:
        name = names[int(bad[row].argmax())]
        return (
            f"Row {table.rows[row]}, column {name!r} holds {str(table[name][row].as_py())[:40]!r}, "
            "which is not a finite number. Correct it, or if it marks a missing value, name it "
            "with --na."
        )

    on_fault(np.flatnonzero(bad.any(1)), message)
    return np.where(bad, np.nan, values)


def convert_column(column: pa.Array, table: Table, name: str) -> Floats:
    """Converts a column to floats. A cell that is no number becomes infinite."""
    if not is_text(column):
        if holds_numbers(column):
            return as_numpy(column.cast(pa.float64(), safe=False))
        return np.where(as_numpy(column.is_null()), np.nan, np.inf)
    if table.decimal == "." or (not table.decimal and not may_group_by_points(column)):
        with suppress(pa.ArrowInvalid):
            return as_numpy(column.cast(pa.float64()))
        with suppress(pa.ArrowInvalid):
            return as_numpy(blank_missing(column).cast(pa.float64()))
    codes, distinct = encode_cells(column)
    values, kinds = parse_spellings(distinct, table, name)
    for kind in set(kinds[kinds != ""]):
        places = np.flatnonzero(np.append(kinds == kind, False)[codes])
        table.remarks.rows.setdefault(kind, []).append(table.rows[places % len(table)])
        example = distinct[int((kinds == kind).argmax())].as_py().strip()
        table.remarks.warn(kind, f"Cells such as {example[:40]!r} {MARKED[kind]}")
    return np.append(values, np.nan)[codes]


def match_cells(cells: pa.Array, pattern: str) -> Array:
    return as_numpy(pc.match_substring_regex(cells, f"^(?:{pattern})$"))


def may_group_by_points(column: pa.Array) -> bool:
    """Whether there are points, each with three digits after it, as in a German 1.010."""
    dotted = column.filter(pc.match_substring(column, "."))
    return len(dotted) > 0 and all(
        match_cells(part, r".*\.\d{3}").all() for part in (dotted[:8], dotted)
    )


def blank_missing(cells: pa.Array, words: pa.Array = MISSING_CELLS) -> pa.Array:
    """Puts a null in place of each of these words, in any case."""
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), words), NO_TEXT, cells)


def blank_words(table: Table, words: Sequence[str]) -> Table:
    """Empties the cells that hold one of these words."""
    lower = text_array([word.strip().lower() for word in words])
    texts = {name: each for name, each in table.columns.items() if is_text(each)}
    blanked = {name: blank_missing(each, lower) for name, each in texts.items()}
    return replace(table, columns=table.columns | blanked)


def parse_spellings(cells: pa.Array, table: Table, name: str) -> tuple[Floats, Array]:
    """Parses distinct cells in any spelling. Also gives each one's key in `MARKED`, or ""."""
    cells = blank_missing(pc.utf8_trim_whitespace(cells)).cast(pa.large_string())
    missing, kinds = as_numpy(cells.is_null()), np.full(len(cells), "", "U6")
    if (signed := ~missing & ~match_cells(cells, r"-?[0-9.,]+")).any():
        mask = as_arrow(signed)
        texts = list_strings(cells.filter(mask))
        kinds[signed] = list(map(classify_cell, texts))
        cells = pc.replace_with_mask(cells, mask, text_array(list(map(strip_signs, texts))))
    fits = {mark: match_cells(cells, spelling.pattern) for mark, spelling in SPELLINGS.items()}
    mark, telling = table.decimal, np.flatnonzero(fits["."] != fits[","])
    if len(telling) and not table.decimal_stated:  # the first cell that only one mark explains
        mark = "." if fits["."][telling[0]] else ","
    mark = mark or guess_mark(cells.filter(as_arrow(fits["."])), table, name)
    if match_cells(cells, ".*[.,].*")[fits[mark]].any():
        table.remarks.choices["decimal mark"] = repr(mark)
    values = np.where(missing | (kinds == "marker"), np.nan, np.inf)
    values[fits[mark]] = parse_with_mark(cells.filter(as_arrow(fits[mark])), mark)
    return np.where(kinds == "below", values / 2, values), kinds


def classify_cell(cell: str) -> str:
    if MARKER.fullmatch(cell):
        return "marker"
    if bound := BOUND.match(cell):
        return ("below" if bound[1] in "<≤" else "above") if is_number(cell) else ""
    return "flag" if FLAG.search(cell[:LONGEST]) and is_number(cell) else ""


def parse_with_mark(cells: pa.Array, mark: str) -> Floats:
    digits = pc.replace_substring_regex(cells, rf"^\+|[{OTHER_MARK[mark]}{SPACES}]", "")
    return as_numpy(pc.replace_substring(digits, ",", ".").cast(pa.float64()))


def guess_mark(cells: pa.Array, table: Table, name: str) -> str:
    """Guesses the decimal mark, where every point or comma may mark thousands too."""
    marked = {mark: as_numpy(pc.match_substring(cells, mark)) for mark in SPELLINGS}
    seen = "," if marked[","].any() else "."
    if not marked[seen].any():
        return "."
    example = cells[int(marked[seen].argmax())].as_py()
    whole = ~(marked["."] | marked[","])
    sizes = np.abs(parse_with_mark(cells, seen))
    # Beside 987, 1.010 is nearer as 1010. Beside 2, it is nearer as it stands.
    nearer = whole.any() and np.median(sizes[whole]) > 1000**0.5 * np.median(sizes[marked[seen]])
    if seen == "," and table.continental:
        return ","
    if nearer or table.continental or (seen == "," and len(table.columns) == 1):
        grouped = example.replace(seen, "")
        table.remarks.warn(
            "decimal",
            f"{example!r} was read as {grouped}. If its {seen!r} marks decimals, "
            f"say so with --decimal '{seen}'.",
        )
        return OTHER_MARK[seen]
    if seen == ".":
        if table.separator == ";" and not whole.any():
            advice = "If its '.' groups thousands, say so with --decimal ','."
            table.remarks.warn("decimal", f"{example!r} was read as it stands. {advice}")
        return "."
    raise InputError(
        f"Column {name!r} holds {example!r}, whose comma may mark decimals or thousands. "
        "Name the decimal mark with --decimal ',' or --decimal '.'."
    )


def first_cells(column: pa.Array, count: int) -> list[str]:
    """Lists the first cells of a column of text that are not missing, nor markers."""

    def list_filled(cells: pa.Array) -> list[str]:
        texts = (cell.strip() for cell in cells[: 2 * count].to_pylist() if cell)
        return [cell for cell in texts if not is_missing(cell) and not MARKER.fullmatch(cell)]

    cells = list_filled(column)
    return (list_filled(column.unique()) if len(cells) < count < len(column) else cells)[:count]


def holds_numbers(column: pa.Array) -> bool:
    """Whether a column is meant as numbers: most of its first filled cells are."""
    if is_text(column):
        with suppress(pa.ArrowInvalid):
            if not column[:20].cast(pa.float64()).null_count:
                return True
        if not (cells := first_cells(column, 20)):
            return all(map(is_missing, list_strings(column[:20])))
        return 2 * sum(map(is_number, cells)) >= len(cells)
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null)
    return any(is_kind(column.type) for is_kind in kinds)


def is_empty(column: pa.Array) -> bool:
    if is_text(column):
        return not first_cells(column[:1], 1) and not first_cells(column, 20)
    if pa.types.is_floating(column.type):
        return all(np.isnan(as_numpy(part)).all() for part in (column[:1], column))
    return bool(column.null_count == len(column))

"""Rows of text cells, from a delimited file or a sheet: their header, and their pieces."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, chain, compress, zip_longest
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.arrays import Array
from ...core.errors import InputError
from ..numbers import NO_TEXT, find_decimal_mark, is_missing, is_number
from ..roles import TEXTS
from ..table import (
    Table,
    as_arrow,
    as_numpy,
    check_padding,
    check_width,
    column_names,
    simplify_name,
    text_array,
)

Row = tuple[int, list[str]]  # its line in the file, and its cells

SAMPLE_ROWS = 100
BATCH_CELLS = 200_000  # held as Python strings at once
MAX_HEADER_ROWS = 3
TITLE_ROWS = 12  # how far down a table may start
USUAL_NAMES = frozenset({"label", "class", "target", "y", "id", "uniqueid", "name", "series"})
NAMES_ONLY = frozenset({"label", "text", "sentence", "review", "id"})  # hardly ever a cell of data
STARTS_AS_NUMBER = re.compile(r"[-+.($€£]*\d")
DATE = re.compile(r"\d+[-/.]\w+[-/.]\d+")
PACKED_TIME = re.compile(r"(19|20)\d\d((0[1-9]|1[0-2])([0-3]\d)?)?(\.0)?")
DOTTED_MONTH = re.compile(r"[01]?\d?\d\.(19|20)\d\d|(19|20)\d\d\.[01]\d")
CONTINENTAL = r"\d\d?\. ?\d\d?\. ?\d\d(\d\d)?\b(?!\.)|.{0,30}\d ?€$"  # 31.01.2024, or 5 €


def count_filled(cells: Iterable[str]) -> int:
    return sum(map(bool, cells))


def has_number(cells: Iterable[str]) -> bool:
    return any(map(is_number, cells))


def has_plain_names(cells: Iterable[str]) -> bool:
    return not NAMES_ONLY.isdisjoint(map(simplify_name, cells))


def has_times(cells: list[str]) -> bool:
    """Whether a row's numbers are years or months across, in either order."""
    counted = [cell for cell in cells if is_number(cell)]
    if len(counted) > 2 and all(map(DOTTED_MONTH.fullmatch, counted)):  # 01.2024
        return any(re.match(r"0\d", cell) for cell in counted)
    if len(counted) < 2 + (counted == cells) or not all(map(PACKED_TIME.fullmatch, counted)):
        return False
    steps = set(np.diff([int(float(cell)) for cell in counted]).tolist())
    one_way = min(steps) > 0 or max(steps) < 0
    if len(counted[0].partition(".")[0]) > 4:
        return one_way and len(counted) > 2
    return steps in ({1}, {-1}) or (one_way and len(counted) > 5 and steps <= {1, 2, 5, 10})


def find_names_under_preamble(rows: list[list[str]]) -> int:
    """Finds the header under an instrument's notes, which have other widths. Else gives 0."""
    usual = trim_row(list(rows[3 * len(rows) // 4])) if rows else []
    numeric = [bool(STARTS_AS_NUMBER.match(cell)) for cell in usual]
    if len(usual) < 2 or not any(numeric):
        return 0
    widths = [len(trim_row(list(row))) for row in rows]
    data = next(
        place
        for place, row in enumerate(rows)
        if widths[place] == len(usual) and all(map(STARTS_AS_NUMBER.match, compress(row, numeric)))
    )
    for place in range(max(1, data - MAX_HEADER_ROWS), data):
        is_full = count_filled(rows[place]) == len(usual) and len(usual) not in widths[:place]
        notes, names = chain(*rows[:place]), chain(*rows[place:data])
        if is_full and not has_number(names) and has_number(notes):
            return place
    return 0


def count_title_rows(rows: list[list[str]]) -> int:
    """Counts the first rows that are titles, notes or blank, and stand above the table."""
    if start := find_names_under_preamble(rows):
        return start
    for index in range(1, min(TITLE_ROWS, len(rows) - 1)):
        names, below = rows[index], rows[index + 1]
        if any(names) and not any(rows[index - 1]) and (not has_number(names) or has_times(names)):
            wider = count_filled(names) > max(map(count_filled, rows[:index]))
            if wider or has_number(below):
                start = index
                break
    widths = [count_filled(row) for row in rows[start:] if any(row)]
    usual = median(widths[len(widths) // 2 :] or [0])
    for index, row in enumerate(rows[start : start + TITLE_ROWS], start):
        unnamed_index = len(row) == 2 and not row[0]
        narrow = 2 * count_filled(row) <= usual and not has_number(row) and not unnamed_index
        if any(row) and not narrow:
            return index
    return start


def is_header(first: list[str], below: list[list[str]]) -> bool:
    counted = [cell for cell in first if is_number(cell)]
    if not counted or USUAL_NAMES & {simplify_name(first[0]), simplify_name(first[-1])}:
        return True
    for start in (0, 1):  # the names 0, 1, 2, ... of a saved array
        steps = [str(step) for step in range(start, start + len(counted))]
        named = len(counted) > 2 and counted == steps and below and not {*steps} <= {*below[0]}
        if named and any("." in cell for cell in below[0]):
            return True
    if has_times(first) and (len(counted) > 3 or not any(row[0] == first[0] for row in below)):
        return True
    for index, name in enumerate(first):  # a word above numbers or dates
        cells = [row[index] for row in below if index < len(row) and not is_missing(row[index])]
        word = not is_missing(name) and not re.search(r"\d", name)
        if word and len(cells) > 1 and all(map(STARTS_AS_NUMBER.match, cells)):
            return True
    return False


def is_second_header(first: list[str], second: list[str], below: list[list[str]]) -> bool:
    """Whether the row under the first holds names or units, and no data."""
    words = [cell for cell in second if not is_missing(cell)]
    if not below or any(is_number(cell) or DATE.match(cell) for cell in words):
        return False
    columns = [
        {cell for cell in cells if not is_missing(cell)}
        for cells in zip_longest(*below, fillvalue="")
    ]
    pairs = list(zip(second, columns, strict=False))
    dated = [cell for cell, cells in pairs if cells and all(map(DATE.match, cells))]
    timeless = "" in dated or bool(not second[0] and STARTS_AS_NUMBER.match(below[0][0]))
    if not words:  # a dash for each unit, and nothing above the dates
        return "-" in second and timeless
    # Beside dates, `1000 t` is a unit. Elsewhere it may be a badly typed number.
    if not (dated or timeless) and any(map(STARTS_AS_NUMBER.match, words)):
        return False
    if any(cell in cells for cell, cells in pairs):
        return False  # an id or a label, which comes again
    if has_plain_names(words) and not has_plain_names(first):
        return True
    lower = map(simplify_name, second)
    texts = [low for top, low in zip(first, lower, strict=False) if simplify_name(top) in TEXTS]
    if not (dated or timeless) and any(text and text not in TEXTS for text in texts):
        return False  # a text has no unit, so this is one to answer
    named = (cells for cell, cells in pairs if cells and not is_missing(cell))
    return any(all(is_number(cell) or DATE.match(cell) for cell in cells) for cells in named)


def join_headers(upper: list[str], lower: list[str]) -> list[str]:
    """Makes one name for each column, from names above units, or from groups above names."""
    pairs = list(zip_longest(upper, lower, fillvalue=""))
    choices = [[top or low for top, low in pairs], [low or top for top, low in pairs]]
    if count_filled(upper) < count_filled(lower) or has_plain_names(lower):
        del choices[0]  # the upper row holds groups
    for names in choices:
        if len(set(filter(None, names))) == count_filled(names):
            return names
    tops: list[str] = [top for top, _ in pairs]
    groups: Iterable[str] = accumulate(tops, lambda left, top: top or left)  # merged cells
    return [f"{group} {low}".strip() for group, (_, low) in zip(groups, pairs, strict=True)]


@dataclass(frozen=True)
class Heading:
    """What the first rows say about all the others."""

    names: list[str] | None
    first_line: int  # of the data
    width: int  # cells in that line
    keeps_blanks: bool  # in a lone column, a blank line is a missing value
    blank: Table  # has no rows; its pieces are copies of it


def find_heading(sample: list[Row], header: bool | None, blank: Table) -> Heading | None:
    """Finds the header and the first row of data; None if there is no data."""
    check_width(max((len(cells) for _, cells in sample), default=0), blank.most_columns)
    sample = [(line, [cell.strip() for cell in cells]) for line, cells in sample]
    empty = [line for line, cells in sample if is_empty_row(cells, blank)]
    titles = count_title_rows([cells for _, cells in sample])
    sample = [(line, cells) for line, cells in sample[titles:] if any(cells)]
    rows = [trim_row(list(cells)) for _, cells in sample]
    if not rows:
        return None
    used = max(map(len, rows))
    names, start = None, 0
    if is_header(rows[0], rows[1:]) if header is None else header:
        names, start = sample[0][1][:used], 1
        while start < min(MAX_HEADER_ROWS, len(rows)) and has_more_names(names, rows[start:]):
            names, start = join_headers(names, rows[start]), start + 1
    if start == len(rows):
        return None
    lines = [line for line, _ in sample[start:]]
    if start and used > 1:
        blank.empty_rows.extend(line for line in empty if sample[start - 1][0] < line < lines[0])
    double_spaced = len(lines) > 2 and np.diff(lines).min() > 1
    if not blank.decimal_stated:
        blank = find_locale(rows[start:], blank)
    return Heading(
        names and column_names(names),
        lines[0],
        len(sample[start][1]),
        used == 1 and not double_spaced,
        replace(blank, header=names is not None),
    )


def find_locale(rows: list[list[str]], blank: Table) -> Table:
    """Sets the decimal mark that these rows show. A month such as `01.2024` shows none."""
    months = {
        place
        for place, cell in enumerate(rows[0])
        if DOTTED_MONTH.fullmatch(cell)
        and all(DOTTED_MONTH.fullmatch(row[place]) for row in rows if any(row[place : place + 1]))
    }
    amounts = (cell for row in rows for place, cell in enumerate(row) if place not in months)
    signs = rf"{CONTINENTAL}|\d\d?/\d\d?/\d\d" if blank.separator == ";" else CONTINENTAL
    continental = bool(months) or any(re.match(signs, cell) for cell in chain(*rows[:2]))
    mark = find_decimal_mark(amounts) or blank.decimal
    return replace(blank, decimal=mark, continental=continental)


def has_more_names(names: list[str], rows: list[list[str]]) -> bool:
    """Whether the header goes on. Under two rows, pandas writes a third with the index's name."""
    has_third = len(rows) > 1 and is_second_header(names, rows[1], rows[2:])
    return len(names) > 1 and is_second_header(names, rows[0], rows[1 + has_third :])


def is_empty_row(cells: list[str], blank: Table) -> bool:
    """Whether this is a sheet's empty row or a line such as `,,`. A blank line is no row."""
    return (len(cells) > 1 or not blank.separator) and not any(map(str.strip, cells))


def trim_row(cells: list[str]) -> list[str]:
    """Removes the empty cells at the end of a row, in place."""
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def strip_cells(cells: pa.Array) -> pa.Array:
    """Removes the spaces around the cells. An empty one becomes null."""
    cells = pc.utf8_trim_whitespace(cells)
    filled = as_numpy(pc.binary_length(cells), 1) > 0
    return cells if filled.all() else pc.if_else(as_arrow(filled), cells, NO_TEXT)


def gather_rows(rows: Iterable[Row], heading: Heading) -> Iterator[Table]:
    """Gathers rows, which may differ in length, into pieces of bounded size."""
    batch: list[Row] = []
    size = 0
    for line, cells in rows:
        if not heading.keeps_blanks and is_empty_row(cells, heading.blank):
            heading.blank.empty_rows.append(line)
        elif trim_row(cells) or heading.keeps_blanks:
            batch.append((line, cells))
            size += len(cells) or 1
            if size >= BATCH_CELLS and cells:
                yield transpose_rows(batch, heading)
                batch, size = [], 0
    if batch:
        yield transpose_rows(batch, heading)


def transpose_rows(batch: list[Row], heading: Heading) -> Table:
    lines, rows = zip(*batch, strict=True)
    lengths = np.array(list(map(len, rows)))
    width = max(int(lengths.max()), len(heading.names or ()), 1)
    check_width(width, heading.blank.most_columns)
    check_padding(len(rows), width, int(lengths.sum()))
    cells = strip_cells(text_array([*chain.from_iterable(rows), ""])).cast(pa.string())
    places = np.arange(width)[:, None]
    indices = np.where(places < lengths, lengths.cumsum() - lengths + places, len(cells) - 1)
    cells = cells.take(as_arrow(indices.ravel()))  # column after column
    columns = [cells.slice(place * len(rows), len(rows)) for place in range(width)]
    return name_columns(columns, np.array(lines), heading)


def name_columns(columns: list[pa.Array], lines: Array, heading: Heading) -> Table:
    """Names the columns, and leaves out blank rows."""
    while len(columns) > len(heading.names or "1") and columns[-1].null_count == len(lines):
        columns.pop()
    names = heading.names or column_names([""] * len(columns))
    if len(columns) > len(names):
        line = lines[as_numpy(columns[-1].is_valid()).argmax()]
        raise InputError(
            f"Row {line} has {len(columns)} cells, and the header has {len(names)}. "
            "Put quotes around a cell that holds the separator."
        )
    table = replace(heading.blank, columns=dict(zip(names, columns, strict=False)), rows=lines)
    table = table.select(names) if len(columns) < len(names) else table
    if not all(column.null_count for column in columns):
        return table
    filled = np.flatnonzero(np.any([as_numpy(column.is_valid()) for column in columns], axis=0))
    if heading.keeps_blanks and len(filled):
        return table.take(slice(filled[-1] + 1))
    return table.take(filled)

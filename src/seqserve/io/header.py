"""Finds where a table starts, and whether its first row names the columns."""

import re
from collections.abc import Iterable
from itertools import accumulate, zip_longest
from statistics import median, mode
from unicodedata import normalize

from .numbers import is_missing, is_number

TITLE_ROWS = 12  # how far down a table may start
USUAL_NAMES = frozenset({"label", "class", "target", "y", "id", "uniqueid", "name", "series"})
NAMES_ONLY = frozenset({"label", "text", "sentence", "review", "id"})  # hardly ever a cell of data
NUMBERED = re.compile(r"(\D*)(\d{1,9})")
STARTS_AS_NUMBER = re.compile(r"[-+.($€£]*\d")
DATE = re.compile(r"\d+[-/.]\w+[-/.]\d+")
BACKWARDS = re.compile(r"-$|lag", re.IGNORECASE)  # t-3, t-2, t-1 is already the order of time


def simple(name: object) -> str:
    """A column name without its case, spaces and underscores."""
    return re.sub(r"[\s_]+", "", normalize("NFKC", str(name)).casefold())


def filled(cells: Iterable[str]) -> int:
    return sum(map(bool, cells))


def has_number(cells: Iterable[str]) -> bool:
    return any(map(is_number, cells))


def first_row(rows: list[list[str]]) -> int:
    """How many of these rows are titles, notes or blank, and stand above the table."""
    start = 0
    for index in range(1, min(TITLE_ROWS, len(rows) - 1)):
        names, below = rows[index], rows[index + 1]
        if any(names) and not any(rows[index - 1]) and not has_number(names):
            wider = filled(names) > max(map(filled, rows[:index]))
            if wider or has_number(below):
                start = index
                break
    widths = [filled(row) for row in rows[start:] if any(row)]
    usual = median(widths[len(widths) // 2 :] or [0])
    for index, row in enumerate(rows[start : start + TITLE_ROWS], start):
        unnamed_index = len(row) == 2 and not row[0]
        narrow = 2 * filled(row) <= usual and not has_number(row) and not unnamed_index
        if any(row) and not narrow:
            return index
    return start


def is_header(first: list[str], below: list[list[str]]) -> bool:
    counted = [cell for cell in first if is_number(cell)]
    if not counted or simple(first[0]) in USUAL_NAMES or simple(first[-1]) in USUAL_NAMES:
        return True
    for start in (0, 1):  # the names 0, 1, 2, ... of a saved array
        steps = [str(step) for step in range(start, start + len(counted))]
        if len(counted) > 2 and counted == steps and below:
            return not set(steps) <= set(below[0]) and any("." in cell for cell in below[0])
    years = [int(cell) for cell in counted if re.fullmatch(r"(19|20)\d\d", cell)]
    if len(years) == len(counted) > 3 and years == list(range(years[0], years[-1] + 1)):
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
    if not below or any(map(STARTS_AS_NUMBER.match, words)):
        return False
    if not words:  # a dash for each unit, and nothing above the dates
        return not second[0] and "-" in second and bool(STARTS_AS_NUMBER.match(below[0][0]))
    columns = [
        {cell for cell in cells if not is_missing(cell)}
        for cells in zip_longest(*below, fillvalue="")
    ]
    pairs = list(zip(second, columns, strict=False))
    if any(cell in cells for cell, cells in pairs):
        return False  # an id or a label, which comes again
    if NAMES_ONLY & set(map(simple, words)) and not NAMES_ONLY & set(map(simple, first)):
        return True
    named = (cells for cell, cells in pairs if cells and not is_missing(cell))
    return any(all(is_number(cell) or DATE.match(cell) for cell in cells) for cells in named)


def joined_header(upper: list[str], lower: list[str]) -> list[str]:
    """One name for each column, from names above units, or from groups above names."""
    pairs = list(zip_longest(upper, lower, fillvalue=""))
    choices = [[top or low for top, low in pairs], [low or top for top, low in pairs]]
    if filled(upper) < filled(lower) or NAMES_ONLY & set(map(simple, lower)):
        del choices[0]  # the upper row holds groups
    for names in choices:
        if len(set(filter(None, names))) == filled(names):
            return names
    tops: list[str] = [top for top, _ in pairs]
    groups: Iterable[str] = accumulate(tops, lambda left, top: top or left)  # merged cells
    return [f"{group} {low}".strip() for group, (_, low) in zip(groups, pairs, strict=True)]


def in_step_order(names: list[str]) -> list[str]:
    """Puts the columns t1, t2, ... in that order and last, where they are most of the table."""
    found = {name: match for name in names if (match := NUMBERED.fullmatch(name))}
    prefix = mode(each[1] for each in found.values()) if found else ""
    steps = {name: int(each[2]) for name, each in found.items() if each[1] == prefix}
    ordered = sorted(steps, key=steps.__getitem__)
    counted = sorted(steps.values()) in ([*range(n, n + len(steps))] for n in (0, 1))
    if not counted or len(steps) < 0.75 * len(names) or BACKWARDS.search(prefix):
        return names
    return [name for name in names if name not in steps] + ordered

"""Finds what separates the cells of a text file."""

import csv
import re
from collections import Counter
from itertools import pairwise

from ..numbers import SPELLINGS, is_missing, is_number, undressed

SEPARATORS = "\t;|,"  # a comma comes last, since it also marks decimals
NO_SEPARATOR = "\x1f"
STATED = re.compile(r'"?sep=([,;|\t])"?\s*')  # the first line of a file that is meant for Excel


def find_separator(lines: list[str]) -> str:
    """The separator that splits most rows; among equals, the one that splits them evenly."""

    def fit(separator: str) -> tuple[int, int]:
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return widths.total(), max(widths.values(), default=0)

    fits = {separator: fit(separator) for separator in SEPARATORS}
    best = max(fits, key=fits.__getitem__)
    records = sum(1 for _ in csv.reader(lines, delimiter=best, skipinitialspace=True))
    if 2 * fits[best][0] >= records > 0:
        return NO_SEPARATOR if best == "," and is_under_one_name(lines) else best
    last = lines[-1].split() if lines else []
    numeric = any(map(is_number, last)) and all(is_number(c) or is_missing(c) for c in last)
    return " " if len(last) > 1 and numeric else NO_SEPARATOR


def is_under_one_name(lines: list[str]) -> bool:
    """Whether the commas below a lone name mark decimals, or belong to sentences."""
    name, *cells = (line.strip() for line in lines)
    if "," in name or is_number(name):
        return False
    sentences = not any(re.search(r",(\S| [-+]?\d)", cell) for cell in cells)
    return sentences or all(is_number(cell) or is_missing(cell) for cell in cells)


def is_column_of_numbers(lines: list[str], separator: str, decimal: str | None) -> bool:
    """Whether lines such as `1,234`, `12,5` or `1 234` are one number each, and not two."""
    cells = [undressed(cell) for line in lines if not is_missing(cell := line.strip())]
    if cells and not re.search(r"\d", cells[0]) and separator == " ":
        if len({len(cell.split()) for cell in cells}) == 1:  # a name for each column
            return False
        del cells[0]
    spellings = [SPELLINGS[decimal]] if decimal else SPELLINGS.values()
    if not cells or not any(all(map(spelling.fullmatch, cells)) for spelling in spellings):
        return False
    firsts = [cell.partition(separator)[0] for cell in cells]
    if decimal or len(firsts) < 3 or not all(map(str.isdecimal, firsts)):
        return True
    counts_up = all(int(after) == int(before) + 1 for before, after in pairwise(firsts))
    return not (counts_up and (firsts[0] in ("0", "1") or len(firsts[0]) > 3))  # steps or years

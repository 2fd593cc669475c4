"""Labels and categories that were typed in more than one way."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from unicodedata import normalize

from .header import simple

SLIP_SHARE = 1 / 3  # of the usual spelling's count; a commoner spelling is a class of its own
WHOLE = re.compile(r"(-?\d+)[.,]0+")
SCIENTIFIC = re.compile(r"-?\d\.\d+e[+-]\d+")  # how the archive's .txt files spell a class number

Tell = Callable[[str], object]


def loose(label: str) -> tuple[float, str]:
    """Equal for "1" and "1.0", and for "Yes" and "yes". Sorts numbers first, by value."""
    try:
        number = float(label)
    except ValueError:
        number = math.inf
    if math.isfinite(number):
        return number, ""
    return math.inf, normalize("NFKC", label).strip().casefold()


def label_text(label: object) -> str:
    """A label that was stored as a number, as people write it: 2.0 is "2"."""
    if isinstance(label, bytes):
        return label.decode(errors="replace")
    if isinstance(label, str) and SCIENTIFIC.fullmatch(label):
        label = float(label)
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def respellings(counts: Mapping[str, int], tell: Tell = lambda note: None) -> dict[str, str]:
    """What each slip stands for: `1.0` beside `1`, `TRUE` beside `true`, a rare `Walk`."""
    usual: dict[str, str] = {}
    slips = {}
    for cell, count in Counter(counts).most_common():
        if (whole := WHOLE.fullmatch(cell)) and whole[1] in counts:
            slips[cell] = whole[1]
            continue
        meant = usual.setdefault(key := simple(cell).rstrip("."), cell)
        rare = len(key) > 1 and count <= SLIP_SHARE * counts[meant]
        same = key in ("true", "false", "yes", "no") or cell.split() == meant.split()
        if meant != cell and (rare or same):
            slips[cell] = meant
    for cell, meant in list(slips.items())[:5]:
        tell(f"Reading {cell[:40]!r} as {meant[:40]!r}.")
    return slips


def unify(cells: Iterable[Any], tell: Tell = lambda note: None) -> list[Any]:
    """The cells with their slips respelled. Those that are None stay so."""
    cells = list(cells)
    slips = respellings(Counter(filter(None, cells)), tell)
    return list(map(slips.get, cells, cells))

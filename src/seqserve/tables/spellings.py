"""Labels and categories that were typed in more than one way."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from .header import simple

SLIP_SHARE = 1 / 3  # of the usual spelling's count; a commoner spelling is a class of its own


def unify(cells: Iterable[Any], tell: Callable[[str], object] = lambda note: None) -> list[Any]:
    """Respells a rare `Walk` or `walk.` as the usual `walk`. Cells that are None stay so."""
    cells = list(cells)
    counts, usual, slips = Counter(filter(None, cells)), dict[str, str](), {}
    for cell, count in counts.most_common():
        meant = usual.setdefault(key := simple(cell).rstrip("."), cell)
        if meant != cell and len(key) > 1 and count <= SLIP_SHARE * counts[meant]:
            slips[cell] = meant
    for cell, meant in list(slips.items())[:5]:
        tell(f"Reading {cell[:40]!r} as {meant[:40]!r}.")
    return [slips.get(cell, cell) for cell in cells]

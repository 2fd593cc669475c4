"""Results go to standard output, and progress to standard error. Users' text is never markup."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from rich.console import Console

# A notebook gets plain text too: rich's widgets there need a further package.
plain = partial(
    Console, markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False
)
results, progress = plain(), plain(stderr=True)


def format_score(value: float | None) -> str:
    """Formats a score for a table."""
    if value is None:
        return "undefined"
    if 1e6 <= abs(value) < 1e24:
        return f"{value:,.0f}"
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e6 else f"{value:.4g}"


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lays out a table's lines: its first column to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for name, *cells in rows
    ]


@contextmanager
def silence_progress() -> Iterator[None]:
    """Shows no progress."""
    before, progress.quiet = progress.quiet, True
    try:
        yield
    finally:
        progress.quiet = before

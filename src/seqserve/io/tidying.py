"""Turns a table as it was published into plain rows: no notes, no grids, no bookkeeping."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from ..core.errors import InputError
from .cells import encode_cells, list_strings, row_ids
from .dates import MONTH_NUMBERS
from .numbers import blank_missing, holds_numbers, is_number, match_cells, parse_numbers
from .options import Reading
from .roles import other_columns
from .table import Table, as_arrow, as_numpy, is_text, quote_names, texts_at
from .time_columns import holds_dates
from .times import looks_like_date

# An export is known by the first names. The others describe the query or the cell, not the series.
BOOKKEEPING = {
    ("table", "_time"): ("1", "result", "table", "_start", "_stop"),  # InfluxDB
    ("TIME_PERIOD", "OBS_VALUE"): ("LAST UPDATE", "OBS_FLAG", "OBS_STATUS", "CONF_STATUS"),  # SDMX
    ("REF_DATE", "VALUE"): (  # Statistics Canada
        *("DGUID", "UOM_ID", "SCALAR_ID", "VECTOR", "COORDINATE"),
        *("STATUS", "SYMBOL", "TERMINATED", "DECIMALS"),
    ),
}
NOTE_ROWS = 30  # how many may stand above or below the data
NOTE_COLUMNS = 8
YEAR = r"(?:FY ?)?(?:1[6-9]|20)\d\d(?:[-/]\d\d(?:\d\d)?|\.0)?"
TOTAL = re.compile(
    r"(?i)(grand |overall )?(totals?|totale|totaal|sum|suma|summe|gesamt\w*|ergebnis|result|razem"
    r"|итого|合计|合計):?"
)
PERIODS = {"months": r"\d{4} [A-Z]{3}", "quarters": r"\d{4} Q[1-4]", "years": r"\d{4}"}
QUARTER = re.compile(r"(?i)(?:q|qtr|quarter) ?([1-4])")
CLOCK = re.compile(r"(?i)\d\d?:\d\d(:\d\d)?( ?[ap]m)?( ?- ?\d\d?:\d\d)?")
HOUR = re.compile(r"(?i)(?:h|he|hr|hour)[ _]?(\d\d?)")


@dataclass(frozen=True)
class Grid:
    """A table in which one part of each time stands down a column, and the other across."""

    down: str
    part: Literal["year", "month", "date"]  # what stands down; quarters count as months
    across: Mapping[str, Any]  # each column's time of day, or its months from `count_months`


def tidy_pieces(pieces: Iterator[Table], reading: Reading, lone: bool) -> Iterator[Table]:
    """Tidies each piece as the first one shows that it needs. `lone` allows one target."""
    first = keep_finest_periods(drop_top_notes(next(pieces)))
    named = {first.match(name) for name in (*reading.target, *(reading.id or "").split(","))}
    unused = [
        name
        for marks, names in BOOKKEEPING.items()
        if all(mark in first.columns for mark in marks)
        for name in names
        if name not in named
    ]
    grid = find_grid(first) if lone and first.header and not reading.target else None
    if grid and reading.time and first.match(reading.time) != grid.down:
        grid = None
    empty = True
    for piece in map(drop_total_row, map(drop_end_notes, chain([first], pieces))):
        piece = piece.select(other_columns(piece, unused)) if unused else piece
        piece = unfold_grid(piece, grid) if grid else piece
        if len(piece):
            empty = False
            yield piece
    if empty:
        raise InputError(f"The table holds no values.{first.remarks.explain()}")


def is_data(cell: pa.Array) -> bool:
    """Whether this one cell holds a number or a date."""
    if not is_text(cell):
        return not cell.null_count
    return is_number(text := list_strings(cell)[0]) or looks_like_date(text)


def warn_of_notes(table: Table, row: int) -> None:
    text = next(
        filter(None, (list_strings(each[row : row + 1])[0] for each in table.columns.values()))
    )
    message = f"Notes such as {text[:40]!r} in row {table.rows[row]} were left out."
    table.remarks.warn("notes", message)


def drop_top_notes(table: Table) -> Table:
    """Leaves out rows such as `Unit` and `Release date` between the header and the first time."""
    column = table[table.names[0]]
    if not (table.header and is_text(column)) or len(table.columns) < 2:
        return table
    cells = list_strings(column[: NOTE_ROWS + 3])
    count = next((row for row, cell in enumerate(cells) if re.search(r"\d", cell)), 0)
    timed = (looks_like_date(cell) or re.fullmatch(YEAR, cell) for cell in cells[count:])
    if not 2 <= count <= len(cells) - 3 or not all(timed) or not all(cells[:count]):
        return table
    warn_of_notes(table, 0)
    return table.take(slice(count, None))


def drop_end_notes(table: Table) -> Table:
    """Leaves out last rows that hold no number and no date, such as `Source: ...`."""
    end, columns = len(table), list(table.columns.values())
    while end > max(1, len(table) - NOTE_ROWS) and len(columns) > 1:
        right = (column[end - 1].is_valid for column in columns[NOTE_COLUMNS:])
        left = (is_data(column[end - 1 : end]) for column in columns[:NOTE_COLUMNS][::-1])
        if any(right) or any(left):
            break
        end -= 1
    for row in range(end, len(table)):  # notes follow a blank line, or are a lone phrase
        texts = [
            text for each in columns[:NOTE_COLUMNS] if (text := list_strings(each[row:][:1])[0])
        ]
        lone = len(texts) == 1 and re.search("[ :]|__", texts[0])
        if texts and (lone or table.rows[row] > table.rows[row - 1] + 1):
            warn_of_notes(table, row)
            return table.take(slice(row))
    return table


def drop_total_row(table: Table) -> Table:
    """Leaves out a last row that starts with `Total`, and lacks the date of the row above."""
    column, *others = list(table.columns.values())[:NOTE_COLUMNS]
    if len(table) < 3 or len(table.columns) < 2 or not is_text(column):
        return table
    before, last = list_strings(column[-2:])
    if not TOTAL.fullmatch(last) or last == before:  # which is a series of that name
        return table
    ends = (list_strings(each[-2:]) for each in others)
    above = [before, *(cell for cell, below in ends if not below)]
    if not (re.fullmatch(YEAR, before) or any(map(looks_like_date, above))):
        return table
    table.remarks.warn("notes", f"The row of totals, row {table.rows[-1]}, was left out.")
    return table.take(slice(len(table) - 1))


def keep_finest_periods(table: Table) -> Table:
    """Keeps the finest of years, quarters and months that share a column, as in the ONS's files."""
    column = table[table.names[0]]
    if not is_text(column) or not re.fullmatch(r"\d{4}( Q\d)?", list_strings(column[:1])[0]):
        return table
    kinds = {kind: match_cells(column, pattern) for kind, pattern in PERIODS.items()}
    finest, *others = [kind for kind, rows in kinds.items() if rows.sum() > 1] or [""]
    if not others:
        return table
    message = f"The table has {' and '.join(others)} too. Only its {finest} were read."
    table.remarks.warn("periods", message)
    return table.take(np.flatnonzero(~np.any([kinds[kind] for kind in others], axis=0)))


def count_months(names: Sequence[str]) -> dict[str, int]:
    """Counts the months before each of a whole year's months or quarters. Else gives nothing."""
    months = {name: MONTH_NUMBERS.get(name.lower().rstrip("."), 0) - 1 for name in names}
    quarters = {name: 3 * int(found[1]) - 3 for name in names if (found := QUARTER.fullmatch(name))}
    for counts, needed in ((months, 12), (quarters, 4)):
        counts = {name: count for name, count in counts.items() if count >= 0}
        if len(counts) == len(set(counts.values())) == needed:
            return counts
    return {}


def count_years(names: Iterable[str]) -> dict[str, int]:
    """Counts the months from 1970 to each name of one year, as `2023/24` and unlike `1991-2020`."""
    counts = {}
    for name in names:
        if re.fullmatch(YEAR, name):
            first, *last = map(int, re.findall(r"\d\d+", name))
            if not last or (last[0] - first) % 100 == 1:
                counts[name] = 12 * (first - 1970)
    return counts


def find_grid(table: Table) -> Grid | None:
    """Finds years by months or quarters, either way round, and days by times of day."""
    names, edge = table.names, table.names[:8]
    if not 3 <= len(names) <= 400:
        return None
    months = count_months(names)
    numbered = {name: found[1] for name in names if (found := re.fullmatch(r"M?0?(\d+)", name))}
    if not months and list(numbered.values()) == list(map(str, range(1, 13))):
        months = {name: count for count, name in enumerate(numbered)}
        edge = list(filter(None, [table.match("year")]))
    for name in other_columns(table.select(edge), months) if months else ():
        cells = list_strings(table[name][:20])
        if 2 * sum(bool(re.fullmatch(YEAR, cell)) for cell in cells) > len(cells):
            return Grid(name, "year", months)
    years = count_years(names)
    firsts = {count: name for name, count in reversed(years.items())}
    years = {name: count for name, count in years.items() if firsts[count] == name}
    for name in other_columns(table.select(edge), years) if len(years) > 1 else ():
        if count_months(list_strings(table[name][:200])):
            return Grid(name, "month", years)
    clocks = {name: name for name in names if CLOCK.fullmatch(name)}
    hours = {name: int(found[1]) for name in names if (found := HOUR.fullmatch(name))}
    if len(hours) == 24:  # hour 1 is the one that starts at midnight, unless there is an hour 0
        clocks = {name: f"{hour - min(hours.values()):02}:00" for name, hour in hours.items()}
    for name in other_columns(table.select(edge), clocks) if len(clocks) >= 12 else ():
        if holds_dates(name, table[name]):
            return Grid(name, "date", clocks)
    return None


def unfold_grid(table: Table, grid: Grid) -> Table:
    """Makes a row of each filled cell of a grid. Its totals, down or across, are left out."""
    steps, (codes, distinct) = list(grid.across), encode_cells(table[grid.down])
    texts = [*list_strings(distinct), ""]
    if grid.part == "date":
        down = {text: 0 for text in texts if re.search(r"\d", text)}
    else:
        down = count_years(texts) if grid.part == "year" else count_months(texts)
    kept = np.array([text in down for text in texts])[codes]
    if not kept.all():
        warn_of_notes(table, int(kept.argmin()))
    table, codes = table.take(np.flatnonzero(kept)), codes[kept]
    values, across = parse_numbers(table, steps), grid.across
    rows, places = np.nonzero(~np.isnan(values))
    if grid.part == "date":
        columns = {
            "date": texts_at(texts, codes[rows]),
            "time": texts_at([*across.values()], places),
        }
    else:
        if grid.part == "year":
            across = wrap_fiscal_year(across, texts)
        else:
            down = wrap_fiscal_year(down, steps)
        months = np.array([down.get(text, 0) for text in texts])[codes[rows]]
        months += np.array([*across.values()])[places]
        columns = {"date": as_arrow(months.astype("M8[M]").astype("M8[s]"))}
    before = table.names[: table.names.index(steps[0])]
    others = other_columns(table, (grid.down, *steps))
    labels = table.select(
        name for name in others if name in before or not holds_numbers(table[name])
    )
    labels = labels.take(rows)
    columns |= {"y": as_arrow(values[rows, places])}
    table.remarks.choices["grid"] = f"{quote_names([grid.down])} by {steps[0]!r} to {steps[-1]!r}"
    return replace(labels, columns=labels.columns | columns, wanted_types={})


def wrap_fiscal_year(months: Mapping[str, int], years: Sequence[str]) -> dict[str, int]:
    """Moves January and what follows to the next year, where the months or quarters start later."""
    counts = list(months.values())
    if not counts or not counts[0] or (np.diff(counts) % 12 != 12 // len(counts)).any():
        return dict(months)
    if not any(re.search(r"\d[-/]\d", year) for year in years):
        raise InputError(
            f"The months start with {next(iter(months))!r}, so it is unclear which calendar year "
            "each is in. Write the years as in 2023/24."
        )
    return {name: count + 12 * (count < counts[0]) for name, count in months.items()}


def drop_empty_series(table: Table, steps: Sequence[str], id: Sequence[str]) -> Table:
    """Leaves out the rows with no value in any step, as publishers list countries with no data."""
    empty = np.ones(len(table), bool)
    for name in reversed(steps):
        column = blank_missing(table[name]) if is_text(table[name]) else table[name]
        empty &= as_numpy(column.is_null(nan_is_null=True))
        if not empty.any():
            return table
    if empty.all():
        return table
    examples = row_ids(table.take(np.flatnonzero(empty)[:4]), id)
    table.remarks.warn("empty", f"Rows with no values were left out: {quote_names(examples, 3)}.")
    return table.take(np.flatnonzero(~empty))

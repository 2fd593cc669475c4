"""Turns a table as it was published into plain rows: no notes, no grids, no bookkeeping."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pyarrow as pa

from ..core.arrays import Array
from ..core.errors import InputError
from .cells import encode_cells, row_ids, strings
from .numbers import blank_missing, holds_numbers, is_number, match_cells, numbers
from .options import Reading
from .roles import other_columns
from .table import Table, as_arrow, as_numpy, is_text, quote_names, texts_at
from .times.dates import MONTH_NUMBERS
from .times.finding import holds_dates, looks_like_date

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
    across: dict[str, str]  # each column's part
    parts: tuple[str, str]  # what is down and what is across, such as `year` and `month`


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
    return is_number(text := strings(cell)[0]) or looks_like_date(text)


def warn_of_notes(table: Table, row: int) -> None:
    text = next(filter(None, (strings(each[row : row + 1])[0] for each in table.columns.values())))
    message = f"Notes such as {text[:40]!r} in row {table.rows[row]} were left out."
    table.remarks.warn("notes", message)


def drop_top_notes(table: Table) -> Table:
    """Leaves out rows such as `Unit` and `Release date` between the header and the first time."""
    column = table[table.names[0]]
    if not (table.header and is_text(column)) or len(table.columns) < 2:
        return table
    cells = strings(column[: NOTE_ROWS + 3])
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
        texts = [text for each in columns[:NOTE_COLUMNS] if (text := strings(each[row:][:1])[0])]
        lone = len(texts) == 1 and re.search("[ :]|__", texts[0])
        if texts and (lone or table.rows[row] > table.rows[row - 1] + 1):
            warn_of_notes(table, row)
            return table.take(slice(row))
    return table


def drop_total_row(table: Table) -> Table:
    """Leaves out a last row that has `Total` in place of its date."""
    column = table[table.names[0]]
    if len(table) < 3 or len(table.columns) < 2 or not is_text(column):
        return table
    before, last = strings(column[-2:])
    if not (TOTAL.fullmatch(last) and (looks_like_date(before) or re.fullmatch(YEAR, before))):
        return table
    table.remarks.warn("notes", f"The row of totals, row {table.rows[-1]}, was left out.")
    return table.take(slice(len(table) - 1))


def keep_finest_periods(table: Table) -> Table:
    """Keeps the finest of years, quarters and months that share a column, as in the ONS's files."""
    column = table[table.names[0]]
    if not is_text(column) or not re.fullmatch(r"\d{4}( Q\d)?", strings(column[:1])[0]):
        return table
    kinds = {kind: match_cells(column, pattern) for kind, pattern in PERIODS.items()}
    finest, *others = [kind for kind, rows in kinds.items() if rows.sum() > 1] or [""]
    if not others:
        return table
    message = f"The table has {' and '.join(others)} too. Only its {finest} were read."
    table.remarks.warn("periods", message)
    return table.take(np.flatnonzero(~np.any([kinds[kind] for kind in others], axis=0)))


def name_parts(names: Sequence[str]) -> tuple[str, dict[str, str]]:
    """Which of these names are months or quarters, and the number of each. Else nothing."""
    months = {name: MONTH_NUMBERS.get(name.lower().rstrip("."), 0) for name in names}
    quarters = {name: int(match[1]) for name in names if (match := QUARTER.fullmatch(name))}
    for part, found, least in (("month", months, 12), ("quarter", quarters, 4)):
        found = {name: number for name, number in found.items() if number}
        if len(found) == len(set(found.values())) == least:
            return part, {name: str(number) for name, number in found.items()}
    return "", {}


def find_grid(table: Table) -> Grid | None:
    """Finds years by months or quarters, either way round, and days by times of day."""
    names, edge = table.names, table.names[:8]
    if not 3 <= len(names) <= 400:
        return None
    part, across = name_parts(names)
    numbered = {name: found[1] for name in names if (found := re.fullmatch(r"M?0?(\d+)", name))}
    if not across and list(numbered.values()) == list(map(str, range(1, 13))):
        part, across, edge = "month", numbered, list(filter(None, [table.match("year")]))
    for name in other_columns(table.select(edge), across) if across else ():
        cells = strings(table[name][:20])
        if 2 * sum(bool(re.fullmatch(YEAR, cell)) for cell in cells) > len(cells):
            return Grid(name, across, ("year", part))
    years = {name: name for name in names if re.fullmatch(YEAR, name) and not looks_like_date(name)}
    for name in other_columns(table.select(edge), years) if len(years) > 1 else ():
        if part := name_parts(list(dict.fromkeys(strings(table[name][:200]))))[0]:
            return Grid(name, years, (part, "year"))
    clocks = {name: name for name in names if CLOCK.fullmatch(name)}
    hours = {name: int(found[1]) for name in names if (found := HOUR.fullmatch(name))}
    if len(hours) == 24:  # hour 1 is the one that starts at midnight, unless there is an hour 0
        clocks = {name: f"{hour - min(hours.values()):02}:00" for name, hour in hours.items()}
    for name in other_columns(table.select(edge), clocks) if len(clocks) >= 12 else ():
        if holds_dates(name, table[name]):
            return Grid(name, clocks, ("date", "time"))
    return None


def unfold_grid(table: Table, grid: Grid) -> Table:
    """Makes a row of each filled cell of a grid. Its totals, down or across, are left out."""
    steps, (down, across) = list(grid.across), grid.parts
    codes, distinct = encode_cells(table[grid.down])
    texts = [*strings(distinct), ""]
    if down == "year":
        known = [bool(re.fullmatch(YEAR, text)) for text in texts]
    elif down == "date":
        known = [bool(re.search(r"\d", text)) for text in texts]
    else:
        known = list(map(name_parts(texts)[1].__contains__, texts))
    kept = np.array(known)[codes]
    if not kept.all():
        warn_of_notes(table, int(kept.argmin()))
    table, codes = table.take(np.flatnonzero(kept)), codes[kept]
    values = numbers(table, steps)
    rows, places = np.nonzero(~np.isnan(values))
    times = {down: (texts, codes[rows]), across: (list(grid.across.values()), places)}
    if down == "date":
        columns = {part: texts_at(*each) for part, each in times.items()}
    else:
        columns = {"date": first_days(times, across if down == "year" else down)}
    before = table.names[: table.names.index(steps[0])]
    others = other_columns(table, (grid.down, *steps))
    labels = table.select(
        name for name in others if name in before or not holds_numbers(table[name])
    )
    labels = labels.take(rows)
    columns |= {"y": as_arrow(values[rows, places])}
    table.remarks.choices["grid"] = f"{quote_names([grid.down])} by {steps[0]!r} to {steps[-1]!r}"
    return replace(labels, columns=labels.columns | columns, wanted_types={})


def first_days(times: dict[str, tuple[list[str], Array]], part: str) -> pa.Array:
    """The first day of each month or quarter. `times` has each part's texts, and their places."""
    (years, year_places), (texts, places) = times["year"], times[part]
    named = name_parts(texts)[1]
    counts = np.array([int(named.get(text, text if text.isdecimal() else 0)) for text in texts])
    starts = np.array([int(found[0]) if (found := re.search(r"\d{4}", y)) else 0 for y in years])
    order = counts[counts > 0]
    wraps = part == "month" and order[0] > 1 and (np.diff(order) % 12 == 1).all()
    if wraps and not any(re.search(r"\d[-/]\d", year) for year in years):
        raise InputError(
            f"The months start with {texts[counts.nonzero()[0][0]]!r}, so it is unclear which "
            "calendar year each is in. Write the years as in 2023/24."
        )
    months = (counts - 1) * (3 if part == "quarter" else 1) + 12 * (wraps & (counts < order[0]))
    first = (12 * (starts[year_places] - 1970) + months[places]).astype("M8[M]")
    return as_arrow(first.astype("M8[s]"))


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

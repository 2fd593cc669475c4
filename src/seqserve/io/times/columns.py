"""Times that a table holds in its header, or in one or more of its Arrow columns.

Python sees each distinct spelling once, and plain ISO 8601 never. Each series is read as it would
be in a table of its own: `01/02/2024` means what its other cells show, and never what a
neighbour's show. So a column is parsed once as a whole, and then the series that might read
otherwise alone are parsed again, once for each distinct run of cells.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.arrays import Array
from ...core.calendar import day_of_month, local_days, month_of
from ...core.errors import InputError, quote_value
from ...core.times import DAY, MOMENT, SECOND, Times
from ..cells import row_codes
from ..numbers import MISSING
from ..options import Reading
from ..table import Table, as_numpy, one_array, simplify_name
from .dates import (
    MONTH_NUMBERS,
    USUAL_MIDDLE,
    CellError,
    as_times,
    calendar_days,
    expand_years,
    make_spelling_error,
    no_such_week,
    no_time,
    ordinal_days,
    parse_numbers,
    week_days,
)
from .texts import (
    FIRST_MOMENT,
    LAST_MOMENT,
    NUMBER,
    count_from_midnight,
    find_zone,
    in_zone,
    localize,
    looks_like_date,
    make_skipped_time_error,
    parse_clock_numbers,
    parse_clocks,
    parse_iso,
    parse_texts,
    round_times,
    split_time,
)

TIME_NAMES = ("ds", "timestamp", "datetime", "date", "time")
STEP_NAMES = ("t", "step", "period", "epoch", "timeidx", "year", "month", "week", "day", "hour")
TIME_PARTS = ("year", "quarter", "month", "week", "day", "hour", "minute", "second")
SHORT = {
    **dict.fromkeys(("yr", "fy", "jahr"), "year"),
    **dict.fromkeys(("qtr", "fq", "quartal"), "quarter"),
    **dict.fromkeys(("mth", "monat", "yyyymm", "yearmonth", "ym", "yrmo"), "month"),
    **dict.fromkeys(("periode", "periodo", "fiscper", "0fiscper"), "period"),
    **dict.fromkeys(("wk", "kw", "cw", "woche", "yyyyww", "yearweek", "weekofyear"), "week"),
    **dict.fromkeys(("hr", "he", "hourending"), "hour"),
    **dict.fromkeys(("ds", "dt", "datetime", "datum", "yyyymmdd"), "date"),
    **dict.fromkeys(("timestamp", "ts", "epoch", "unix"), "time"),
}
YEAR_NAMES = ("yyyy", "año", "ano", "anno", "année", "annee", "jaar", "rok", "år")
# Each may also name a measurement, as `mm` of rain does, so its cells must fit the part too.
LOOSE_PARTS = {
    "yy": "year",
    **dict.fromkeys(("mm", "mo", "mon", "mes", "mês", "mese", "mois", "maand"), "month"),
    **dict.fromkeys(("dd", "dy", "tag", "dia", "día", "giorno", "jour", "dag"), "day"),
    **dict.fromkeys(("hh", "hora", "ora", "heure", "stunde", "uur"), "hour"),
    "ww": "week",
}
WITHIN_YEAR = {
    **LOOSE_PARTS,
    **dict.fromkeys(("doy", "dayofyear", "julianday"), "ordinal"),
    "period": "period",
}
PART = re.compile(r"(?:iso|fiscal|financial|calendar|0?cal)?(.+?)(?:number|num|no\.?|nr\.?)?")
WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def time_part(name: str) -> str | None:
    """The part of a time that the name stands for, as `week` for `ISO week no`."""
    found = PART.fullmatch(simplify_name(name))
    part = "year" if simplify_name(name) in YEAR_NAMES else found and SHORT.get(found[1], found[1])
    return part if part in TIME_PARTS else None


def part_beside_year(name: str) -> str | None:
    """Finds the date part that a name means beside a year, where `period` and `mm` count too."""
    found = PART.fullmatch(simplify_name(name))
    return time_part(name) or (WITHIN_YEAR.get(found[1]) if found else None)


def named_unit(name: str) -> str:
    """The word for a time that the name holds, such as `date` or `month`; else ''."""
    words = [simplify_name(name), time_part(name), *map(str.lower, WORDS.findall(name[:200]))]
    meant = {SHORT.get(word, word) for word in words if word}
    units = ("date", "week", "month", "quarter", "period", "year", "time")
    return next((unit for unit in units if unit in meant), "")


OLD_PERIODS = {"A": "Y", "H": "h", "T": "min", "S": "s"}  # as pandas 1 named them in files

Column = Any  # a pyarrow Array or ChunkedArray
Parsed = TypeVar("Parsed", Times, Array)


def is_numeric(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    )


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_moment(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def is_clock(kind: pa.DataType) -> bool:
    return bool(pa.types.is_time(kind) or pa.types.is_duration(kind))


def unwrap_column(column: Column) -> Column:
    """Periods as their starts, and a dictionary as its values."""
    if getattr(column.type, "extension_name", "") == "pandas.period":
        frequency = json.loads(column.type.__arrow_ext_serialize__())["freq"]
        chunks = [chunk.storage for chunk in getattr(column, "chunks", [column])]
        return period_starts(pa.chunked_array(chunks, pa.int64()), frequency)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    return column.cast(pa.large_string()) if column.type == pa.string_view() else column


def period_starts(ordinals: Column, frequency: str) -> pa.Array:
    """The first moments of pandas' periods, which a file stores as counts from 1970."""
    import pandas as pd

    alias = re.sub(r"(?<![^\d])[AHTS]\b", lambda old: OLD_PERIODS[old[0]], frequency)
    try:
        counts = ordinals.fill_null(pd.NaT.value).to_numpy()
        return pa.array(pd.PeriodIndex.from_ordinals(counts, freq=alias).to_timestamp())
    except (ValueError, OverflowError):
        message = f"Periods of {quote_value(frequency)} are not known. Save them as timestamps."
        raise InputError(message) from None


def require_values(column: Column) -> Column:
    """The unwrapped column, if each of its rows has one value."""
    column = unwrap_column(column)
    if column.null_count:
        raise no_time(np.asarray(column.is_null()).argmax())
    if pa.types.is_nested(column.type):
        raise make_spelling_error(0, column[0].as_py())
    return column


def parse_distinct(column: Column, parse: Callable[[Column], Parsed]) -> Parsed:
    """Parses a column's distinct values, and gives each row its result."""
    encoded = one_array(column).dictionary_encode()
    which: Array = as_numpy(encoded.indices)
    try:
        return parse(encoded.dictionary)[which]
    except CellError as error:
        raise CellError((which == error.position).argmax(), str(error)) from None


def as_texts(column: Column) -> Column:
    try:
        return column.cast(pa.large_string())
    except pa.ArrowException:
        raise make_spelling_error(0, column[0].as_py()) from None


def texts_of(column: Column) -> list[str]:
    return list(as_texts(column).to_pylist())


def read_column(column: Column, unit: str = "", date_format: str | None = None) -> Times:
    """Reads one column. `unit` is what its name says that the times are, such as `week`."""
    column = require_values(column)
    if is_moment(column.type):
        return read_moments(column)
    if pa.types.is_duration(column.type):  # since the start of a recording
        return Times.from_naive(microseconds(column) / SECOND)
    if is_numeric(column.type) and not date_format:
        column = column.cast(pa.float64(), safe=False)
        return parse_distinct(column, lambda each: parse_numbers(as_numpy(each), unit))
    if is_text(column.type) and not date_format and (times := read_iso(column)):
        return times
    return parse_distinct(column, lambda each: parse_texts(texts_of(each), unit, date_format))


def read_moments(column: Column) -> Times:
    zone = getattr(column.type, "tz", None)
    instants = as_numpy(column.cast(pa.timestamp("us", zone), safe=False))
    ticks = instants.view(np.int64)
    if ticks.min() < FIRST_MOMENT or ticks.max() >= LAST_MOMENT:
        at = ((ticks < FIRST_MOMENT) | (ticks >= LAST_MOMENT)).argmax()
        raise make_spelling_error(at, str(instants[at]))
    return Times.from_naive(instants) if zone is None else in_zone(instants, find_zone(zone))


def read_iso(column: Column) -> Times | None:
    """Gives `parse_iso` the bytes of a column of whole dates that are all equally long."""
    column = one_array(column)
    kind = np.dtype(np.int64 if column.type == pa.large_string() else np.int32)
    _, ends, data = column.buffers()
    ends = np.frombuffer(ends, kind, len(column) + 1, column.offset * kind.itemsize)
    if (width := ends[1] - ends[0]) < len("2024-01-31") or (np.diff(ends) != width).any():
        return None
    return parse_iso(data[ends[0] : ends[-1]].to_pybytes(), len(column))


def microseconds(column: Column) -> Array:
    kind = pa.time64("us") if pa.types.is_time(column.type) else pa.duration("us")
    return as_numpy(column.cast(kind, safe=False).cast(pa.int64()))


def read_clocks(column: Column) -> Array:
    """int64: the microseconds since midnight that a column of clocks or hours holds."""
    column = require_values(column)
    if is_clock(column.type):
        return microseconds(column)
    if is_moment(column.type):  # a spreadsheet's clock lies on a day that means nothing
        return np.asarray(read_moments(column).wall.view(np.int64) % DAY)
    return parse_distinct(column, parse_clock_cells)


def parse_clock_cells(distinct: Column) -> Array:
    texts = [text.strip() for text in texts_of(distinct)]
    if all(map(NUMBER.fullmatch, texts)):
        return parse_clock_numbers(np.array([float(text.replace(",", ".")) for text in texts]))
    return parse_clocks(texts)


COUNT = re.compile(r"[a-z .]{0,9}(\d{1,4})(?:\.0+)?([-/]\d{2,4})?")  # Q1, Week 5, FY2023-24
PERIOD_NUMBER = re.compile(r"[A-Za-z ]{0,7}\d\d?(\.0)?")


def read_parts(columns: Mapping[str, Column], zone: str | None) -> Times:
    found = find_parts(columns, checked=False).items()
    named = {part: (name, require_values(columns[name])) for part, name in found}
    if "year" not in named:
        raise InputError(
            f"The time columns {quote_value(list(columns))} need a year. Add it to --time."
        )
    if "month" in named:
        check_calendar_year(*named["year"], named["month"][1])
    clocks = read_clocks(named.pop("hour")[1]) if "hour" in named else np.zeros(1, np.int64)
    parts = {part: parse_distinct(column, parse_counts) for part, (_, column) in named.items()}
    year = parts["year"] if parts["year"].max() > 99 else expand_years(parts["year"])
    if "period" in parts:
        periods = parts.pop("period")
        count = periods_a_year(year, periods, str(named["period"][1][0].as_py()))
        if count in (52, 53):
            parts["week"] = periods
        elif 12 % count == 0:
            parts["month"] = 12 // count * (periods - 1) + 1
        else:  # such as 13 of four weeks, whose dates are not known
            return Times.from_naive(year + (periods - 1) / count)
    if "ordinal" in parts:
        days, exists = ordinal_days(year, parts["ordinal"])
    elif "week" in parts and not parts.keys() >= {"month", "day"}:
        days, exists = week_days(year, parts["week"], parts.get("day", 1))
        if not exists[at := exists.argmin()]:
            raise no_such_week(at, f"{year[at]}-W{parts['week'][at]:02}")
    elif "day" in parts and not parts.keys() & {"month", "quarter"}:
        days, exists = ordinal_days(year, parts["day"])
    else:
        month = parts.get("month", 3 * parts.get("quarter", 1) - 2)
        days, exists = calendar_days(year, month, parts.get("day", 1))
    if "hour" in map(part_beside_year, columns):
        clocks = count_from_midnight(days, clocks, zone)
    clocks = clocks + (60 * parts.get("minute", 0) + parts.get("second", 0)) * SECOND
    if not (exists := exists & (clocks <= DAY)).all():
        at = exists.argmin()
        raise make_spelling_error(at, " ".join(str(each[at]) for each in parts.values()))
    return as_times(days, clocks)


PART_RANGES = {
    "year": (0, 2099),
    "month": (1, 12),
    "week": (1, 53),
    "day": (1, 31),
    "hour": (0, 25),
}


def fits_part(name: str, column: Column) -> bool:
    """Whether a column with one of the `LOOSE_PARTS` for a name holds that part. Others do."""
    if (part := LOOSE_PARTS.get(simplify_name(name))) is None:
        return True
    try:
        counts = parse_counts(head(column).unique())
    except CellError:
        return False
    least, most = PART_RANGES[part]
    return bool(len(counts) and least <= counts.min() and counts.max() <= most)


def find_parts(columns: Mapping[str, Column], *, checked: bool) -> dict[str | None, str]:
    """Names the first column for each part of a time. If `checked`, its cells must fit."""
    parts: dict[str | None, str] = {}
    for name, column in columns.items():
        if (
            simplify_name(name) == "mm"
            and "month" in parts
            and simplify_name(parts.get("hour")) == "hh"
        ):
            parts.setdefault("minute", name)
        elif not checked or fits_part(name, column):
            parts.setdefault(part_beside_year(name), name)
    return parts


def restarts_yearly(years: Column, periods: Column) -> bool:
    """Whether these are numbers within a year, and not amounts, categories or one long count."""
    pairs = set(zip(years.to_pylist(), map(str, periods.to_pylist()), strict=False))
    own_years, own_periods = map(set, zip(*pairs, strict=True))
    numbered = all(PERIOD_NUMBER.fullmatch(each) for each in own_periods)
    return (
        numbered and len(own_periods) > 1 and (len(own_years) == 1 or len(own_periods) < len(pairs))
    )


def periods_a_year(years: Array, periods: Array, first: str) -> int:
    """How many periods make a year: 12 for `M01` and for a part of one year."""
    most = int(periods.max())
    if first[:1] in "Mm":
        return 12
    return most if most > 12 or (most in (2, 4) and np.ptp(years)) else 12


def parse_counts(distinct: Column) -> Array:
    found = []
    for position, text in enumerate(texts_of(distinct)):
        word = text.strip().lower().rstrip(".")
        count = COUNT.fullmatch(word)
        if count is None and word not in MONTH_NUMBERS:
            raise make_spelling_error(position, text)
        found.append(int(count[1]) if count else MONTH_NUMBERS[word])
    return np.array(found)


def check_calendar_year(name: str, years: Column, months: Column) -> None:
    """Refuses named months of a fiscal year, in which January may come before April or after."""
    year, month = str(years[0].as_py()), str(months[0].as_py())
    fiscal = re.search(r"^(fy|fiscal|financial)", name, re.IGNORECASE) or re.search("[-/Ff]", year)
    if fiscal and month.strip().lower() in MONTH_NUMBERS:
        raise CellError(
            0,
            f"has {quote_value(month)} of the fiscal year {quote_value(year)}, whose first month "
            "is not known. Give calendar years, or number the months from the start of the fiscal "
            "year.",
        )


def header_times(names: list[str], reading: Reading) -> Times | None:
    """The times of a table with one step a column. None if the names only count the steps."""
    try:
        return finish_times(parse_texts(names, date_format=reading.date_format), reading)
    except CellError as error:
        if not any(mark in names[-1] for mark in "-/. "):
            return None  # V1, V2, ...
        raise InputError(f"The name of column {names[error.position]!r} {error}") from None


def table_times(
    columns: Mapping[str, Column],
    reading: Reading,
    row_name: Callable[[int], object] = lambda row: row + 1,
) -> Times:
    """The times in one column, in a date and a clock column, or in columns of year, month, ..."""
    if not len(next(iter(columns.values()))):
        return Times.from_naive(np.empty(0, MOMENT))
    try:
        return finish_times(read_columns(columns, reading), reading)
    except CellError as error:
        raise InputError(name_cell(error, columns, row_name(error.position))) from None


def name_cell(error: CellError, names: Iterable[str], row: object) -> str:
    return f"Row {row}, column {', '.join(map(repr, names))} {error}"


def finish_times(times: Times, reading: Reading) -> Times:
    """Rounds one series' times, and puts them in the stated zone."""
    starts = np.zeros(1, np.intp)
    times, skipped = localize(round_times(times, starts), reading.time_zone, starts)
    if len(skipped):
        raise make_skipped_time_error(times, skipped[0])
    return times


def read_columns(columns: Mapping[str, Column], reading: Reading) -> Times:
    """Reads the times as they are written, before any rounding or change of zone."""
    (name, first), *others = columns.items()
    date_format = reading.date_format
    if not others:
        return read_column(first, named_unit(name), date_format)
    if all(map(part_beside_year, columns)) and not holds_dates(name, first, years=False):
        return read_parts(columns, reading.time_zone)
    if len(others) == 1 and not holds_dates(name, first) and holds_dates(*others[0]):
        (name, first), others = others[0], [(name, first)]
    clocks = dict(others)
    has_clock = date_format and any(code in date_format for code in ("%H", "%I"))
    if (len(clocks) == 1 or are_parts(clocks)) and (is_moment(first.type) or not has_clock):
        days = read_column(first, "date", date_format)
        if days.dated and days.zone is None and not split_time(str(others[0][1][0]))[2]:
            clock = others[0][1] if len(clocks) == 1 else join_cells(clocks, ":", width=2)
            whole = days.ticks // DAY
            return as_times(
                whole, count_from_midnight(whole, read_clocks(clock), reading.time_zone)
            )
    return read_column(join_cells(columns, " "), date_format=date_format)


def are_parts(columns: Mapping[str, Column]) -> bool:
    return list(map(time_part, columns)) in (["hour", "minute"], ["hour", "minute", "second"])


def join_cells(columns: Mapping[str, Column], mark: str, width: int = 0) -> Column:
    """Each row's cells as one text, with zeros before those that are not `width` long."""
    texts = [pc.utf8_lpad(as_texts(unwrap_column(each)), width, "0") for each in columns.values()]
    return pc.binary_join_element_wise(*texts, pa.scalar(mark, pa.large_string()))


def head(column: Column) -> Column:
    return unwrap_column(column.slice(0, SAMPLE)).drop_null()


def first_texts(column: Column, count: int = 5) -> list[str]:
    sample = head(column)
    if is_moment(sample.type):
        return [str(each) for each in np.asarray(sample.slice(0, count))]
    cells = (str(cell).strip() for cell in sample.slice(0, 8 * count).to_pylist())
    return list(islice((cell for cell in cells if cell.lower() not in MISSING), count))


def holds_dates(name: str, column: Column, *, years: bool = True) -> bool:
    """Whether a column has a type of dates or spells them. Fiscal years count with `years`."""
    kind = head(column).type
    if not is_text(kind):
        return is_moment(kind)
    cells = first_texts(column)
    if not years and time_part(name) == "year" and all(map(FISCAL_YEAR.fullmatch, cells)):
        return False
    return 2 * sum(map(looks_like_date, cells)) > len(cells)


SAMPLE = 200  # rows


FISCAL_YEAR = re.compile(r"(FY ?)?\d+([-/]\d+)?", re.IGNORECASE)


FIRST_FAILURES = 16  # if this many series fail before one is read, the format is at fault
MAX_FAILURES = 1000  # each costs a few more parses


def read_series_times(
    table: Table, offsets: Array, values: Array, reading: Reading
) -> tuple[Times, Array, dict[int, str]]:
    """Returns each row's time, a mask of the rows to keep, and the fault of each bad series.

    `table` has the time columns, with each series' rows between two `offsets`. A row that has
    no `values` is dropped if the clocks skip its time.
    """
    reader = SeriesTimes(table, offsets, reading)
    reader.read(0, len(offsets) - 1)
    starts = offsets[:-1]
    times, skipped = localize(round_times(reader.join(), starts), reading.time_zone, starts)
    kept = np.ones(len(table), bool)
    kept[skipped] = False
    owners = starts.searchsorted(skipped, "right") - 1
    wrong = ~np.isnan(values[skipped]).all(1) | ~np.logical_or.reduceat(kept, starts)[owners]
    for series, at in zip(*np.unique(owners[wrong], return_index=True), strict=True):
        reader.note(int(series), make_skipped_time_error(times, skipped[wrong][at]), 0)
    if len(reader.faults) == len(starts):
        reader.fail()
    for series in reader.faults:
        kept[offsets[series] : offsets[series + 1]] = False
    return times, kept, reader.faults


@dataclass
class SeriesTimes:
    """Reads runs of series together, and halves a run that fails until its bad series are found."""

    table: Table
    offsets: Array
    reading: Reading
    parts: list[tuple[int, int, Times]] = field(default_factory=list)  # of the series [first, stop)
    faults: dict[int, str] = field(default_factory=dict)
    failures: int = 0

    def parse(self, first: int, stop: int) -> Times | CellError:
        rows = self.table.take(slice(self.offsets[first], self.offsets[stop]))
        try:
            return read_columns(rows.columns, self.reading)
        except CellError as error:
            return error

    def note(self, series: int, error: CellError, start: int) -> None:
        row = self.table.rows[start + error.position]
        self.faults.setdefault(series, name_cell(error, self.table.names, row))

    def fail(self) -> None:
        raise InputError(self.faults[min(self.faults)])

    def read(self, first: int, stop: int) -> None:
        found = self.parse(first, stop)
        if isinstance(found, Times):
            self.parts.append((first, stop, found))
            if stop - first > 1:
                self.read_doubtful(first, stop, found)
        elif stop - first > 1:
            self.read(first, middle := (first + stop) // 2)
            self.read(middle, stop)
        else:
            self.note(first, found, self.offsets[first])
            self.failures += 1
            if self.failures >= (MAX_FAILURES if self.parts else FIRST_FAILURES):
                self.fail()

    def read_doubtful(self, first: int, stop: int, together: Times) -> None:
        """Reads alone the series whose cells could mean something else than they do `together`."""
        rows = self.table.take(slice(self.offsets[first], self.offsets[stop]))
        offsets = self.offsets[first : stop + 1] - self.offsets[first]
        doubtful = find_doubtful(rows, offsets[:-1], together, self.reading.date_format)
        codes = row_codes(rows, rows.names) if doubtful.any() else offsets
        known: dict[bytes, Times | CellError | None] = {}  # None where it reads the same
        for index in np.flatnonzero(doubtful).tolist():
            series, own = first + index, slice(offsets[index], offsets[index + 1])
            if (key := codes[own].tobytes()) not in known:
                found = self.parse(series, series + 1)
                same = isinstance(found, Times) and is_same(found, together[own])
                known[key] = None if same else found
            if isinstance(alone := known[key], Times):
                self.parts.append((series, series + 1, alone))
            elif alone is not None:
                self.note(series, alone, self.offsets[series])

    def join(self) -> Times:
        """The times of all rows. A series with another kind than the longest one gets a fault."""
        if not self.parts:
            self.fail()
        if len(self.parts) == 1 and len(self.parts[0][2]) == len(self.table):
            return self.parts[0][2]
        kinds = np.full(len(self.offsets) - 1, "", object)
        for first, stop, times in self.parts:  # a later part overrules an earlier one
            kinds[first:stop] = name_kind(times)
        kinds[list(self.faults)] = ""
        usual = kinds[(np.diff(self.offsets) * (kinds != "")).argmax()]
        for series in np.flatnonzero((kinds != usual) & (kinds != "")).tolist():
            message = f"holds {kinds[series]}, and other series have {usual}. Give them one kind."
            self.note(series, CellError(0, message), self.offsets[series])
        alike = [part for part in self.parts if name_kind(part[2]) == usual] or self.parts[:1]
        sample, zones = alike[0][2], {times.zone for _, _, times in alike}
        instants, wall = (np.full(len(self.table), sample.instants[0]) for _ in range(2))
        for first, stop, times in alike:
            rows = slice(self.offsets[first], self.offsets[stop])
            instants[rows], wall[rows] = times.instants, times.wall
        zone = sample.zone if len(zones) == 1 else UTC
        return Times(instants, instants if zone is None else wall, zone, sample.epoch)


def name_kind(times: Times) -> str:
    if times.epoch:
        return f"Unix times at {times.epoch:,} a second"
    if not times.dated:
        return "plain numbers"
    return "dates with no offset" if times.zone is None else "dates with an offset"


def is_same(one: Times, other: Times) -> bool:
    return name_kind(one) == name_kind(other) and np.array_equal(one.instants, other.instants)


def find_doubtful(table: Table, starts: Array, times: Times, date_format: str | None) -> Array:
    """[series]: whether its cells might read otherwise alone than as these `times` of all."""
    doubtful = np.ones(len(starts), bool)
    column, *others = map(unwrap_column, table.columns.values())
    if others:
        return doubtful
    if is_moment(column.type) or is_clock(column.type):
        return ~doubtful
    if not times.dated:  # small whole numbers spell no date
        return doubtful & bool(times.ticks.max() >= 1000 or (times.ticks % 1).any())
    day, _, zone = split_time(texts_of(column[:1])[0].strip())
    if times.epoch or (zone.isalpha() and zone not in ("Z", "UTC")):
        return doubtful
    widths = [len(digits) for digits in re.findall(r"\d+", day)]
    whole_year, lettered = max(widths, default=0) >= 4, any(map(str.isalpha, day))
    if whole_year and (date_format or lettered or (len(widths) == 3 and widths[0] == 4)):
        return ~doubtful
    days = local_days(times)
    years = 1970 + np.array([days.min(), days.max()]) / 365.25
    usual_century = years[0] > USUAL_MIDDLE and years[1] < min(USUAL_MIDDLE + 100, years[0] + 50)
    if not (whole_year or usual_century):
        return doubtful
    # Months could be fiscal years such as 2011-12, but not with two of them in one year.
    if len(widths) + lettered < 3 and widths != [8]:
        own = month_of(days) // 12
        span = np.maximum.reduceat(own, starts) - np.minimum.reduceat(own, starts)
        monthly = (whole_year or day[:1].isalpha()) and (day_of_month(days) == 1).all()
        return np.asarray(np.diff(starts, append=len(days)) <= span + 1) if monthly else doubtful
    # A day past the 12th is no month, and nearly all the days of a month are no years.
    seen = np.bitwise_or.reduceat(1 << day_of_month(days), starts)
    return np.asarray(seen >> 13 == 0 if whole_year else np.bitwise_count(seen) < 28)

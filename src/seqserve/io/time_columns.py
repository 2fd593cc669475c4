"""Times that a table holds in its header, or in one or more of its Arrow columns.

Python sees each distinct spelling once, and plain ISO 8601 never. Each series is read as it would
be in a table of its own: `01/02/2024` means what its other cells show, and never what a
neighbour's show. So a column is parsed once as a whole, and then the series that might read
otherwise alone are parsed again, once for each distinct run of cells.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.arrays import Array
from ..core.calendar import day_of_month, month_of
from ..core.errors import InputError, quote_value
from ..core.times import DAY, MOMENT, SECOND, Times
from .cells import row_codes
from .dates import (
    MONTH_NUMBERS,
    NO_SUCH_WEEK,
    NO_TIME,
    USUAL_MIDDLE,
    CellError,
    SpellingError,
    add_clocks,
    expand_years,
    make_days,
    parse_numbers,
)
from .numbers import is_missing
from .options import Reading
from .table import Table, as_numpy, is_text, quote_names, simplify_name, text_array
from .times import (
    count_from_midnight,
    find_zone,
    localize,
    looks_like_date,
    parse_clocks,
    parse_iso,
    parse_texts,
    round_times,
    split_time,
)

TIME_PARTS = ("year", "quarter", "month", "week", "day", "hour", "minute", "second")
SHORT = {
    **dict.fromkeys(("yr", "fy", "yyyy", "jahr", "año", "ano", "anno", "année", "annee"), "year"),
    **dict.fromkeys(("jaar", "rok", "år"), "year"),
    **dict.fromkeys(("qtr", "fq", "quartal"), "quarter"),
    **dict.fromkeys(("mth", "monat", "yyyymm", "yearmonth", "ym", "yrmo"), "month"),
    **dict.fromkeys(("periode", "periodo", "fiscper", "0fiscper"), "period"),
    **dict.fromkeys(("wk", "kw", "cw", "woche", "yyyyww", "yearweek", "weekofyear"), "week"),
    **dict.fromkeys(("hr", "he", "hourending"), "hour"),
    **dict.fromkeys(("ds", "dt", "datetime", "datum", "yyyymmdd"), "date"),
    **dict.fromkeys(("timestamp", "ts", "epoch", "unix"), "time"),
}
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
PART_RANGES = {
    "year": (0, 2099),
    "month": (1, 12),
    "week": (1, 53),
    "day": (1, 31),
    "hour": (0, 25),
}
COUNT = re.compile(r"[a-z .]{0,9}(\d{1,4})(?:\.0+)?([-/]\d{2,4})?")  # Q1, Week 5, FY2023-24
FISCAL_YEAR = re.compile(r"(FY ?)?\d+([-/]\d+)?", re.IGNORECASE)

YEARS_1_TO_9999 = np.array(["0001", "10000"], MOMENT)
SAMPLE = 200  # rows that show what a column holds
FIRST_FAILURES = 16  # if this many series fail before one is read, the format is at fault
MAX_FAILURES = 1000  # each costs a few more parses

Cells = Mapping[str, pa.Array]
Parsed = TypeVar("Parsed", Times, Array)


def time_part(name: str, *, beside_year: bool = False) -> str | None:
    """Finds the part of a time that a name stands for, as `week` for `ISO week no`.

    Beside a year, names such as `period` and `mm` count too.
    """
    word = found[1] if (found := PART.fullmatch(simplify_name(name))) else ""
    if (part := SHORT.get(word, word)) in TIME_PARTS:
        return part
    return WITHIN_YEAR.get(word) if beside_year else None


def named_unit(name: str) -> str:
    """Finds the word for a time that the name holds, such as `date` or `month`; else ''."""
    words = [simplify_name(name), time_part(name), *map(str.lower, WORDS.findall(name[:200]))]
    meant = {SHORT.get(word, word) for word in words if word}
    units = ("date", "week", "month", "quarter", "period", "year", "time")
    return next((unit for unit in units if unit in meant), "")


def is_moment(column: pa.Array) -> bool:
    return bool(pa.types.is_timestamp(column.type) or pa.types.is_date(column.type))


def is_clock(column: pa.Array) -> bool:
    return bool(pa.types.is_time(column.type) or pa.types.is_duration(column.type))


def require_values(column: pa.Array) -> None:
    if column.null_count:
        raise CellError(as_numpy(column.is_null()).argmax(), NO_TIME)
    if pa.types.is_nested(column.type):
        raise SpellingError(0, column[0].as_py())


def parse_distinct(column: pa.Array, parse: Callable[[pa.Array], Parsed]) -> Parsed:
    """Parses a column's distinct values, and gives each row its result."""
    require_values(column)
    encoded = column.dictionary_encode()
    which = as_numpy(encoded.indices)
    try:
        return parse(encoded.dictionary)[which]
    except CellError as error:
        raise CellError((which == error.position).argmax(), str(error)) from None


def as_texts(column: pa.Array) -> pa.Array:
    try:
        return column.cast(pa.large_string())
    except pa.ArrowException:
        raise SpellingError(0, column[0].as_py()) from None


def list_texts(column: pa.Array) -> list[str]:
    return list(as_texts(column).to_pylist())


def as_moments(column: pa.Array) -> Array:
    return as_numpy(column.cast(pa.timestamp("us", getattr(column.type, "tz", None)), safe=False))


def read_column(column: pa.Array, unit: str = "", date_format: str | None = None) -> Times:
    """Reads one column. `unit` is what its name says that the times are, such as `week`."""
    require_values(column)
    kind = column.type
    if is_moment(column):
        instants, zone = as_moments(column), getattr(kind, "tz", None)
        ticks, (first, stop) = instants.view(np.int64), YEARS_1_TO_9999.view(np.int64)
        if ticks.min() < first or ticks.max() >= stop:
            at = ((ticks < first) | (ticks >= stop)).argmax()
            raise SpellingError(at, str(instants[at]))
        return Times.in_zone(instants, find_zone(zone) if zone else None)
    if pa.types.is_duration(kind):  # since the start of a recording
        return Times.from_naive(read_clocks(column) / SECOND)
    if not date_format and (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        floats = column.cast(pa.float64(), safe=False)
        return parse_distinct(floats, lambda each: parse_numbers(as_numpy(each), unit))
    if not date_format and is_text(column) and (times := read_iso(column)):
        return times
    return parse_distinct(column, lambda each: parse_texts(list_texts(each), unit, date_format))


def read_iso(column: pa.Array) -> Times | None:
    """Gives `parse_iso` the bytes of a column of whole dates that are all equally long."""
    kind = np.dtype(np.int64 if column.type == pa.large_string() else np.int32)
    _, ends, data = column.buffers()
    ends = np.frombuffer(ends, kind, len(column) + 1, column.offset * kind.itemsize)
    if (width := ends[1] - ends[0]) < len("2024-01-31") or (np.diff(ends) != width).any():
        return None
    return parse_iso(data[ends[0] : ends[-1]].to_pybytes(), len(column))


def read_clocks(column: pa.Array) -> Array:
    """Reads a column of clocks or hours as microseconds since midnight."""
    require_values(column)
    if is_clock(column):
        kind = pa.time64("us") if pa.types.is_time(column.type) else pa.duration("us")
        return as_numpy(column.cast(kind, safe=False).cast(pa.int64()))
    if is_moment(column):  # a spreadsheet's clock lies on a day that means nothing
        return read_column(column).clocks
    return parse_distinct(column, lambda each: parse_clocks([t.strip() for t in list_texts(each)]))


def parse_counts(distinct: pa.Array) -> Array:
    """Reads the numbers of years, months and other parts, which may come with a word."""
    found = []
    for position, text in enumerate(list_texts(distinct)):
        word = text.strip().lower().rstrip(".")
        count = COUNT.fullmatch(word)
        if count is None and word not in MONTH_NUMBERS:
            raise SpellingError(position, text)
        found.append(int(count[1]) if count else MONTH_NUMBERS[word])
    return np.array(found)


def check_calendar_year(name: str, years: pa.Array, months: pa.Array) -> None:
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


def take_sample(column: pa.Array) -> pa.Array:
    return column[:SAMPLE].drop_null() if column.null_count else column[:SAMPLE]


def list_first_texts(column: pa.Array, count: int = 5) -> list[str]:
    cells = (str(cell).strip() for cell in take_sample(column)[: 8 * count].to_pylist())
    return [cell for cell in cells if not is_missing(cell)][:count]


def holds_dates(name: str, column: pa.Array, *, years: bool = True) -> bool:
    """Whether a column has a type of dates or spells them. Fiscal years count with `years`."""
    if not is_text(column):
        return is_moment(column)
    cells = list_first_texts(column)
    if not years and time_part(name) == "year" and all(map(FISCAL_YEAR.fullmatch, cells)):
        return False
    return 2 * sum(map(looks_like_date, cells)) > len(cells)


def fits_part(name: str, column: pa.Array) -> bool:
    """Whether a column with one of the `LOOSE_PARTS` for a name holds that part. Others do."""
    if (part := LOOSE_PARTS.get(simplify_name(name))) is None:
        return True
    with suppress(CellError):
        counts, (least, most) = parse_counts(take_sample(column).unique()), PART_RANGES[part]
        return bool(len(counts) and least <= counts.min() and counts.max() <= most)
    return False


def find_parts(columns: Cells, *, checked: bool) -> dict[str | None, str]:
    """Names the first column for each part of a time. If `checked`, its cells must fit."""
    parts: dict[str | None, str] = {}
    for name, column in columns.items():
        after_hours = "month" in parts and simplify_name(parts.get("hour")) == "hh"
        if after_hours and simplify_name(name) == "mm":
            parts.setdefault("minute", name)
        elif not checked or fits_part(name, column):
            parts.setdefault(time_part(name, beside_year=True), name)
    return parts


def count_periods(years: Array, periods: Array, first: str) -> int:
    """Counts the periods that make a year: 12 for `M01` and for a part of one year."""
    most = int(periods.max())
    shown = most > 12 or (most in (2, 4) and np.ptp(years))
    return most if shown and first[:1] not in "Mm" else 12


def read_parts(columns: Cells, zone: str | None) -> Times:
    """Reads columns of years, months and so on."""
    names = {part: name for part, name in find_parts(columns, checked=False).items() if part}
    cells = {part: columns[name] for part, name in names.items()}
    if "year" not in cells:
        raise InputError(
            f"The time columns {quote_value(list(columns))} need a year. Add it to --time."
        )
    for column in cells.values():
        require_values(column)
    if "month" in cells:
        check_calendar_year(names["year"], cells["year"], cells["month"])
    hours = read_clocks(cells.pop("hour")) if "hour" in cells else None
    parts = {part: parse_distinct(column, parse_counts) for part, column in cells.items()}
    year = parts["year"] if parts["year"].max() > 99 else expand_years(parts["year"])
    if (periods := parts.pop("period", None)) is not None:
        count = count_periods(year, periods, str(cells["period"][0].as_py()))
        if count in (52, 53):
            parts["week"] = periods
        elif 12 % count == 0:
            parts["month"] = 12 // count * (periods - 1) + 1
        else:  # such as 13 of four weeks, whose dates are not known
            return Times.from_naive(year + (periods - 1) / count)
    if "ordinal" in parts:
        days = make_days(year, day=parts["ordinal"])
    elif "week" in parts and not parts.keys() >= {"month", "day"}:
        days = make_days(year, week=parts["week"], day=parts.get("day", 1))
        for at in np.flatnonzero(np.isnat(days)):
            raise SpellingError(at, f"{year[at]}-W{parts['week'][at]:02}", NO_SUCH_WEEK)
    else:
        days = make_days(year, **{p: parts[p] for p in parts.keys() & {"quarter", "month", "day"}})
    clocks = np.zeros(len(days), np.int64)
    if hours is not None and not np.isnat(days).any():
        clocks = count_from_midnight(days.view(np.int64), hours, zone)
    clocks = clocks + (60 * parts.get("minute", 0) + parts.get("second", 0)) * SECOND
    for at in np.flatnonzero(np.isnat(days) | (clocks > DAY)):
        raise SpellingError(at, " ".join(str(each[at]) for each in parts.values()))
    return add_clocks(days, clocks)


def read_columns(columns: Cells, reading: Reading) -> Times:
    """Reads one column, a date and a clock, or parts, before any rounding or change of zone."""
    (name, first), *others = columns.items()
    date_format, zone = reading.date_format, reading.time_zone
    if not others:
        return read_column(first, named_unit(name), date_format)
    are_parts = all(time_part(each, beside_year=True) for each in columns)
    if are_parts and not holds_dates(name, first, years=False):
        return read_parts(columns, zone)
    if len(others) == 1 and not holds_dates(name, first) and holds_dates(*others[0]):
        (name, first), others = others[0], [(name, first)]
    clock, units = others[0][1], tuple(time_part(name) for name, _ in others)
    is_split = units in (("hour", "minute"), ("hour", "minute", "second"))
    formats_clock = re.search("%[HI]", date_format or "") and not is_moment(first)
    if (len(others) == 1 or is_split) and not formats_clock:
        dates = read_column(first, "date", date_format)
        if dates.dated and dates.zone is None and not split_time(str(clock[0]))[2]:
            clocks = read_clocks(join_cells(dict(others), ":", width=2) if is_split else clock)
            return add_clocks(
                dates.days.view("M8[D]"), count_from_midnight(dates.days, clocks, zone)
            )
    return read_column(join_cells(columns, " "), date_format=date_format)


def join_cells(columns: Cells, mark: str, width: int = 0) -> pa.Array:
    """Joins each row's cells, with zeros before those that are not `width` long."""
    texts = [pc.utf8_lpad(as_texts(each), width, "0") for each in columns.values()]
    return pc.binary_join_element_wise(*texts, text_array([mark])[0])


def table_times(table: Table, reading: Reading) -> Times:
    """Reads a table of time columns as those of one series."""
    if not len(table):
        return Times.from_naive(np.empty(0, MOMENT))
    return SeriesTimes(table, np.array([0, len(table)]), reading).read()[0]


def header_times(names: list[str], reading: Reading) -> Times | None:
    """Reads the times of a table with one step a column. None if the names only count steps."""
    table = Table({"": text_array(names)}, np.arange(len(names)))
    reader = SeriesTimes(table, np.array([0, len(names)]), reading)
    try:
        return reader.read()[0]
    except InputError:
        if not (error := reader.errors.get(0)):
            raise
    if any(mark in names[-1] for mark in "-/. "):
        raise InputError(f"The name of column {names[error.position]!r} {error}")
    return None  # V1, V2, ...


@dataclass
class SeriesTimes:
    """Reads the times of a table that has each series' rows between two `offsets`.

    It reads runs of series together, and halves a run that fails until its bad series are found.
    """

    table: Table  # the time columns
    offsets: Array
    reading: Reading
    parts: list[tuple[range, Times]] = field(default_factory=list)  # a later one overrules
    errors: dict[int, CellError] = field(default_factory=dict)  # at a row within the series
    failures: int = 0

    def read(self, values: Array | None = None) -> tuple[Times, Array]:
        """Gives each row's time, and whether to keep the row. Raises if all series are bad.

        A row whose `values` are all missing is dropped if the clocks skip its time.
        """
        offsets, starts = self.offsets, self.offsets[:-1]
        self.read_run(range(len(starts)))
        times, skipped = localize(round_times(self.join(), starts), self.reading.time_zone, starts)
        kept = np.ones(len(times), bool)
        kept[skipped] = False
        owners = starts.searchsorted(skipped, "right") - 1
        wrong = ~np.logical_or.reduceat(kept, starts)[owners]  # nothing would be left
        wrong |= values is None or ~np.isnan(values[skipped]).all(1)
        for series, at in zip(*np.unique(owners[wrong], return_index=True), strict=True):
            row = skipped[wrong][at]
            message = (
                f"is {Times.from_naive(times.wall).label(row)}, which the clocks of {times.zone} "
                "skip. Check the zone, or give each time its offset."
            )
            self.errors.setdefault(int(series), CellError(row - starts[series], message))
        if len(self.errors) == len(starts):
            raise InputError(self.describe(0))
        for series in self.errors:
            kept[offsets[series] : offsets[series + 1]] = False
        return times, kept

    def describe(self, series: int) -> str:
        """Names a series' bad cell."""
        row = self.table.rows[self.offsets[series] + self.errors[series].position]
        return f"Row {row}, column {quote_names(self.table.names)} {self.errors[series]}"

    def find_rows(self, first: int, count: int = 1) -> slice:
        return slice(self.offsets[first], self.offsets[first + count])

    def parse(self, rows: slice) -> Times | CellError:
        try:
            return read_columns({n: c[rows] for n, c in self.table.columns.items()}, self.reading)
        except CellError as error:
            return error

    def read_run(self, run: range) -> None:
        found = self.parse(self.find_rows(run[0], len(run)))
        if isinstance(found, Times):
            self.parts.append((run, found))
            if len(run) > 1:
                self.read_doubtful(run, found)
        elif len(run) > 1:
            self.read_run(run[: len(run) // 2])
            self.read_run(run[len(run) // 2 :])
        else:
            self.errors[run[0]], self.failures = found, self.failures + 1
            limit = MAX_FAILURES if self.parts else min(FIRST_FAILURES, len(self.offsets) - 1)
            if self.failures >= limit:
                raise InputError(self.describe(min(self.errors)))

    def read_doubtful(self, run: range, together: Times) -> None:
        """Reads alone the series whose cells could mean something else than they do `together`."""
        table = self.table.take(self.find_rows(run[0], len(run)))
        offsets = self.offsets[run.start : run.stop + 1] - self.offsets[run.start]
        doubtful = find_doubtful(table, offsets[:-1], together, self.reading.date_format)
        codes = row_codes(table, table.names) if doubtful.any() else offsets
        known: dict[bytes, Times | CellError | None] = {}  # None where it reads the same
        for index in np.flatnonzero(doubtful).tolist():
            own = slice(offsets[index], offsets[index + 1])
            if (key := codes[own].tobytes()) not in known:
                found = self.parse(self.find_rows(run[index]))
                same = isinstance(found, Times) and is_same(found, together[own])
                known[key] = None if same else found
            if isinstance(alone := known[key], Times):
                self.parts.append((run[index : index + 1], alone))
            elif alone is not None:
                self.errors[run[index]] = alone

    def join(self) -> Times:
        """Gives the times of all rows. A series with another kind than the longest one is bad."""
        if len(self.parts) == 1 and not self.errors:
            return self.parts[0][1]
        kinds = np.full(len(self.offsets) - 1, "", object)
        for run, times in self.parts:
            kinds[run.start : run.stop] = name_kind(times)
        kinds[list(self.errors)] = ""
        usual = kinds[(np.diff(self.offsets) * (kinds != "")).argmax()]
        for series in np.flatnonzero((kinds != usual) & (kinds != "")).tolist():
            message = f"holds {kinds[series]}, and other series have {usual}. Give them one kind."
            self.errors[series] = CellError(0, message)
        alike = [part for part in self.parts if name_kind(part[1]) == usual] or self.parts[:1]
        sample, zones = alike[0][1], {times.zone for _, times in alike}
        instants, wall = (np.full(len(self.table), sample.instants[0]) for _ in range(2))
        for run, times in alike:
            rows = self.find_rows(run[0], len(run))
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
    column, *others = table.columns.values()
    if others:
        return doubtful
    if is_moment(column) or is_clock(column):
        return ~doubtful
    if not times.dated:  # small whole numbers spell no date
        return doubtful & bool(times.ticks.max() >= 1000 or (times.ticks % 1).any())
    day, _, zone = split_time(list_texts(column[:1])[0].strip())
    if times.epoch or (zone.isalpha() and zone not in ("Z", "UTC")):
        return doubtful
    widths = [len(digits) for digits in re.findall(r"\d+", day)]
    whole_year, lettered = max(widths, default=0) >= 4, any(map(str.isalpha, day))
    if whole_year and (date_format or lettered or (len(widths) == 3 and widths[0] == 4)):
        return ~doubtful
    days = times.days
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

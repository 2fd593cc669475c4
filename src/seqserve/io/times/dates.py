"""Days, weeks, months, quarters and years as people spell them, in words or as numbers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import SupportsInt

import numpy as np

from ...core.arrays import Array
from ...core.calendar import FIRST, FIXED, LAST, anchor_bits, anchor_day, weekday_of
from ...core.errors import InputError, quote_value
from ...core.times import DAY, MOMENT, SECOND, Times


class CellError(InputError):
    """One time cannot be read. The caller knows what to call its position."""

    def __init__(self, position: SupportsInt, message: str) -> None:
        super().__init__(message)
        self.position = int(position)


class OrderError(CellError):
    """The first of some dates whose day and month could be either way round."""

    def __init__(self, cell: str) -> None:
        super().__init__(
            0,
            f"is {cell!r}, and no date of its series shows whether the day or the month comes "
            "first. Write dates as 2024-01-31, or state their order, as in --date-format "
            "'%d/%m/%Y'.",
        )


def no_such_week(position: SupportsInt, cell: str) -> CellError:
    return CellError(
        position,
        f"is {cell!r}, a week that its year does not have in ISO 8601. If your weeks are numbered "
        "another way, give the date on which each starts.",
    )


def no_time(position: SupportsInt) -> CellError:
    return CellError(position, "has no time. Give it one, or remove it.")


def make_spelling_error(position: SupportsInt, cell: object) -> CellError:
    if int(position) == 0:  # the others may well be spelled the same way
        return CellError(
            0,
            f"is {quote_value(cell)}, which is not a time in a known spelling. Write it as "
            "2024-01-31 or 2024-01-31T08:00, or state the format, as in --date-format '%d/%b/%Y'.",
        )
    return CellError(
        position,
        f"is {quote_value(cell)}, which is not a time like the others. Write it as 2024-01-31 or "
        "2024-01-31T08:00, or remove it.",
    )


Days = tuple[Array, Array]  # int64 days from 1970-01-01, and bool: whether the fields make a date
USUAL_MIDDLE = 1945  # a run of two-digit years has its middle in the hundred years from this one

MONTH_NAMES = (  # English, German, French and Spanish
    "january januar janvier enero jänner",
    "february februar février febrero",
    "march märz mrz mars marzo",
    "april avril abril",
    "may mai mayo",
    "june juni juin junio",
    "july juli juillet julio",
    "august août agosto",
    "september septembre septiembre",
    "october oktober octobre octubre",
    "november novembre noviembre",
    "december dezember décembre diciembre",
)
MONTH_NUMBERS = {
    name[:letters]: number
    for number, names in enumerate(MONTH_NAMES, 1)
    for name in names.split()
    for letters in (3, 4, None)
    if name[:letters] != "jui"
}


def calendar_days(year: Array, month: Array | int = 1, day: Array | int = 1) -> Days:
    months = 12 * (year - 1970) + month - 1
    days = anchor_day(months, FIRST) + day - 1
    exists = (year >= 1) & (year <= 9999) & (month >= 1) & (month <= 12) & (day >= 1)
    return days, exists & (days <= anchor_day(months, LAST))


def ordinal_days(year: Array, day: Array) -> Days:
    first, exists = calendar_days(year)
    days = first + day - 1
    return days, exists & (day >= 1) & (days < calendar_days(year + 1)[0])


def week_days(year: Array, week: Array, weekday: Array | int = 1) -> Days:
    """The days of ISO weeks, which start on Monday and belong to the year of their Thursday."""
    fourth, exists = calendar_days(year, 1, 4)
    monday = fourth - weekday_of(fourth) + 7 * (week - 1)
    exists &= (week >= 1) & (monday + 3 < calendar_days(year + 1)[0])
    return monday + weekday - 1, exists


def expand_years(short: Array) -> Array:
    """Expands two-digit years to the shortest run that they can be, across 68, 69 or 99, 00."""
    distinct = np.unique(short)
    first = distinct[np.diff(distinct, prepend=distinct[-1] - 100).argmax()]
    years = first + (short - first) % 100
    middle = (first + years.max()) // 2
    return np.asarray(years + USUAL_MIDDLE + (middle - USUAL_MIDDLE) % 100 - middle)


def as_times(days: Array, clocks: Array | int = 0) -> Times:
    return Times.from_naive((days * DAY + clocks).view(MOMENT))


# In a template, a capital or `y` is a field, `_` is a separator, and `~` is one that may be absent.
TOKENS = {
    "Y": r"(?P<year>\d{4})",
    "y": r"'?(?P<short>\d\d)",
    "N": r"(?P<next>\d\d|\d{4})",  # the year in which a fiscal year ends
    "M": r"(?P<month>\d\d?)",
    "B": r"(?P<name>[^\W\d_]{3,10})",
    "D": r"(?P<day>\d\d?)(?:st|nd|rd|th)?",
    "J": r"(?P<ordinal>\d{3})",
    "K": r"(?P<week>\d\d?)",
    "U": r"(?P<weekday>[1-7])",
    "Q": r"(?P<quarter>[1-4])",
    "H": r"(?P<half>[12])",
    "W": r"(?:w|wk|week|kw|cw)\.? ?",
    "F": r"fy ?",
    "_": r"[-/._, ]{1,3}",
    "~": r"[-/._,: ]{0,3}",
}
YEARS = ("Y", "y", "FY", "Fy", "Y[-/]N", "FY[-/]N", "Fy[-/]N")
TEMPLATES = (
    *("Y_M_D", "Y~B~D", "D_M_Y", "M[-/ ]D[-/ ]Y", "D_M_y", "M[-/]D[-/]y", "y_M_D"),
    *("D~B~Y", "B~D_Y", "D~B~y", "B~D_y", "y-B-D", "Y年M月D日", "Y年M月", "Y-J"),
    *("B~Y", "Y~B", "B~y", "M_Y", "Y_M", "Y~[mp]M", "F?y~[mp]M", "FY~[mp]M"),
    *("Y~WK", "Y~WK-U", r"YW(?=\d{3})KU", "WK_Y", "F?y~WK", "FY~WK", "WK_y", "Qq~Y", "Qq~y"),
    *(f"{year}~{part}" for year in YEARS for part in ("qQ", "hH")),
    *(f"{part}~{year}" for year in YEARS for part in ("qQ", "hH")),
    *("FY", "Fy", "F?Y[-/]N", "Fy[-/]N"),
)
# These could be anything, so they count only in a column that is known to hold times.
VAGUE = ("Y_K", "K_Y", "M[-/]y", "y[-/]M", "y[-/]N")
NAMED = {"week": ("Y_K", "K_Y", "y-K"), "month": ("y~B",)}  # by the name of the column
YEAR_FIRST = ("y_M_D", "y-B-D")
WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
PACKED = re.compile(r"^(\d{4})(\d\d)(\d\d)$")
SAP_ZERO = re.compile(r"^0(?=[01]\d[./]\d{4}$)|(?<=^\d{4}/)0(?=[01]\d$)")  # 001.2021, 2021/001


@dataclass(frozen=True, slots=True)
class Candidate:
    """One way to read all the cells."""

    template: str
    days: Array
    exists: Array  # up to the first cell that is spelled otherwise

    @property
    def fiscal(self) -> bool:
        """Whether the cells name whole fiscal years."""
        return bool(re.fullmatch(r"(F\??)?[Yy](\[-/]N)?", self.template))


@cache
def compile_template(template: str) -> re.Pattern[str]:
    groups = (f"(?:{TOKENS[each]})" if each in TOKENS else each for each in template)
    return re.compile("".join(groups))


def normalize_day(text: str) -> str:
    text = " ".join(text.lower().replace("\N{EN DASH}", "-").split()).rstrip(",.")
    return PACKED.sub(r"\1-\2-\3", SAP_ZERO.sub("", WEEKDAY.sub("", text)))


def read_as(template: str, texts: list[str]) -> Candidate | None:
    spelling = compile_template(template)
    rows = []
    for found in map(spelling.fullmatch, texts):
        if found is None:
            break
        rows.append(found.groups())
    if not rows:
        return None
    fields = {
        name: np.array([MONTH_NUMBERS.get(c, 0) if name == "name" else int(c) for c in cells])
        for name, cells in zip(spelling.groupindex, zip(*rows, strict=True), strict=True)
    }
    days, exists = days_from_fields(fields)
    return Candidate(template, days, exists if len(rows) == len(texts) else np.r_[exists, False])


def days_from_fields(fields: dict[str, Array]) -> Days:
    year = fields["year"] if "year" in fields else expand_years(fields["short"])
    if "week" in fields:
        return week_days(year, fields["week"], fields.get("weekday", 1))
    if "ordinal" in fields:
        return ordinal_days(year, fields["ordinal"])
    month = fields.get("month", fields.get("name", 1))
    if "quarter" in fields:
        month = 3 * fields["quarter"] - 2
    elif "half" in fields:
        month = 6 * fields["half"] - 5
    days, exists = calendar_days(year, month, fields.get("day", 1))
    if "next" in fields:
        exists &= (fields["next"] == year + 1) | (fields["next"] == (year + 1) % 100)
    return days, exists


def is_day(text: str) -> bool:
    texts = [normalize_day(text)]
    return any((found := read_as(each, texts)) and found.exists[0] for each in TEMPLATES)


def parse_days(cells: list[str], unit: str) -> Candidate:
    """Reads distinct cells. `unit` is what their column's name says that they are."""
    texts = [normalize_day(cell) for cell in cells]
    failed = 0
    for templates in (NAMED.get(unit, ()), TEMPLATES, VAGUE):
        tried = [found for each in templates if (found := read_as(each, texts))]
        if whole := [each for each in tried if each.exists.all()]:
            if (chosen := choose_candidate(whole, unit)) is None:
                raise OrderError(cells[0])
            return chosen
        failed = max([failed, *(int(each.exists.argmin()) for each in tried)])
        weeks = bool(tried) and all("K" in each.template for each in tried)
        if weeks and re.search(r"(?<!\d)(53|00?)(?!\d)", cells[failed]):
            raise no_such_week(failed, cells[failed])
        if any(has_one_slip(each) for each in tried if each.template in ("Y_M", "M_Y")):
            break
    raise make_spelling_error(failed, cells[failed])


def has_one_slip(candidate: Candidate) -> bool:
    """Whether all but one of many cells fit, as with one 2023-13 among months."""
    return len(candidate.exists) > 13 and np.count_nonzero(~candidate.exists) == 1


def choose_candidate(candidates: list[Candidate], unit: str) -> Candidate | None:
    """The reading that was meant, of those that fit every cell."""
    fiscal = [each for each in candidates if each.fiscal]
    if fiscal and (len(fiscal[0].days) > 1 or unit == "year"):  # 2004-05, 2005-06 are no months
        return fiscal[0]
    candidates = [each for each in candidates if not each.fiscal] or fiscal
    year_last = [each for each in candidates if each.template not in YEAR_FIRST]
    for each in candidates:
        if each.template in YEAR_FIRST and all(is_likelier(each.days, o.days) for o in year_last):
            return each
    if all((each.days == year_last[0].days).all() for each in year_last):
        return year_last[0]
    even = [each for each in year_last if is_evenly_spaced(each.days, 4)]  # as over a long weekend
    return even[0] if len(even) == 1 else None


def is_evenly_spaced(days: Array, slack: int) -> bool:
    gaps = np.diff(np.unique(days))
    return len(gaps) == 0 or bool(gaps.max() <= slack * gaps.min())


def is_likelier(days: Array, others: Array) -> bool:
    """Whether one reading is clearly more like a series than another."""
    own, other = rate_regularity(days), rate_regularity(others)
    return own > other if own or other else bool(4 * np.ptp(days) < np.ptp(others))


def rate_regularity(days: Array) -> int:
    """Rates dates: 0 if uneven, 1 for months or years on an odd day such as the 24th, else 2."""
    if not is_evenly_spaced(days, 7):
        return 0
    monthly = np.diff(np.unique(days)).min(initial=28) >= 28
    at_an_end = anchor_bits(days) & ((1 << FIXED) - 1)
    return 1 if monthly and not at_an_end.all() else 2


FIRST_YEAR, LAST_YEAR = 1800, 2099
SERIAL_DAYS, SERIAL_EPOCH = (20_000, 80_000), 25_569  # 1954 to 2119, and Excel's 1970-01-01
EPOCH_SECONDS = (1e8, 4.2e9)  # 1973 to 2103
MAX_DATES = 100_000  # distinct ones; more numbers than that are a count
FIELD_WIDTHS = {  # by a column's name and the digits of its numbers
    ("date", 8): (2, 2, 4),
    ("date", 6): (2, 2, 2),
    ("month", 6): (2, 4),
    ("week", 6): (2, 4),
    ("month", 4): (2, 2),
    ("week", 4): (2, 2),
}


def parse_numbers(numbers: Array, unit: str = "") -> Times:
    """Dates where all the numbers spell one, and else the numbers as they are.

    `unit` is what their column's name says that they are.
    """
    low, high = numbers.min().item(), numbers.max().item()
    if not -1e19 < low <= high < 1e19:
        at = (np.abs(numbers) < 1e19).argmin()
        raise no_time(at) if np.isnan(numbers[at]) else make_spelling_error(at, numbers[at].item())
    if unit in ("date", "week", "month") and is_serial(low, high, numbers, unit):
        seconds = np.rint((numbers - SERIAL_EPOCH) * 86_400).astype(np.int64)
        return Times.from_naive((seconds * SECOND).view(MOMENT))
    found = parse_year_first(numbers, low, high, unit) or parse_year_last(numbers, unit)
    return found or parse_unix_times(numbers, low, high) or Times.from_naive(numbers)


def is_serial(low: float, high: float, numbers: Array, unit: str) -> bool:
    """Whether these are a spreadsheet's day counts, as a cell shows without its format."""
    if not SERIAL_DAYS[0] <= low <= high <= SERIAL_DAYS[1]:
        return False
    return unit == "date" or np.diff(np.unique(numbers)).min(initial=7) >= 7


def parse_year_first(numbers: Array, low: float, high: float, unit: str) -> Times | None:
    """Reads a year with more digits after it, or after its decimal point."""
    if FIRST_YEAR <= low <= high < LAST_YEAR + 1:
        return parse_dotted(numbers, unit)
    if unit in ("month", "date", "period") and 1 <= low <= high < 13:  # 01.2024
        return times_if_valid(calendar_days(*split_decimals(numbers, 4)[::-1]), earliest=FIRST_YEAR)
    digits = len(str(int(high))) - 4
    if digits < 1 or not FIRST_YEAR <= low // 10**digits <= high // 10**digits <= LAST_YEAR:
        return None
    if (numbers % 1).any():
        return None
    year, rest = np.divmod(numbers.astype(np.int64), 10**digits)
    if digits in (4, 6, 8, 10):
        times, exists = unpack_moments(year, rest * 10 ** (10 - digits))
        if unit == "date" and 0.9 <= exists.mean() < 1:  # a slip among dates
            raise make_spelling_error(exists.argmin(), int(numbers[exists.argmin()]))
        return times if exists.all() else None
    if unit == "date" and rest.max() > 12 and (days := parse_year_last(numbers, unit)):  # 200131
        return days
    if digits == 2 and unit == "week" and rest.max() <= 53:
        weeks = week_days(year, rest)
        if not weeks[1].all():
            raise no_such_week(weeks[1].argmin(), str(int(numbers[weeks[1].argmin()])))
    return next(filter(None, map(times_if_valid, guess_periods(year, rest, digits, unit))), None)


def parse_year_last(numbers: Array, unit: str) -> Times | None:
    """Reads dates that do not start with a whole year, such as 240131 and 31012024."""
    low, digits = numbers.min(), len(str(int(numbers.max())))
    widths = FIELD_WIDTHS.get((unit, digits + digits % 2))
    if widths is None or low < 1000 or len(numbers) > MAX_DATES or (numbers % 1).any():
        return None
    fields = re.compile("".join(rf"(\d{{{width}}})" for width in widths))
    texts = [f"{int(each):0{sum(widths)}}" for each in numbers.tolist()]
    try:
        found = parse_days(["-".join(fields.split(text)[1:-1]) for text in texts], unit)
    except OrderError:
        raise OrderError(texts[0]) from None
    except CellError:
        return None
    as_named = not found.fiscal and ("K" in found.template) == (unit == "week")
    return times_if_valid((found.days, found.exists), FIRST_YEAR) if as_named else None


def guess_periods(year: Array, rest: Array, digits: int, unit: str) -> Iterator[Days]:
    if unit == "quarter" or (digits == 1 and year.min() < year.max() and rest.max() == 4):
        yield calendar_days(year, 3 * rest - 2)
    if digits == 2 and unit != "week":
        yield calendar_days(year, rest)
    if digits == 2 and unit != "month":
        yield week_days(year, rest)
    if digits == 3 and unit in ("month", "period"):  # as SAP writes a fiscal period
        yield calendar_days(year, rest)
    if digits == 3 and unit == "date":
        yield ordinal_days(year, rest)


def parse_dotted(numbers: Array, unit: str) -> Times | None:
    """Reads 2024.3 as a quarter, and 2024.03 as a month or a week. 2024.25 is a number."""
    for digits in (1, 2):
        year, rest = split_decimals(numbers, digits)
        # Weeks need their name, and 2024.01 to 2024.12 are not likely to be fractions.
        if rest.min() >= 1 and (unit == "week" or rest.max() <= 12):
            for days in guess_periods(year, rest, digits, unit):
                if times := times_if_valid(days):
                    return times
    return None


def split_decimals(numbers: Array, digits: int) -> tuple[Array, Array]:
    """The whole part, and the decimals as a number: 0 where there are more than `digits`."""
    scaled = np.rint(numbers * 10**digits)
    whole, rest = np.divmod(scaled.astype(np.int64), 10**digits)
    return whole, np.where(np.abs(numbers * 10**digits - scaled) < 0.02, rest, 0)


def unpack_moments(year: Array, rest: Array) -> tuple[Times, Array]:
    """The times, and which exist. `rest` has two digits for each field from month to second."""
    month, day, hour, minute, second = (rest // 100**place % 100 for place in range(4, -1, -1))
    days, exists = calendar_days(year, month, day)
    clocks = (3600 * hour + 60 * minute + second) * SECOND
    exists &= (minute < 60) & (second < 60) & (clocks <= DAY)
    return as_times(days, clocks), exists


def times_if_valid(found: Days, earliest: int = 1) -> Times | None:
    days, exists = found
    in_range = 365 * (earliest - 1971) <= days.min() <= days.max() <= 366 * (LAST_YEAR - 1969)
    return as_times(days) if in_range and exists.all() else None


def parse_unix_times(numbers: Array, low: float, high: float) -> Times | None:
    """Seconds, milliseconds, microseconds or nanoseconds since 1970, by their size."""
    first, last = EPOCH_SECONDS
    for epoch in (1, 10**3, 10**6, 10**9):
        if not first <= max(high, -low) / epoch <= last:
            continue
        if low / epoch < first and (numbers % (86_400 * epoch)).any():  # a count from near 0
            return None
        ticks = np.rint(numbers * (SECOND / epoch)).astype(np.int64)
        moments = ticks.view(MOMENT)
        return None if merges_neighbours(numbers, ticks) else Times(moments, moments, epoch=epoch)
    return None


def merges_neighbours(exact: Array, coarse: Array) -> bool:
    """Whether rounding made neighbours equal that were not."""
    return bool(((coarse[1:] == coarse[:-1]) & (exact[1:] != exact[:-1])).any())

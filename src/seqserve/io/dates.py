"""Days, weeks, months, quarters and years as people spell them, in words or as numbers.

Days are datetime64[D] here, with NaT for a cell that makes no date.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import takewhile
from typing import SupportsInt

import numpy as np

from ..core.arrays import Array
from ..core.calendar import EPOCH, FIRST, FIXED, anchor_bits, anchor_day, weekday_of
from ..core.errors import InputError, quote_value
from ..core.times import DAY, DURATION, MOMENT, SECOND, Times

NO_DAY = np.datetime64("NaT", "D")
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

# Why a cell is refused.
UNKNOWN_SPELLING = (
    "which is not a time in a known spelling. Write it as 2024-01-31 or 2024-01-31T08:00, or "
    "state the format, as in --date-format '%d/%b/%Y'."
)
UNLIKE_OTHERS = (
    "which is not a time like the others. Write it as 2024-01-31 or 2024-01-31T08:00, or remove it."
)
UNCLEAR_ORDER = (
    "and no date of its series shows whether the day or the month comes first. Write dates as "
    "2024-01-31, or state their order, as in --date-format '%d/%m/%Y'."
)
NO_SUCH_WEEK = (
    "a week that its year does not have in ISO 8601. If your weeks are numbered another way, give "
    "the date on which each starts."
)
NO_TIME = "has no time. Give it one, or remove it."


class CellError(InputError):
    """One time cannot be read. The caller knows what to call its position."""

    def __init__(self, position: SupportsInt, message: str) -> None:
        super().__init__(message)
        self.position = int(position)


class SpellingError(CellError):
    """Quotes the cell. If it is the first, the others may well be spelled the same way."""

    def __init__(self, position: SupportsInt, cell: object, reason: str = "") -> None:
        self.reason = reason or (UNLIKE_OTHERS if int(position) else UNKNOWN_SPELLING)
        super().__init__(position, f"is {quote_value(cell)}, {self.reason}")


def make_days(
    year: Array,
    *,
    half: Array | None = None,
    quarter: Array | None = None,
    month: Array | None = None,
    week: Array | None = None,
    day: Array | int = 1,
) -> Array:
    """Makes dates of their parts. `day` counts within the week or month, or else the year."""
    months, exists = 12 * (year - 1970), (year >= 1) & (year <= 9999)
    first, stop = anchor_day(months, FIRST), anchor_day(months + 12, FIRST)
    if week is not None:  # ISO weeks start on Monday, and belong to the year of their Thursday
        monday = first + 3 - weekday_of(first + 3) + 7 * (week - 1)
        exists &= (week >= 1) & (monday + 3 < stop)
        return np.where(exists, EPOCH + monday + day - 1, NO_DAY)
    if month is None and quarter is not None:
        month = 3 * quarter - 2
    elif half is not None:
        month = 6 * half - 5
    if month is not None:
        first, stop = anchor_day(months + month - 1, FIRST), anchor_day(months + month, FIRST)
        exists &= (month >= 1) & (month <= 12)
    return np.where(exists & (day >= 1) & (day <= stop - first), EPOCH + first + day - 1, NO_DAY)


def expand_years(short: Array) -> Array:
    """Expands two-digit years to the shortest run that they can be, across 68, 69 or 99, 00."""
    distinct = np.unique(short)
    first = distinct[np.diff(distinct, prepend=distinct[-1] - 100).argmax()]
    years = first + (short - first) % 100
    middle = (first + years.max()) // 2
    return np.asarray(years + USUAL_MIDDLE + (middle - USUAL_MIDDLE) % 100 - middle)


def add_clocks(days: Array, clocks: Array) -> Times:
    return Times.from_naive(days + clocks.view(DURATION))


# In a template, a capital or `y` is a field, `_` is a separator, and `~` is one that may be absent.
TOKENS = {
    "Y": r"(?P<year>\d{4})",
    "y": r"'?(?P<short>\d\d)",
    "N": r"(?P<next>\d\d|\d{4})",  # the year in which a fiscal year ends
    "M": r"(?P<month>\d\d?)",
    "B": r"(?P<name>[^\W\d_]{3,10})",
    "D": r"(?P<day>\d\d?)(?:st|nd|rd|th)?",
    "J": r"(?P<day>\d{3})",
    "K": r"(?P<week>\d\d?)",
    "U": r"(?P<day>[1-7])",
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
FISCAL_YEARS = ("FY", "Fy", "F?Y[-/]N", "Fy[-/]N", "y[-/]N")
YEAR_FIRST, MONTHS = ("y_M_D", "y-B-D"), ("Y_M", "M_Y")
WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
PACKED = re.compile(r"^(\d{4})(\d\d)(\d\d)$")
SAP_ZERO = re.compile(r"^0(?=[01]\d[./]\d{4}$)|(?<=^\d{4}/)0(?=[01]\d$)")  # 001.2021, 2021/001


@cache
def compile_template(template: str) -> re.Pattern[str]:
    groups = (f"(?:{TOKENS[each]})" if each in TOKENS else each for each in template)
    return re.compile("".join(groups))


def normalize_day(text: str) -> str:
    text = " ".join(text.lower().replace("\N{EN DASH}", "-").split()).rstrip(",.")
    return PACKED.sub(r"\1-\2-\3", SAP_ZERO.sub("", WEEKDAY.sub("", text)))


def read_days(templates: Iterable[str], texts: list[str]) -> Iterator[tuple[str, Array]]:
    """Yields each template that fits the first text, and the days that it makes of the texts.

    They end with NaT at the first text that is spelled otherwise.
    """
    for template in templates:
        spelling = compile_template(template)
        if not spelling.fullmatch(texts[0]):
            continue
        rows = [
            found.groups() for found in takewhile(bool, map(spelling.fullmatch, texts)) if found
        ]
        parts = {
            part: np.array([MONTH_NUMBERS.get(c, 0) if part == "name" else int(c) for c in cells])
            for part, cells in zip(spelling.groupindex, zip(*rows, strict=True), strict=True)
        }
        year = parts.pop("year") if "year" in parts else expand_years(parts.pop("short"))
        following = parts.pop("next", year + 1)
        days = make_days(year, month=parts.pop("name", parts.pop("month", None)), **parts)
        days[(following != year + 1) & (following != (year + 1) % 100)] = NO_DAY
        yield template, days if len(rows) == len(texts) else np.append(days, NO_DAY)


def is_day(text: str) -> bool:
    return any(not np.isnat(days[0]) for _, days in read_days(TEMPLATES, [normalize_day(text)]))


def parse_days(cells: list[str], unit: str) -> tuple[str, Array]:
    """Finds the template of distinct cells, and their days. `unit` is their column's word."""
    texts, failed = list(map(normalize_day, cells)), 0
    for templates in (NAMED.get(unit, ()), TEMPLATES, VAGUE):
        tried = dict(read_days(templates, texts))
        misses = {template: np.flatnonzero(np.isnat(days)) for template, days in tried.items()}
        whole = {name: days.view(np.int64) for name, days in tried.items() if not len(misses[name])}
        if whole:
            if (chosen := choose_template(whole, unit)) is None:
                raise SpellingError(0, cells[0], UNCLEAR_ORDER)
            return chosen, tried[chosen]
        failed = max([failed, *(int(rows[0]) for rows in misses.values())])
        weeks = tried and all("K" in template for template in tried)
        if weeks and re.search(r"(?<!\d)(53|00?)(?!\d)", cells[failed]):
            raise SpellingError(failed, cells[failed], NO_SUCH_WEEK)
        if any(len(tried[name]) > 13 and len(misses[name]) == 1 for name in tried.keys() & MONTHS):
            break  # one 2023-13 among many months is a slip, and makes no weeks of them
    raise SpellingError(failed, cells[failed])


def choose_template(readings: dict[str, Array], unit: str) -> str | None:
    """Chooses the template that was meant, of those that make a day of every cell."""
    fiscal = [template for template in readings if template in FISCAL_YEARS]
    if fiscal and (len(readings[fiscal[0]]) > 1 or unit == "year" or len(fiscal) == len(readings)):
        return fiscal[0]  # 2004-05, 2005-06 are no months
    year_last = {
        name: days for name, days in readings.items() if name not in (*fiscal, *YEAR_FIRST)
    }
    for template in filter(readings.__contains__, YEAR_FIRST):
        if all(is_likelier(readings[template], days) for days in year_last.values()):
            return template
    if len({days.tobytes() for days in year_last.values()}) == 1:
        return next(iter(year_last))
    even = [name for name, days in year_last.items() if is_evenly_spaced(days, 4)]  # long weekends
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
EARLIEST_DAY, LATEST_DAY = np.datetime64("1799-12-25"), np.datetime64("2100-01-07")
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
    """Gives dates where all the numbers spell one, and else the numbers as they are.

    `unit` is what their column's name says that they are.
    """
    low, high = numbers.min().item(), numbers.max().item()
    if not -1e19 < low <= high < 1e19:
        at = (np.abs(numbers) < 1e19).argmin()
        raise (
            CellError(at, NO_TIME) if np.isnan(numbers[at]) else SpellingError(at, numbers.item(at))
        )
    # A spreadsheet's cell shows its count of days when it has lost its format.
    if SERIAL_DAYS[0] <= low <= high <= SERIAL_DAYS[1] and (
        unit == "date"
        or (unit in ("week", "month") and np.diff(np.unique(numbers)).min(initial=7) >= 7)
    ):
        seconds = np.rint((numbers - SERIAL_EPOCH) * 86_400).astype(np.int64)
        return Times.from_naive((seconds * SECOND).view(MOMENT))
    if FIRST_YEAR <= low <= high < LAST_YEAR + 1:
        found = parse_dotted(numbers, unit)
    elif unit in ("month", "date", "period") and 1 <= low <= high < 13:  # 01.2024
        month, year = split_decimals(numbers, 4)
        found = keep_plausible(make_days(year, month=month))
    else:
        found = parse_year_first(numbers, low, high, unit)
    found = found or parse_year_last(numbers, unit) or parse_unix_times(numbers, low, high)
    return found or Times.from_naive(numbers)


def keep_plausible(days: Array) -> Times | None:
    """Gives the days as times, if all exist and are recent enough to be meant."""
    plausible = EARLIEST_DAY <= days.min() <= days.max() <= LATEST_DAY  # False with NaT
    return Times.from_naive(days.astype(MOMENT)) if plausible else None


def parse_year_first(numbers: Array, low: float, high: float, unit: str) -> Times | None:
    """Reads a whole year with more digits after it, from 20241 to 20240131083000."""
    digits = len(str(int(high))) - 4
    years = digits > 0 and FIRST_YEAR <= low // 10**digits <= high // 10**digits <= LAST_YEAR
    if not years or (numbers % 1).any():
        return None
    year, rest = np.divmod(numbers.astype(np.int64), 10**digits)
    if digits in (4, 6, 8, 10):
        rest *= 10 ** (10 - digits)
        month, day, hour, minute, second = (rest // 100**place % 100 for place in range(4, -1, -1))
        days = make_days(year, month=month, day=day)
        clocks = (3600 * hour + 60 * minute + second) * SECOND
        wrong = np.isnat(days) | (minute >= 60) | (second >= 60) | (clocks > DAY)
        if unit == "date" and 0 < wrong.mean() <= 0.1:  # a slip among dates
            raise SpellingError(wrong.argmax(), int(numbers[wrong.argmax()]))
        return None if wrong.any() else add_clocks(days, clocks)
    if unit == "date" and rest.max() > 12 and (found := parse_year_last(numbers, unit)):  # 200131
        return found
    if digits == 2 and unit == "week" and rest.max() <= 53:
        for at in np.flatnonzero(np.isnat(make_days(year, week=rest))):
            raise SpellingError(at, str(int(numbers[at])), NO_SUCH_WEEK)
    return parse_periods(year, rest, digits, unit)


def parse_periods(year: Array, rest: Array, digits: int, unit: str) -> Times | None:
    """Reads the digits after a year as the first part of a year that they can be."""
    possible = {
        "quarter": unit == "quarter"
        or (digits == 1 and year.min() < year.max() and rest.max() == 4),
        "month": unit != "week" if digits == 2 else digits == 3 and unit in ("month", "period"),
        "week": digits == 2 and unit != "month",
        "day": digits == 3 and unit == "date",
    }
    readings = (make_days(year, **{part: rest}) for part in possible if possible[part])
    return next(filter(None, map(keep_plausible, readings)), None)


def parse_dotted(numbers: Array, unit: str) -> Times | None:
    """Reads 2024.3 as a quarter, and 2024.03 as a month or a week. 2024.25 is a number."""
    for digits in (1, 2):
        year, rest = split_decimals(numbers, digits)
        # Weeks need their name, and 2024.01 to 2024.12 are not likely to be fractions.
        possible = rest.min() >= 1 and (unit == "week" or rest.max() <= 12)
        if possible and (times := parse_periods(year, rest, digits, unit)):
            return times
    return None


def split_decimals(numbers: Array, digits: int) -> tuple[Array, Array]:
    """Gives the whole part, and the decimals as a number: 0 where there are over `digits`."""
    scaled = np.rint(numbers * 10**digits)
    whole, rest = np.divmod(scaled.astype(np.int64), 10**digits)
    return whole, np.where(np.abs(numbers * 10**digits - scaled) < 0.02, rest, 0)


def parse_year_last(numbers: Array, unit: str) -> Times | None:
    """Reads dates that do not start with a whole year, such as 240131 and 31012024."""
    low, digits = numbers.min(), len(str(int(numbers.max())))
    widths = FIELD_WIDTHS.get((unit, digits + digits % 2))
    if widths is None or low < 1000 or len(numbers) > MAX_DATES or (numbers % 1).any():
        return None
    fields = re.compile("".join(rf"(\d{{{width}}})" for width in widths))
    texts = [f"{int(each):0{sum(widths)}}" for each in numbers.tolist()]
    try:
        template, days = parse_days(["-".join(fields.split(text)[1:-1]) for text in texts], unit)
    except SpellingError as error:
        if error.reason == UNCLEAR_ORDER:
            raise SpellingError(0, texts[0], UNCLEAR_ORDER) from None
        return None
    as_named = template not in FISCAL_YEARS and ("K" in template) == (unit == "week")
    return keep_plausible(days) if as_named else None


def parse_unix_times(numbers: Array, low: float, high: float) -> Times | None:
    """Reads seconds, milliseconds, microseconds or nanoseconds since 1970, by their size."""
    first, last = EPOCH_SECONDS
    epoch = next((n for n in (1, 10**3, 10**6, 10**9) if first <= max(high, -low) / n <= last), 0)
    if not epoch or (low / epoch < first and (numbers % (86_400 * epoch)).any()):  # or from near 0
        return None
    ticks = np.rint(numbers * (SECOND / epoch)).astype(np.int64)
    if ((ticks[1:] == ticks[:-1]) & (numbers[1:] != numbers[:-1])).any():  # finer than ticks are
        return None
    return Times.in_zone(ticks.view(MOMENT), None, epoch)

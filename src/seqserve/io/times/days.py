"""Days, weeks, months, quarters and fiscal years as people spell them."""

import re
from dataclasses import dataclass
from functools import cache

import numpy as np

from ...core.arrays import Array
from ...core.calendar import months
from .errors import OrderError, no_such_week, unreadable
from .fields import MONTH_NUMBERS, Days, calendar_days, ordinal_days, week_days, whole_years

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
def pattern(template: str) -> re.Pattern[str]:
    groups = (f"(?:{TOKENS[each]})" if each in TOKENS else each for each in template)
    return re.compile("".join(groups))


def plain(text: str) -> str:
    text = " ".join(text.lower().replace("\N{EN DASH}", "-").split()).rstrip(",.")
    return PACKED.sub(r"\1-\2-\3", WEEKDAY.sub("", text))


def read_as(template: str, texts: list[str]) -> Candidate | None:
    spelling = pattern(template)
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
    days, exists = from_fields(fields)
    return Candidate(template, days, exists if len(rows) == len(texts) else np.r_[exists, False])


def from_fields(fields: dict[str, Array]) -> Days:
    year = fields["year"] if "year" in fields else whole_years(fields["short"])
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
    texts = [plain(text)]
    return any((found := read_as(each, texts)) and found.exists[0] for each in TEMPLATES)


def parse_days(cells: list[str], unit: str) -> Candidate:
    """Reads distinct cells. `unit` is what their column's name says that they are."""
    texts = [plain(cell) for cell in cells]
    failed = 0
    for templates in (NAMED.get(unit, ()), TEMPLATES, VAGUE):
        tried = [found for each in templates if (found := read_as(each, texts))]
        if whole := [each for each in tried if each.exists.all()]:
            if (chosen := choose(whole, unit)) is None:
                raise OrderError(cells[0])
            return chosen
        failed = max([failed, *(int(each.exists.argmin()) for each in tried)])
        weeks = bool(tried) and all("K" in each.template for each in tried)
        if weeks and re.search(r"(?<!\d)(53|00?)(?!\d)", cells[failed]):
            raise no_such_week(failed, cells[failed])
        if any(has_one_slip(each) for each in tried if each.template in ("Y_M", "M_Y")):
            break
    raise unreadable(failed, cells[failed])


def has_one_slip(candidate: Candidate) -> bool:
    """Years of months with one 2023-13 among them are not weeks."""
    return len(candidate.exists) > 13 and np.count_nonzero(~candidate.exists) == 1


def choose(candidates: list[Candidate], unit: str) -> Candidate | None:
    """The reading that was meant, of those that fit every cell."""
    fiscal = [each for each in candidates if each.fiscal]
    if fiscal and (len(fiscal[0].days) > 1 or unit == "year"):  # 2004-05, 2005-06 are no months
        return fiscal[0]
    candidates = [each for each in candidates if not each.fiscal] or fiscal
    year_last = [each for each in candidates if each.template not in YEAR_FIRST]
    for each in candidates:
        if each.template in YEAR_FIRST and all(likelier(each.days, o.days) for o in year_last):
            return each
    if all((each.days == year_last[0].days).all() for each in year_last):
        return year_last[0]
    even = [each for each in year_last if evenly_spaced(each.days, 4)]  # as over a long weekend
    return even[0] if len(even) == 1 else None


def evenly_spaced(days: Array, slack: int) -> bool:
    gaps = np.diff(np.unique(days))
    return len(gaps) == 0 or bool(gaps.max() <= slack * gaps.min())


def likelier(days: Array, others: Array) -> bool:
    """Whether one reading is clearly more like a series than another."""
    own, other = regularity(days), regularity(others)
    return own > other if own or other else bool(4 * np.ptp(days) < np.ptp(others))


def regularity(days: Array) -> int:
    """0 for uneven dates, 1 for months or years on an odd day such as the 24th, and else 2."""
    if not evenly_spaced(days, 7):
        return 0
    monthly = np.diff(np.unique(days)).min(initial=28) >= 28
    at_an_end = months.anchor_bits(days) & ((1 << months.FIXED) - 1)
    return 1 if monthly and not at_an_end.all() else 2

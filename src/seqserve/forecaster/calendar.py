"""Takes the calendar's effects out of histories and puts them back, and lists public holidays.

`kernels/calendar` learns the effects, from each channel of each series alone.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from datetime import date
from functools import lru_cache
from itertools import repeat
from typing import TYPE_CHECKING

import numpy as np

from ..core.arrays import MISSING_CODES, Array, Floats
from ..core.errors import InputError, quote_value
from ..core.frequency import Frequency
from ..core.items import Inputs
from ..core.panel import Panel, offsets_of, ranges
from ..core.record import Record
from ..core.times import DAY
from ..core.windows import Windows
from ..io.table import simplify_name
from ..runtime.kernels import call_native, load_library
from .covariates import Covariate
from .spec import ForecasterSpec

if TYPE_CHECKING:
    from holidays import HolidayBase

MOST_DAYS, MOST_STEPS = 2191, 32_768  # to learn from: the six years that the kernel has room for
RELEARNED = 14  # days, so that the origins of a backtest share the work
LEAST_DAYS, LEAST_HOLIDAY_DAYS, LEAST_WEEKS = 120, 60, 100
WHOLE_DAY = 0.75  # of its steps must have a value
MOST_COVARIATES = 16
NO_KERNELS = (
    "The forecast leaves out the calendar's effects, such as month ends and holidays. They need "
    "the compiled kernels, which did not load. Install seqserve again on this machine."
)

# Keys of `Panel.static` that mark the series whose history has lost these effects.
WITHOUT_CALENDAR, WITHOUT_HOLIDAYS = "calendar's effect removed", "holidays' effect removed"

YEARS = (1900, 2100)  # outside them, no day is a holiday
MAX_NAMES = 24
HOLIDAY_NAME = "holiday's name"
# The attributes in which a calendar keeps the wording around a name, such as "%s (observed)".
LABELS = ("observed_estimated_label", "observed_label_before", "observed_label", "estimated_label")
TYPICAL_YEAR = 2025  # in which a country's calendar is compared with its regions'
MOST_REGIONS = 2 / 3
HOLIDAY_REACH = 7  # days before and after a holiday that may have an effect
COUNTRY = "country of the holidays"  # the key in `Panel.static` of each series' code, or ""
CODE = re.compile(r"[A-Za-z]{2,3}(-.{1,40})?")
NO_HOLIDAY = (0, 0, 0, -1)  # as `Holidays.columns` has it
FLAGS = ("holiday", "step before a holiday", "step after a holiday")


@dataclass(frozen=True)
class Effects:
    """What the calendar adds to each coming step, or the logarithm of its factor."""

    plain: Floats  # [rows, channels]: the windows' histories end to end, without their effects
    calendar: Floats  # this and the next: [windows, horizon, channels]
    holidays: Floats
    # The rest are bool [windows, 1, channels].
    factors: Array
    dated: Array  # the calendar has an effect
    yearly: Array  # some days of the year have an effect, which may be that of a holiday

    def remove(self, windows: Windows) -> Windows:
        """Gives windows with histories of their own, as they would be with no calendar."""
        found = copy_histories(windows, self.calendar.shape[1])
        found.panel.values = self.plain
        found.panel.static[WITHOUT_CALENDAR] = np.asarray(self.dated.any((1, 2)))
        found.panel.static[WITHOUT_HOLIDAYS] = np.asarray(self.yearly.any((1, 2)))
        return found

    def restore(self, lines: Floats, *, holidays: bool = True) -> Floats:
        """Puts the effects into a forecast [windows, lines, horizon, channels]."""
        effect = self.calendar + self.holidays * holidays
        logs = np.where(self.factors, effect, 0)
        return np.asarray(lines * np.exp(logs)[:, None] + (effect - logs)[:, None])


def copy_histories(windows: Windows, horizon: int) -> Windows:
    """Gives each window a series of its own, since those of a backtest overlap."""
    panel, offsets = windows.panel, offsets_of(windows.lengths)
    own = panel.with_rows(ranges(windows.starts, windows.origins), offsets)
    own.places = windows.places
    own.ahead = {name: windows.take_covariate(name, horizon) for name in panel.future}
    own.static = {name: cells[windows.series] for name, cells in panel.static.items()}
    moved = (offsets[:-1] - windows.starts)[:, None, None]
    return replace(
        windows,
        panel=own,
        series=np.arange(len(windows)),
        starts=own.starts,
        origins=own.stops,
        readable=None if windows.readable is None else windows.readable + moved,
    )


@lru_cache(64)
def count_learned_steps(frequency: Frequency | None) -> int:
    """Counts the newest steps that the calendar reads, which is none for months and longer."""
    if frequency is None:
        return MOST_STEPS
    weekly = frequency == Frequency("day", 7)
    if not (weekly or frequency.unit == "us" or (0 < frequency.days < 7 and frequency.count == 1)):
        return 0
    steps = min(int((MOST_DAYS + 2 * RELEARNED) / frequency.days), MOST_STEPS)
    return steps if (weekly or frequency.days < 2) and count_learned_days(frequency) > 0 else 0


def count_learned_days(frequency: Frequency) -> int:
    return int(min(MOST_DAYS, MOST_STEPS * frequency.days - 2 * RELEARNED))


def leaves_dates_to_covariates(panel: Panel) -> bool:
    """Whether steps under a day have known covariates, which a day's mean would blur."""
    return bool(panel.future and panel.frequency and panel.frequency.unit == "us")


def list_countries(windows: Windows, default: str | None = None) -> Array:
    """Gives the code of the country whose holidays each window takes, or an empty string."""
    if COUNTRY in windows.panel.static:
        return np.asarray(windows.panel.static[COUNTRY][windows.series])
    return np.full(len(windows), default or "", object)


def has_calendar(windows: Windows, country: str | None = None) -> Array:
    """Marks the windows whose series is dated, fine and long enough to show a calendar."""
    panel, frequency = windows.panel, windows.panel.frequency
    if not (frequency and panel.times and panel.times.dated and count_learned_steps(frequency)):
        return np.zeros(len(windows), bool)
    steps = (windows.origins - panel.offsets[windows.series]).clip(max=MOST_STEPS)
    least = np.inf if leaves_dates_to_covariates(panel) else LEAST_DAYS
    needed = np.where(list_countries(windows, country) != "", LEAST_HOLIDAY_DAYS, least)
    found = steps * frequency.days >= (7 * LEAST_WEEKS if frequency.days == 7 else needed)
    if windows.bounds is not None:  # a meter's readings add up all earlier effects
        found &= np.isinf(windows.bounds[:, 0]).all(1)
    return np.asarray(found)


def learn_effects(windows: Windows, horizon: int, spec: ForecasterSpec) -> Effects | None:
    """Learns each window's effects from its series up to its origin. None if there are none."""
    panel, frequency = windows.panel, windows.panel.frequency
    if not (frequency and panel.times) or len(panel.values) * frequency.days < LEAST_HOLIDAY_DAYS:
        return None
    known = [each for each in panel.future.values() if each.dtype != object]
    if spec.columns and len(known) < len(panel.future):
        return None  # the network has learned what such events do, and they would count twice
    able = has_calendar(windows, spec.country)
    if not able.any() or not (following := windows.continue_times(horizon)):
        return None
    if not load_library():
        windows.warn("no calendar", able, NO_KERNELS)
        return None

    step, values = 7 if frequency.days == 7 else 1, np.asarray(panel.values, float)
    wall, firsts = panel.times.wall.view(np.int64), panel.offsets[windows.series]
    able, coming = able & ~following.too_late, np.floor(following.days).astype(np.int64)
    cuts = coming[:, 0] // RELEARNED * RELEARNED - 1
    if step == 7:
        cuts = wall[windows.origins - 1] // DAY
    countries, holidays, first_day = np.full(len(windows), -1), np.zeros((0, 3, 0), np.uint16), 0
    if (spec.country or COUNTRY in panel.static) and able.any():
        codes = list_countries(windows, spec.country)
        oldest = np.minimum(wall[windows.starts] // DAY, cuts - MOST_DAYS)
        days = np.maximum(oldest, wall[firsts] // DAY)[able].min(), coming[able].max()
        countries, holidays, first_day = tabulate_holidays(codes, np.array(days), step)

    # These three are `Settings`, `Window` and `Column` in kernels/calendar/entry.cpp.
    known = [np.asarray(each, float) for each in known[:MOST_COVARIATES]]
    shape = len(windows), horizon, values.shape[1]
    rows_a_day = len(frequency.slots) if frequency.hours else 1 / frequency.days
    settings = (
        *(*shape, values.strides[1], len(known), len(MISSING_CODES), step),
        *(count_learned_days(frequency), math.ceil(WHOLE_DAY * rows_a_day - 1e-9)),
        *(leaves_dates_to_covariates(panel), first_day, holidays.shape[2]),
        *holidays.max((0, 2), initial=0) + 1,
    )
    rows = np.array([firsts, windows.starts, windows.origins, cuts, countries, able]).T
    columns = [(each.ctypes.data, each.strides[0]) for each in (wall, values, *known)]
    whole = (settings, rows, columns, windows.readable, coming)
    inputs = [None if each is None else np.ascontiguousarray(each, np.int64) for each in whole]
    plain = np.empty((windows.lengths.sum(), shape[2]))
    ahead, facts = np.zeros((2, *shape)), np.zeros((3, shape[0], 1, shape[2]), bool)
    call_native("learn_calendar", *inputs, holidays, MISSING_CODES, plain, ahead, facts)
    return Effects(plain, *ahead, *facts) if facts.any() else None


class Holidays(Record):
    """The holidays that a trained network takes as covariates."""

    country: str  # such as US, or DE-BY for one of its regions
    span: int = 1  # the days in a step
    names: tuple[str, ...] = ()  # the holidays that have an effect of their own

    @property
    def covariates(self) -> tuple[Covariate, ...]:
        named = Covariate(name=HOLIDAY_NAME, categories=self.names)
        return *(Covariate(name=name) for name in FLAGS), named

    def columns(self, days: Floats) -> Floats:
        """Turns days since 1970 [...] into [..., covariates]. An undated step's are missing."""
        dated = ~np.isnan(days)
        first = np.floor(np.where(dated, days, 0)).astype(np.int64)
        dates, names = list_holidays(self.country, first[dated])
        # The holidays before each of four edges: of the step before, this step and the next.
        counts = dates.searchsorted(first[..., None] + self.span * np.arange(-1, 3))
        after, during, before = np.moveaxis(np.diff(counts) > 0, -1, 0)
        places = np.array(
            [*(find_known_holiday(name, self.names, self.country) for name in names), -1]
        )
        which = np.where(during, places[counts[..., 1]], -1)
        return np.where(dated[..., None], np.stack([during, before, after, which], -1), np.nan)


def open_calendar(country: str, year: int | None = None) -> "HolidayBase":
    """Opens the calendar of a code such as `US` or `de-by`, in the country's own language."""
    import holidays  # it takes a while, and few models need it

    code, _, region = country.upper().partition("-")
    try:
        whole = holidays.country_holidays(code)
        regions = {
            each.upper(): each for each in (*whole.subdivisions, *whole.subdivisions_aliases)
        }
        # Names would otherwise follow the machine's locale, and a bundle stores them.
        language = whole.default_language
        return holidays.country_holidays(
            code, regions.get(region, region or None), year, language=language
        )
    except NotImplementedError:
        raise InputError(
            f"--holidays does not know {quote_value(country)}. Give a country's ISO code, such as "
            "US or FR, or one with a region, such as GB-ENG or DE-BY."
        ) from None


def find_years(days: Array) -> tuple[int, int]:
    """Finds the first and the last year of some days since 1970."""
    edges = np.array([days.min(), days.max()] if days.size else [0, 0], "M8[D]")
    first, last = (edges.astype("M8[Y]").astype(int) + 1970).clip(*YEARS).tolist()
    return first, last


def list_holidays(country: str, days: Array) -> tuple[Array, Array]:
    """Lists the holidays in these days' years, and a year each way: rising days, and names."""
    first, last = find_years(days)
    years = [list_year(country, year) for year in range(first - 1, last + 2)]
    dates, names = zip(*years, strict=True)
    return np.concatenate(dates), np.concatenate(names)


@lru_cache(maxsize=1024)
def list_year(country: str, year: int) -> tuple[Array, Array]:
    found = open_calendar(country, year)
    dates = sorted(found)
    return np.array(dates, "M8[D]").astype(np.int64), np.array([found[d] for d in dates], object)


@lru_cache(maxsize=4096)
def strip_labels(spelled: str, country: str) -> tuple[str, ...]:
    """Names the holidays of one day, without words such as "(observed)" and "(estimated)"."""
    calendar, names = open_calendar(country), spelled.split("; ")
    for attribute in (*LABELS, "substituted_label"):
        if label := getattr(calendar, attribute, None):
            wording = calendar.tr(label)
            pattern = re.compile(re.escape(wording).replace("%s", "(.+)"))
            # A day off in exchange for a working Saturday has only that date for a name.
            plain = r"\1" if attribute in LABELS else wording.replace("%s", "...")
            names = [m.expand(plain) if (m := pattern.fullmatch(n)) else n for n in names]
    return tuple(dict.fromkeys(names))


@lru_cache(maxsize=4096)
def find_known_holiday(spelled: str, known: tuple[str, ...], country: str) -> int:
    """Finds the place among a model's `known` names of a day's holiday, or -1.

    A stored model may know a name with its "(observed)", and then keeps what it learned for that.
    """
    if spelled in known:
        return known.index(spelled)
    own = set(strip_labels(spelled, country))
    places = (place for place, name in enumerate(known) if own & set(strip_labels(name, country)))
    return next(places, -1)


@lru_cache(maxsize=1024)
def check_region(country: str) -> None:
    """Refuses a country whose calendar lacks a day that most of its regions have off."""
    whole = open_calendar(country, TYPICAL_YEAR)
    regions = () if whole.subdiv else whole.subdivisions
    counts, names = Counter[date](), dict[date, str]()
    for region in regions:
        own = open_calendar(f"{country}-{region}", TYPICAL_YEAR)
        extra = {day: own[day] for day in own if day not in whole and day.weekday() < 5}
        counts.update(extra.keys())
        names |= extra
    for day, count in counts.most_common(1):
        if count > MOST_REGIONS * len(regions):
            codes = ", ".join(f"{country.upper()}-{region}" for region in regions)
            raise InputError(
                f"--holidays {country} lacks days that most of its regions have off, such as "
                f"{names[day]}. Name the region: {codes}."
            )


def take_countries(
    inputs: Inputs[Panel], spec: ForecasterSpec, column: str, keep: tuple[str, ...]
) -> Inputs[Panel]:
    """Reads the countries from a column that a table's reader kept, which is then no covariate.

    It stays in the answers only if the user's own `keep` names it.
    """
    carried, wanted = inputs.roster.carried, simplify_name(column)
    assert carried
    name = next((each for each in carried.kept if simplify_name(each) == wanted), None)
    cells = carried.kept[name].to_pylist() if name else list(inputs.roster.ids or ())
    asked = (simplify_name(each) for flag in keep for each in (flag, *flag.split(",")))
    if name and wanted not in asked:
        del carried.kept[name]
    for panel in () if spec.columns else inputs.groups:
        panel.past.pop(name or "", None)
    return add_countries(inputs, cells, spec.country)


def add_countries(inputs: Inputs[Panel], cells: list[object], default: str | None) -> Inputs[Panel]:
    """Gives each series the country at its place in any `cells`, and refuses unknown ones."""
    given = (default if cell in (None, "") else cell for cell in cells or [None])
    codes = np.array([str(each or "").strip().upper() for each in given], object)
    codes, faults, panels = np.resize(codes, inputs.roster.count), {}, []
    for code in set(codes.tolist()) - {""}:
        try:
            check_region(code)
        except InputError as error:
            faults[code] = str(error)
    for panel in inputs.groups:
        panel.static = panel.static | {COUNTRY: codes[panel.places]}
        errors = np.array(list(map(faults.get, codes[panel.places])), object)
        panels.append(panel.refuse(errors.astype(bool), errors.item))
    return Inputs(inputs.roster, [each for each in panels if len(each)])


def is_country(text: str) -> bool:
    """Whether this starts with a country's code, and so is no column's name."""
    if not CODE.fullmatch(text):
        return False
    import holidays

    return text.upper().partition("-")[0] in holidays.list_supported_countries()


def tabulate_holidays(codes: Array, days: Array, step: int) -> tuple[Array, Array, int]:
    """Tabulates the holidays of these countries, in whole years around some days since 1970.

    Gives each code's row or -1, the table [countries, groupings, days], and its first day.
    """
    first, last = find_years(days)
    start, stop = np.array([f"{first}-01-01", f"{last + 1}-01-01"], "M8[D]").view(np.int64)
    rows = {code: row for row, code in enumerate(set(codes.tolist()) - {""})}
    table = np.empty((len(rows), 3, stop - start), np.uint16)
    for code, row in rows.items():
        table[row] = key_holidays(code, start, stop, step)
    return np.fromiter(map(rows.get, codes, repeat(-1)), np.int64), table, start


@lru_cache(maxsize=256)
def key_holidays(country: str, start: int, stop: int, step: int) -> Array:
    """Groups the days of a range in three ways, as kernels/calendar/dates.h lists them.

    That is by the steps from any holiday, by those from each holiday, and by both. The first and
    the last also tell weekends apart. A day far from all holidays has key 0.
    """
    days = np.arange(start, stop)
    numbers, offsets = find_nearest_holidays(country, days, step)
    weekend, places = ((days + 3) % 7 >= 5) & (step == 1), offsets + HOLIDAY_REACH + 1
    named = (numbers - 1) * 2 * (HOLIDAY_REACH + 1) + places
    keys = np.array([2 * places + weekend, named, 2 * named + weekend])
    return np.where(numbers > 0, keys, 0).astype(np.uint16)


def find_nearest_holidays(country: str, days: Array, step: int) -> tuple[Array, Array]:
    """Numbers the holiday that is near each day or week, or gives 0, and counts the steps from it.

    A day off in place of a holiday has that one's number, and no days around it.
    """
    dates, spelled = list_holidays(country, days)
    if not len(dates):
        return 0 * days, 0 * days
    plain = [strip_labels(each, country) for each in spelled]
    numbers = 1 + np.unique([each[0] for each in plain], return_inverse=True)[1]
    own = dates.searchsorted(days).clip(max=len(dates) - 1)
    if step > 1:  # the first holiday of this week or the next, or else the last of the one before
        own = np.where(dates[own] - days < 2 * step, own, (own - 1).clip(0))
        weeks = -((dates[own] - days) // step)
        return numbers[own] * (np.abs(weeks) <= 1), weeks
    real = np.flatnonzero(
        [each[0] in text.split("; ") for each, text in zip(plain, spelled, strict=True)]
    )
    if len(real):
        middles = (dates[real[1:]] + dates[real[:-1]]) / 2
        own = np.where(dates[own] == days, own, real[middles.searchsorted(days, "right")])
    offsets = days - dates[own]
    return numbers[own] * (np.abs(offsets) <= HOLIDAY_REACH), offsets


def describe_holidays(country: str, days: Floats, step_days: float) -> Holidays:
    """Names the holidays that fall within `days` twice or more, which get effects of their own."""
    if np.isnan(days).any():
        raise InputError("--holidays needs dates. Name their column with --time.")
    check_region(country)
    dates, names = list_holidays(country, np.floor(days).astype(np.int64))
    inside = names[(dates > days.min() - 1) & (dates <= days.max())]
    counts = Counter(sorted(name for spelled in inside for name in strip_labels(spelled, country)))
    common = tuple(name for name, count in counts.most_common(MAX_NAMES) if count > 1)
    return Holidays(country=country, span=max(1, round(step_days)), names=common)

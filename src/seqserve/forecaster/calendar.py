"""Takes the calendar's effects out of histories, for any forecaster, and puts them back.

`kernels/calendar` learns them, from each channel of each series alone.
"""

import ctypes
import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from ..core.arrays import Array, Floats
from ..core.frequency import Frequency
from ..core.panel import Panel, offsets_of, ranges
from ..core.times import DAY
from ..core.windows import Windows
from ..runtime.kernels import native_functions
from .history import MISSING_CODES
from .holidays import COUNTRY, tabulate_holidays
from .spec import ForecasterSpec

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


def has_calendar(windows: Windows, country: str | None = None) -> Array:
    """Marks the windows whose series is dated, fine and long enough to show a calendar."""
    panel, frequency = windows.panel, windows.panel.frequency
    if not (frequency and panel.times and panel.times.dated and count_learned_steps(frequency)):
        return np.zeros(len(windows), bool)
    steps = (windows.origins - panel.offsets[windows.series]).clip(max=MOST_STEPS)
    least: Array | float = np.inf if leaves_dates_to_covariates(panel) else LEAST_DAYS
    if COUNTRY in panel.static:
        least = np.where(panel.static[COUNTRY][windows.series] != "", LEAST_HOLIDAY_DAYS, least)
    elif country:
        least = LEAST_HOLIDAY_DAYS
    found = steps * frequency.days >= (7 * LEAST_WEEKS if frequency.days == 7 else least)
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
    if not (learn := getattr(native_functions(), "seqserve_learn_calendar", None)):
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
        codes = np.full(len(windows), spec.country, object)
        codes = panel.static[COUNTRY][windows.series] if COUNTRY in panel.static else codes
        oldest = np.minimum(wall[windows.starts] // DAY, cuts - MOST_DAYS)
        days = np.maximum(oldest, wall[firsts] // DAY)[able].min(), coming[able].max()
        countries, holidays, first_day = tabulate_holidays(codes, *days, step)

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
    arrays = *inputs, holidays, MISSING_CODES, plain, ahead, facts
    learn(*(ctypes.c_void_p(None if each is None else each.ctypes.data) for each in arrays))
    return Effects(plain, *ahead, *facts) if facts.any() else None

"""Cuts the windows that a forecaster reads from its series, with their errors and warnings.

It hides what would mislead: codes for missing values, zeros before a launch and a far-off newest
value. Each rule reads one series, so no batch can change an answer.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from ..core.arrays import (
    LARGEST,
    MISSING_CODES,
    Array,
    Floats,
    is_plain,
    largest_sizes,
    reduce_ranges,
)
from ..core.errors import quote_value
from ..core.frequency import IRREGULAR, Frequency
from ..core.panel import Panel, ranges
from ..core.windows import Windows, find_ends, last_origins
from ..runtime.kernels import call_native, load_library
from ..runtime.plan import blocks
from .calendar import COUNTRY, has_calendar, list_countries
from .covariates import is_given
from .spec import ForecasterSpec

MAX_FORECAST_VALUES = 500_000  # steps times channels in one item's forecast
BLOCK_VALUES = 500_000  # of the histories that are examined at once
TOO_LARGE = f"holds a value beyond ±{LARGEST:g}. Rescale it."

CODE_DISTANCE = 3  # of a code for a missing value from the other values, in their ranges

LAUNCH_CHANCE = 1e-3  # that random sales would all fall after the zeros
STEADY_SHARE = 0.2  # the least of a steady start's values, over the largest
# A slow seller's burst of a few units mostly fades, so small counts must last to be a launch.
SMALL_COUNT, LASTING_SALES = 5, 16
TRIAL_SALES, TRIAL_SHARE = 3, 0.05  # before a launch: how many, and their size beside later ones

RECENT_STEPS = 12  # also the least history that shows a value to be far off
RECENT_AGES = np.arange(-RECENT_STEPS, 0)
FAR_OFF = 3  # times the largest earlier surprise
JUMP = 6  # times the median recent change
ZEROS_CHANCE = 2e-3  # of so many zeros in a row, below which they are sudden
METER_STEPS = 36  # without a fall; fewer are common in anything that grows
PERCENT_NAME = re.compile(r"%|percent|prozent|pourcent|porcent|(?<![a-z])pct(?![a-z])", re.I)


def check_windows(spec: ForecasterSpec, panel: Panel, horizon: int, truncate: bool) -> Windows:
    """Warns and refuses, and returns the newest steps of each series that can be forecast."""
    channels = panel.values.shape[1]
    windows = Windows.from_newest(panel, last_origins(panel), spec.context)
    if horizon * channels > MAX_FORECAST_VALUES:
        return windows.refuse(
            True,
            f"{channels} channels over {horizon} steps are more than {MAX_FORECAST_VALUES:,} "
            "values. Ask for a shorter horizon, or fewer channels at a time.",
        )
    if len(panel.values) > spec.context:
        windows = check_length(windows, spec.context, truncate)
    windows = examine_histories(check_values(mask_missing_codes(windows)))
    for name in panel.future:
        windows = check_known_ahead(windows, name, horizon)
    if horizon > spec.reach:
        windows.warn(
            "rolled",
            True,
            f"The horizon {horizon} is past the model's {spec.reach}, so the forecast "
            "rolls forward on its own output. Expect less of the later steps and their band.",
        )
    if panel.times is not None and len(windows):
        windows = check_times(windows, horizon, spec.frequency)
    if COUNTRY in panel.static and not spec.country:
        message = (
            "`holidays` went unused. It needs dates, and two months of days or hours, or two years "
            "of weeks."
        )
        unused = (list_countries(windows) != "") & ~has_calendar(windows)
        windows.warn("unused holidays", unused, message)
    return windows


def check_length(windows: Windows, context: int, truncate: bool) -> Windows:
    steps = windows.origins - windows.panel.starts
    if truncate:
        read, dated = f"Only the newest {context} steps were read", has_calendar(windows)
        cut = steps > context
        windows.warn("truncated", cut & ~dated, f"{read}.")
        windows.warn("truncated", cut & dated, f"{read}, and older ones for their calendar.")
        return windows
    return windows.refuse(
        steps > context, lambda each: f"it has {steps[each]} steps, and the model reads {context}."
    )


def check_values(windows: Windows, *, allow_empty: bool = False) -> Windows:
    """Refuses a value that is too large anywhere, and a target with no value."""
    panel = windows.panel
    for name, column in (panel.past | panel.future).items():
        if column.dtype == object:
            continue
        too_large = f"channel {quote_value(name)} {TOO_LARGE}"
        if not is_plain(column):
            sizes = largest_sizes(column, windows.starts, panel.stops[windows.series])
            windows = windows.refuse(sizes > LARGEST, too_large)
        if name in panel.ahead:
            sizes = np.abs(panel.ahead[name][windows.series])
            windows = windows.refuse(np.asarray((sizes > LARGEST).any(1)), too_large)
    if is_plain(panel.values):
        return windows
    sizes, lengths = largest_sizes(panel.values, windows.starts, windows.origins), windows.lengths
    huge, empty = sizes > LARGEST, np.isnan(sizes) & (not allow_empty)

    def describe(index: int) -> str:
        if huge[index].any():
            return f"{panel.channel(int(huge[index].argmax()))} {TOO_LARGE}"
        name = panel.channel(int(empty[index].argmax()))
        return f"{name} has no value in its newest {lengths[index]} step(s). Give at least one."

    return windows.refuse(np.asarray((huge | empty).any(1)), describe)


def check_known_ahead(windows: Windows, name: str, horizon: int) -> Windows:
    known = windows.count_known_steps(name)
    return windows.refuse(
        known < horizon,
        lambda each: (
            f"{quote_value(name)} is known for {known[each]} step(s) ahead, and the horizon is "
            f"{horizon}. Give one value a step in `future`; in a table, add rows with an empty "
            "target, or pass --future-file."
        ),
    )


def check_times(windows: Windows, horizon: int, expected: Frequency | None) -> Windows:
    frequency = windows.panel.frequency
    if frequency is None:
        message = "One timestamp shows no frequency, so the forecast has no timestamps."
        windows.warn("undated", True, message)
    elif frequency == IRREGULAR:
        message = "The times are irregular. The forecast's timestamps repeat their median gap."
        windows.warn("irregular", True, message)
    elif expected is not None and frequency != expected:
        message = f"The steps are {frequency}, and the model was trained on {expected}."
        windows.warn("other frequency", True, message)
    if following := windows.continue_times(horizon):
        message = "the forecast would run past the year 9999. Shorten the horizon."
        return windows.refuse(following.too_late, message)
    return windows


def find_seasons(values: Floats, offsets: Array) -> Array:
    """Finds each series' cycle in its values, as the graphs do. It is 1 where there is none."""
    seasons = np.ones(len(offsets) - 1, np.int64)
    if load_library():
        sizes = np.array([len(seasons), values.shape[1]])
        call_native("find_seasons", sizes, offsets, np.ascontiguousarray(values, float), seasons)
    return seasons


def mask_missing_codes(windows: Windows) -> Windows:
    """Reads codes such as -9999 as missing, with a warning. The windows must not overlap."""
    panel = windows.panel
    values = mask_codes(windows, panel.values)
    if values is panel.values and not (panel.past or panel.future):
        return windows
    past, future = (
        {
            name: column if column.dtype == object else mask_codes(windows, column)
            for name, column in role.items()
        }
        for role in (panel.past, panel.future)
    )
    return replace(windows, panel=replace(panel, values=values, past=past, future=future))


def is_code(values: Floats) -> Array:
    single = np.minimum(np.maximum(values, -1e30), 1e30).astype(np.float32)
    return np.asarray(MISSING_CODES.take(MISSING_CODES.searchsorted(single), mode="clip") == single)


def mask_codes(windows: Windows, column: Floats) -> Floats:
    """Puts NaN, in a copy, for any codes that lie far from a window's other values."""
    suspect = np.zeros(len(windows), bool)
    # Such a code is a window's least or largest value, which is quick to check.
    for how, possible in ((np.fmin, column <= -99), (np.fmax, column > 999)):
        if possible.any():
            extremes = reduce_ranges(how, column, windows.starts, windows.origins, np.nan)
            suspect |= is_code(extremes).reshape(len(windows), -1).any(1)
    if not suspect.any():
        return column
    windows = windows.take(np.flatnonzero(suspect))
    rows, lengths = ranges(windows.starts, windows.origins), windows.origins - windows.starts
    cells, stops = column[rows], lengths.cumsum()
    starts, coded = stops - lengths, is_code(cells)
    others = np.where(coded, np.nan, cells)
    low, high = (
        reduce_ranges(how, others, starts, stops, np.nan).repeat(lengths, 0)
        for how in (np.fmin, np.fmax)
    )
    far = np.maximum(low - cells, cells - high) > CODE_DISTANCE * (high - low)
    size = np.maximum(-low, high)
    far = (far & (np.abs(cells) > 2 * size) & (size > 0)) | ((cells < 0) & (low >= 0))
    if not (missing := coded & far).any():
        return column
    by_row = np.fmin.reduce(np.where(missing, cells, np.nan).reshape(len(cells), -1), 1)
    codes = reduce_ranges(np.fmin, by_row, starts, stops, np.nan)
    windows.warn(
        "missing code",
        ~np.isnan(codes),
        lambda each: f"{codes[each]:g} lies far from the other values, and was read as missing.",
    )
    masked = column.copy()
    masked[rows] = np.where(missing, np.nan, cells)
    return masked


def examine_histories(windows: Windows) -> Windows:
    """Hides zeros before a launch and a far-off newest value, and sets the forecasts' bounds."""
    panel, starts, origins = windows.panel, windows.starts, windows.origins
    recent = panel.values.take(np.maximum(origins[:, None] + RECENT_AGES, starts[:, None]), 0)
    changes = recent[:, 1:] - recent[:, :-1]
    sizes = np.abs(changes)
    jumps = sizes[:, -1] > JUMP * np.sort(sizes[:, :-1], 1)[:, RECENT_STEPS // 2 - 1]
    # Most histories start with a value, and have fallen lately. They need no closer look.
    plain = (np.abs(panel.values.take(starts, 0)) > 0) & (np.fmin.reduce(changes, 1) < 0)
    percent = mark_percentages(panel.names or ("",) * panel.values.shape[1], panel.percent)
    stopped = (recent[:, -1] == 0) & (recent[:, -2] == 0)
    if not (suspect := jumps | ~plain | percent | stopped).any():
        return windows

    channels, season = panel.values.shape[1], panel.season
    readable = np.stack([starts, origins], axis=1)[..., None].repeat(channels, 2)
    bounds = np.broadcast_to([[-np.inf], [np.inf]], readable.shape).copy()
    lone, zeros = np.zeros(suspect.shape, bool), np.zeros(suspect.shape, np.int64)
    for index, channel, x in read_suspect_histories(windows, suspect):
        kept, lone[index, channel] = count_launched_steps(x, season)
        x[np.arange(x.shape[1], 0, -1) > kept[:, None]] = np.nan
        if stopped[index, channel].any():
            zeros[index, channel] = count_sudden_zeros(x)
        far_off = jumps[index, channel] & is_far_off(x, season)
        x[far_off, -1] = np.nan
        readable[index, 0, channel] = np.maximum(origins[index] - kept, starts[index])
        readable[index, 1, channel] -= far_off
        highest = np.fmax.reduce(x, 1)
        capped = percent[channel] & (highest <= 100)
        bounds[index, 0, channel] = np.where(is_meter(x), highest, -np.inf)
        bounds[index, 1, channel] = np.where(capped, 100, np.inf)
    warn_of_endings(windows, lone | (readable[:, 1] < origins[:, None]), zeros)
    hides = (readable[:, 1] - readable[:, 0] < windows.lengths[:, None]).any()
    return replace(
        windows,
        starts=readable[:, 0].min(1),
        readable=readable if hides else None,
        bounds=bounds if np.isfinite(bounds).any() else None,
    )


def read_suspect_histories(
    windows: Windows, suspect: Array
) -> Iterator[tuple[Array, Array, Floats]]:
    """Yields windows, channels and their values [rows, steps], with NaN before each start."""
    indices, channels = suspect.nonzero()
    for block, width in blocks(windows.lengths[indices], BLOCK_VALUES):
        index, channel = indices[block], channels[block]
        rows = windows.origins[index, None] + np.arange(-width, 0)
        values = windows.panel.values[rows.clip(0), channel[:, None]]
        yield index, channel, np.where(rows >= windows.starts[index, None], values, np.nan)


def zero_trial_sales(x: Floats) -> Floats:
    """Puts zeros for a few tiny sales, such as a test order, before a last run of large ones."""
    steps, sizes = np.arange(x.shape[1]), np.abs(x)
    in_run = steps > np.where(x == 0, steps, -1).max(1, keepdims=True)
    early, least = ~in_run & (sizes > 0), np.fmin.reduce(np.where(in_run, sizes, np.nan), 1)
    tiny = np.where(early, sizes, 0).max(1) <= TRIAL_SHARE * least
    trials = tiny & (early.sum(1) <= TRIAL_SALES) & (in_run.sum(1) >= TRIAL_SALES)
    return np.where(early & trials[:, None], 0, x)


def count_zero_runs(x: Floats) -> Array:
    """Counts, at each step, the zeros since the newest other value."""
    zeros = (x == 0).cumsum(1)
    return np.asarray(zeros - np.maximum.accumulate(zeros * (np.abs(x) > 0), 1))


def count_launched_steps(x: Floats, season: int) -> tuple[Array, Array]:
    """Counts each row's steps from its launch on, or all of them where it has no launch.

    Leading zeros are a launch's if steady values follow them, or if they are too many to be chance
    and far outlast any later run. Nights and off-seasons recur, so they are not. The second result
    marks the rows whose only sale is a large newest one, which may yet prove to be a launch.
    """
    x = zero_trial_sales(x)
    steps, sold, zero = np.arange(x.shape[1]), np.abs(x) > 0, x == 0
    launched = steps >= sold.argmax(1)[:, None]
    before, after, sales = (zero & ~launched).sum(1), (zero & launched).sum(1), sold.sum(1)
    longest = (count_zero_runs(x) * launched).max(1)
    factorials = np.log(np.arange(x.shape[1] + 1).clip(1)).cumsum()  # their logarithms
    chance = factorials[sales + after] - factorials[after]
    chance -= factorials[sales + after + before] - factorials[after + before]
    unlikely = (chance < np.log(LAUNCH_CHANCE)) & (before > 2 * longest)
    unlikely &= (after == 0) | (before >= season)

    sizes = np.where(sold, np.abs(x), np.nan)
    least, most = np.fmin.reduce(sizes, 1), np.fmax.reduce(sizes, 1)
    large = (2 * (sizes >= SMALL_COUNT).sum(1) > sales) | (sizes % 1 > 0).any(1)
    lasting = (sales >= LASTING_SALES) | ((sales >= 6) & (least > 1) & (after == 0))
    ramp = (before >= 3 * sales) & (sizes[:, -1] == most)
    steady = (after == 0) & (sales > 1) & ((least >= STEADY_SHARE * most) | ramp)
    launch = (before > 0) & ((unlikely & (large | lasting)) | (steady & large))
    lone = large & (sales == 1) & sold[:, -1] & (before >= RECENT_STEPS)
    return np.where(launch, launched.sum(1), len(steps)), lone


def is_far_off(x: Floats, season: int) -> Array:
    """Whether each row's newest value is a far larger surprise than any before it.

    A value's surprise is its distance from the one before, or from the one a season before.
    """
    if x.shape[1] < RECENT_STEPS:
        return np.zeros(len(x), bool)
    surprises, counts = np.abs(np.diff(x)), (~np.isnan(x)).sum(1)
    if 1 < season < x.shape[1]:
        seasonal = np.abs(x[:, season:] - x[:, :-season])
        surprises[:, season - 1 :] = np.fmin(surprises[:, season - 1 :], seasonal)
        # A first season has nothing to explain its peaks, so it counts only in a short history.
        first = np.arange(1, x.shape[1]) < np.isnan(x).argmin(1)[:, None] + season
        surprises[first & (counts >= 2 * season)[:, None]] = np.nan
    largest, earlier = np.fmax.reduce(surprises[:, :-1], 1), x[:, :-1]
    span = np.fmax.reduce(earlier, 1) - np.fmin.reduce(earlier, 1)
    limit = np.where(span > 0, np.maximum(FAR_OFF * largest, span / 4), np.abs(x[:, -2]) / 2)
    dense = 2 * (earlier == 0).sum(1) < counts
    return np.asarray((surprises[:, -1] > limit) & (counts >= RECENT_STEPS) & dense)


def count_sudden_zeros(x: Floats) -> Array:
    """Counts the zeros that end each row, if they far outlast any before and are no chance."""
    sold, runs = np.abs(x) > 0, count_zero_runs(x)
    run, sales = runs[:, -1], sold.sum(1)
    longest, earlier = (runs[:, :-1] * sold[:, 1:]).max(1, initial=0), (x == 0).sum(1) - run
    share = (earlier + 1) / (earlier + sales + 2)
    sudden = (run > np.maximum(2 * longest, 1)) & (share**run < ZEROS_CHANCE)
    return np.where(sudden & (sales >= RECENT_STEPS // 2), run, 0)


def is_meter(x: Floats) -> Array:
    """Whether each row has risen often and never fallen."""
    highest = np.fmax.accumulate(x, 1)
    rises = (x[:, 1:] > highest[:, :-1]).sum(1)
    long = (~np.isnan(x)).sum(1) >= METER_STEPS
    return np.asarray(long & (rises >= RECENT_STEPS) & ~(x < highest).any(1))


@lru_cache(64)
def mark_percentages(names: tuple[str, ...], signed: tuple[str, ...]) -> Array:
    """Marks the channels whose cells were `signed` as percentages, or that are named so."""
    return np.array([name in signed or bool(PERCENT_NAME.search(name)) for name in names])


def locate_value(panel: Panel, row: int, channel: int) -> tuple[str, str | None]:
    """Gives the words that name a value's channel, if there are several, and its time."""
    which = f" of {panel.channel(channel)}" if panel.values.shape[1] > 1 else ""
    return which, None if panel.times is None else panel.times.label(row)


def warn_of_endings(windows: Windows, doubted: Array, zeros: Array) -> None:
    """Warns of `doubted` newest values and of runs of so many `zeros`, both [windows, channels]."""
    panel = windows.panel

    def describe_newest(index: int) -> str:
        channel, row = int(doubted[index].argmax()), int(windows.origins[index]) - 1
        which, time = locate_value(panel, row, channel)
        when = f" at {time}" if time else ""
        return (
            f"The last value{which}, {panel.values[row, channel]:g}{when}, is far from those "
            "before it. It counts as an outlier or an unfinished period until another confirms it."
        )

    def describe_zeros(index: int) -> str:
        channel, count = int(zeros[index].argmax()), int(zeros[index].max())
        which, time = locate_value(panel, int(windows.origins[index]) - count, channel)
        when = f", from {time} on," if time else ""
        return (
            f"The last {count} values{which}{when} are a sudden run of zeros, and the forecast "
            "takes them as real. If they are a closure, a stock-out or a gap in the data, leave "
            "them empty or mark them with `closed`."
        )

    windows.warn("far-off newest value", np.asarray(doubted.any(1)), describe_newest)
    windows.warn("sudden zeros", np.asarray(zeros.any(1)), describe_zeros)


def warn_of_early_ends(panel: Panel) -> None:
    """Warns of a table's series that end before others, since their forecasts start earlier."""
    times = panel.times
    if times is None or not times.dated or not panel.roster.layout or len(panel) < 2:
        return
    rows = last_origins(panel) - 1
    ends = times.ticks[rows]
    latest = times.label(rows[ends.argmax()])
    panel.warn(
        "ends early",
        ends < ends.max(),
        lambda each: (
            f"It ends at {times.label(rows[each])}, and other series at {latest}, so its forecast "
            "starts earlier than theirs."
        ),
    )


def warn_of_stopped_channels(panel: Panel, fixed_roles: bool) -> None:
    """Warns of a table's targets whose last cells are empty while another target goes on."""
    names = panel.names or ()
    if len(names) < 2 or not panel.roster.layout:
        return
    if not np.isnan(panel.values[last_origins(panel) - 1]).any():
        return
    ends = find_ends(panel, ~np.isnan(panel.values))
    gaps = np.where(ends > 0, ends.max(1, keepdims=True) - ends, 0)
    advice = " If the other columns are known in advance, name what to forecast with --target."

    def describe(index: int) -> str:
        stopped = np.flatnonzero(gaps[index])
        return (
            f"The last {gaps[index, stopped].min()} row(s) have no value in "
            f"{quote_value([names[each] for each in stopped])}, and the forecast starts after "
            f"them.{'' if fixed_roles else advice}"
        )

    panel.warn("stopped channel", np.asarray(gaps.any(1)), describe)


def split_future_rows(
    panel: Panel, horizon: int, fixed_roles: bool, closed: str | None
) -> list[Panel]:
    """Takes a table's last rows with covariates and no target as the future.

    The series that have such rows get a panel of their own, in which the covariates are known in
    advance, unless the model has `fixed_roles` for them.
    """
    if panel.future.keys() - {closed} or not panel.past or not panel.roster.layout:
        return [panel]
    origins, ends = (
        find_ends(panel, np.any(given, 0))
        for given in (~np.isnan(panel.values.T), [is_given(each) for each in panel.past.values()])
    )
    if not (has_future := (origins > 0) & (ends > origins)).any():
        return [panel]
    chosen = np.flatnonzero(has_future)
    windows = Windows.from_origins(panel, chosen, origins[chosen], len(panel.values))
    own = panel.take(chosen)
    own = own.cut_series(own.starts, own.starts + windows.lengths)
    if not fixed_roles:
        own = replace(own, past={}, future=own.past | own.future)
    columns = panel.past | panel.future
    own.ahead = {name: windows.take_future(columns[name], horizon) for name in own.future}
    own.warn(
        "future rows",
        True,
        lambda each: (
            f"The last {(ends - origins)[chosen[each]]} row(s) have "
            f"{quote_value(list(panel.past))} and no target, so the forecast starts with them."
        ),
    )
    return [own] if has_future.all() else [panel.take(np.flatnonzero(~has_future)), own]

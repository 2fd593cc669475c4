"""The errors and warnings that every forecaster gives, as masks over a panel."""

from typing import Protocol

import numpy as np

from ..core.errors import InputError, brief
from ..core.frequency import IRREGULAR, Frequency
from ..core.panel import Panel
from ..core.segments import LARGEST, is_plain, largest_sizes
from ..core.windows import Windows, last_origins
from .history import examine_histories, mask_missing_codes
from .spec import ForecasterSpec

MAX_FORECAST_VALUES = 500_000  # steps times channels in one item's forecast


class Forecaster(Protocol):
    spec: ForecasterSpec

    def check(self, windows: Windows, horizon: int) -> Windows: ...


def check_levels(asked: tuple[float, ...], own: tuple[float, ...]) -> None:
    for level in asked:
        if not own[0] <= level <= own[-1]:
            raise InputError(
                f"`quantiles` has {brief(level)}. This model gives {own[0]} to {own[-1]}."
            )


def check_windows(task: Forecaster, panel: Panel, horizon: int, truncate: bool) -> Windows:
    """Warns and refuses, and returns the newest steps of each series that can be forecast."""
    spec, channels = task.spec, panel.values.shape[1]
    windows = Windows.newest(panel, last_origins(panel), spec.context)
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
    return task.check(windows, horizon) if len(windows) else windows


def check_length(windows: Windows, context: int, truncate: bool) -> Windows:
    steps = windows.origins - windows.panel.starts
    if truncate:
        windows.warn("truncated", steps > context, f"Only the newest {context} steps were read.")
        return windows
    return windows.refuse(
        steps > context, lambda each: f"it has {steps[each]} steps, and the model reads {context}."
    )


def check_values(windows: Windows) -> Windows:
    """Refuses a value that is too large anywhere, and a target with no value."""
    panel = windows.panel
    for name, column in (*panel.past.items(), *panel.future.items()):
        if column.dtype != object and not is_plain(column):
            stops = panel.stops[windows.series]
            huge = largest_sizes(column, windows.starts, stops) > LARGEST
            windows = windows.refuse(huge, too_large(f"channel {brief(name)}"))
    for name, coming in panel.ahead.items():
        if coming.dtype != object:
            huge = np.asarray((np.abs(coming[windows.series]) > LARGEST).any(axis=1))
            windows = windows.refuse(huge, too_large(f"channel {brief(name)}"))
    if is_plain(panel.values):
        return windows
    sizes, lengths = largest_sizes(panel.values, windows.starts, windows.origins), windows.lengths

    def fault(index: int) -> str:
        if (huge := sizes[index] > LARGEST).any():
            return too_large(panel.channel(int(huge.argmax())))
        name = panel.channel(int(np.isnan(sizes[index]).argmax()))
        return f"{name} has no value in its newest {lengths[index]} step(s). Give at least one."

    return windows.refuse(np.asarray(~(sizes <= LARGEST).all(axis=1)), fault)


def check_magnitudes(panel: Panel) -> None:
    """Refuses a value that is too large in any row. Training takes targets with no value."""
    columns = {panel.channel(place): each for place, each in enumerate(panel.values.T)}
    columns |= {f"channel {brief(n)}": each for n, each in (panel.past | panel.future).items()}
    for name, column in columns.items():
        if column.dtype != object:
            huge = largest_sizes(column, panel.starts, panel.stops) > LARGEST
            panel.refuse(huge, too_large(name))
    panel.roster.raise_first()


def too_large(channel: str) -> str:
    return f"{channel} holds a value beyond ±{LARGEST:g}. Rescale it."


def check_known_ahead(windows: Windows, name: str, horizon: int) -> Windows:
    known = windows.known_ahead(name)
    return windows.refuse(
        known < horizon,
        lambda each: (
            f"{brief(name)} is known for {known[each]} step(s) ahead, and the horizon is "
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
    if following := windows.following(horizon):
        message = "the forecast would run past the year 9999. Shorten the horizon."
        return windows.refuse(following.too_late, message)
    return windows

"""From a request's sequences to checked windows: the channels' roles, errors and warnings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from ..core.arrays import LARGEST, Array, is_plain, largest_sizes
from ..core.errors import InputError, quote_value
from ..core.frequency import IRREGULAR, Frequency
from ..core.grid import arrange
from ..core.items import Inputs
from ..core.panel import Columns, Panel
from ..core.windows import Windows, last_origins
from ..io.options import Stepping
from ..io.sequences import parse_sequences, select_channels
from .calendar import has_calendar
from .history import examine_histories, mask_missing_codes
from .spec import ForecasterSpec

MAX_FORECAST_VALUES = 500_000  # steps times channels in one item's forecast


class Forecaster(Protocol):
    spec: ForecasterSpec

    def check(self, windows: Windows, horizon: int) -> Windows: ...


def parse_histories(
    items: Sequence[object], spec: ForecasterSpec, first: int, stepping: Stepping
) -> Inputs[Panel]:
    """Turns sequences into panels of targets and covariates, on their grids of time."""
    given, panels = parse_with_roles(items, spec, first), []
    for panel in given.groups:
        panels += arrange(panel, expected=spec.frequency, keep=spec.context, **stepping.steps())
    return Inputs(given.roster, panels)


def parse_with_roles(items: Sequence[object], spec: ForecasterSpec, first: int) -> Inputs[Panel]:
    """Turns sequences into panels of targets and covariates, with their rows as given."""
    given, panels = parse_sequences(items, first, dated=True), []
    for panel in given.groups:
        try:
            panels.append(apply_roles(panel, spec.columns) if spec.columns else infer_roles(panel))
        except InputError as error:
            panel.refuse(True, str(error))
    return Inputs(given.roster, panels)


def infer_roles(panel: Panel) -> Panel:
    """Takes each numeric channel with no `future` as a target, for a model with no columns."""
    if panel.static:
        panel.warn("unused", True, f"The model does not use {quote_value(sorted(panel.static))}.")
    if panel.names is None and not panel.ahead:
        return panel
    columns = dict(zip(panel.names or (), panel.values.T, strict=False)) | panel.past
    for name in panel.ahead.keys() - columns.keys():
        raise InputError(
            f"`future` has {quote_value(name)}, and `values` has no such channel. "
            "Give its past too: "
            f'{{"values": {{"y": [...], {quote_value(name)}: [...]}}}}.'
        )
    names = tuple(name for name in panel.names or () if name not in panel.ahead)
    if not names:
        raise InputError("nothing is left to forecast. Add a numeric channel with no `future`.")
    future = {name: columns[name] for name in panel.ahead}
    return replace(
        panel,
        values=select_channels(panel, names),
        names=names,
        past={name: each for name, each in panel.past.items() if name not in future},
        future=future,
        ahead={name: read_future(panel, name, past) for name, past in future.items()},
    )


def apply_roles(panel: Panel, columns: Columns) -> Panel:
    if panel.static or columns.static:
        columns = check_static(panel, columns)
    lone = len(columns.channels) == 1 == panel.values.shape[1]  # its name does not matter
    values = panel.values if lone else select_channels(panel, columns.channels)
    names = (lone and panel.names) or columns.targets
    if panel.names is not None or panel.ahead:
        known = {*names, *columns.past, *columns.future, *columns.id, *columns.time}
        unused = {*(panel.names or ()), *panel.past} - known
        if unused := unused | (panel.ahead.keys() - set(columns.future)):
            panel.warn("unused", True, f"The model does not use {quote_value(sorted(unused))}.")
    named: dict[str, Array] = {}
    if columns.past or columns.future or columns.channels != columns.targets:
        named = dict(zip(columns.channels, values.T, strict=True))
        named |= {name: read_categories(panel, name) for name in columns.categorical}
        values = np.column_stack([named[name] for name in columns.targets])
    panel.ahead = {name: read_future(panel, name, named[name]) for name in columns.future}
    panel.past = {name: named[name] for name in columns.past}
    panel.future = {name: named[name] for name in columns.future}
    panel.values, panel.names = values, names
    return panel


def check_static(panel: Panel, columns: Columns) -> Columns:
    """Checks an item's `static`. Returns the columns that its `values` still have to hold."""
    if unused := panel.static.keys() - set(columns.static):
        panel.warn(
            "unused", True, f"The model does not use {quote_value(sorted(unused))} in `static`."
        )
    given = {name: panel.static[name] for name in columns.static if name in panel.static}
    for name in columns.static:
        kind = object if name in columns.categorical else np.float64
        if name in given:
            given[name] = cast_cells(given[name], kind, f"static[{quote_value(name)}]")
        elif name not in (*(panel.names or ()), *panel.past) and not fits_unnamed(panel, columns):
            raise InputError(
                f"the model takes {quote_value(name)}. "
                f'Add "static": {{{quote_value(name)}: ...}}, with null if it is not known.'
            )
    panel.static = given
    roles = ("past", "categorical", "channels")
    rest = {role: tuple(n for n in getattr(columns, role) if n not in given) for role in roles}
    return columns.model_copy(update=rest)


def fits_unnamed(panel: Panel, columns: Columns) -> bool:
    return panel.names is None and panel.values.shape[1] == len(columns.channels)


def read_categories(panel: Panel, name: str) -> Array:
    if name in panel.past:
        return panel.past[name]
    if name in (panel.names or ()) and np.isnan(select_channels(panel, [name])).all():
        return np.full(len(panel.values), None)  # nulls alone were read as numbers
    raise InputError(
        f"the model takes a channel {quote_value(name)} that holds strings. Name the channels: "
        f'{{"values": {{{quote_value(name)}: ["a", "b"], ...}}}}.'
    )


def read_future(panel: Panel, name: str, past: Array) -> Array:
    """Gives a covariate's future, [items, steps], of the same kind as its past."""
    ahead = panel.ahead.get(name, np.empty((len(panel), 0), past.dtype))
    return cast_cells(ahead, past.dtype, f"future[{quote_value(name)}]")


def cast_cells(cells: Array, kind: DTypeLike, where: str) -> Array:
    """Checks that cells are numbers (float64) or strings (object). Nulls suit either."""
    if cells.dtype == kind:
        return cells
    if cells.dtype.kind != "f" or not np.isnan(cells).all():
        raise InputError(f"{where} must hold {'numbers' if cells.dtype == object else 'strings'}.")
    return np.full(cells.shape, None)


def check_levels(asked: tuple[float, ...], own: tuple[float, ...]) -> None:
    for level in asked:
        if not own[0] <= level <= own[-1]:
            raise InputError(
                f"`quantiles` has {quote_value(level)}. This model gives {own[0]} to {own[-1]}."
            )


def check_windows(task: Forecaster, panel: Panel, horizon: int, truncate: bool) -> Windows:
    """Warns and refuses, and returns the newest steps of each series that can be forecast."""
    spec, channels = task.spec, panel.values.shape[1]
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
    return task.check(windows, horizon) if len(windows) else windows


def check_length(windows: Windows, context: int, truncate: bool) -> Windows:
    steps = windows.origins - windows.panel.starts
    if truncate:
        read, dated = f"Only the newest {context} steps were read", has_calendar(windows)
        ends = ".", ", and older ones for their calendar."
        windows.warn("truncated", steps > context, lambda each: read + ends[int(dated[each])])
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
            windows = windows.refuse(huge, describe_too_large(f"channel {quote_value(name)}"))
    for name, coming in panel.ahead.items():
        if coming.dtype != object:
            huge = np.asarray((np.abs(coming[windows.series]) > LARGEST).any(axis=1))
            windows = windows.refuse(huge, describe_too_large(f"channel {quote_value(name)}"))
    if is_plain(panel.values):
        return windows
    sizes, lengths = largest_sizes(panel.values, windows.starts, windows.origins), windows.lengths

    def fault(index: int) -> str:
        if (huge := sizes[index] > LARGEST).any():
            return describe_too_large(panel.channel(int(huge.argmax())))
        name = panel.channel(int(np.isnan(sizes[index]).argmax()))
        return f"{name} has no value in its newest {lengths[index]} step(s). Give at least one."

    return windows.refuse(np.asarray(~(sizes <= LARGEST).all(axis=1)), fault)


def check_magnitudes(panel: Panel) -> None:
    """Refuses a value that is too large in any row. Training takes targets with no value."""
    columns = {panel.channel(place): each for place, each in enumerate(panel.values.T)}
    columns |= {
        f"channel {quote_value(n)}": each for n, each in (panel.past | panel.future).items()
    }
    for name, column in columns.items():
        if column.dtype != object:
            huge = largest_sizes(column, panel.starts, panel.stops) > LARGEST
            panel.refuse(huge, describe_too_large(name))
    panel.roster.raise_first()


def describe_too_large(channel: str) -> str:
    return f"{channel} holds a value beyond ±{LARGEST:g}. Rescale it."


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

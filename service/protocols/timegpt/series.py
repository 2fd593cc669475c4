"""A request's flat lists as a panel. Covariates have no names there, only an order."""

import re
from collections.abc import Collection
from datetime import datetime
from typing import Any

import numpy as np

from seqserve.core.arrays import Array
from seqserve.core.calendar import LAST, habits, shift
from seqserve.core.errors import InputError, brief
from seqserve.core.frequency import IRREGULAR, Frequency, parse_frequency
from seqserve.core.items import Roster
from seqserve.core.panel import Columns, Panel, offsets_of, ranges
from seqserve.core.times import MOMENT, Times
from seqserve.forecaster.spec import ForecasterSpec

from .messages import Series

MONTH_ENDS = re.compile(r"\d*[MQYA]E?(-\w+)?")  # as pandas spells them
LONGEST_DAYS = 3_000_000  # of a series


def read_panel(
    given: Series, freq: str | None, spec: ForecasterSpec, known: Collection[int] | None
) -> Panel:
    """`known` are the covariates known in advance, or None if the client does not say."""
    count, offsets = len(given.sizes), offsets_of(given.sizes)
    if offsets[-1] != len(given.y):
        raise InputError(f"series: `sizes` add up to {offsets[-1]}, and `y` has {len(given.y)}.")
    if spec.columns and len(spec.columns.targets) > 1:
        raise InputError(
            f"model: it forecasts {brief(list(spec.columns.targets))} together, and this API sends "
            "one target. Use /forecast or /anomalies."
        )
    panel = Panel(
        roster=Roster(count),
        places=np.arange(count),
        values=np.array(given.y, np.float64)[:, None],
        offsets=offsets,
    )
    add_covariates(panel, given, spec, known)
    add_times(panel, given.start_datetime, freq)
    return panel


def add_covariates(
    panel: Panel, given: Series, spec: ForecasterSpec, known: Collection[int] | None
) -> None:
    columns, categorical = given.X or [], set(given.categorical_exog or ())
    if columns and not spec.reads_covariates:
        raise InputError(
            "X: this model reads no covariates or date features. Leave them out, or serve "
            "Chronos-2 or a forecaster that was trained with them."
        )
    if spec.columns and spec.reads_covariates:
        names = trained_names(spec.columns, len(columns), categorical, known)
        future = set(spec.columns.future)
    else:
        names = [f"X{index}" for index in range(len(columns))]
        future = {name for index, name in enumerate(names) if known is None or index in known}
    for index, (name, cells) in enumerate(zip(names, columns, strict=True)):
        column = as_column(cells, index in categorical, f"X[{index}]", len(panel.values))
        (panel.future if name in future else panel.past)[name] = column
    panel.ahead = {
        name: np.empty((len(panel), 0), each.dtype) for name, each in panel.future.items()
    }
    if len(given.X_future or ()) > len(names):
        raise InputError("series: `X_future` has more covariates than `X`.")
    for index, cells in enumerate(given.X_future or ()):
        steps = max(len(cells) // len(panel), 1)
        coming = as_column(cells, index in categorical, f"X_future[{index}]", steps * len(panel))
        panel.ahead[names[index]] = coming.reshape(len(panel), steps)


def trained_names(
    columns: Columns, count: int, categorical: set[int], known: Collection[int] | None
) -> list[str]:
    """The model's name for each covariate: the next one of the same kind and role."""
    numeric = [name for name in columns.channels if name not in columns.targets]
    left, names = [*numeric, *columns.categorical], []
    for index in range(count):
        fitting = (
            name
            for name in left
            if (name in columns.categorical) == (index in categorical)
            and (known is None or (name in columns.future) == (index in known))
        )
        if name := next(fitting, None):
            left.remove(name)
            names.append(name)
    if left or len(names) < count:
        raise InputError(
            f"X: the {count} covariate(s) sent are not the model's. In this order, it takes "
            f"{brief(list(columns.future))} known in advance, and {brief(list(columns.past))} in "
            f"`hist_exog_list`. It takes {brief(list(columns.categorical))} in "
            "`categorical_exog_list`."
        )
    return names


def as_column(cells: list[Any], categorical: bool, name: str, size: int) -> Array:
    if len(cells) != size:
        raise InputError(f"series.{name}: it has {len(cells)} values, where {size} fit.")
    kinds = set(map(type, cells)) - {type(None)}
    if not kinds <= ({str, int, float, bool} if categorical else {int, float, bool}):
        raise InputError(f"series.{name}: it takes numbers, or strings in `categorical_exog_list`.")
    if not categorical:
        try:
            return np.array(cells, np.float64)
        except OverflowError:
            raise InputError(f"series.{name}: a number is too large.") from None
    column = np.array(cells, object)
    if kinds - {str}:
        column = np.array([cell if cell is None else str(cell) for cell in cells], object)
    return column


def frequency_of(freq: str) -> Frequency | None:
    """None for a calendar that is not known here, whose steps are then only counted."""
    try:
        found = parse_frequency(re.sub(r"(?<=\d)m$", "min", freq))  # polars' minutes
    except InputError:
        return None
    return None if found == IRREGULAR or found.unit == "number" else found


def add_times(panel: Panel, starts: list[str] | None, freq: str | None) -> None:
    """The client sends no starts for numbered steps, which it calls monthly, or for a zone whose
    clocks change."""
    if not freq or (starts is None and freq == "MS") or not (frequency := frequency_of(freq)):
        return
    panel.frequency = frequency
    if starts is None:
        return
    try:
        clocks = [datetime.fromisoformat(start).replace(tzinfo=None) for start in starts]
    except ValueError:
        clocks = []
    if len(clocks) != len(panel):
        raise InputError("series.start_datetime: it takes one ISO 8601 time for each series.")
    if frequency.days * panel.lengths.max() > LONGEST_DAYS:
        raise InputError(f"freq: at steps of {brief(freq)}, a series runs past the year 9999.")
    first, lengths = Times.plain(np.array(clocks, MOMENT)), panel.lengths
    series = np.arange(len(panel)).repeat(lengths)
    habit = habits(frequency, first, np.arange(len(panel) + 1))
    if habit is not None:  # the day of the month
        habit = np.full(len(panel), LAST if MONTH_ENDS.fullmatch(freq) else habit)[series]
    panel.times = shift(frequency, first[series], ranges(np.zeros_like(lengths), lengths), habit)

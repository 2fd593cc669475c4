"""Turns one item of a request into a history."""

import numpy as np

from ...data.arrays import Array
from ...data.errors import InputError, brief
from ...data.frequency import Frequency
from ...data.times import Times
from ...tables.sequences import Series, parse_series
from .history import Columns, History, choose_frequency, fill_holes, sort_steps


def parse_history(
    item: object, columns: Columns | None, expected: Frequency | None, context: int
) -> History:
    """Without `columns`, every numeric channel that has no `future` is a target."""
    series = parse_series(item)
    history = free_history(series) if columns is None else fixed_history(series, columns)
    history.form, history.id = series.form, series.id
    if series.timestamps is None:
        return history
    history.times = parse_timestamps(series)
    history = sort_steps(history)
    assert history.times is not None
    return fill_holes(history, choose_frequency(history.times, expected), context)


def parse_timestamps(series: Series) -> Times:
    from ...tables.dates import CellError, parse_times  # pandas is slow to import

    assert series.timestamps is not None
    try:
        return parse_times(series.timestamps)
    except CellError as error:
        raise InputError(f"timestamps[{error.position}] {error}") from None


def free_history(series: Series) -> History:
    if series.names is None and not series.future:
        return History(series.values)
    columns = {**dict(zip(series.names or (), series.values.T, strict=False)), **series.categories}
    for name in series.future.keys() - columns.keys():
        raise InputError(
            f"`future` has {brief(name)}, and `values` has no such channel. Give its past too: "
            f'{{"values": {{"y": [...], {brief(name)}: [...]}}}}.'
        )
    names = tuple(name for name in series.names or () if name not in series.future)
    if not names:
        raise InputError("nothing is left to forecast. Add a numeric channel with no `future`.")
    past = {name: each for name, each in series.categories.items() if name not in series.future}
    future = {name: continued(name, columns[name], ahead) for name, ahead in series.future.items()}
    return History(series.select(names), past, future, names=names)


def fixed_history(series: Series, columns: Columns) -> History:
    lone = len(columns.channels) == 1 == series.values.shape[1]  # its name does not matter
    values = series.values if lone else series.select(columns.channels)
    history = History(values, names=(lone and series.names) or columns.targets)
    given = {*(series.names or ()), *series.categories} - set(history.names or ())
    unused = given - {*columns.past, *columns.future, *columns.id, *columns.time}
    if unused := unused | (series.future.keys() - set(columns.future)):
        history.warnings.append(f"The model does not use {brief(sorted(unused))}.")
    if not columns.past and not columns.future and columns.channels == columns.targets:
        return history
    named = dict(zip(columns.channels, values.T, strict=True))
    named |= {name: categories(series, name) for name in columns.categorical}
    history.targets = np.column_stack([named[name] for name in columns.targets])
    history.past = {name: named[name] for name in columns.past}
    history.future = {
        name: continued(name, named[name], series.future.get(name, named[name][:0]))
        for name in columns.future
    }
    return history


def categories(series: Series, name: str) -> Array:
    if name in series.categories:
        return series.categories[name]
    if name in (series.names or ()) and np.isnan(series.select([name])).all():
        return np.full(len(series.values), None)
    raise InputError(
        f"the model takes a channel {brief(name)} that holds strings. Name the channels: "
        f'{{"values": {{{brief(name)}: ["a", "b"], ...}}}}.'
    )


def continued(name: str, past: Array, ahead: Array) -> Array:
    """A covariate's past, then its future. Nulls alone suit either kind."""
    if past.dtype != ahead.dtype:
        if ahead.dtype.kind != "f" or not np.isnan(ahead).all():
            kind = "strings" if past.dtype == object else "numbers"
            raise InputError(f"future[{brief(name)}] must hold {kind}, as its past does.")
        ahead = np.full(len(ahead), None)
    return np.concatenate([past, ahead])

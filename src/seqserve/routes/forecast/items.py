"""Turns a request's sequences into panels of targets and covariates, on their grids of time."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...data.arrays import Array
from ...data.errors import InputError, brief
from ...data.grid import arrange
from ...data.items import Inputs
from ...data.panel import Columns, Panel
from ...tables.sequences import parse_sequences, select_channels
from .spec import ForecasterSpec


def parse_histories(items: Sequence[object], spec: ForecasterSpec, first: int) -> Inputs[Panel]:
    given = parse_sequences(items, first, dated=True)
    panels: list[Panel] = []
    for panel in given.groups:
        try:
            panel = free_roles(panel) if spec.columns is None else fixed_roles(panel, spec.columns)
        except InputError as error:
            panel.refuse(True, str(error))
            continue
        if panel.times is None:
            panels.append(panel)
        else:
            panels += arrange(panel, expected=spec.frequency, keep=spec.context)
    return Inputs(given.roster, panels)


def free_roles(panel: Panel) -> Panel:
    """For a model with no columns of its own: each numeric channel with no `future` is a target."""
    if panel.names is None and not panel.ahead:
        return panel
    columns = dict(zip(panel.names or (), panel.values.T, strict=False)) | panel.past
    for name in panel.ahead.keys() - columns.keys():
        raise InputError(
            f"`future` has {brief(name)}, and `values` has no such channel. Give its past too: "
            f'{{"values": {{"y": [...], {brief(name)}: [...]}}}}.'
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
        ahead={name: coming(panel, name, past) for name, past in future.items()},
    )


def fixed_roles(panel: Panel, columns: Columns) -> Panel:
    lone = len(columns.channels) == 1 == panel.values.shape[1]  # its name does not matter
    values = panel.values if lone else select_channels(panel, columns.channels)
    names = (lone and panel.names) or columns.targets
    if panel.names is not None or panel.ahead:
        known = {*names, *columns.past, *columns.future, *columns.id, *columns.time}
        unused = {*(panel.names or ()), *panel.past} - known
        if unused := unused | (panel.ahead.keys() - set(columns.future)):
            panel.warn("unused", True, f"The model does not use {brief(sorted(unused))}.")
    named: dict[str, Array] = {}
    if columns.past or columns.future or columns.channels != columns.targets:
        named = dict(zip(columns.channels, values.T, strict=True))
        named |= {name: categories(panel, name) for name in columns.categorical}
        values = np.column_stack([named[name] for name in columns.targets])
    panel.ahead = {name: coming(panel, name, named[name]) for name in columns.future}
    panel.past = {name: named[name] for name in columns.past}
    panel.future = {name: named[name] for name in columns.future}
    panel.values, panel.names = values, names
    return panel


def categories(panel: Panel, name: str) -> Array:
    if name in panel.past:
        return panel.past[name]
    if name in (panel.names or ()) and np.isnan(select_channels(panel, [name])).all():
        return np.full(len(panel.values), None)  # nulls alone were read as numbers
    raise InputError(
        f"the model takes a channel {brief(name)} that holds strings. Name the channels: "
        f'{{"values": {{{brief(name)}: ["a", "b"], ...}}}}.'
    )


def coming(panel: Panel, name: str, past: Array) -> Array:
    """[items, steps]: a covariate's future, of the same kind as its past. Nulls suit either."""
    ahead = panel.ahead.get(name, np.empty((len(panel), 0), past.dtype))
    if past.dtype == ahead.dtype:
        return ahead
    if ahead.dtype.kind != "f" or not np.isnan(ahead).all():
        kind = "strings" if past.dtype == object else "numbers"
        raise InputError(f"future[{brief(name)}] must hold {kind}, as its past does.")
    return np.full(ahead.shape, None)

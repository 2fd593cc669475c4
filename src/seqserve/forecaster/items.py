"""Turns a request's sequences into panels of targets and covariates, on their grids of time."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from ..core.arrays import Array
from ..core.errors import InputError, brief
from ..core.grid import arrange
from ..core.items import Inputs
from ..core.panel import Columns, Panel
from ..io.options import Stepping
from ..io.sequences import parse_sequences, select_channels
from .spec import ForecasterSpec


def parse_histories(
    items: Sequence[object],
    spec: ForecasterSpec,
    first: int,
    stepping: Stepping,
    *,
    whole: bool = False,
) -> Inputs[Panel]:
    """With `whole`, every row is kept, even one that repeats a time."""
    keep = None if whole else spec.context
    given = parse_sequences(items, first, dated=True)
    panels: list[Panel] = []
    for panel in given.groups:
        try:
            panel = free_roles(panel) if spec.columns is None else fixed_roles(panel, spec.columns)
        except InputError as error:
            panel.refuse(True, str(error))
            continue
        panels += arrange(
            panel, expected=spec.frequency, keep=keep, repeats=whole, **stepping.steps()
        )
    return Inputs(given.roster, panels)


def free_roles(panel: Panel) -> Panel:
    """For a model with no columns of its own: each numeric channel with no `future` is a target."""
    if panel.static:
        panel.warn("unused", True, f"The model does not use {brief(sorted(panel.static))}.")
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
    if panel.static or columns.static:
        columns = with_static(panel, columns)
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


def with_static(panel: Panel, columns: Columns) -> Columns:
    """Checks an item's `static`. Returns the columns that its `values` still have to hold."""
    if unused := panel.static.keys() - set(columns.static):
        panel.warn("unused", True, f"The model does not use {brief(sorted(unused))} in `static`.")
    given = {name: panel.static[name] for name in columns.static if name in panel.static}
    for name in columns.static:
        kind = object if name in columns.categorical else np.float64
        if name in given:
            given[name] = of_kind(given[name], kind, f"static[{brief(name)}]")
        elif name not in (*(panel.names or ()), *panel.past) and not unnamed_fit(panel, columns):
            raise InputError(
                f'the model takes {brief(name)}. Add "static": {{{brief(name)}: ...}}, with null '
                "if it is not known."
            )
    panel.static = given
    roles = ("past", "categorical", "channels")
    rest = {role: tuple(n for n in getattr(columns, role) if n not in given) for role in roles}
    return columns.model_copy(update=rest)


def unnamed_fit(panel: Panel, columns: Columns) -> bool:
    return panel.names is None and panel.values.shape[1] == len(columns.channels)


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
    """[items, steps]: a covariate's future, of the same kind as its past."""
    ahead = panel.ahead.get(name, np.empty((len(panel), 0), past.dtype))
    return of_kind(ahead, past.dtype, f"future[{brief(name)}]")


def of_kind(cells: Array, kind: DTypeLike, where: str) -> Array:
    """`kind` is float64 for numbers, or object for strings. Nulls suit either."""
    if cells.dtype == kind:
        return cells
    if cells.dtype.kind != "f" or not np.isnan(cells).all():
        raise InputError(f"{where} must hold {'numbers' if cells.dtype == object else 'strings'}.")
    return np.full(cells.shape, None)

"""Reads the items of `sequences`, in any of their forms, as panels whose channels have roles."""

import math
import struct
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from itertools import accumulate, chain, islice
from numbers import Real
from typing import Any

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from ..core.arrays import Array, Floats, is_plain
from ..core.errors import InputError, quote_value
from ..core.items import Inputs, Roster, parse_items
from ..core.panel import Columns, Form, Panel
from ..core.times import Times
from .dates import CellError
from .numbers import is_missing
from .times import looks_like_date, parse_cells

MAX_STEPS = 1_000_000
MAX_CHANNELS = 4096

ITEM_KEYS = frozenset({"values", "id", "timestamps", "future", "static"})
PLAIN_CELLS = frozenset({float, int, type(None)})


@dataclass(slots=True)
class Series:
    """One item, as it was given."""

    values: Floats  # [steps, numeric channels]; NaN is missing, and nothing is infinite
    form: Form
    names: tuple[str, ...] | None = None  # of the numeric channels, in the "named" form
    categories: dict[str, Array] = field(default_factory=dict)  # [steps] of str or None
    timestamps: Sequence[Any] | None = None  # as given, one a step
    future: dict[str, Array] = field(default_factory=dict)  # float64, or objects like `categories`
    static: dict[str, Array] = field(default_factory=dict)  # the same, with one cell each

    def shape(self) -> Hashable:
        """Gives a key that is equal for the series that fit one panel."""
        undated = self.timestamps is None
        if self.names is None and not self.future and not self.static:
            return self.form, self.values.shape[1], undated
        # A channel of nulls alone may stand for text, so it sets its item apart.
        empty = np.isnan(self.values).all(0).tobytes()
        coming = tuple((name, len(each), cell_kind(each)) for name, each in self.future.items())
        fixed = tuple((name, cell_kind(each)) for name, each in self.static.items())
        return self.form, self.names, tuple(self.categories), empty, coming, fixed, undated


def cell_kind(column: Array) -> str:
    return "null" if column.dtype.kind == "f" and np.isnan(column).all() else column.dtype.kind


def parse_series(item: object) -> Series:
    """Takes JSON's lists and objects, arrays, and pandas' series and data frames."""
    if type(item) is list or not (type(item) is dict or isinstance(item, Mapping)):
        return parse_values(item)
    if "values" not in item or not ITEM_KEYS.issuperset(item):
        raise InputError(
            f"the keys are {quote_value(list(item))}. An item takes `values`, and optionally `id`, "
            "`timestamps`, `future` and `static`. Named channels go inside: "
            '{"values": {"load": [1, 2]}}.'
        )
    series = parse_values(item["values"])
    if (timestamps := item.get("timestamps")) is not None:
        if not is_list(timestamps) or len(timestamps) != len(series.values):
            raise InputError(
                f"`timestamps` is {quote_value(timestamps)}. It takes a list with one entry for "
                f"each of the {len(series.values)} steps."
            )
        series.timestamps = timestamps
    if (future := item.get("future")) is not None:
        if not has_columns(future):
            raise InputError(f'`future` is {quote_value(future)}. It takes {{"column": [values]}}.')
        series.future = parse_columns(future, "future")
    if (static := item.get("static")) is not None:
        if not isinstance(static, Mapping) or any(map(is_list, static.values())):
            raise InputError(f'`static` is {quote_value(static)}. It takes {{"column": value}}.')
        series.static = parse_columns({name: [cell] for name, cell in static.items()}, "static")
    return series


def is_list(value: object) -> bool:
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0


def has_columns(value: object) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "columns")


class Numbers(msgspec.Struct, array_like=True):
    """Has msgspec check a list's cells, at several times Python's speed."""

    cells: list[float]


def parse_plain(values: object) -> Floats | None:
    """Parses a list of finite numbers as [steps, 1]. Gives None for anything else."""
    if type(values) is not list or not 0 < len(values) <= MAX_STEPS:
        return None
    try:
        cells = msgspec.convert((values,), Numbers).cells
    except msgspec.ValidationError:
        return None
    column: Any = np.empty((len(cells), 1))
    struct.pack_into(f"{len(cells)}d", column, 0, *cells)
    return column if math.isfinite(sum(cells)) else None


def parse_values(values: Any) -> Series:
    if (column := parse_plain(values)) is not None:
        return Series(column, "flat")
    if type(values) is not list and has_columns(values):
        series = parse_named(values)
    else:
        check_steps(values, "values")
        array = parse_numbers(values, "values")
        series = Series(array[:, None], "flat") if array.ndim == 1 else Series(array, "steps")
        if not 0 < series.values.shape[1] <= MAX_CHANNELS:
            raise InputError(f"a step takes 1 to {MAX_CHANNELS} channels, not {array.shape[1]}.")
    index = getattr(values, "index", None)
    if hasattr(index, "dtype") and holds_times(index):  # a list's `index` is a method
        series.timestamps = index
    return series


def holds_times(index: Any) -> bool:
    """Whether a pandas index or column has dates, periods, or strings that spell dates."""
    if index.dtype.kind == "M" or str(index.dtype).startswith("period"):
        return True
    first = islice(index.dropna(), 40) if index.dtype.kind == "O" else ()
    cells = [cell for cell in first if not is_missing(str(cell).strip())][:5]
    return 2 * sum(map(looks_like_date, cells)) > len(cells)


def parse_named(values: Any) -> Series:
    columns = parse_columns(values, "values")
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) != 1:
        raise InputError(
            f"`values` needs channels of one length. The lengths: {quote_value(lengths)}."
        )
    times = [name for name, column in columns.items() if column.dtype.kind == "M"]
    if not times and not isinstance(values, Mapping):  # a data frame's dates may be strings
        texts = (name for name, column in columns.items() if column.dtype.kind == "O")
        times = [name for name in texts if name in values and holds_times(values[name])][:1]
        columns = {name: column for name, column in columns.items() if name not in times}
    timestamps: Any = values[times[0]] if times else None
    numeric = {name: column for name, column in columns.items() if column.dtype.kind == "f"}
    array = np.empty((max(lengths.values()), len(numeric)))
    for place, column in enumerate(numeric.values()):
        array[:, place] = column
    categories = {name: column for name, column in columns.items() if column.dtype.kind == "O"}
    return Series(array, "named", tuple(numeric), categories, timestamps=timestamps)


def parse_columns(table: Any, where: str) -> dict[str, Array]:
    if len(table.keys()) > MAX_CHANNELS:
        raise InputError(f"`{where}` has {len(table.keys())} channels. The limit: {MAX_CHANNELS}.")
    return {
        str(name): parse_column(cells, f"{where}[{quote_value(name)}]")
        for name, cells in table.items()
    }


def parse_column(cells: Any, where: str) -> Array:
    """Parses a channel: numbers as float64, categories as objects, and times as datetime64."""
    check_steps(cells, where)
    kind = getattr(getattr(cells, "dtype", None), "kind", "O")
    if kind == "M":
        return np.asarray(cells, "datetime64[us]")
    if kind in "OUT" and any(isinstance(cell, str) for cell in cells):
        for step, cell in enumerate(cells):
            if isinstance(cell, list | Mapping) or (isinstance(cell, Real) and cell == cell):
                raise InputError(
                    f"{where} mixes text with {quote_value(cell)} at step {step}. A channel holds "
                    "only numbers or only strings, with null for a missing value."
                )
        return np.array([cell if isinstance(cell, str) else None for cell in cells], object)
    column = parse_numbers(cells, where)
    if column.ndim != 1:
        raise InputError(f"{where} holds lists. A named channel has one value a step.")
    return column


def check_steps(values: Any, where: str) -> None:
    if not is_list(values):
        raise InputError(
            f"{where} is {quote_value(values)}. It takes a list, such as [1.5, 2, null]."
        )
    if not 0 < len(values) <= MAX_STEPS:
        raise InputError(f"{where} has {len(values)} steps. It takes 1 to {MAX_STEPS:,}.")


def parse_numbers(values: Any, where: str) -> Floats:
    """Parses numbers as [steps] or [steps, channels]."""
    if getattr(getattr(values, "dtype", None), "kind", "O") not in "fiub":
        check_cells(values if type(values) is list else list(values), where)
    try:
        array = np.asarray(values, np.float64)
    except OverflowError:
        array = np.array([np.inf])
    if array.ndim > 2:
        raise InputError(f"{where} has shape {array.shape}. It takes [steps] or [steps, channels].")
    if not is_plain(array) and np.isinf(array).any():
        raise InputError(f"{where} holds an infinite number. Use null for a missing value.")
    return array


def check_cells(steps: list[Any], where: str) -> None:
    """Refuses ragged steps by place, and cells such as "1.5" and true, which NumPy would take."""
    kinds = set(map(type, steps))
    if kinds <= PLAIN_CELLS:
        return
    if kinds == {list} and len(set(map(len, steps))) == 1:  # noqa: SIM102
        if set(map(type, chain.from_iterable(steps))) <= PLAIN_CELLS:
            return
    width = len(steps[0]) if is_list(steps[0]) else None
    for place, step in enumerate(steps):
        if width is not None and not (is_list(step) and len(step) == width):
            raise InputError(
                f"{where}[{place}] is {quote_value(step)}, and step 0 has {width} channel(s). "
                "Every step takes the same number."
            )
        for cell in [step] if width is None else step:
            if cell is not None and (
                isinstance(cell, bool) or not isinstance(cell, Real | Decimal)
            ):
                raise InputError(
                    f"{where}[{place}] holds {quote_value(cell)}. It takes a number or null."
                )


def parse_sequences(
    items: Sequence[object],
    first: int = 0,
    *,
    dated: bool,
    stamps: dict[int, Sequence[Any]] | None = None,
) -> Inputs[Panel]:
    """Makes a panel for each shape of item, with texts in `past` and all numbers in `values`.

    Without `dated`, timestamps are not read. `stamps` gets them as they are, by place.
    """
    roster = Roster(len(items), list_name="sequences", first=first)
    if isinstance(items, np.ndarray) and (panel := make_array_panel(items, roster)):
        return Inputs(roster, [panel])
    alike: dict[Hashable, dict[int, Series]] = {}
    for place, series in parse_items(items, roster, parse_series):
        alike.setdefault(series.shape(), {})[place] = series
        if stamps is not None and series.timestamps is not None:
            stamps[place] = series.timestamps
    panels: list[Panel] = []
    for group in alike.values():
        panel = join_series(group, roster)
        given = [each.timestamps for each in group.values() if each.timestamps is not None]
        panels += add_timestamps(panel, given) if dated and given else [panel]
    return Inputs(roster, panels)


def add_timestamps(panel: Panel, stamps: Sequence[Any]) -> list[Panel]:
    """Returns a panel for each kind of time and zone, without the items whose times are bad.

    Each item is read on its own. Those with the same strings share the work.
    """
    alike: dict[Hashable, dict[int, Times]] = {}
    known: dict[Hashable, Times] = {}
    for index, cells in enumerate(stamps):
        try:
            key = join_strings(cells) if len(stamps) > 1 else None
            times = known[key] = (key and known.get(key)) or parse_cells(cells)
        except CellError as error:
            message = f"timestamps[{error.position}] {error}"
            panel.roster.refuse(int(panel.places[index]), message, panel.noun)
        else:
            zone = repr(times.zone)  # some kinds of zone have no hash
            alike.setdefault((times.dated, zone, times.epoch), {})[index] = times
    panels = []
    for group in alike.values():
        part = panel if len(group) == len(stamps) else panel.take(np.array(list(group)))
        part.times = Times.join(list(group.values()))
        panels.append(part)
    return panels


def join_strings(cells: Any) -> tuple[int, str] | None:
    """Makes a key for a list of strings, or None for anything else."""
    try:
        return (len(cells), "\n".join(cells)) if type(cells) is list else None
    except TypeError:
        return None


def make_array_panel(array: Array, roster: Roster) -> Panel | None:
    """Makes a panel of [items, steps] or [items, steps, channels]; None if an item may be bad."""
    if array.dtype.kind not in "fiub" or array.ndim not in (2, 3) or not array.size:
        return None
    count, steps = array.shape[:2]
    values = np.asarray(array, np.float64).reshape(count * steps, -1)
    if steps > MAX_STEPS or values.shape[1] > MAX_CHANNELS or np.isinf(values).any():
        return None
    return Panel(
        roster=roster,
        places=np.arange(count),
        values=values,
        offsets=np.arange(count + 1) * steps,
        form="flat" if array.ndim == 2 else "steps",
    )


def join_series(group: dict[int, Series], roster: Roster) -> Panel:
    series = list(group.values())
    first = series[0]
    return Panel(
        roster=roster,
        places=np.array(list(group)),
        values=np.concatenate([each.values for each in series]) if series[1:] else first.values,
        offsets=np.array([0, *accumulate(len(each.values) for each in series)]),
        names=first.names,
        form=first.form,
        past={
            name: np.concatenate([each.categories[name] for each in series])
            for name in first.categories
        },
        ahead={name: np.stack([each.future[name] for each in series]) for name in first.future},
        static={n: np.concatenate([each.static[n] for each in series]) for n in first.static},
    )


def select_channels(panel: Panel, names: Sequence[str]) -> Floats:
    """Takes a model's numeric channels, by name or else by position: [rows, len(names)]."""
    if panel.names is None:
        if panel.values.shape[1] != len(names):
            raise InputError(
                f"each step has {panel.values.shape[1]} channel(s), and the model takes "
                f"{len(names)}: {quote_value(list(names))}."
            )
        return panel.values
    places = {name: place for place, name in enumerate(panel.names)}
    for name in names:
        if name in panel.past:
            raise InputError(
                f"channel {quote_value(name)} holds text, and the model takes numbers."
            )
        if name not in places:
            raise InputError(
                f"channel {quote_value(name)} is missing. The item has "
                f"{quote_value(list(panel.names))}, and the model takes {quote_value(list(names))}."
            )
    return panel.values.take([places[name] for name in names], axis=1)


def split_off_field(items: Sequence[Any], name: str) -> tuple[Sequence[object], dict[int, object]]:
    """Takes a field out of the items that have it. Gives those bare, and its values by place."""
    if isinstance(items, np.ndarray):
        return items, {}
    bare, found = list(items), {}
    for place, item in enumerate(items):
        if type(item) is not list and isinstance(item, (dict, Mapping)) and name in item:
            bare[place] = dict(item)
            found[place] = bare[place].pop(name)
    return bare, found


def parse_with_roles(items: Sequence[object], columns: Columns | None, first: int) -> Inputs[Panel]:
    """Makes panels of targets and covariates, by a trained model's `columns` if it has any."""
    given, panels = parse_sequences(items, first, dated=True), []
    for panel in given.groups:
        try:
            panels.append(apply_roles(panel, columns) if columns else infer_roles(panel))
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
    """Gives the channels the roles that they had in training, and warns of any others."""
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
    texts = {name: read_categories(panel, name) for name in columns.categorical}
    panel.values, panel.names = values, names
    panel.assign_roles(columns, texts)
    panel.ahead = {name: read_future(panel, name, past) for name, past in panel.future.items()}
    return panel


def check_static(panel: Panel, columns: Columns) -> Columns:
    """Checks an item's `static`. Returns the columns that its `values` still have to hold."""
    if unused := panel.static.keys() - set(columns.static):
        panel.warn(
            "unused", True, f"The model does not use {quote_value(sorted(unused))} in `static`."
        )
    fits_unnamed = panel.names is None and panel.values.shape[1] == len(columns.channels)
    given = {name: panel.static[name] for name in columns.static if name in panel.static}
    for name in columns.static:
        kind = object if name in columns.categorical else np.float64
        if name in given:
            given[name] = cast_cells(given[name], kind, f"static[{quote_value(name)}]")
        elif name not in (*(panel.names or ()), *panel.past) and not fits_unnamed:
            raise InputError(
                f"the model takes {quote_value(name)}. "
                f'Add "static": {{{quote_value(name)}: ...}}, with null if it is not known.'
            )
    panel.static = given
    roles = ("past", "categorical", "channels")
    rest = {role: tuple(n for n in getattr(columns, role) if n not in given) for role in roles}
    return columns.model_copy(update=rest)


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

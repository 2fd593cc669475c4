"""The items of `sequences`, in any of their forms, as panels."""

from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from ..core.arrays import Array, Floats
from ..core.errors import InputError, brief
from ..core.items import Inputs, Roster
from ..core.panel import Panel
from .request_items import parse_items
from .sequence_item import MAX_CHANNELS, MAX_STEPS, Series, parse_series
from .times.stamps import with_timestamps


def parse_sequences(
    items: Sequence[object],
    first: int = 0,
    *,
    dated: bool,
    stamps: dict[int, Sequence[Any]] | None = None,
) -> Inputs[Panel]:
    """A panel for each shape of item. Text channels are in `past`; all numeric ones in `values`.

    Without `dated`, timestamps are not read. `stamps` gets them as they are, by place.
    """
    roster = Roster(len(items), list_name="sequences", first=first)
    if isinstance(items, np.ndarray) and (panel := array_panel(items, roster)):
        return Inputs(roster, [panel])
    alike: dict[Hashable, dict[int, Series]] = {}
    for place, series in parse_items(items, roster, parse_series):
        alike.setdefault(series.shape(), {})[place] = series
        if stamps is not None and series.timestamps is not None:
            stamps[place] = series.timestamps
    panels: list[Panel] = []
    for group in alike.values():
        panel = joined(group, roster)
        given = [each.timestamps for each in group.values() if each.timestamps is not None]
        panels += with_timestamps(panel, given) if dated and given else [panel]
    return Inputs(roster, panels)


def array_panel(array: Array, roster: Roster) -> Panel | None:
    """[items, steps] or [items, steps, channels] as it is; None if an item may be at fault."""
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


def joined(group: dict[int, Series], roster: Roster) -> Panel:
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
    """[rows, len(names)]: a model's numeric channels, by name or else by position."""
    if panel.names is None:
        if panel.values.shape[1] != len(names):
            raise InputError(
                f"each step has {panel.values.shape[1]} channel(s), and the model takes "
                f"{len(names)}: {brief(list(names))}."
            )
        return panel.values
    places = {name: place for place, name in enumerate(panel.names)}
    for name in names:
        if name in panel.past:
            raise InputError(f"channel {brief(name)} holds text, and the model takes numbers.")
        if name not in places:
            raise InputError(
                f"channel {brief(name)} is missing. The item has {brief(list(panel.names))}, "
                f"and the model takes {brief(list(names))}."
            )
    return panel.values.take([places[name] for name in names], axis=1)

"""Served answers as rows of the record.

Most requests have one item, so the answers of many requests are joined before any array work.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from ..core.arrays import Array, Floats
from ..core.items import Inputs, Roster, Texts
from ..core.panel import Panel, offsets_of, ranges
from ..core.signals import Signals
from ..core.windows import Windows
from ..encoder.classify import LabelSetPredictions, Predictions
from ..encoder.regress import Estimates
from ..evaluate.backtest import name_channels
from ..evaluate.baselines import NaiveForecaster, seasonal_errors
from ..forecaster.answers import Forecasts
from ..io.answers import Answers
from ..io.cells import join_labels
from .actuals import ReadActuals, read_labels, read_steps, read_values
from .pairs import ANSWERS, LONE_ID, TEXT, encode_times, fill_table, make_storable, name_clock

SCALE_STEPS = 256  # of a history, or two seasons if longer: what the baselines and MASE read

Columns = dict[str, Any]


@dataclass(slots=True)
class Served:
    """The answers to one piece of a request, or to several small requests that ran as one."""

    model: str
    version: str
    contract: Any  # not the model, whose weights a queue must not keep alive
    season: int | None
    answered: float
    inputs: Inputs[Any]
    answers: Answers
    # The place at which each request's items start and stop, and its id. Others got no reply.
    requests: list[tuple[int, int, str]]


@dataclass(slots=True)
class Batch:
    """Groups of answers that have one shape, and a cell for each of their items."""

    source: Served  # the first of them
    recording: "Recording"
    groups: list[Any] = field(default_factory=list)
    answered: list[float] = field(default_factory=list)
    requests: list[str | None] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    inputs: list[bytes] = field(default_factory=list)

    def join(self, name: str) -> Array:
        return np.concatenate([getattr(group, name) for group in self.groups])


@dataclass(frozen=True)
class Recording:
    """How the record keeps one route's answers, and reads their actuals. See `RECORDINGS`."""

    answers: type  # of its groups of answers
    describe_shape: Callable[[Any], Hashable]  # gives what the groups of one batch share
    tabulate: Callable[[Batch], tuple[Columns, int]]  # also counts the rows of each item
    list_inputs: Callable[[Served, Any], Iterable[object]]  # of one group's items
    read_actuals: ReadActuals
    has_times: Callable[[Any], bool] | None = None  # then a group's one series needs no id


def tabulate_answers(served: Iterable[Served], *, with_inputs: bool) -> pa.Table:
    """Makes the rows of forecasts, labels and estimates. Other answers have no actuals."""
    batches: dict[Hashable, Batch] = {}
    for each in served:
        for group in each.answers.groups:
            if (recording := find_recording(type(group))) is None:
                continue
            key = each.model, each.version, id(each.contract), recording.describe_shape(group)
            if (batch := batches.get(key)) is None:
                batch = batches[key] = Batch(each, recording)
            is_dated = recording.has_times is not None and recording.has_times(group)
            requests, ids = name_items(each, is_dated)
            if len(places := group.places) < len(ids):
                requests, ids = [requests[n] for n in places], [ids[n] for n in places]
            batch.groups.append(group)
            batch.answered += [each.answered] * len(ids)
            batch.requests += requests
            batch.ids += ids
            if with_inputs:
                batch.inputs += encode_inputs(recording.list_inputs(each, group))
    return pa.concat_tables([ANSWERS.empty_table(), *map(tabulate_batch, batches.values())])


@cache
def find_recording(answers: type) -> Recording | None:
    return next((each for each in RECORDINGS.values() if issubclass(answers, each.answers)), None)


def name_items(served: Served, is_dated: bool) -> tuple[list[Any], list[str]]:
    """Gives each item's request and id. One with no id is `REQUEST/N`, counted from 1."""
    roster = served.answers.roster
    requests: list[str | None] = [None] * roster.count
    ids = [LONE_ID] * roster.count
    is_lone = is_dated and roster.layout and roster.count == 1 and not roster.first
    for start, stop, request in served.requests:
        requests[start:stop] = [request] * (stop - start)
        for place in range(start, stop):
            if roster.ids and (own := roster.ids[place]) is not None:
                ids[place] = str(own)
            elif not is_lone:
                ids[place] = f"{request}/{roster.first + place - start + 1}"
    return requests, ids


def tabulate_batch(batch: Batch) -> pa.Table:
    (columns, channels), count = batch.recording.tabulate(batch), len(batch.ids)
    items = np.arange(count).repeat(channels)
    columns |= {
        "answered": pa.array(batch.answered).take(items),
        "request": pa.array(batch.requests, TEXT).take(items),
        "model": batch.source.model,
        "version": batch.source.version,
        "id": make_storable(pa.array(batch.ids, TEXT)).take(items),
    }
    if batch.inputs:  # a forecast's input goes with its first channel
        places = np.where(np.arange(len(items)) % channels, count, items)
        columns["input"] = pa.array([*batch.inputs, b""], TEXT).take(places)
    table = fill_table(ANSWERS, columns, len(items))
    return table.drop_null() if table["request"].null_count else table


def describe_labels(group: Predictions) -> Hashable:
    return tuple(group.labels), group.min_confidence


def tabulate_labels(batch: Batch) -> tuple[Columns, int]:
    first, shares, blank = batch.groups[0], batch.join("probabilities"), batch.join("blank")
    confidence = shares.max(1).astype(np.float64)
    if isinstance(first, LabelSetPredictions):
        chosen = (shares >= first.thresholds) & ~blank[:, None]
        sets, codes = np.unique(chosen, axis=0, return_inverse=True)
        cells = [join_labels(sorted(np.array(first.labels, object)[each])) for each in sets]
    else:
        cells = [*first.labels, ""]
        codes = np.where(
            blank | (confidence < first.min_confidence), len(cells) - 1, shares.argmax(1)
        )
    return {"label": make_storable(pa.array(cells)).take(codes), "confidence": confidence}, 1


def pack_steps(grid: Floats) -> pa.Array:
    """Makes one cell of bytes from each [steps, lines]."""
    data, offsets = np.ascontiguousarray(grid, "<f8"), np.arange(len(grid) + 1) * 8 * grid[0].size
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(grid), buffers)


def tabulate_values(batch: Batch) -> tuple[Columns, int]:
    values, target = batch.join("values"), batch.source.contract.target
    mean = np.full(len(values), target.mean if target else 0)
    band = [] if batch.groups[0].intervals is None else [batch.join("intervals")]
    grid = np.column_stack([np.zeros(len(values)), values, mean, mean, *band])
    return {"levels": "[0.05, 0.95]" if band else "[]", "steps": pack_steps(grid)}, 1


def describe_forecasts(group: Forecasts) -> Hashable:
    panel, shape = group.windows.panel, group.values.shape
    following = group.windows.continue_times(shape[2])
    clock = name_clock(following.times if following else None)
    return shape[1:], group.levels, panel.names, panel.season, clock


def join_histories(groups: Sequence[Forecasts], steps: int) -> Windows:
    """Copies the newest steps of each forecast's history into one panel."""
    panels = [group.windows.panel.values for group in groups]
    shifts = offsets_of(list(map(len, panels)))[:-1].repeat([len(g.values) for g in groups])
    origins = np.concatenate([group.windows.origins for group in groups]) + shifts
    starts = np.concatenate([group.windows.starts for group in groups]) + shifts
    starts = np.maximum(starts, origins - steps)
    values = (panels[0] if len(panels) == 1 else np.concatenate(panels))[ranges(starts, origins)]
    count, offsets = len(starts), offsets_of(origins - starts)
    panel = Panel(roster=Roster(count), places=np.arange(count), values=values, offsets=offsets)
    return Windows.from_newest(panel, panel.stops, steps)


def tabulate_forecasts(batch: Batch) -> tuple[Columns, int]:
    """Makes a row for each item and channel. Without times, its steps count from 1."""
    first, values = batch.groups[0], batch.join("values")
    count, _, horizon, channels = values.shape
    times, done, clock = np.empty((count, horizon)), 0, name_clock(None)
    encoded: dict[int, Array] = {}  # most requests share their coming times
    for group in batch.groups:
        own = slice(done, done := done + len(group.values))
        if following := group.windows.continue_times(horizon):
            if id(following) not in encoded:
                cases = encode_times(following.times).reshape(-1, horizon)
                encoded[id(following)], clock = cases[following.which], name_clock(following.times)
            times[own] = encoded[id(following)]
        else:
            times[own] = np.arange(1, horizon + 1)

    season = first.windows.panel.season or batch.source.season or 1
    past = join_histories(batch.groups, max(SCALE_STEPS, 2 * season))
    seasonal = NaiveForecaster(past.panel.values, season)
    newest = seasonal.values[seasonal.newest[past.origins - 1, None], np.arange(channels)]
    point, *quantiles = values.swapaxes(0, 1)
    lines = np.broadcast_arrays(
        times[..., None], point, newest, seasonal(past, horizon), *quantiles
    )
    grid = np.stack(lines, -1).swapaxes(1, 2).reshape(count * channels, horizon, -1)
    names = name_channels(first.windows.panel)
    targets = make_storable(pa.array(names)).take(np.tile(np.arange(channels), count))
    return {
        "channel": targets if channels > 1 else "",
        "clock": clock,
        "target": targets,
        "first_time": grid[:, 0, 0].copy(),
        "last_time": grid[:, -1, 0].copy(),
        "scale": np.nan_to_num(seasonal_errors(past.panel, past.origins, season).ravel()),
        "levels": json.dumps(first.levels),
        "steps": pack_steps(grid),
    }, channels


def encode_inputs(items: Iterable[object]) -> list[bytes]:
    options = orjson.OPT_SERIALIZE_NUMPY
    return [orjson.dumps(item, np.ndarray.tolist, options) if item else b"" for item in items]


def list_inputs(served: Served, group: Any) -> Iterable[object]:
    """Lists an encoder's items as objects of texts or of columns. An image is left out."""
    by_place: dict[int, object] = defaultdict(dict)
    for own in served.inputs.groups:
        listed = list_items(own, served.contract)
        by_place.update(zip(own.places.tolist(), listed, strict=False))
    return map(by_place.__getitem__, group.places.tolist())


def list_items(items: object, contract: Any) -> Iterator[object]:
    if isinstance(items, Texts):
        for index, text in enumerate(items.texts):
            pair = None if items.pairs is None else items.pairs[index]
            yield {"text": text, "pair": pair} if pair else {"text": text}
    elif isinstance(items, Signals):
        for steps in items.split_values():
            yield dict(zip(contract.channels, steps.T, strict=True))


def list_histories(served: Served, group: Forecasts) -> Iterator[object]:
    """Yields each history's columns. Without times, `time` counts up to 0."""
    windows, panel = group.windows, group.windows.panel
    targets = dict(zip(name_channels(panel), panel.values.T, strict=True))
    columns = targets | panel.past | panel.future
    is_timed = panel.times is not None and windows.continue_times(group.values.shape[2])
    times = encode_times(panel.times) if panel.times is not None and is_timed else None
    for series, origin in zip(windows.series.tolist(), windows.origins.tolist(), strict=True):
        rows = slice(start := panel.starts[series], origin)
        own = np.arange(start - origin + 1.0, 1) if times is None else times[rows]
        found = {name: column[rows] for name, column in columns.items()}
        found |= {name: [cells[series]] * len(own) for name, cells in panel.static.items()}
        yield {"time": own, "columns": found}


RECORDINGS = {  # by route; the others' answers have no actuals
    "classify": Recording(Predictions, describe_labels, tabulate_labels, list_inputs, read_labels),
    "regress": Recording(Estimates, lambda _: (), tabulate_values, list_inputs, read_values),
    "forecast": Recording(
        Forecasts,
        describe_forecasts,
        tabulate_forecasts,
        list_histories,
        read_steps,
        has_times=lambda group: group.windows.panel.times is not None,
    ),
}

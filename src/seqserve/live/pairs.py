"""The record's rows: answers, actuals, and the pairs that they make.

An answer is one row, however long its horizon: a row for each step would cost more to store than a
small model takes to run. Its `steps` hold little-endian float64 [steps, LINES + levels].
"""

import json
from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.arrays import LARGEST, Array
from ..core.panel import ranges
from ..core.times import Times
from ..evaluate.items import mark_labels
from ..evaluate.metrics import LabelRows, NumberRows
from ..io.cells import END, split_labels
from ..io.table import one_array

TEXT, NUMBER = pa.large_string(), pa.float64()
SERIES = ["model", "id", "channel", "clock"]  # with the time, what an answer and its actual share
LINES = ("time", "point", "naive", "seasonal_naive")  # a regressor's baselines are its mean
LONE_ID = "1"  # as the reply names a table that is one series with no id
MAX_KEY_BYTES = 600  # PostgreSQL indexes at most 2,700 bytes of a row

ANSWERS = pa.schema(
    {
        "answered": NUMBER,  # Unix time
        **dict.fromkeys(("request", "model", "version", "id"), TEXT),
        "channel": TEXT,  # empty unless several targets were forecast together
        "clock": TEXT,  # `name_clock`'s; empty for a classifier or a regressor
        "target": TEXT,
        **dict.fromkeys(("first_time", "last_time"), NUMBER),
        "label": TEXT,
        "confidence": NUMBER,
        "scale": NUMBER,  # what MASE divides by; 0 where it is undefined
        "levels": TEXT,  # of the quantiles, as JSON; empty for a classifier
        "steps": pa.large_binary(),
        "input": TEXT,  # JSON; empty unless inputs are recorded
    }
)
ACTUALS = pa.schema(
    {
        **dict.fromkeys(SERIES, TEXT),
        **dict.fromkeys(("time", "value"), NUMBER),
        "label": TEXT,  # empty for a number
        "received": NUMBER,  # Unix time; a correction keeps it
    }
)


def fill_table(schema: pa.Schema, columns: Mapping[str, Any], count: int) -> pa.Table:
    """Makes `count` rows. A lone text or number is repeated, and an absent column is blank."""
    arrays = []
    for name, kind in zip(schema.names, schema.types, strict=True):
        cells = columns.get(name, 0.0 if kind == NUMBER else "")
        is_constant = isinstance(cells, str | float)
        arrays.append(pa.repeat(pa.scalar(cells, kind), count) if is_constant else cells)
    return pa.table(arrays, schema=schema)


def group_rows(keys: pa.Table) -> tuple[pa.Table, Array]:
    """Gives the distinct rows, and each row's place among them."""
    codes = np.zeros(len(keys), np.int64)
    for column in keys.columns:
        own = one_array(column).dictionary_encode()
        merged = pa.array(codes * len(own.dictionary) + np.asarray(own.indices))
        codes = np.asarray(merged.dictionary_encode().indices).astype(np.int64)
    return keys.take(np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))), codes


def name_clock(times: Times | None) -> str:
    """Names a kind of time. Only like kinds join: 09:00 in an unknown zone is not 09:00 UTC."""
    if times is None or not times.dated:
        return "number"
    return "local" if times.zone is None and not times.epoch else "utc"


def encode_times(times: Times) -> Array:
    """Gives float64 microseconds since 1970, or the numbers without the noise of their sums."""
    return times.ticks.astype(np.float64) if times.dated else times.ticks.round(9)


def decode_times(times: Array, clock: str) -> pa.Array:
    if clock != "number":
        return pa.array(
            times.astype(np.int64), pa.timestamp("us", "UTC" if clock == "utc" else None)
        )
    return pa.array(times.astype(np.int64) if (times == times.round()).all() else times)


def make_storable(texts: pa.Array) -> pa.Array:
    """Replaces NUL, which PostgreSQL refuses, and ends a long text with a digest of all of it."""
    texts = pc.replace_substring(texts.cast(TEXT), "\0", "\ufffd")
    long = pc.greater(pc.binary_length(texts), MAX_KEY_BYTES)
    if not pc.any(long).as_py():
        return texts
    cut = [f"{t[:100]}…{sha256(t.encode()).hexdigest()}" for t in texts.filter(long).to_pylist()]
    return pc.replace_with_mask(texts, long, pa.array(cut, TEXT))


def join_keys(rows: pa.Table) -> pa.Array:
    return one_array(pc.binary_join_element_wise(*rows.select(SERIES), pa.scalar("\0", TEXT)))


class ActualIndex:
    """Finds actuals by their series and time. Of repeated rows it finds the last."""

    def __init__(self, actuals: pa.Table) -> None:
        self.actuals = actuals.combine_chunks()
        series = join_keys(self.actuals).dictionary_encode()
        self._series = series.dictionary
        self._times, times = np.unique(np.asarray(self.actuals["time"]), return_inverse=True)
        keys = np.asarray(series.indices).astype(np.int64) * len(self._times) + times
        self._order = np.argsort(keys, kind="stable")
        self._keys = keys[self._order]

    def drop_repeats(self) -> pa.Table:
        """Gives the last row of each series and time, with a series' rows together."""
        return self.actuals.take(self._order[np.diff(self._keys, append=-1) != 0])

    def find_series(self, rows: pa.Table) -> Array:
        """Numbers each row's series, or gives -1 for one that has no actual."""
        return np.asarray(pc.index_in(join_keys(rows), self._series).fill_null(-1), np.int64)

    def find_rows(self, series: Array, times: Array) -> Array:
        """Gives each step's row among the actuals, or -1."""
        if not len(self._keys):
            return np.full(len(series), -1)
        ranks = self._times.searchsorted(times).clip(max=len(self._times) - 1)
        keys = series * len(self._times) + ranks
        places = self._keys.searchsorted(keys, "right") - 1
        found = (self._times[ranks] == times) & (self._keys[places] == keys)
        return np.where(found, self._order[places], -1)

    def find_corrections(self, given: pa.Table) -> tuple[pa.Table, pa.Table, Array]:
        """Sets new actuals against these.

        Returns the given rows with the time at which each first came, the rows of these that they
        correct, and a mask of the given rows that are new or corrections.
        """
        rows = self.find_rows(self.find_series(given), np.asarray(given["time"]))
        before = self.actuals.take(pa.array(rows, mask=rows < 0))
        same = pc.and_(*(pc.equal(given[name], before[name]) for name in ("value", "label")))
        changed = ~np.asarray(same.fill_null(False))
        received = pc.coalesce(before["received"], given["received"])
        given = given.set_column(ACTUALS.get_field_index("received"), "received", received)
        return given, before.filter(changed & (rows >= 0)), changed


def unpack_steps(answers: pa.Table, levels: str) -> tuple[Array, dict[str, Array]]:
    """Gives the count of each answer's steps, and the lines of all steps. A label has one step."""
    if not levels:
        return np.ones(len(answers), np.int64), {"time": np.zeros(len(answers))}
    names = [*LINES, *(f"q{level}" for level in json.loads(levels))]
    blobs = one_array(answers["steps"])
    counts = np.asarray(pc.binary_length(blobs)) // (8 * len(names))
    grid = np.frombuffer(blobs.buffers()[2], "<f8", counts.sum() * len(names))
    return counts, dict(zip(names, grid.reshape(-1, len(names)).T, strict=True))


def join_actuals(
    answers: pa.Table, index: ActualIndex, *, outer: bool = False
) -> Iterator[pa.Table]:
    """Yields a row for each step of an answer that has an actual, or with `outer` for every step.

    Each table has one clock and one set of levels, so it holds labels, values or forecasts alone.
    It has the answer's columns, `step`, the lines, `actual` or `actual_label`, and `received`.
    """
    if not (outer or len(index.actuals)):
        return
    series = index.find_series(answers)
    kinds, codes = group_rows(answers.select(["clock", "levels"]))
    described = answers.drop_columns(["steps", "levels", "first_time", "last_time"])
    actuals = index.actuals.select(["value", "label", "received"])
    has_label = np.append(np.asarray(pc.binary_length(actuals["label"])) > 0, False)
    for code, levels in enumerate(kinds["levels"].to_pylist()):
        rows = np.flatnonzero(codes == code)
        counts, lines = unpack_steps(answers.select(["steps"]).take(rows), levels)
        rows, steps = rows.repeat(counts), ranges(np.ones_like(counts), counts + 1)
        found = index.find_rows(series[rows], lines["time"])
        found[has_label[found] == bool(levels)] = -1  # a later version is another kind of model
        if levels:
            found[~(np.abs(lines["point"]) <= LARGEST)] = -1  # its square would overflow
        if not len(kept := np.flatnonzero(outer | (found >= 0))):
            continue
        own = described.take(rows[kept])
        known = actuals.take(pa.array(found[kept], mask=found[kept] < 0))
        columns = {"answer_row": rows, "actual_row": found, "step": steps, **lines}
        yield pa.table(
            [*own.columns, *known.columns, *(each[kept] for each in columns.values())],
            [*own.column_names, "actual", "actual_label", "received", *columns],
        )


def holds_forecasts(pairs: pa.Table) -> bool:
    return bool(pairs["clock"][0].as_py())


def holds_labels(pairs: pa.Table) -> bool:
    return "point" not in pairs.column_names


def to_number_rows(pairs: pa.Table) -> NumberRows:
    ends = ("q0.1", "q0.9") if holds_forecasts(pairs) else ("q0.05", "q0.95")
    has_band = {*ends} <= {*pairs.column_names}
    scale = np.asarray(pairs["scale"])
    return NumberRows(
        np.asarray(pairs["actual"]),
        np.asarray(pairs["point"]),
        band=np.array([np.asarray(pairs[end]) for end in ends]) if has_band else None,
        scale=np.where(scale > 0, scale, np.nan),
    )


def to_label_rows(actual: pa.ChunkedArray, given: pa.ChunkedArray) -> LabelRows:
    cells = pa.concat_arrays([one_array(actual), one_array(given)]).dictionary_encode()
    labels, codes = cells.dictionary.to_pylist(), np.asarray(cells.indices).reshape(2, -1)
    if not any(label.endswith(END) for label in labels):
        return LabelRows(labels, codes[0], codes[1])
    sets = [split_labels(cell.removesuffix(END) + END) for cell in labels]
    labels = sorted({label for each in sets for label in each})
    marks = mark_labels(sets, labels)
    return LabelRows(labels, marks[codes[0]], marks[codes[1]])

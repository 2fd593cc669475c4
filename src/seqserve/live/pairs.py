"""The rows of answers and of actuals, and the join that pairs them.

An answer is one row, however long its horizon: a row for each step would cost more to store than a
small model takes to run. Its `steps` hold little-endian float64 [steps, LINES + levels].
"""

import json
from collections.abc import Iterator
from hashlib import sha256

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.arrays import LARGEST, Array
from ..core.panel import ranges
from ..core.times import Times
from ..io.table import as_numpy, one_array

TEXT, NUMBER = pa.large_string(), pa.float64()
SERIES = ["model", "id", "channel", "clock"]  # with the time, what an answer and its actual share
LINES = ("time", "point", "naive", "seasonal_naive")  # a regressor's baselines are its mean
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


def name_clock(times: Times | None) -> str:
    """Times join only to their own kind, since 09:00 in an unknown zone is not 09:00 UTC."""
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
        self._times, times = np.unique(as_numpy(self.actuals["time"]), return_inverse=True)
        keys = as_numpy(series.indices).astype(np.int64) * len(self._times) + times
        self._order = np.argsort(keys, kind="stable")
        self._keys = keys[self._order]

    def drop_repeats(self) -> pa.Table:
        """Gives the last row of each series and time, with a series' rows together."""
        return self.actuals.take(self._order[np.diff(self._keys, append=-1) != 0])

    def find_series(self, rows: pa.Table) -> Array:
        """Numbers each row's series, or gives -1 for one that has no actual."""
        return as_numpy(pc.index_in(join_keys(rows), self._series), -1).astype(np.int64)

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
        rows = self.find_rows(self.find_series(given), as_numpy(given["time"]))
        before = self.actuals.take(pa.array(rows, mask=rows < 0))
        same = pc.and_(*(pc.equal(given[name], before[name]) for name in ("value", "label")))
        changed = ~as_numpy(same)
        received = pc.coalesce(before["received"], given["received"])
        given = given.set_column(ACTUALS.get_field_index("received"), "received", received)
        return given, before.filter(changed & (rows >= 0)), changed


def unpack_steps(answers: pa.Table) -> Iterator[tuple[Array, Array, dict[str, Array]]]:
    """For each set of levels, yields each step's row among the answers, its number, and lines."""
    kinds = one_array(answers["levels"]).dictionary_encode()
    for code, levels in enumerate(kinds.dictionary.to_pylist()):
        rows = np.flatnonzero(as_numpy(kinds.indices) == code)
        if not levels:
            yield rows, np.ones(len(rows), np.int64), {"time": np.zeros(len(rows))}
            continue
        names = [*LINES, *(f"q{level}" for level in json.loads(levels))]
        blobs = one_array(answers["steps"].take(rows))
        counts = as_numpy(pc.binary_length(blobs)) // (8 * len(names))
        grid = np.frombuffer(blobs.buffers()[2], "<f8", counts.sum() * len(names))
        lines = dict(zip(names, grid.reshape(-1, len(names)).T, strict=True))
        yield rows.repeat(counts), ranges(np.ones_like(counts), counts + 1), lines


def join_actuals(answers: pa.Table, index: ActualIndex, *, outer: bool = False) -> pa.Table:
    """Makes a row for each step of an answer that has an actual, or with `outer` for every step.

    It has the answer's columns, `step`, the lines, `actual` or `actual_label`, and `received`.
    """
    series, parts = index.find_series(answers), []
    described = answers.drop_columns(["steps", "levels", "first_time", "last_time"])
    is_label = as_numpy(pc.binary_length(answers["levels"])) == 0
    has_label = np.append(as_numpy(pc.binary_length(index.actuals["label"])) > 0, False)
    for rows, steps, lines in unpack_steps(answers):
        found = index.find_rows(series[rows], lines["time"])
        found[has_label[found] != is_label[rows]] = -1  # a later version is another kind of model
        if "point" in lines:
            found[~(np.abs(lines["point"]) <= LARGEST)] = -1  # its square would overflow
        kept = slice(None) if outer else np.flatnonzero(found >= 0)
        actuals = index.actuals.select(["value", "label", "received"])
        actuals = actuals.take(pa.array(found[kept], mask=found[kept] < 0))
        columns = {"answer_row": rows[kept], "actual_row": found[kept], "step": steps[kept]}
        columns |= {name: line[kept] for name, line in lines.items()}
        columns |= dict(zip(("actual", "actual_label", "received"), actuals.columns, strict=True))
        own = described.take(rows[kept])
        parts.append(pa.table(dict(zip(own.column_names, own.columns, strict=True)) | columns))
    return pa.concat_tables(parts, promote_options="default")

"""The record's rows: answers, actuals, the pairs that they make, and tallies of those pairs.

An answer is one row, however long its horizon: a row for each step would cost more to store than a
small model takes to run. Its `steps` hold little-endian float64 [steps, LINES + levels].

Tallies add up, so the record keeps running ones, and a correction subtracts what it replaces.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.arrays import LARGEST, Array
from ..core.panel import ranges
from ..core.times import Times
from ..evaluate import metrics
from ..evaluate.items import mark_labels
from ..evaluate.metrics import POINT_METRICS, LabelRows, NumberRows, Totals
from ..io.cells import END, split_labels
from ..io.table import one_array
from ..task import Scores

TEXT, NUMBER = pa.large_string(), pa.float64()
SERIES = ["model", "id", "channel", "clock"]  # with the time, what an answer and its actual share
LINES = ("time", "point", "naive", "seasonal_naive")  # a regressor's baselines are its mean
LONE_ID = "1"  # as the reply names a table that is one series with no id
MAX_KEY_BYTES = 600  # PostgreSQL indexes at most 2,700 bytes of a row
MODEL = "model"  # the `forecaster` that is no baseline
FORECAST_BASELINES = {"naive": "naive", "seasonal_naive": "seasonal_naive"}  # and their lines
DAY_SECONDS = 86_400
# Pairs of very different sizes are summed apart. Or else, once a slip such as 1e12 was corrected,
# its rounding error would outweigh all the others.
BITS_A_MAGNITUDE = 8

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
WHOSE = {"model": TEXT, "version": TEXT, "day": pa.int64()}
SUMS = pa.schema(
    WHOSE
    | dict.fromkeys(("forecaster", "score"), TEXT)
    | dict.fromkeys(("step", "magnitude", "pairs"), pa.int64())
    | dict.fromkeys(("numerator", "denominator"), NUMBER)
)
COUNTS = pa.schema(WHOSE | {"actual": TEXT, "label": TEXT, "pairs": pa.int64()})
TALLIES = {"seqserve_sums": SUMS, "seqserve_counts": COUNTS}  # of numbers, and of labels
AMOUNTS = ("pairs", "numerator", "denominator")  # a tally's other columns are its key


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


def tally_pairs(pairs: pa.Table, sign: int = 1) -> Iterator[pa.Table]:
    """Tallies a table of `join_actuals`, each pair on the day on which its later half came."""
    scored = np.maximum(np.asarray(pairs["answered"]), np.asarray(pairs["received"]))
    pairs = pairs.append_column("day", pa.array((scored // DAY_SECONDS).astype(np.int64)))
    if holds_labels(pairs):
        cells, codes = group_rows(pairs.select([*WHOSE, "actual_label", "label"]))
        yield pa.table([*cells.columns, sign * np.bincount(codes)], schema=COUNTS)
        return
    rows = to_number_rows(pairs)
    _, bits = np.frexp(np.maximum(np.abs(rows.actual), np.abs(rows.point)))
    magnitudes = pa.array(bits.astype(np.int64) // BITS_A_MAGNITUDE)
    cells, codes = group_rows(pairs.select([*WHOSE, "step"]).append_column("magnitude", magnitudes))
    shared = {name: cells[name] for name in cells.column_names}
    shared["pairs"] = sign * np.bincount(codes)
    baselines = FORECAST_BASELINES if holds_forecasts(pairs) else {"mean": "naive"}
    for forecaster, line in {MODEL: "point", **baselines}.items():
        wanted = (*POINT_METRICS, metrics.coverage) if forecaster == MODEL else POINT_METRICS
        totals = Totals(wanted, len(cells))
        totals.add(replace(rows, point=np.asarray(pairs[line])), codes)
        for score, top, bottom in zip(totals.names, *sign * totals.sums, strict=True):
            own = shared | {"forecaster": forecaster, "score": score}
            yield fill_table(SUMS, own | {"numerator": top, "denominator": bottom}, len(cells))


def add_amounts(tallies: pa.Table, key: list[str]) -> pa.Table:
    amounts = [name for name in AMOUNTS if name in tallies.column_names]
    totals = tallies.group_by(key, use_threads=False).aggregate([(n, "sum") for n in amounts])
    return totals.rename_columns(key + amounts)


def merge_tallies(parts: Sequence[pa.Table]) -> dict[str, pa.Table]:
    """Adds up the rows that share a key. Gives the tables that have any rows, by their names."""
    found = {}
    for table, schema in TALLIES.items():
        if own := [each for each in parts if each.schema == schema]:
            key = [name for name in schema.names if name not in AMOUNTS]
            found[table] = add_amounts(pa.concat_tables(own), key)
    return found


def divide_sums(sums: pa.Table, key: str) -> dict[Any, Scores]:
    """Gives the scores for each value of the column `key`, and how many `pairs` they rest on."""
    found: dict[Any, Scores] = {}
    order = [metric.__name__ for metric in POINT_METRICS]
    for row in add_amounts(sums, [key, "score"]).to_pylist():
        score = row["numerator"] / row["denominator"] if row["denominator"] > 0 else None
        scores = found.setdefault(row[key], dict.fromkeys(order))
        scores |= {row["score"]: score, "pairs": row["pairs"]}
    return found


def score_tallies(tallies: pa.Table) -> Scores:
    """Pools sums or counts of one model. Gives scores, `pairs`, `baselines` and any `by_step`."""
    if tallies.schema == COUNTS:
        rows = to_label_rows(tallies["actual"], tallies["label"])
        weights = np.asarray(tallies["pairs"])
        facts = {"pairs": int(weights.sum()), "baselines": metrics.score_constant(rows, weights)}
        return metrics.score_labels(rows, weights) | facts
    found = divide_sums(tallies, "forecaster")
    if is_regressor := "mean" in found:
        for name, each in found.items():
            del each["mase"]
            found[name] = {"rmse": max(each["mse"] or 0, 0) ** 0.5} | each
    scores = found.pop(MODEL) | {"baselines": found}
    for each in found.values():
        del each["pairs"]
    if not is_regressor:
        steps = divide_sums(tallies.filter(pc.equal(tallies["forecaster"], MODEL)), "step")
        scores["by_step"] = [{"step": step} | steps[step] for step in sorted(steps)]
    return scores


def score_versions(tables: Sequence[pa.Table]) -> dict[tuple[str, str], Scores]:
    """Scores each model and version of some tallies apart."""
    found = {}
    for tallies in tables:
        names, codes = group_rows(tallies.select(["model", "version"]))
        for code, own in enumerate(names.to_pylist()):
            found[own["model"], own["version"]] = score_tallies(tallies.filter(codes == code))
    return dict(sorted(found.items(), key=lambda each: (each[0][0], int(each[0][1]))))

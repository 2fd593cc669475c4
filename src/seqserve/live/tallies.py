"""Pairs of answers and actuals as sums and counts, and those as the scores of `evaluate`.

Tallies add up, so the record keeps running ones, and a correction subtracts what it replaces.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.arrays import Array, Floats
from ..evaluate import metrics
from ..evaluate.items import mark_labels
from ..evaluate.metrics import POINT_METRICS, LabelRows, NumberRows, Totals
from ..io.cells import END, split_labels
from ..io.table import as_numpy, one_array
from ..task import Scores
from .pairs import NUMBER, TEXT

MODEL = "model"  # the `forecaster` that is no baseline
FORECAST_BAND, REGRESSOR_BAND = ("q0.1", "q0.9"), ("q0.05", "q0.95")
# Pairs of very different sizes are summed apart. Or else, once a slip such as 1e12 was corrected,
# its rounding error would outweigh all the others.
BITS_A_MAGNITUDE = 8

WHOSE = {"model": TEXT, "version": TEXT, "day": pa.int64()}
SUMS = pa.schema(
    WHOSE
    | dict.fromkeys(("forecaster", "score"), TEXT)
    | dict.fromkeys(("step", "magnitude", "pairs"), pa.int64())
    | dict.fromkeys(("numerator", "denominator"), NUMBER)
)
COUNTS = pa.schema(WHOSE | {"actual": TEXT, "label": TEXT, "pairs": pa.int64()})

Tallies = tuple[pa.Table, pa.Table]  # sums for numbers, and counts for labels


def read_line(pairs: pa.Table, name: str) -> Floats:
    """Gives a column of numbers, with NaN where the answers lack it."""
    return as_numpy(pairs[name]) if name in pairs.column_names else np.full(len(pairs), np.nan)


def to_number_rows(pairs: pa.Table) -> NumberRows:
    is_forecast = as_numpy(pc.binary_length(pairs["clock"])) > 0
    ends = zip(FORECAST_BAND, REGRESSOR_BAND, strict=True)
    band = [np.where(is_forecast, *(read_line(pairs, name) for name in each)) for each in ends]
    scale = read_line(pairs, "scale")
    return NumberRows(
        read_line(pairs, "actual"),
        read_line(pairs, "point"),
        band=np.array(band),
        scale=np.where(scale > 0, scale, np.nan),
    )


def to_label_rows(actual: pa.ChunkedArray, given: pa.ChunkedArray) -> LabelRows:
    cells = pa.concat_arrays([one_array(actual), one_array(given)]).dictionary_encode()
    labels, codes = cells.dictionary.to_pylist(), as_numpy(cells.indices).reshape(2, -1)
    if not any(label.endswith(END) for label in labels):
        return LabelRows(labels, codes[0], codes[1])
    sets = [split_labels(cell.removesuffix(END) + END) for cell in labels]
    labels = sorted({label for each in sets for label in each})
    marks = mark_labels(sets, labels)
    return LabelRows(labels, marks[codes[0]], marks[codes[1]])


def group_rows(keys: pa.Table) -> tuple[pa.Table, Array]:
    """Gives the distinct rows, and each row's place among them."""
    codes = np.zeros(len(keys), np.int64)
    for column in keys.columns:
        own = one_array(column).dictionary_encode()
        merged = pa.array(codes * len(own.dictionary) + as_numpy(own.indices))
        codes = as_numpy(merged.dictionary_encode().indices).astype(np.int64)
    return keys.take(np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))), codes


def tally_pairs(pairs: pa.Table, sign: int = 1) -> Tallies:
    """Tallies the rows of `join_actuals`, each on the day on which its later half came."""
    scored = np.maximum(read_line(pairs, "answered"), read_line(pairs, "received"))
    pairs = pairs.append_column("day", pa.array((scored // 86_400).astype(np.int64)))
    is_label = as_numpy(pc.binary_length(pairs["actual_label"])) > 0
    labelled = pairs.select([*WHOSE, "actual_label", "label"]).filter(is_label)
    counts = COUNTS.empty_table()
    if len(labelled):
        cells, codes = group_rows(labelled)
        counts = pa.table([*cells.columns, sign * np.bincount(codes)], schema=COUNTS)
    sums = sum_errors(pairs.filter(~is_label) if len(labelled) else pairs, sign)
    return pa.concat_tables([SUMS.empty_table(), *sums]), counts


def sum_errors(pairs: pa.Table, sign: int) -> Iterator[pa.Table]:
    if not len(pairs):
        return
    rows = to_number_rows(pairs)
    _, bits = np.frexp(np.maximum(np.abs(rows.actual), np.abs(rows.point)))
    magnitudes = pa.array(bits.astype(np.int64) // BITS_A_MAGNITUDE)
    cells, codes = group_rows(pairs.select([*WHOSE, "step"]).append_column("magnitude", magnitudes))
    counts, parts = sign * np.bincount(codes), []

    def add(forecaster: str, rows: NumberRows, *wanted: metrics.Metric) -> None:
        (totals := Totals(wanted, len(cells))).add(rows, codes)
        for score, sums in zip(totals.names, sign * totals.sums.swapaxes(0, 1), strict=True):
            names = {"forecaster": [forecaster] * len(cells), "score": [score] * len(cells)}
            amounts = {"pairs": counts, "numerator": sums[0], "denominator": sums[1]}
            keys = {name: cells[name] for name in cells.column_names}
            parts.append(pa.table(keys | names | amounts, schema=SUMS))

    assert rows.band is not None
    banded = np.where(np.isnan(rows.band).any(0), np.nan, rows.actual)
    add(MODEL, rows, *POINT_METRICS)
    add(MODEL, replace(rows, actual=banded), metrics.coverage)
    is_forecast = as_numpy(pc.binary_length(pairs["clock"])) > 0
    for name, line, own in (
        ("naive", "naive", is_forecast),
        ("seasonal_naive", "seasonal_naive", is_forecast),
        ("mean", "naive", ~is_forecast),
    ):
        if own.any():
            points = np.where(own, read_line(pairs, line), np.nan)
            add(name, replace(rows, point=points), *POINT_METRICS)
    yield from parts


def divide_sums(sums: pa.Table, *keys: str) -> dict[tuple[object, ...], Scores]:
    """Gives the scores of each group, and how many `pairs` they rest on."""
    amounts = [(name, "sum") for name in ("numerator", "denominator", "pairs")]
    totals = sums.group_by([*keys, "score"], use_threads=False).aggregate(amounts)
    found: dict[tuple[object, ...], Scores] = {}
    order = dict.fromkeys(metric.__name__ for metric in POINT_METRICS)
    for *key, score, top, bottom, pairs in zip(*totals.to_pydict().values(), strict=True):
        scores = found.setdefault(tuple(key), dict(order))
        scores |= {score: top / bottom if bottom > 0 else None, "pairs": pairs}
    return found


def score_sums(sums: pa.Table) -> Scores:
    by_forecaster = {name: each for (name,), each in divide_sums(sums, "forecaster").items()}
    if "mean" in by_forecaster:  # a regressor
        for name, each in by_forecaster.items():
            del each["mase"]
            by_forecaster[name] = {"rmse": max(each["mse"] or 0, 0) ** 0.5} | each
    scores = by_forecaster.pop(MODEL)
    for each in by_forecaster.values():
        del each["pairs"]
    scores["baselines"] = by_forecaster
    if "mean" not in by_forecaster:
        steps = divide_sums(sums.filter(pc.equal(sums["forecaster"], MODEL)), "step")
        scores["by_step"] = [{"step": key[0]} | steps[key] for key in sorted(steps)]
    return scores


def score_counts(counts: pa.Table) -> Scores:
    rows, weights = to_label_rows(counts["actual"], counts["label"]), as_numpy(counts["pairs"])
    if rows.multi_label:
        name, constant = "every_label", np.ones_like(rows.actual)
    else:
        commonest = np.bincount(rows.actual, weights).argmax()
        name, constant = "majority", np.full_like(rows.actual, commonest)
    baseline = metrics.score_labels(replace(rows, predicted=constant), weights)
    scores = metrics.score_labels(rows, weights)
    return scores | {"pairs": int(weights.sum()), "baselines": {name: baseline}}


def score_tallies(tallies: Tallies) -> Scores:
    """Pools some tallies of one model. Gives scores, `pairs`, `baselines` and any `by_step`."""
    sums, counts = tallies
    return score_counts(counts) if len(counts) else score_sums(sums)


def score_versions(tallies: Tallies) -> dict[tuple[str, str], Scores]:
    """Scores each model and version apart."""
    found = {}
    names = pa.concat_tables(each.select(["model", "version"]) for each in tallies)
    for own in group_rows(names)[0].to_pylist():
        sums, counts = (
            each.filter(pc.and_(*(pc.equal(each[name], own[name]) for name in own)))
            for each in tallies
        )
        found[own["model"], own["version"]] = score_tallies((sums, counts))
    return dict(sorted(found.items(), key=lambda each: (each[0][0], int(each[0][1]))))

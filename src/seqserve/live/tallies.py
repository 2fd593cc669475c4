"""Pairs of answers and actuals as sums and counts, and those as the scores of `evaluate`.

Tallies add up, so the record keeps running ones, and a correction subtracts what it replaces.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..evaluate import metrics
from ..evaluate.metrics import POINT_METRICS, Totals
from ..task import Scores
from .pairs import (
    NUMBER,
    TEXT,
    fill_table,
    group_rows,
    holds_forecasts,
    holds_labels,
    to_label_rows,
    to_number_rows,
)

MODEL = "model"  # the `forecaster` that is no baseline
FORECAST_BASELINES = {"naive": "naive", "seasonal_naive": "seasonal_naive"}  # and their lines
DAY_SECONDS = 86_400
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
TALLIES = {"seqserve_sums": SUMS, "seqserve_counts": COUNTS}  # of numbers, and of labels
AMOUNTS = ("pairs", "numerator", "denominator")  # a tally's other columns are its key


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

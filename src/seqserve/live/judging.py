"""What the commands read from the record: scores, a canary's verdict, and data to train on."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..core.arrays import Array
from ..core.console import align_columns, format_score
from ..core.errors import InputError
from ..core.times import Times
from ..encoder.classify import JOINER
from ..evaluate import metrics
from ..evaluate.compare import LEVEL, VERBS, Change, Verdict, format_interval, measure_changes
from ..evaluate.metrics import WANTED_CLUSTERS, Rescore, Totals, score_labels, weigh_rows
from ..evaluate.scoring import Output
from ..io.cells import END
from ..io.table import one_array
from ..task import Scores
from .pairs import (
    TEXT,
    ActualIndex,
    decode_times,
    group_rows,
    holds_forecasts,
    holds_labels,
    join_actuals,
    to_label_rows,
    to_number_rows,
)
from .store import Store
from .tallies import merge_tallies, score_tallies, score_versions, tally_pairs

FEWEST_PAIRS = 30  # of each version, for a verdict
MOST_CLUSTERS = 1000  # more ids than this share them
FORECAST_SCORES = (metrics.mase, metrics.mae, metrics.mse)  # the deciding one first
JUDGED = (
    *("version", "id", "clock", "time", "answered"),
    *("actual", "point", "scale", "actual_label", "label"),
)


@dataclass(frozen=True)
class Recorded:
    """One model's part of a record."""

    address: str | Path
    model: str
    versions: tuple[str, ...] = ()  # all, if empty

    def read_pages(self, *, inputs: bool = False) -> Iterator[tuple[pa.Table, ActualIndex]]:
        with closing(Store(self.address)) as store:
            yield from store.read_pages(self.model, self.versions, inputs=inputs)


def evaluate_recorded(record: Recorded, output: Output | None = None) -> tuple[Scores, Scores]:
    """Gives the scores of all that was served, and those of each version and step."""
    parts, tables, clocks = list[pa.Table](), list[pa.Table](), set[str]()
    count = paired = 0
    for answers, actuals in record.read_pages(inputs=bool(output)):
        count += len(answers)
        clocks.update(answers["clock"].unique().to_pylist())
        for pairs in join_actuals(answers, actuals):
            parts += tally_pairs(pairs)
            paired += len(pairs["answer_row"].unique())
        if output:
            tables += map(format_rows, join_actuals(answers, actuals, outer=True))
    if output:
        rows = join_rows(tables)
        output.write(iter([spell_times(rows) if output.spelled else rows]))
    facts = {"answers": count, "without_actuals": count - paired}
    if not (tallies := list(merge_tallies(parts).values())):
        note = "No answer has an actual yet. Send them to /feedback, by the answers' ids."
        if clocks - {"", "number"}:
            note += " Times with an offset join only to times with one."
        return {"pairs": 0, "baselines": {}, **facts, "notes": [note]}, {}
    scores = score_tallies(tallies[-1])
    by_version = [
        {"version": version} | {k: v for k, v in own.items() if k not in ("baselines", "by_step")}
        for (_, version), own in score_versions(tallies).items()
    ]
    by_step = {"by_step": scores.pop("by_step")} if "by_step" in scores else {}
    return scores | facts, {"by_version": by_version} | by_step


def join_rows(tables: list[pa.Table]) -> pa.Table:
    """Joins tables whose columns may differ. Times or actuals of several kinds become text."""
    for name in ("time", "actual"):
        if len({table[name].type for table in tables if name in table.column_names}) > 1:
            tables = [spell_times(table, name) for table in tables]
    rows = pa.concat_tables(tables, promote_options="permissive")
    return rows.select(sorted(rows.column_names, key=lambda n: float(n[1:]) if n[0] == "q" else 0))


def spell_times(table: pa.Table, name: str = "time") -> pa.Table:
    """Turns a column into text, if the table has it. Times are spelled as in a reply."""
    if name not in table.column_names:
        return table
    cells = one_array(table[name]).dictionary_encode()
    if pa.types.is_timestamp((texts := cells.dictionary).type):
        moments, zone = np.asarray(texts), UTC if texts.type.tz else None
        texts = pa.array(Times(moments, moments, zone).labels(days=True), TEXT)
    texts = texts.cast(TEXT).take(cells.indices)
    return table.set_column(table.column_names.index(name), name, texts)


def spell_labels(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.replace_substring(pc.utf8_rtrim(cells, END), END, JOINER)


def format_rows(rows: pa.Table) -> pa.Table:
    """Makes a table of `--output`. An answer with no actual yet has an empty cell there."""
    columns: dict[str, Any] = {name: rows[name] for name in ("id", "version", "request")}
    columns["answered"] = decode_times(np.asarray(rows["answered"]) * 1e6, "utc")
    levels = {name: rows[name] for name in rows.column_names if name[0] == "q"}
    if holds_forecasts(rows):
        columns |= {"channel": rows["target"], "step": rows["step"]}
        columns["time"] = decode_times(np.asarray(rows["time"]), rows["clock"][0].as_py())
        return pa.table(columns | {"actual": rows["actual"], "point": rows["point"]} | levels)
    inputs = [orjson.loads(each or "{}") for each in rows["input"].to_pylist()]
    for name in ("text", "pair"):
        if any(isinstance(each.get(name), str) for each in inputs):
            columns[name] = pa.array([each.get(name) for each in inputs], pa.string())
    if not holds_labels(rows):
        band = dict(zip(("low", "high"), levels.values(), strict=False))
        return pa.table(columns | {"actual": rows["actual"], "value": rows["point"]} | band)
    columns |= {"actual": spell_labels(rows["actual_label"]), "label": spell_labels(rows["label"])}
    correct = pc.equal(rows["actual_label"], rows["label"])
    return pa.table(columns | {"correct": correct, "confidence": rows["confidence"]})


# Data to train on


def read_examples(record: Recorded) -> pa.Table:
    """Gives each id's newest input with its actual, or each series' histories and actuals."""
    items: dict[str, dict[str, Any]] = {}
    steps: list[pd.DataFrame] = []
    clocks: set[str] = set()
    for answers, actuals in record.read_pages(inputs=True):
        answers = answers.filter((pc.field("clock") != "") | (pc.field("input") != ""))
        coming = []
        for pairs in join_actuals(answers, actuals):
            if holds_forecasts(pairs):
                own = pairs.select(["id", "time", "target", "actual"]).to_pandas()
                own = own.groupby(["id", "time", "target"])["actual"].last()
                coming.append(own.unstack().reset_index())
            else:
                items.update(list_examples(pairs))
        if len(histories := answers.filter((pc.field("clock") != "") & (pc.field("input") != ""))):
            clocks.update(histories["clock"].unique().to_pylist())
            steps.append(merge_steps([tabulate_histories(histories), *coming]))
    if items:
        frame = pd.DataFrame(list(items.values()))
        lists = [name for name, cell in frame.iloc[0].items() if isinstance(cell, list)]
        frame = frame.explode(lists).astype(dict.fromkeys(lists, float)) if lists else frame
        return pa.Table.from_pandas(frame, preserve_index=False)
    if not steps:
        raise InputError(
            "No recorded input has an actual. Serve with --record-inputs, and send /feedback."
        )
    if len(clocks) > 1:
        raise InputError("The recorded series have several kinds of time, and a table holds one.")
    frame = merge_steps(steps)
    table = pa.Table.from_pandas(frame, preserve_index=False)
    return table.set_column(1, "time", decode_times(frame["time"].to_numpy(), clocks.pop()))


def list_examples(pairs: pa.Table) -> Iterator[tuple[str, dict[str, Any]]]:
    name, truths = "target", pairs["actual"]
    if holds_labels(pairs):
        name, truths = "label", spell_labels(pairs["actual_label"])
    cells = (column.to_pylist() for column in (pairs["id"], pairs["input"], truths))
    for id, item, truth in zip(*cells, strict=True):
        yield id, {"id": id} | orjson.loads(item) | {name: truth}


def merge_steps(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Makes a row for each id and time, in which later frames win over earlier ones."""
    return pd.concat(frames).groupby(["id", "time"], as_index=False).last()


def tabulate_histories(answers: pa.Table) -> pd.DataFrame:
    items = list(map(orjson.loads, answers["input"].to_pylist()))
    names = dict.fromkeys(name for item in items for name in item["columns"])
    lengths = [len(item["time"]) for item in items]
    columns = {
        "id": answers["id"].take(np.arange(len(items)).repeat(lengths)).to_pandas(),
        "time": np.concatenate([item["time"] for item in items]),
    }
    for name in names:
        own = (item["columns"].get(name, [None] * len(item["time"])) for item in items)
        columns[f"input_{name}" if name in columns else name] = [x for each in own for x in each]
    return pd.DataFrame(columns)


# A canary against the served version


@dataclass(frozen=True, repr=False)
class LiveComparison:
    """Two versions on what each answered while both were serving. The candidate is second."""

    versions: tuple[str, str]
    pairs: list[int]  # of answers and actuals
    changes: list[Change]  # the deciding one first; none if the pairs are too few

    @property
    def verdict(self) -> Verdict:
        return self.changes[0].verdict if self.changes else "unclear"

    def sentence(self) -> str:
        served, candidate = self.versions
        if not self.changes or not self.changes[0].interval:
            return (
                f"While both were serving, version {candidate} got {self.pairs[1]:,} actuals and "
                f"version {served} got {self.pairs[0]:,}, which is too few to tell them apart."
            )
        name, interval = self.changes[0].name, format_interval(self.changes[0].interval)
        return (
            f"Version {candidate} {VERBS[self.verdict]} version {served} in {name}: "
            f"the {LEVEL:.0%} interval of the difference is {interval}."
        )

    def __repr__(self) -> str:
        rows = [["version", *self.versions], ["actuals", *(f"{n:,}" for n in self.pairs)]]
        rows += [[x.name, format_score(x.old), format_score(x.new)] for x in self.changes]
        return "\n".join([*align_columns(rows), "", self.sentence()])


def compare_recorded(address: str | Path, model: str, served: str, canary: str) -> LiveComparison:
    """Compares by a bootstrap over ids, which pairs the versions wherever both answered an id."""
    versions, parts = (served, canary), []
    starts = dict.fromkeys(versions, np.inf)
    for answers, actuals in Recorded(address, model, versions).read_pages():
        for version, start in starts.items():
            own = np.asarray(answers["answered"].filter(pc.equal(answers["version"], version)))
            starts[version] = own.min(initial=start)
        for pairs in join_actuals(answers, actuals):
            parts.append(pairs.select([name for name in JUDGED if name in pairs.column_names]))
    if not parts:
        return LiveComparison(versions, [0, 0], [])
    pairs = pa.concat_tables(parts, promote_options="default")
    pairs = keep_comparable(pairs, max(starts.values()), versions)
    sides = [np.asarray(pc.equal(pairs["version"], version)) for version in versions]
    if min(counts := [int(side.sum()) for side in sides]) < FEWEST_PAIRS:
        return LiveComparison(versions, counts, [])
    clusters = cluster_pairs(pairs)
    total, fewest = int(clusters.max()) + 1, min(len(np.unique(clusters[side])) for side in sides)
    models = [score_clusters(pairs.filter(side), clusters[side], total) for side in sides]
    return LiveComparison(versions, counts, measure_changes(models, total, fewest)[0, 1])


def keep_comparable(pairs: pa.Table, since: float, versions: tuple[str, str]) -> pa.Table:
    """Keeps what was answered once both were serving, and any step that both of them answered."""
    _, steps = group_rows(pairs.select(["id", "time"]))
    both = np.ones(steps.max() + 1, bool)
    for version in versions:
        both &= np.bincount(steps, np.asarray(pc.equal(pairs["version"], version))) > 0
    return pairs.filter(both[steps] | (np.asarray(pairs["answered"]) >= since))


def cluster_pairs(pairs: pa.Table) -> Array:
    """Numbers groups that are about independent: ids, or blocks of time if the series are few."""
    ids, codes = group_rows(pairs.select(["id"]))
    if len(ids) < WANTED_CLUSTERS:
        times, ranks = np.unique(np.asarray(pairs["time"]), return_inverse=True)
        blocks = -(-WANTED_CLUSTERS // len(ids))
        codes = np.unique(codes * blocks + ranks * blocks // len(times), return_inverse=True)[1]
    return codes % MOST_CLUSTERS


def score_clusters(pairs: pa.Table, clusters: Array, count: int) -> Rescore:
    """Adds up one version's pairs by cluster, so that a draw need not read them again."""
    if pairs["actual_label"][0].as_py():
        keys = pairs.select(["actual_label", "label"]).append_column("cluster", pa.array(clusters))
        cells, codes = group_rows(keys)
        rows = to_label_rows(cells["actual_label"], cells["label"])
        return weigh_rows(score_labels, rows, np.asarray(cells["cluster"]), np.bincount(codes))
    wanted = FORECAST_SCORES if holds_forecasts(pairs) else (metrics.mse, metrics.mae)
    (totals := Totals(wanted, count)).add(to_number_rows(pairs), clusters)
    return totals.pool

"""What the commands read from the record: scores, a canary's verdict, and data to train on."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..core.arrays import Array, Floats
from ..core.console import align_columns, format_score
from ..core.errors import InputError
from ..core.times import Times
from ..encoder.classify import JOINER
from ..evaluate import compare, metrics
from ..evaluate.compare import Clusters
from ..evaluate.metrics import Totals
from ..evaluate.scoring import Output
from ..io.cells import END
from ..io.table import as_numpy, one_array
from ..task import Scores
from .pairs import TEXT, ActualIndex, decode_times, join_actuals
from .store import Store
from .tallies import (
    group_rows,
    score_tallies,
    score_versions,
    tally_pairs,
    to_label_rows,
    to_number_rows,
)

FEWEST_PAIRS = 30  # of each version, for a verdict
MOST_CLUSTERS = 1000  # more ids than this share them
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
        found = False
        with closing(store := Store(self.address)):
            for answers, actuals in store.read_pages(self.model, inputs=inputs):
                if self.versions:
                    answers = answers.filter(pc.is_in(answers["version"], pa.array(self.versions)))
                if len(answers):
                    found = True
                    yield answers, ActualIndex(actuals)
        if not found:
            versions = f", version {' or '.join(self.versions)}" if self.versions else ""
            raise InputError(f"{store} has no answers of {self.model}{versions}.")


def evaluate_recorded(record: Recorded, output: Output | None = None) -> tuple[Scores, Scores]:
    """Gives the scores of all that was served, and those of each version and step."""
    parts, counts = [], np.zeros(2, np.int64)
    kinds: set[str] = set()

    def tally_pages() -> Iterator[pa.Table]:
        for answers, actuals in record.read_pages(inputs=bool(output)):
            rows = join_actuals(answers, actuals, outer=bool(output))
            pairs = rows.filter(rows["received"].is_valid())
            parts.append(tally_pairs(pairs))
            counts[:] += len(answers), len(answers) - len(pairs["answer_row"].unique())
            kinds.update(answers["clock"].unique().to_pylist())
            yield rows

    if output:
        pages = [format_rows(rows, output.spelled) for rows in tally_pages()]
        output.write(iter([join_pages(pages)]))
    else:
        deque(tally_pages(), maxlen=0)
    facts: Scores = {"answers": int(counts[0]), "without_actuals": int(counts[1])}
    sums, labels = map(pa.concat_tables, zip(*parts, strict=True))
    if not len(sums) and not len(labels):
        advice = " Times with an offset join only to times with one." * bool(kinds - {"", "number"})
        note = f"No answer has an actual yet. Send them to /feedback, by the answers' ids.{advice}"
        return {"pairs": 0, "baselines": {}, **facts, "notes": [note]}, {}
    scores = score_tallies((sums, labels))
    by_version = [
        {"version": version} | {k: v for k, v in own.items() if k not in ("baselines", "by_step")}
        for (_, version), own in score_versions((sums, labels)).items()
    ]
    details = {"by_version": by_version, "by_step": scores.pop("by_step", None)}
    return scores | facts, {name: found for name, found in details.items() if found}


def join_pages(pages: list[pa.Table]) -> pa.Table:
    """Joins tables whose columns may differ. Times of several kinds become text."""
    if len({page["time"].type for page in pages if "time" in page.column_names}) > 1:
        pages = list(map(spell_times, pages))
    return pa.concat_tables(pages, promote_options="permissive")


def spell_times(table: pa.Table) -> pa.Table:
    if "time" not in table.column_names:
        return table
    times = one_array(table["time"]).dictionary_encode()
    if pa.types.is_timestamp((texts := times.dictionary).type):  # as a reply spells them
        moments, zone = as_numpy(texts), UTC if texts.type.tz else None
        texts = pa.array(Times(moments, moments, zone).labels(days=True), TEXT)
    texts = texts.cast(TEXT).take(times.indices)
    return table.set_column(table.column_names.index("time"), "time", texts)


def spell_labels(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.replace_substring(pc.utf8_rtrim(cells, END), END, JOINER)


def format_rows(rows: pa.Table, spelled: bool) -> pa.Table:
    """Makes the table of `--output`. An answer with no actual yet has an empty cell there."""
    clocks = rows["clock"].unique().to_pylist()
    if len(clocks) > 1:
        parts = (rows.filter(pc.equal(rows["clock"], clock)) for clock in clocks)
        return join_pages([format_rows(part, spelled) for part in parts])
    columns: dict[str, Any] = {name: rows[name] for name in ("id", "version", "request")}
    columns["answered"] = decode_times(as_numpy(rows["answered"]) * 1e6, "utc")
    if clocks != [""]:
        columns |= {"channel": rows["target"], "step": rows["step"]}
        columns["time"] = decode_times(as_numpy(rows["time"]), clocks[0])
        levels = sorted((n for n in rows.column_names if n[0] == "q"), key=lambda n: float(n[1:]))
        columns |= {name: rows[name] for name in ("actual", "point", *levels)}
        return spell_times(pa.table(columns)) if spelled else pa.table(columns)
    inputs = [orjson.loads(each or "{}") for each in rows["input"].to_pylist()]
    for name in ("text", "pair"):
        if any(isinstance(each.get(name), str) for each in inputs):
            columns[name] = pa.array([each.get(name) for each in inputs], pa.string())
    if "point" in rows.column_names:
        names = {"actual": "actual", "value": "point", "low": "q0.05", "high": "q0.95"}
        return pa.table(
            columns | {n: rows[own] for n, own in names.items() if own in rows.schema.names}
        )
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
        pairs = join_actuals(answers, actuals)
        is_item = pc.equal(pairs["clock"], "")
        labelled = pairs.filter(pc.and_(is_item, pc.not_equal(pairs["input"], "")))
        name, truths = "label", spell_labels(labelled["actual_label"])
        if "point" in labelled.column_names:
            name, truths = "target", labelled["actual"]
        cells = (column.to_pylist() for column in (labelled["id"], labelled["input"], truths))
        for id, item, truth in zip(*cells, strict=True):
            items[id] = {"id": id} | orjson.loads(item) | {name: truth}
        histories = answers.filter((pc.field("clock") != "") & (pc.field("input") != ""))
        if len(histories):
            clocks.update(histories["clock"].unique().to_pylist())
            steps.append(merge_steps(histories, pairs.filter(pc.invert(is_item))))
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
    frame = pd.concat(steps).groupby(["id", "time"], as_index=False).last()
    table = pa.Table.from_pandas(frame, preserve_index=False)
    return table.set_column(1, "time", decode_times(frame["time"].to_numpy(), clocks.pop()))


def merge_steps(answers: pa.Table, pairs: pa.Table) -> pd.DataFrame:
    """Makes a row for each id and time. Actuals win over histories, and later ones over earlier."""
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
    actuals = pairs.select(["id", "time", "target", "actual"]).to_pandas()
    wide = actuals.groupby(["id", "time", "target"])["actual"].last().unstack().reset_index()
    return pd.concat([pd.DataFrame(columns), wide]).groupby(["id", "time"], as_index=False).last()


# A canary against the served version


@dataclass(frozen=True, repr=False)
class LiveComparison:
    """Two versions on what each answered while both were serving. The candidate is second."""

    versions: tuple[str, str]
    pairs: tuple[int, int]  # of answers and actuals
    scores: dict[str, tuple[float, float]]  # the deciding one first
    interval: list[float] | None  # of the candidate's deciding score minus the other's
    verdict: compare.Verdict

    def sentence(self) -> str:
        served, candidate = self.versions
        if self.interval is None:
            return (
                f"While both were serving, version {candidate} got {self.pairs[1]:,} actuals and "
                f"version {served} got {self.pairs[0]:,}, which is too few to tell them apart."
            )
        verb = {"better": "beats", "worse": "loses to", "unclear": "cannot be told from"}
        low, high = map(compare.format_signed, self.interval)
        deciding = next(iter(self.scores))
        return (
            f"Version {candidate} {verb[self.verdict]} version {served} in {deciding}"
            f": the {compare.LEVEL:.0%} interval of the difference is {low} to {high}."
        )

    def __repr__(self) -> str:
        rows = [["version", *self.versions], ["actuals", *(f"{n:,}" for n in self.pairs)]]
        rows += [[name, *map(format_score, both)] for name, both in self.scores.items()]
        return "\n".join([*align_columns(rows), "", self.sentence()])


def compare_recorded(address: str | Path, model: str, served: str, canary: str) -> LiveComparison:
    """Compares by a bootstrap over ids, which pairs the versions wherever both answered an id."""
    versions, parts = (served, canary), []
    starts = dict.fromkeys(versions, np.inf)
    for answers, actuals in Recorded(address, model, versions).read_pages():
        for version, start in starts.items():
            own = as_numpy(answers["answered"].filter(pc.equal(answers["version"], version)))
            starts[version] = own.min(initial=start)
        pairs = join_actuals(answers, actuals)
        parts.append(pairs.select([name for name in JUDGED if name in pairs.column_names]))
    pairs = pa.concat_tables(parts, promote_options="default")
    pairs = keep_comparable(pairs, max(starts.values()), versions)
    sides = [as_numpy(pc.equal(pairs["version"], version)) for version in versions]
    counts = int(sides[0].sum()), int(sides[1].sum())
    if min(counts) < FEWEST_PAIRS:
        return LiveComparison(versions, counts, {}, None, "unclear")
    clusters = cluster_pairs(pairs)
    total = int(clusters.max()) + 1
    models = [make_clusters(pairs.filter(side), clusters[side], total) for side in sides]
    names, draws = compare.bootstrap_scores(models)
    scores = {
        name: (float(old), float(new))
        for name, old, new in zip(names, *draws[:, :, 0], strict=True)
        if np.isfinite(new)
    }
    deciding = names.index(name := next(iter(scores)))
    change = draws[1, deciding] - draws[0, deciding]
    fewest = min(len(np.unique(clusters[side])) for side in sides)
    interval = compare.find_interval(change[0], change[1:], fewest)
    return LiveComparison(
        versions, counts, scores, interval, compare.decide_verdict(name, interval)
    )


def keep_comparable(pairs: pa.Table, since: float, versions: tuple[str, str]) -> pa.Table:
    """Keeps what was answered once both were serving, and any step that both of them answered."""
    if not len(pairs):
        return pairs
    _, steps = group_rows(pairs.select(["id", "time"]))
    both = np.ones(steps.max() + 1, bool)
    for version in versions:
        both &= np.bincount(steps, as_numpy(pc.equal(pairs["version"], version))) > 0
    return pairs.filter(both[steps] | (as_numpy(pairs["answered"]) >= since))


def cluster_pairs(pairs: pa.Table) -> Array:
    """Numbers groups that are about independent: ids, or blocks of time if the series are few."""
    ids, codes = group_rows(pairs.select(["id"]))
    if len(ids) < compare.WANTED_CLUSTERS:
        times, ranks = np.unique(as_numpy(pairs["time"]), return_inverse=True)
        blocks = -(-compare.WANTED_CLUSTERS // len(ids))
        codes = np.unique(codes * blocks + ranks * blocks // len(times), return_inverse=True)[1]
    return codes % MOST_CLUSTERS


def make_clusters(pairs: pa.Table, clusters: Array, count: int) -> Clusters:
    if pairs["actual_label"][0].as_py():
        keys = pairs.select(["actual_label", "label"]).append_column("cluster", pa.array(clusters))
        cells, codes = group_rows(keys)
        rows, sizes = to_label_rows(cells["actual_label"], cells["label"]), np.bincount(codes)
        score, own = partial(metrics.score_labels, rows), as_numpy(cells["cluster"])

        def rescore(weights: Floats) -> Scores:
            drawn = weights[own] * sizes
            return score(drawn) if drawn.any() else dict.fromkeys(score(None))

        return Clusters(count, "ids", rescore, {}, np.zeros(0))
    is_forecast = bool(pairs["clock"][0].as_py())
    wanted = (metrics.mase, metrics.mae, metrics.mse) if is_forecast else (metrics.mse, metrics.mae)
    (totals := Totals(wanted, count)).add(to_number_rows(pairs), clusters)
    return Clusters(count, "ids", totals.pool, {}, np.zeros(0))

"""Labelled items: reading them, and scoring a classifier, a regressor or a tagger on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any, ClassVar, Self, cast

import numpy as np

from ..core.arrays import LARGEST, Array, Floats
from ..core.errors import InputError, quote_value
from ..core.items import Corpus, Examples, Roster, list_ids
from ..encoder.classify import JOINER
from ..encoder.input import Input, Target
from ..io.answers import id_column
from ..io.cells import normalize_label, split_labels
from ..io.entities import Span, list_entity_labels, read_marked_texts
from ..io.options import Reading, Source
from ..io.table import as_arrow, restore_type, table_of, text_array, texts_at
from ..kinds import ROUTES
from ..pipeline import Pipeline
from ..runtime.bundle import LEARNED, read_learned
from ..runtime.plan import Rows
from ..task import Runner, Scores, Task
from . import metrics
from .learned import OVERLAP, UNKNOWN, digest_items
from .metrics import (
    WANTED_CLUSTERS,
    Clusters,
    Contest,
    EntityRows,
    LabelRows,
    NumberRows,
    weigh_rows,
)

MOST_EMBEDDED = 2000  # texts of a file that an embedder's INT8 graph is checked on

ItemRows = LabelRows | NumberRows | EntityRows
Columns = dict[str, Any]  # of NumPy or Arrow


@dataclass(frozen=True)
class LabelledItems(ABC):
    """Items as columns, and the cells of their label column. Each head has a subclass."""

    items: Examples
    labels: Sequence[Any]  # a tagger's are lists of spans, and an embedder has none
    before_refit: ItemRows | None = None  # the answers from before training learned these too

    has_answers: ClassVar[bool] = True
    counted: ClassVar[str] = "items"  # the score that counts what was run
    won_of: ClassVar[str] = "items"  # what has a loss of its own in `Clusters`
    # Both take the rows of `predict`. A bootstrap draws the second, which also takes their weights.
    score_rows: ClassVar[Callable[..., Scores]]
    compare_rows: ClassVar[Callable[..., Scores]]

    def __post_init__(self) -> None:
        if len(self.items) == 0:
            raise InputError("There are no labelled items to score. Give a file that has some.")

    @classmethod
    def read(cls, task: Task, source: Source, reading: Reading, *_: object) -> Self:
        found = cast(Input, task).read_labelled(source, reading)
        return cls(found, found.labels.tolist())

    @classmethod
    def read_shared(
        cls, models: Mapping[str, Pipeline], source: Source, reading: Reading, *_: object
    ) -> tuple[Sequence[Self], list[str], list[str]]:
        """Reads the items that no model trained on, or if there are none, all of them.

        Gives a holdout for each model, notes on the items, and the models that have learned them.
        """
        found = {name: cls.read(model.task, source, reading) for name, model in models.items()}
        multi_label = {n: bool(m.task.contract.thresholds) for n, m in models.items()}
        first, used, unknown = next(iter(models)), {}, []
        for name, model in models.items():
            if multi_label[name] != multi_label[first]:
                raise InputError(
                    f"Only one of {first} and {name} gives an item several labels. "
                    "Compare models of one kind."
                )
            if not np.array_equal(found[name].items.ids, found[first].items.ids):
                raise InputError(
                    f"{first} and {name} cut the table into different items. "
                    "Give all of them the same with --id or --window."
                )
            if (learned := read_learned(model.bundle)) is not None:
                used[name] = np.isin(digest_items(found[name].items), learned)
            if learned is None or model.bundle.manifest.source:
                unknown.append(name)
        count, names = len(found[first].items), [name for name, mask in used.items() if mask.any()]
        kept = np.flatnonzero(~np.any([np.zeros(count, bool), *used.values()], 0))
        notes = [UNKNOWN.format(", ".join(unknown))] if unknown else []
        if not len(kept):
            overlap = OVERLAP.format(", ".join(names), "Compare on items that none has seen.")
            return list(found.values()), [overlap, *notes], names
        if names:
            left_out = (
                f"Left out {count - len(kept):,} item(s) that {' or '.join(names)} trained on."
            )
            notes.insert(0, left_out)
        return [each.take(kept) for each in found.values()], notes, []

    def take(self, indices: Array) -> Self:
        return type(self)(self.items.take(indices), [self.labels[index] for index in indices])

    def spread(self, count: int) -> Examples:
        """Picks at most `count` items, evenly from the first to the last."""
        total = len(self.items)
        return self.items.take(np.linspace(0, total - 1, min(count, total)).round().astype(int))

    def sample(self, task: Task, count: int) -> list[Rows]:
        """Gives the graph's inputs for at most `count` items, a row each."""
        return task.first_rows(self.spread(count))

    @abstractmethod
    def predict(self, model: Runner) -> Any:
        """Runs a model, and puts its answers beside the right ones."""

    def format_rows(self, rows: Any, columns: Columns) -> Columns:
        """Makes the columns of `--output`, given those of the items' ids and texts."""
        return columns

    def detail_rows(self, rows: Any) -> Scores:
        """Gives the scores of each label, where there are labels."""
        return {}

    @property
    def validated(self) -> Scores | None:
        """The scores from before any refit."""
        return self.score_rows(self.before_refit) if self.before_refit else None

    def score(self, model: Runner) -> Scores:
        """Gives a model's scores and the baselines'."""
        return self.score_rows(self.predict(model))

    def score_graph(self, model: Runner, exact: Any) -> tuple[Scores, Any]:
        """Gives an exported graph's scores and answers. `exact` has fp32's, once it has run."""
        scores = self.score_rows(rows := self.predict(model))
        return scores | ({"seen_in_training": True} if self.before_refit else {}), rows

    def evaluate(
        self, model: Runner, write: Callable[..., object] | None = None, spelled: bool = False
    ) -> tuple[Scores, Scores]:
        """Gives the scores and their details, and may `write` each answer beside the right one."""
        rows, items = self.predict(model), self.items
        if write:
            ids = id_column(Roster(len(items), list_ids(items.ids)))
            columns = {"id": restore_type(ids, items.id_type)}
            columns |= {name: text_array(cells.tolist()) for name, cells in items.columns.items()}
            write(iter([table_of(self.format_rows(rows, columns))]))
        return self.score_rows(rows), self.detail_rows(rows)

    def cluster(
        self, model: Runner, kept: Array | None = None, rows: ItemRows | None = None
    ) -> Clusters:
        """Makes a cluster of each `kept` item. Windows resemble their neighbours, so go in runs."""
        rows = rows or self.predict(model)
        counts = np.ones(len(self.items), bool) if kept is None else kept
        name, count = "items", (total := int(counts.sum()))
        if getattr(model.task.contract, "window", None):
            name, count = "runs of windows", min(WANTED_CLUSTERS, total)
        clusters = (counts.cumsum() - 1).clip(0) * count // total
        rescore = weigh_rows(self.compare_rows, rows, clusters, counts)
        return Clusters(count, name, rescore, self.score_rows(rows), rows.losses)

    def cluster_unlearned(
        self, served: Pipeline, candidate: Runner, learned: Array | None
    ) -> Contest | None:
        """Runs both on the items that are neither in the served model's digests nor `learned`."""
        manifest, kept = served.bundle.manifest, np.ones(len(self.items), bool)
        if manifest.training and LEARNED not in manifest.checksums:
            return None  # without digests, it may have learned any of them
        if known := [each for each in (read_learned(served.bundle), learned) if each is not None]:
            kept = ~np.isin(digest_items(self.items), np.concatenate(known))
        if not kept.any():
            return None
        old, new = self.cluster(served, kept), self.cluster(candidate, kept, self.before_refit)
        return Contest(old, new, int(kept.sum()), len(kept))


class ClassHoldout(LabelledItems):
    """A classifier's items, each with one label or a set of them."""

    score_rows = staticmethod(metrics.score_classifier)
    compare_rows = staticmethod(metrics.score_labels)

    def predict(self, model: Runner) -> LabelRows:
        """Runs a classifier. Labels that it does not know count as mistakes."""
        known, thresholds = list(model.task.contract.labels), model.task.contract.thresholds
        sets = list(map(split_labels, self.labels)) if thresholds else []
        given = order_labels(chain(*sets)) if thresholds else list(dict.fromkeys(self.labels))
        meant, unknown = match_labels(given, known)
        labels, padding = known + unknown, ((0, 0), (0, len(unknown)))
        shares = predict_column(model, self.items, "probabilities")
        if thresholds:
            actual = mark_labels([[meant[label] for label in each] for each in sets], labels)
            return LabelRows(labels, actual, np.pad(shares >= thresholds, padding), None, unknown)
        places = {label: place for place, label in enumerate(labels)}
        actual = np.array([places[meant[label]] for label in self.labels])
        return LabelRows(labels, actual, shares.argmax(1), np.pad(shares, padding), unknown)

    def format_rows(self, rows: LabelRows, columns: Columns) -> Columns:
        if rows.multi_label:
            for name, marks in (("actual", rows.actual), ("labels", rows.predicted)):
                cells = [JOINER.join(compress(rows.labels, each)) for each in marks.tolist()]
                columns[name] = text_array(cells)
            return columns | {"correct": rows.losses == 0}
        return columns | {
            "actual": texts_at(rows.labels, rows.actual),
            "label": texts_at(rows.labels, rows.predicted),
            "correct": rows.losses == 0,
            "confidence": rows.confidence,
            "actual_probability": rows.actual_probability,
        }

    def detail_rows(self, rows: LabelRows) -> Scores:
        """Gives each label's scores. Classes that neither occur nor are predicted are left out."""
        records = metrics.score_each_label(rows)
        if rows.multi_label:
            return {"by_class": records}
        present, matrix = metrics.confusion_matrix(rows)
        confusion = {"labels": [rows.labels[each] for each in present], "matrix": matrix.tolist()}
        return {"by_class": [records[each] for each in present], "confusion": confusion}


class ValueHoldout(LabelledItems):
    """A regressor's items, each with a number."""

    score_rows = staticmethod(metrics.score_regressor)
    compare_rows = staticmethod(metrics.score_errors)

    @classmethod
    def read(cls, task: Task, source: Source, reading: Reading, *_: object) -> Self:
        found = super().read(task, source, reading)
        parse_targets(found.labels)  # refuses a column of words before any model runs
        return found

    def predict(self, model: Runner) -> NumberRows:
        values = predict_column(model, self.items, "values")
        return tabulate_numbers(parse_targets(self.labels), values, model.task.contract.target)

    def format_rows(self, rows: NumberRows, columns: Columns) -> Columns:
        band = {} if rows.band is None else {"low": rows.band[0], "high": rows.band[1]}
        return columns | {"actual": rows.actual, "value": rows.point, "error": rows.error} | band


class EntityHoldout(LabelledItems):
    """A tagger's texts, each with a list of spans."""

    score_rows = staticmethod(metrics.score_tagger)
    compare_rows = staticmethod(metrics.score_entities)

    @classmethod
    def read(cls, task: Task, source: Source, reading: Reading, *_: object) -> Self:
        marked = read_marked_texts(source, reading)
        return cls(marked, marked.labels.tolist())

    def predict(self, model: Runner) -> EntityRows:
        """Runs a tagger. The entities of labels that it does not know are missed."""
        known = list(list_entity_labels(model.task.contract.labels))
        meant, unknown = match_labels(order_labels(x.label for x in chain(*self.labels)), known)
        spans = [[x._replace(label=meant[x.label]) for x in each] for each in self.labels]
        found = [
            np.column_stack([places[group.spans[:, 0]], group.spans[:, 1:]])
            for places, group in answer_groups(model, self.items)
        ]
        actual = number_spans(spans, labels := known + unknown)
        return EntityRows(labels, len(spans), actual, np.concatenate(found), unknown)

    def format_rows(self, rows: EntityRows, columns: Columns) -> Columns:
        """Makes a row for each entity that is actual or predicted."""
        both = np.concatenate([rows.actual, rows.predicted])
        spans, which = np.unique(both, return_inverse=True, axis=0)
        sides = np.split(which.ravel(), [len(rows.actual)])
        actual, predicted = (np.isin(np.arange(len(spans)), each) for each in sides)
        owners, starts, ends, labels = np.ascontiguousarray(spans.T)
        texts = columns["text"].to_pylist()
        return {
            "id": columns["id"].take(as_arrow(owners)),
            "start": starts,
            "end": ends,
            "text": text_array([texts[n][start:end] for n, start, end, _ in spans.tolist()]),
            "label": texts_at(rows.labels, labels),
            "actual": actual,
            "predicted": predicted,
            "correct": actual & predicted,
        }

    def detail_rows(self, rows: EntityRows) -> Scores:
        return {"by_class": metrics.score_each_label(rows)}


class VectorHoldout(LabelledItems):
    """An embedder's texts. They have no right answers, so fp32's stand in for them at export."""

    has_answers = False

    @classmethod
    def read(cls, task: Task, source: Source, reading: Reading, *_: object) -> Self:
        pieces = (texts for inputs in task.read(source, reading) for texts in inputs.groups)
        items = Corpus.from_texts(text for each in pieces for text in each.texts if text.strip())
        return cls(items[:: max(1, -(-len(items) // MOST_EMBEDDED))], ())

    def predict(self, model: Runner) -> Floats:
        return predict_column(model, self.items, "vectors")

    def score_graph(self, model: Runner, exact: Floats | None) -> tuple[Scores, Floats]:
        vectors = self.predict(model)
        cosine = metrics.mean_cosine(vectors if exact is None else exact, vectors)
        return {"cosine_to_fp32": cosine, "items": len(self.items), "baselines": {}}, vectors


def answer_groups(model: Runner, items: Sequence[object]) -> Iterator[tuple[Array, Any]]:
    """Yields each group of answers, after the places of its items. A bad item is an error."""
    route = ROUTES[model.task.route]
    for inputs in model.task.parse_in_pieces(items):
        groups = model.run(route.plan(model.task, inputs, route.options())).groups
        inputs.roster.raise_first()
        yield from ((inputs.roster.first + group.places, group) for group in groups)


def predict_column(model: Runner, items: Sequence[object], name: str) -> Floats:
    """Gives one field of the answers, such as `probabilities`, with a row for each item."""
    found = [(places, getattr(group, name)) for places, group in answer_groups(model, items)]
    places, parts = zip(*found, strict=True)
    return np.asarray(np.concatenate(parts, dtype=np.float64)[np.concatenate(places).argsort()])


def tabulate_numbers(actual: Floats, values: Floats, target: Target) -> NumberRows:
    band = None if (intervals := target.intervals(values)) is None else intervals.T.copy()
    return NumberRows(actual, values, band=band, training_mean=target.mean)


def match_labels(given: Sequence[str], known: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Maps a file's labels to the model's spelling, and lists those that the model lacks."""
    meant, own = dict(zip(given, respell(given, known), strict=True)), set(known)
    if given and own.isdisjoint(meant.values()):
        raise InputError(
            f"The file's labels are {quote_value(order_labels(given))}, and the model's are "
            f"{quote_value(known)}. Spell them as the model does."
        )
    return meant, [label for label in meant.values() if label not in own]


def mark_labels(sets: Sequence[Sequence[str]], labels: Sequence[str]) -> Array:
    """Marks the labels that each item has: bool [items, labels]."""
    places = {label: place for place, label in enumerate(labels)}
    found = np.zeros((len(sets), len(labels)), bool)
    items = np.arange(len(sets)).repeat([len(each) for each in sets])
    found[items, [places[label] for each in sets for label in each]] = True
    return found


def number_spans(spans: Sequence[Sequence[Span]], labels: Sequence[str]) -> Array:
    """Turns each item's spans into rows of `EntityRows`."""
    places = {label: place for place, label in enumerate(labels)}
    rows = [(n, x.start, x.end, places[x.label]) for n, each in enumerate(spans) for x in each]
    return np.array(rows, np.int64).reshape(-1, 4)


def order_labels(labels: Iterable[str]) -> list[str]:
    """Sorts the distinct labels, with "2" before "10"."""
    return sorted(set(labels), key=lambda label: (normalize_label(label), label))


def respell(labels: Sequence[str], known: Sequence[str]) -> list[str]:
    """Spells each label as the model does, where exactly one of the model's matches."""
    matches: dict[tuple[float, str], list[str]] = {}
    for label in known:
        matches.setdefault(normalize_label(label), []).append(label)
    found = {label: matches.get(normalize_label(label), []) for label in set(labels)}
    return [found[label][0] if len(found[label]) == 1 else label for label in labels]


def parse_targets(labels: Sequence[str]) -> Floats:
    """Turns the cells of a label column into a regressor's targets."""
    advice = "Name a column of numbers with --target, or use `seqserve train classifier`."
    try:
        values = np.array([float(label) for label in labels])
    except ValueError as error:
        raise InputError(f"A target is not a number: {error}. {advice}") from None
    if len(bad := np.flatnonzero(~(np.abs(values) <= LARGEST))):
        raise InputError(
            f"A target is {quote_value(labels[bad[0]])}. It takes sizes up to {LARGEST:g}."
        )
    return values

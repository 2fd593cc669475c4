"""Labelled items: reading them, and running a classifier or regressor to get their rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np

from ..core.arrays import LARGEST, Array, Floats
from ..core.console import progress
from ..core.errors import InputError, quote_value
from ..core.items import Corpus, Examples
from ..encoder.image import find_images
from ..encoder.input import Target
from ..encoder.series import SeriesInput
from ..io.cells import join_labels, normalize_label, split_labels
from ..io.entities import Span, list_entity_labels, read_marked_texts
from ..io.labelled import read_labelled
from ..io.options import Reading, Source
from ..kinds import ROUTES
from ..runtime.plan import Rows
from ..task import Runner, Task
from .metrics import EntityRows, LabelRows, NumberRows

MOST_EMBEDDED = 2000  # texts of a file that an embedder's INT8 graph is checked on

ItemRows = LabelRows | NumberRows | EntityRows


@dataclass(frozen=True)
class LabelledItems:
    """Items as columns, and the cells of their label column."""

    items: Examples
    labels: Sequence[Any]  # a tagger's are lists of spans, and an embedder has none
    before_refit: ItemRows | None = None  # the answers from before training learned these too

    def __post_init__(self) -> None:
        if len(self.items) == 0:
            raise InputError("There are no labelled items to score. Give a file that has some.")

    def take(self, indices: Array) -> "LabelledItems":
        return LabelledItems(self.items.take(indices), [self.labels[index] for index in indices])

    def spread(self, count: int) -> list[object]:
        """Picks at most `count` items, evenly from the first to the last."""
        places = np.linspace(0, len(self.items) - 1, min(count, len(self.items)))
        return [self.items[round(place)] for place in places]

    def sample(self, task: Task, count: int) -> list[Rows]:
        """Gives the graph's inputs for at most `count` items, a row each."""
        return task.first_rows(self.spread(count))


def read_items(task: Task, source: Source, reading: Reading) -> LabelledItems:
    if task.serves == "embedder":
        pieces = (texts for inputs in task.read(source, reading) for texts in inputs.groups)
        items = Corpus.from_texts(text for each in pieces for text in each.texts if text.strip())
        return LabelledItems(items[:: max(1, -(-len(items) // MOST_EMBEDDED))], ())
    if task.serves == "tagger":
        marked = read_marked_texts(source, reading)
        return LabelledItems(marked, marked.labels.tolist())
    found = READERS[task.field](task, source, reading)
    if task.serves == "regressor":
        parse_targets(found.labels)  # refuses a column of words before any model runs
    return found


def read_series(task: Task, source: Source, reading: Reading) -> LabelledItems:
    expected = cast(SeriesInput, task).describe_expected()
    found = read_labelled(source, reading, expected)
    return LabelledItems(found, found.labels.tolist())


def read_texts(task: Task, source: Source, reading: Reading) -> LabelledItems:
    from ..io.texts import read_labelled_texts

    known, multi_label = task.contract.labels, bool(task.contract.thresholds)
    texts = read_labelled_texts(source, reading, multi_label=multi_label, known=known)
    progress.print("\n".join(texts.notes))
    sets = [split_labels(cell) if multi_label else [cell] for cell in texts.labels]
    by_number = {str(place): label for place, label in enumerate(known)}
    if task.contract.numbered and set(chain(*sets)) <= by_number.keys() - set(known):
        progress.print(f"The labels count from 0 through {quote_value(list(known))}.")
        sets = [[by_number[label] for label in each] for each in sets]
    labels = list(map(join_labels if multi_label else "".join, sets))
    return LabelledItems(texts, labels)


def read_images(task: Task, source: Source, reading: Reading) -> LabelledItems:
    if not isinstance(source, Path):
        raise InputError("This model takes images, not a table. Give a folder of them.")
    found = find_images(source) if source.is_dir() else None
    if not found or not (found := found.take(found.labels.astype(bool))):
        raise InputError(
            f"{source} has no images in class folders. Put each class's files in a folder "
            "named after the class."
        )
    labels = [find_full_label(name, task.contract.labels) for name in found.labels]
    return LabelledItems(found, labels)


def find_full_label(name: str, labels: Sequence[str]) -> str:
    """Finds the label that a folder means. ImageNet's have synonyms: "tabby, tabby cat"."""
    wanted = name.replace("_", " ").casefold()
    found = [label for label in labels if wanted in label.casefold().split(", ")]
    return found[0] if len(found) == 1 and name not in labels else name


READERS = {"sequences": read_series, "texts": read_texts, "images": read_images}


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


def predict_items(model: Runner, labelled: LabelledItems) -> ItemRows:
    """Runs a model on labelled items, and puts its answers beside the right ones."""
    if model.task.serves == "tagger":
        return predict_entities(model, labelled)
    if model.task.serves != "regressor":
        return predict_labels(model, labelled)
    values = predict_column(model, labelled.items, "values")
    return tabulate_numbers(parse_targets(labelled.labels), values, model.task.contract.target)


def tabulate_numbers(actual: Floats, values: Floats, target: Target) -> NumberRows:
    intervals = target.intervals(values)
    return NumberRows(actual, values, band=None if intervals is None else intervals.T.copy())


def predict_labels(model: Runner, labelled: LabelledItems) -> LabelRows:
    """Runs a classifier. Labels that it does not know come last, and count as mistakes."""
    known, thresholds = list(model.task.contract.labels), model.task.contract.thresholds
    sets = list(map(split_labels, labelled.labels)) if thresholds else []
    given = order_labels(chain(*sets)) if thresholds else list(dict.fromkeys(labelled.labels))
    meant = match_labels(given, known)
    labels = list(dict.fromkeys([*known, *meant.values()]))
    shares = predict_column(model, labelled.items, "probabilities")
    unknown = (0, 0), (0, len(labels) - len(known))
    if thresholds:
        actual = mark_labels([[meant[label] for label in each] for each in sets], labels)
        return LabelRows(labels, actual, np.pad(shares >= thresholds, unknown))
    places = {label: place for place, label in enumerate(labels)}
    actual = np.array([places[meant[label]] for label in labelled.labels])
    return LabelRows(labels, actual, shares.argmax(1), np.pad(shares, unknown))


def predict_entities(model: Runner, labelled: LabelledItems) -> EntityRows:
    """Runs a tagger. Labels that it does not know come last, and their entities are missed."""
    known = list_entity_labels(model.task.contract.labels)
    meant = match_labels(order_labels(x.label for each in labelled.labels for x in each), known)
    labels = list(dict.fromkeys([*known, *meant.values()]))
    spans = [[x._replace(label=meant[x.label]) for x in each] for each in labelled.labels]
    found = [
        np.column_stack([places[group.spans[:, 0]], group.spans[:, 1:]])
        for places, group in answer_groups(model, labelled.items)
    ]
    return EntityRows(labels, len(spans), number_spans(spans, labels), np.concatenate(found))


def number_spans(spans: Sequence[Sequence[Span]], labels: Sequence[str]) -> Array:
    """Turns each item's spans into rows of `EntityRows`."""
    places = {label: place for place, label in enumerate(labels)}
    rows = [(n, x.start, x.end, places[x.label]) for n, each in enumerate(spans) for x in each]
    return np.array(rows, np.int64).reshape(-1, 4)


def match_labels(given: Sequence[str], known: Sequence[str]) -> dict[str, str]:
    """Maps a file's labels to the model's spelling, and refuses a file that shares none."""
    meant = dict(zip(given, respell(given, known), strict=True))
    if given and set(known).isdisjoint(meant.values()):
        raise InputError(
            f"The file's labels are {quote_value(order_labels(given))}, and the model's are "
            f"{quote_value(known)}. Spell them as the model does."
        )
    return meant


def mark_labels(sets: Sequence[Sequence[str]], labels: Sequence[str]) -> Array:
    """Marks the labels that each item has: bool [items, labels]."""
    places = {label: place for place, label in enumerate(labels)}
    found = np.zeros((len(sets), len(labels)), bool)
    items = np.arange(len(sets)).repeat([len(each) for each in sets])
    found[items, [places[label] for each in sets for label in each]] = True
    return found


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

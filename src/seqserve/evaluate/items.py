"""Items with known labels."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Protocol, cast
from weakref import WeakKeyDictionary

import numpy as np

from ..core.arrays import LARGEST, Array, Floats
from ..core.console import progress
from ..core.errors import InputError, brief
from ..encoder.embed import embed_all
from ..encoder.image import find_images
from ..encoder.series import SeriesInput
from ..io.cells import loose
from ..io.label_sets import join_labels, split_labels
from ..io.options import Reading, Source
from ..runtime.plan import Rows
from ..task import Route, Runner, Scores, Task
from .assessment import Holdout
from .metrics import Outcome

# INT8 does harm when a score falls by more than this, and by more than one item's worth.
ALLOWED_FALL = {"accuracy": 0.005, "macro_f1": 0.02}


class ItemHoldout(Holdout):
    """Its items are as a request would give them."""

    def __init__(self, items: Sequence[object]) -> None:
        if len(items) == 0:
            raise InputError("There are no labelled items to score. Give a file that has some.")
        self.items = items

    def __getstate__(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if name != "_outcomes"}

    @cached_property
    def _outcomes(self) -> WeakKeyDictionary[Runner, Any]:
        """What each model answered."""
        return WeakKeyDictionary()

    def spread(self, count: int) -> list[object]:
        """At most `count` items, from the first to the last."""
        places = np.linspace(0, len(self.items) - 1, min(count, len(self.items)))
        return [self.items[round(place)] for place in places]

    def sample(self, task: Task, count: int) -> list[Rows]:
        return task.first_rows(self.spread(count))


class LabelledHoldout(ItemHoldout):
    """The model's contract must have `labels`.

    Where training went on to learn from these items too, `before_refit` holds the answers from
    before it did.
    """

    def __init__(
        self, items: Sequence[object], labels: Sequence[str], before_refit: Outcome | None = None
    ) -> None:
        super().__init__(items)
        self.labels, self.before_refit = labels, before_refit

    def outcome(self, model: Runner) -> Outcome:
        """Runs each model once, however often it is asked."""
        if model not in self._outcomes:
            known = list(model.task.contract.labels)
            truth = respell(self.labels, known)
            if set(truth).isdisjoint(known):
                raise InputError(
                    f"The file's labels are {brief(order_labels(truth))}, and the model's are "
                    f"{brief(known)}. Spell them as the model does."
                )
            places = {label: place for place, label in enumerate(dict.fromkeys(known + truth))}
            probabilities = np.zeros((len(truth), len(places)))
            probabilities[:, : len(known)] = class_probabilities(model, self.items)
            classes = np.array([places[label] for label in truth])
            self._outcomes[model] = Outcome(self.items, list(places), classes, probabilities)
        return cast(Outcome, self._outcomes[model])

    def score(self, model: Runner) -> Scores:
        outcome = self.outcome(model)
        scores = outcome.scores()
        if unknown := outcome.labels[len(model.task.contract.labels) :]:
            scores["unknown_labels"] = list(unknown)  # their items count as mistakes
        if self.before_refit:
            scores["seen_in_training"] = True
        return scores

    def harm(self, fp32: Scores, int8: Scores) -> str | None:
        if (fp32["accuracy"] - int8["accuracy"]) * len(self.items) < 1.5:
            return None
        for name, allowed in ALLOWED_FALL.items():
            if fp32[name] - int8[name] > allowed:
                return f"{name} falls from {fp32[name]:.3f} to {int8[name]:.3f}"
        return None


class Answerer(Runner, Protocol):
    """A runner that knows the route of its task."""

    @property
    def main_route(self) -> Route: ...


def answered(model: Runner, items: Sequence[object]) -> Iterator[tuple[Array, Any]]:
    """The groups of answers, each with its places among the items. A bad item is an error."""
    route = cast(Answerer, model).main_route
    for inputs in model.task.parse_in_pieces(items):
        answers = model.run(route.plan(model.task, inputs, route.options()))
        inputs.roster.raise_first()
        yield from ((inputs.roster.first + group.places, group) for group in answers.groups)


def class_probabilities(model: Runner, items: Sequence[object]) -> Floats:
    """[items, classes]."""
    found = np.empty((len(items), len(model.task.contract.labels)))
    for places, group in answered(model, items):
        found[places] = group.probabilities
    return found


def order_labels(labels: Iterable[str]) -> list[str]:
    """The distinct labels, with "2" before "10"."""
    return sorted(set(labels), key=lambda label: (loose(label), label))


def respell(labels: Sequence[str], known: Sequence[str]) -> list[str]:
    """Each label as the model spells it, where exactly one of the model's matches."""
    matches: dict[tuple[float, str], list[str]] = {}
    for label in known:
        matches.setdefault(loose(label), []).append(label)
    found = {label: matches.get(loose(label), []) for label in set(labels)}
    return [found[label][0] if len(found[label]) == 1 else label for label in labels]


# INT8 does harm when a score falls by more than this, and by more than one label's worth.
ALLOWED_SET_FALL = {"micro_f1": 0.01, "macro_f1": 0.03}


@dataclass(frozen=True)
class SetOutcome:
    labels: Sequence[str]
    truth: Array  # bool [items, labels]
    chosen: Array  # the same, as the model answered

    def by_label(self) -> tuple[Floats, Floats, Floats]:
        """Precision, recall and F1, each [labels]; 0 where they are undefined."""
        hits = (self.truth & self.chosen).sum(0)
        actual, claimed = self.truth.sum(0), self.chosen.sum(0)
        return hits / claimed.clip(1), hits / actual.clip(1), 2 * hits / (actual + claimed).clip(1)

    def f1_scores(self) -> dict[str, float]:
        """Macro F1 is over the labels that occur or are chosen. `accuracy` counts whole sets."""
        truth, chosen = self.truth, self.chosen
        present = (truth | chosen).any(0)
        return {
            "macro_f1": float(self.by_label()[2][present].sum() / max(1, present.sum())),
            "micro_f1": float(2 * (truth & chosen).sum() / max(1, truth.sum() + chosen.sum())),
            "accuracy": float((truth == chosen).all(1).mean()),
        }

    def scores(self) -> Scores:
        everything = SetOutcome(self.labels, self.truth, np.ones_like(self.truth))
        baselines = {"every_label": everything.f1_scores()}
        return {**self.f1_scores(), "items": len(self.truth), "baselines": baselines}


def membership(sets: Sequence[Sequence[str]], labels: Sequence[str]) -> Array:
    """bool [items, labels]."""
    places = {label: place for place, label in enumerate(labels)}
    found = np.zeros((len(sets), len(labels)), bool)
    items = np.arange(len(sets)).repeat([len(each) for each in sets])
    found[items, [places[label] for each in sets for label in each]] = True
    return found


class LabelSetHoldout(ItemHoldout):
    """Where training went on to learn from these items, `before_refit` has the earlier answers."""

    def __init__(
        self, items: Sequence[object], cells: Sequence[str], before_refit: SetOutcome | None = None
    ) -> None:
        super().__init__(items)
        self.sets, self.before_refit = list(map(split_labels, cells)), before_refit

    def outcome(self, model: Runner) -> SetOutcome:
        """Runs each model once. Labels that it does not know come last, and count as missed."""
        if model not in self._outcomes:
            known = list(model.task.contract.labels)
            given = order_labels(label for each in self.sets for label in each)
            meant = dict(zip(given, respell(given, known), strict=True))
            if given and set(known).isdisjoint(meant.values()):
                raise InputError(
                    f"The file's labels are {brief(given)}, and the model's are {brief(known)}. "
                    "Spell them as the model does."
                )
            labels = list(dict.fromkeys([*known, *meant.values()]))
            truth = membership([[meant[label] for label in each] for each in self.sets], labels)
            chosen = np.zeros_like(truth)
            shares = class_probabilities(model, self.items)
            chosen[:, : len(known)] = shares >= model.task.contract.thresholds
            self._outcomes[model] = SetOutcome(labels, truth, chosen)
        return cast(SetOutcome, self._outcomes[model])

    def score(self, model: Runner) -> Scores:
        outcome = self.outcome(model)
        scores = outcome.scores()
        if unknown := outcome.labels[len(model.task.contract.labels) :]:
            scores["unknown_labels"] = list(unknown)
        return scores | {"seen_in_training": True} if self.before_refit else scores

    def harm(self, fp32: Scores, int8: Scores) -> str | None:
        if (fp32["micro_f1"] - int8["micro_f1"]) * sum(map(len, self.sets)) < 1.5:
            return None
        for name, allowed in ALLOWED_SET_FALL.items():
            if fp32[name] - int8[name] > allowed:
                return f"{name} falls from {fp32[name]:.3f} to {int8[name]:.3f}"
        return None


ALLOWED_RISE = 0.02  # INT8 does harm when it raises the RMSE by more than this share


@dataclass(frozen=True)
class Estimated:
    """True values, and a model's answers."""

    truth: Floats
    values: Floats
    intervals: Floats | None  # [items, 2]

    def scores(self, usual: float) -> Scores:
        """`usual` is the baseline's answer: the mean of the training targets."""
        scores: Scores = error_scores(self.truth, self.values)
        if self.intervals is not None:
            low, high = self.intervals.T
            scores["coverage"] = float(((low <= self.truth) & (self.truth <= high)).mean())
        baselines = {"mean": error_scores(self.truth, np.full_like(self.truth, usual))}
        return scores | {"items": len(self.truth), "baselines": baselines}


def error_scores(truth: Floats, values: Floats) -> dict[str, float]:
    errors = values - truth
    return {"rmse": float(np.sqrt(np.square(errors).mean())), "mae": float(np.abs(errors).mean())}


class NumericHoldout(ItemHoldout):
    """Where training went on to learn from these items, `before_refit` has the earlier answers."""

    def __init__(
        self, items: Sequence[object], truth: Floats, before_refit: Estimated | None = None
    ) -> None:
        super().__init__(items)
        self.truth, self.before_refit = truth, before_refit

    def estimated(self, model: Runner) -> Estimated:
        values = estimates(model, self.items)
        return Estimated(self.truth, values, model.task.contract.target.intervals(values))

    def score(self, model: Runner) -> Scores:
        scores = self.estimated(model).scores(model.task.contract.target.mean)
        return scores | {"seen_in_training": True} if self.before_refit else scores

    def harm(self, fp32: Scores, int8: Scores) -> str | None:
        if int8["rmse"] <= (1 + ALLOWED_RISE) * fp32["rmse"]:
            return None
        return f"the RMSE rises from {fp32['rmse']:.4g} to {int8['rmse']:.4g}"


def estimates(model: Runner, items: Sequence[object]) -> Floats:
    values = np.empty(len(items))
    for places, group in answered(model, items):
        values[places] = group.values
    return values


def parse_targets(labels: Sequence[str]) -> Floats:
    """A column that was read as labels, as numbers."""
    advice = "Name a column of numbers with --target, or use `seqserve train classifier`."
    try:
        values = np.array([float(label) for label in labels])
    except ValueError as error:
        raise InputError(f"A target is not a number: {error}. {advice}") from None
    if len(bad := np.flatnonzero(~(np.abs(values) <= LARGEST))):
        raise InputError(f"A target is {brief(labels[bad[0]])}. It takes sizes up to {LARGEST:g}.")
    return values


MOST_CHECKED = 2000  # texts of a file that INT8 is checked on
LEAST_COSINE = 0.99  # between a text's vectors in INT8 and in fp32, on average


class SampleTexts(ItemHoldout):
    """With no right answers, each graph is compared with the first one scored, which is fp32."""

    def __init__(self, items: Sequence[object]) -> None:
        super().__init__(items)
        self.exact: Array | None = None

    def score(self, model: Runner) -> Scores:
        vectors = embed_all(model, self.items)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        self.exact = vectors if self.exact is None else self.exact
        cosine = float((vectors * self.exact).sum(1).mean())
        return {"cosine_to_fp32": cosine, "items": len(vectors), "baselines": {}}

    def harm(self, fp32: Scores, int8: Scores) -> str | None:
        cosine = int8["cosine_to_fp32"]
        return f"the mean cosine to fp32 is {cosine:.3f}" if cosine < LEAST_COSINE else None


def hold_out(task: Task, items: Sequence[object], labels: Sequence[str]) -> Holdout:
    if task.serves == "regressor":
        return NumericHoldout(items, parse_targets(labels))
    return (LabelSetHoldout if task.contract.thresholds else LabelledHoldout)(items, labels)


def read_items(task: Task, source: Source, reading: Reading) -> Holdout:
    if task.serves == "embedder":
        pieces = (texts for inputs in task.read(source, reading) for texts in inputs.groups)
        items = [text for texts in pieces for text in texts.texts if text.strip()]
        return SampleTexts(items[:: max(1, -(-len(items) // MOST_CHECKED))])
    return hold_out(task, *READERS[task.field](task, source, reading))


def read_series(task: Task, source: Source, reading: Reading) -> tuple[Sequence[object], list[str]]:
    from ..io.labelled import read_for_model

    items: list[object] = []
    labels: list[str] = []
    expected = cast(SeriesInput, task).expected()
    for panel, given in read_for_model(source, reading, expected, labelled=True):
        each_series = enumerate(np.split(panel.values, panel.stops[:-1]))
        items += ({"values": values, "id": panel.id(index)} for index, values in each_series)
        labels += given or ()
    return items, labels


def read_texts(task: Task, source: Source, reading: Reading) -> tuple[Sequence[object], list[str]]:
    from ..io.texts import read_labelled_texts

    known, multi_label = task.contract.labels, bool(task.contract.thresholds)
    texts = read_labelled_texts(source, reading, multi_label=multi_label, known=known)
    progress.print("\n".join(texts.notes))
    sets = [split_labels(cell) if multi_label else [cell] for cell in texts.labels]
    by_number = {str(place): label for place, label in enumerate(known)}
    if task.contract.numbered and set(chain(*sets)) <= by_number.keys() - set(known):
        progress.print(f"The labels count from 0 through {brief(list(known))}.")
        sets = [[by_number[label] for label in each] for each in sets]
    return texts.items, list(map(join_labels if multi_label else "".join, sets))


def read_images(task: Task, source: Source, reading: Reading) -> tuple[Sequence[object], list[str]]:
    if not isinstance(source, Path):
        raise InputError("This model takes images, not a table. Give a folder of them.")
    found = find_images(source) if source.is_dir() else {}
    items = {file: item for file, item in found.items() if len(file.parts) > 1}
    if not items:
        raise InputError(
            f"{source} has no images in class folders. Put each class's files in a folder "
            "named after the class."
        )
    labels = [find_full_label(file.parts[0], task.contract.labels) for file in items]
    return list(items.values()), labels


def find_full_label(name: str, labels: Sequence[str]) -> str:
    """Finds the label that a folder means. ImageNet's list synonyms, as in "tabby, tabby cat"."""
    wanted = name.replace("_", " ").casefold()
    found = [label for label in labels if wanted in label.casefold().split(", ")]
    return found[0] if len(found) == 1 and name not in labels else name


READERS = {"sequences": read_series, "texts": read_texts, "images": read_images}

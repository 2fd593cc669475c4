"""Judges models that answer item by item: scores in detail, and the items that none learned."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from hashlib import blake2b
from itertools import compress
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from ..core.arrays import Array, Floats
from ..core.errors import InputError
from ..core.items import Id, Roster
from ..encoder.input import Input
from ..encoder.predictions import JOINER
from ..io.answers import id_column
from ..io.label_sets import join_labels
from ..io.options import Reading, Source
from ..runtime.bundle import DIGEST, LEARNED, Bundle, read_learned
from ..task import Runner, Scores
from .assessment import (
    Comparable,
    Entrant,
    SharedRows,
    as_records,
    unknown_training,
    warn_of_overlap,
)
from .items import (
    ItemHoldout,
    LabelledHoldout,
    LabelSetHoldout,
    NumericHoldout,
    hold_out,
    read_items,
)
from .metrics import class_scores

WINDOW_RUNS = 20
SomeHoldout = TypeVar("SomeHoldout", bound=ItemHoldout)


def item_digests(items: Iterable[object]) -> Array:
    """Digests texts and series as a holdout has them. An id or a label changes nothing."""
    found = (
        blake2b(encode_item(item), digest_size=DIGEST.itemsize).digest()
        for item in cast(Iterable[Mapping[str, Any]], items)
    )
    return np.frombuffer(b"".join(found), DIGEST)


def encode_item(item: Mapping[str, Any]) -> bytes:
    if "values" in item:  # in single precision, so that a trip through CSV changes nothing
        with np.errstate(over="ignore"):
            return bytes(np.nan_to_num(item["values"].astype("<f4") + 0).tobytes())
    return f"{item['text'].strip()}\0{item.get('pair', '').strip()}".encode()


if TYPE_CHECKING:
    import pyarrow as pa


def item_ids(items: Sequence[object]) -> list[Id]:
    return [item.get("id") if isinstance(item, Mapping) else None for item in items]


class ItemAssessment(Comparable):
    """Each item is a cluster. Windows of recordings resemble their neighbours, and go in runs."""

    def __init__(self, holdout: ItemHoldout, model: Runner) -> None:
        super().__init__(holdout, model)
        self.items = holdout.items
        self.kept: Array = np.arange(len(self.items))  # the items that `weighted` counts
        if getattr(model.task.contract, "window", None):
            self.cluster = "runs of windows"

    @property
    def clusters(self) -> int:
        return len(self.kept) if self.cluster == "items" else min(WINDOW_RUNS, len(self.kept))

    def weighted(self, weights: Floats) -> dict[str, float]:
        of_items, count = np.zeros(len(self.items)), len(self.kept)
        of_items[self.kept] = weights[np.arange(count) * self.clusters // count]
        return self.weighted_items(of_items)

    @abstractmethod
    def weighted_items(self, weights: Floats) -> dict[str, float]: ...

    @abstractmethod
    def columns(self) -> dict[str, Any]:
        """Gives NumPy or Arrow columns, with a row for each item."""

    def rows(self, *, spelled: bool) -> Iterator["pa.Table"]:
        from ..io.arrow import table_of, text_array

        ids = item_ids(self.items)
        columns = {"id": id_column(Roster(len(ids), None if set(ids) == {None} else ids))}
        items = cast(Sequence[Mapping[str, Any]], self.items)
        for name in ("text", "pair"):
            if name in items[0]:
                columns[name] = text_array([item[name] for item in items])
        yield table_of(columns | self.columns())


def read_shared_items(
    entrants: Sequence[Entrant],
    source: Source,
    reading: Reading,
    label_cells: Callable[[SomeHoldout], Sequence[str]],
) -> SharedRows:
    """Reads the items for each model, less those that any trained on, unless that leaves none."""
    found = [cast(SomeHoldout, read_items(each.task, source, reading)) for each in entrants]
    for each, holdout in zip(entrants, found, strict=True):
        if type(holdout) is not type(found[0]):
            raise InputError(
                f"Only one of {entrants[0].name} and {each.name} gives an item several labels. "
                "Compare models of one kind."
            )
        if item_ids(holdout.items) != item_ids(found[0].items):
            raise InputError(
                f"{entrants[0].name} and {each.name} cut the table into different items. "
                "Give all of them the same with --id or --window."
            )
    used, unknown = {}, []
    for each, holdout in zip(entrants, found, strict=True):
        if (learned := read_learned(each.bundle)) is not None:
            used[each.name] = np.isin(item_digests(holdout.items), learned)
        if learned is None or each.bundle.manifest.source:
            unknown.append(each.name)
    count, names = len(found[0].items), [name for name, mask in used.items() if mask.any()]
    kept = np.flatnonzero(~np.any([np.zeros(count, bool), *used.values()], 0)).tolist()
    notes, trained_on = [], [] if kept else names
    if trained_on:
        kept = list(range(count))
        notes.append(f"{warn_of_overlap(names)} Compare on items that none has seen.")
    elif names:
        notes.append(
            f"Left out {count - len(kept):,} item(s) that {' or '.join(names)} trained on."
        )
    holdouts = []
    for each, holdout in zip(entrants, found, strict=True):
        items, cells = holdout.items, label_cells(holdout)
        task = cast(Input, each.task)
        holdouts.append(hold_out(task, [items[n] for n in kept], [cells[n] for n in kept]))
    notes += [unknown_training(unknown)] if unknown else []
    return SharedRows(holdouts, notes, trained_on)


def assess_unlearned_items(
    assess: Callable[[Any, Runner], ItemAssessment],
    label_cells: Callable[[SomeHoldout], Sequence[str]],
    holdout: SomeHoldout,
    candidate: Runner,
    served: Runner,
    bundle: Bundle,
    learned: Array | None,
) -> tuple[list[Comparable], float]:
    """`Judge.assess_unlearned`, for a route with these two functions."""
    known = [each for each in (read_learned(bundle), learned) if each is not None]
    if bundle.manifest.training and LEARNED not in bundle.manifest.checksums:
        return [], 0.0  # it may have learned any of them
    kept = np.arange(len(holdout.items))
    if known:
        kept = kept[~np.isin(item_digests(holdout.items), np.concatenate(known))]
    if not len(kept):
        return [], 0.0
    own = hold_out(served.task, holdout.items, label_cells(holdout))
    pair = assess(own, served), assess(holdout, candidate)
    for each in pair:
        each.kept = kept
    return list(pair), len(kept) / len(holdout.items)


def assess(holdout: Any, model: Runner) -> ItemAssessment:
    if isinstance(holdout, NumericHoldout):
        return NumberAssessment(holdout, model)
    if isinstance(holdout, LabelSetHoldout):
        return LabelSetAssessment(holdout, model)
    return ClassAssessment(holdout, model)


def read_shared(
    entrants: Sequence[Entrant], source: Source, reading: Reading, _: object
) -> SharedRows:
    return read_shared_items(entrants, source, reading, label_cells)


def label_cells(holdout: Any) -> Sequence[str]:
    if isinstance(holdout, NumericHoldout):
        return list(map(repr, holdout.truth.tolist()))
    if isinstance(holdout, LabelSetHoldout):
        return list(map(join_labels, holdout.sets))
    return list(holdout.labels)


assess_unlearned = partial(assess_unlearned_items, assess, label_cells)


def by_class(labels: Sequence[str], items: Array, scores: Sequence[Floats]) -> list[Scores]:
    named = dict(zip(("precision", "recall", "f1"), scores, strict=True))
    return as_records({"label": labels, "items": items, **named})


def macro_f1(hits: Floats, mentions: Floats) -> float:
    """Averages F1 from [classes] counts. `mentions` has the true and the predicted labels."""
    present = mentions > 0
    return float((2 * hits[present] / mentions[present]).sum() / max(1, present.sum()))


class ClassAssessment(ItemAssessment):
    higher_is_better = True

    def __init__(self, holdout: LabelledHoldout, model: Runner) -> None:
        super().__init__(holdout, model)
        self.outcome = holdout.before_refit or holdout.outcome(model)
        self.truth, self.predicted = self.outcome.truth, self.outcome.predicted
        self.right = self.truth == self.predicted

    def details(self) -> Scores:
        """Scores the classes that occur or are predicted. A row of the matrix is a true class."""
        present = np.union1d(self.truth, self.predicted)
        labels, count = [self.outcome.labels[each] for each in present], len(present)
        truth, predicted = present.searchsorted(self.truth), present.searchsorted(self.predicted)
        matrix = np.bincount(truth * count + predicted, minlength=count**2).reshape(count, count)
        return {
            "by_class": by_class(labels, matrix.sum(1), class_scores(truth, predicted, count)),
            "confusion": {"labels": labels, "matrix": matrix.tolist()},
        }

    def columns(self) -> dict[str, Any]:
        from ..io.arrow import texts_at

        outcome = self.outcome
        return {
            "actual": texts_at(outcome.labels, self.truth),
            "label": texts_at(outcome.labels, self.predicted),
            "correct": self.right,
            "confidence": outcome.probabilities.max(1),
            "actual_probability": outcome.true_probabilities,
        }

    @property
    def losses(self) -> Floats:
        return np.asarray(1.0 - self.right)

    def weighted_items(self, weights: Floats) -> dict[str, float]:
        def per_class(classes: Array, weights: Floats) -> Floats:
            return np.bincount(classes, weights, len(self.outcome.labels)).astype(np.float64)

        hits = per_class(self.truth, weights * self.right)
        mentions = per_class(self.truth, weights) + per_class(self.predicted, weights)
        return {"accuracy": hits.sum() / weights.sum(), "macro_f1": macro_f1(hits, mentions)}


class LabelSetAssessment(ItemAssessment):
    """An item's loss is the number of labels that are missed or wrongly given."""

    higher_is_better = True

    def __init__(self, holdout: LabelSetHoldout, model: Runner) -> None:
        super().__init__(holdout, model)
        self.outcome = outcome = holdout.before_refit or holdout.outcome(model)
        self.mistakes = (outcome.truth != outcome.chosen).sum(1)
        # The item and the label of each true label, each chosen one, and each that is both.
        masks = outcome.truth, outcome.chosen, outcome.truth & outcome.chosen
        self.pairs = [np.nonzero(mask) for mask in masks]

    def details(self) -> Scores:
        outcome = self.outcome
        return {"by_class": by_class(outcome.labels, outcome.truth.sum(0), outcome.by_label())}

    def columns(self) -> dict[str, Any]:
        from ..io.arrow import text_array

        outcome = self.outcome
        actual, labels = (
            text_array([JOINER.join(compress(outcome.labels, row)) for row in mask.tolist()])
            for mask in (outcome.truth, outcome.chosen)
        )
        return {"actual": actual, "labels": labels, "correct": self.mistakes == 0}

    @property
    def losses(self) -> Floats:
        return np.asarray(self.mistakes, np.float64)

    def weighted_items(self, weights: Floats) -> dict[str, float]:
        actual, claimed, hits = (
            np.bincount(labels, weights[items], len(self.outcome.labels)).astype(np.float64)
            for items, labels in self.pairs
        )
        return {
            "macro_f1": macro_f1(hits, actual + claimed),
            "micro_f1": 2 * hits.sum() / max(1, actual.sum() + claimed.sum()),
            "accuracy": weights[self.mistakes == 0].sum() / weights.sum(),
        }


class NumberAssessment(ItemAssessment):
    def __init__(self, holdout: NumericHoldout, model: Runner) -> None:
        super().__init__(holdout, model)
        self.estimated = holdout.before_refit or holdout.estimated(model)
        self.usual = model.task.contract.target.mean
        self.errors = self.estimated.values - self.estimated.truth

    @cached_property
    def scores(self) -> Scores:
        return self.estimated.scores(self.usual)

    def columns(self) -> dict[str, Any]:
        found = self.estimated
        columns = {"actual": found.truth, "value": found.values, "error": self.errors}
        if found.intervals is not None:
            columns["low"], columns["high"] = np.ascontiguousarray(found.intervals.T)
        return columns

    @property
    def losses(self) -> Floats:
        return np.abs(self.errors)

    def weighted_items(self, weights: Floats) -> dict[str, float]:
        shares = weights / weights.sum()
        return {"rmse": float(shares @ self.errors**2) ** 0.5, "mae": float(shares @ self.losses)}

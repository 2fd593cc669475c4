"""Predicted labels, one or several for an item: as arrays, as JSON and as a table's columns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from ..core.arrays import Array, Floats
from ..io.answers import Answer, Observations
from ..task import AnswerSchema
from .explain import SpanScores
from .input import ItemAnswers
from .novelty import NOVELTY, Novelty, sample_rows
from .windows import Cuts, Segment

JOINER = "|"  # between the labels in a table's cell

by_probability = itemgetter(1)


class Importance(BaseModel, extra="forbid", defer_build=True):
    start: int
    end: int
    score: float


class LabelledSegment(BaseModel, extra="forbid", defer_build=True):
    start: int
    end: int = Field(description="The step or character after its last one.")
    label: str | None
    confidence: float
    start_time: str | float | None = Field(None, description="A timestamp, or else in seconds.")
    end_time: str | float | None = None
    field: str | None = Field(None, description="`pair`, if its characters are counted there.")


class Prediction(AnswerSchema):
    label: str | None = Field(description="Null below `min_confidence`, and for an empty text.")
    labels: list[str] | None = Field(
        None, description="Of a multi-label model: those that reach their thresholds."
    )
    confidence: float
    probabilities: dict[str, float]
    novelty: float | None = NOVELTY
    segments: list[LabelledSegment] | None = None
    importance: list[Importance] | None = None


def make_record(
    labels: Sequence[str], shares: list[float], top_k: int | None, min_confidence: float
) -> Answer:
    ranked = sorted(zip(labels, shares, strict=True), key=by_probability, reverse=True)
    label, confidence = ranked[0]
    given = None if confidence < min_confidence else label
    return {"label": given, "confidence": confidence, "probabilities": dict(ranked[:top_k])}


@dataclass(slots=True)
class Predictions(ItemAnswers):
    labels: Sequence[str]
    own_labels: bool  # they are the model's, and not a caller's
    probabilities: Floats  # [items, labels]
    logits: Array
    top_k: int | None
    min_confidence: float
    blank: Array  # bool [items]: texts with nothing to read, which get no label
    importance: Sequence[SpanScores]  # this and the next: for each item, or empty
    segments: Sequence[list[Segment] | None]
    tabulated: bool  # a table has a row for each segment
    novelty: Novelty

    def records(self, part: slice) -> list[Answer]:
        labels, top_k, least = self.labels, self.top_k, self.min_confidence
        answers = zip(self.probabilities[part].tolist(), self.blank[part].tolist(), strict=True)
        records = [
            make_record(labels, shares, top_k, math.inf if blank else least)
            for shares, blank in answers
        ]
        self.novelty.add_to(records, part)
        for record, segments in zip(records, self.segments[part], strict=False):
            if segments:
                record["segments"] = segments
        for record, spans in zip(records, self.importance[part], strict=False):
            record["importance"] = [
                {"start": start, "end": end, "score": score} for (start, end), score in spans
            ]
        return records

    def columns(self, *, spelled: bool) -> tuple[int | Array, dict[str, Any]]:
        """Gives a row for each item, or one for each segment that repeats its item's answer."""
        import pyarrow as pa

        if not (self.tabulated and any(self.segments)):
            return 1, self.item_columns(slice(None))
        parts = [found or [{}] for found in self.segments]
        counts = np.array([len(found) for found in parts])
        columns = self.item_columns(np.arange(len(parts)).repeat(counts))
        flat = [segment for found in parts for segment in found]
        for key in dict.fromkeys(key for segment in flat for key in segment):
            columns[f"segment_{key}"] = pa.array([segment.get(key) for segment in flat])
        return counts, columns

    def item_columns(self, items: slice | Array) -> dict[str, Any]:
        """A probability for each class, or with `top_k` a label and one for each rank."""
        import pyarrow as pa

        from ..io.table import as_arrow, text_array

        labels, shares = self.labels, self.probabilities[items]
        confidence = shares.max(1)
        choices = pa.concat_arrays([text_array(labels), pa.nulls(1, pa.large_string())])
        unlabelled = (confidence < self.min_confidence) | self.blank[items]
        given = np.where(unlabelled, len(labels), shares.argmax(1))
        columns = {"label": choices.take(as_arrow(given)), "confidence": confidence}
        if self.top_k is None:
            names = (f"probability_{label}" for label in self.labels)
            columns |= dict(zip(names, shares.T, strict=True))
        else:
            ranked = np.argsort(-shares, axis=1, kind="stable")[:, : self.top_k]
            for rank, classes in enumerate(ranked.T, 1):
                named = np.where(self.blank[items], len(labels), classes)
                columns[f"label_{rank}"] = choices.take(as_arrow(named))
                columns[f"probability_{rank}"] = shares[np.arange(len(shares)), classes]
        return columns | self.novelty.columns(items)

    def spell_labels(self, part: slice) -> list[str]:
        """Gives each item's answer as one text, which is empty for a blank item."""
        found = zip(self.probabilities[part].argmax(1).tolist(), self.blank[part], strict=True)
        return ["" if blank else self.labels[place] for place, blank in found]

    def given_classes(self) -> Array:
        """The classes that were answered, one entry for each time."""
        return np.asarray(self.probabilities.argmax(1)[~self.blank])

    def observe(self, seen: Observations) -> None:
        # Metrics need no key, so they never show a caller's text.
        for place in self.given_classes().tolist() if self.own_labels else ():
            seen.classes[self.labels[place]] = seen.classes.get(self.labels[place], 0) + 1
        seen.confidence = [max(shares) for shares in sample_rows(self.probabilities)]
        self.novelty.observe(seen)


@dataclass(slots=True)
class LabelSetPredictions(Predictions):
    """A multi-label model's answers: each label whose probability reaches its own threshold.

    `label` and `confidence` are those of the likeliest label that an item has.
    """

    thresholds: Floats  # [labels]

    def mark_labels(self, part: slice | Array = slice(None)) -> Array:
        """Marks the labels that each item has: bool [items, labels]."""
        return np.asarray((self.probabilities[part] >= self.thresholds) & ~self.blank[part, None])

    def rank_labels(self, part: slice) -> tuple[list[int], Array]:
        """Where each item's labels start, and all of them end to end, the likeliest first."""
        chosen = self.mark_labels(part)
        items, classes = np.nonzero(chosen)
        order = np.lexsort((-self.probabilities[part][chosen], items))
        return np.searchsorted(items, np.arange(len(chosen) + 1)).tolist(), classes[order]

    def label_lists(self, part: slice) -> list[list[str]]:
        starts, classes = self.rank_labels(part)
        names = np.array(self.labels, object)[classes].tolist()
        return list(map(names.__getitem__, map(slice, starts, starts[1:])))

    def spell_labels(self, part: slice) -> list[str]:
        return list(map(JOINER.join, self.label_lists(part)))

    def confidences(self, part: slice) -> Floats:
        """The probability of each item's first label, or the highest if it has none."""
        shares, chosen = self.probabilities[part], self.mark_labels(part)
        best = (shares + chosen).argmax(1)
        return np.asarray(shares[np.arange(len(best)), best])

    def records(self, part: slice) -> list[Answer]:
        confidence = self.confidences(part).tolist()
        found = zip(
            Predictions.records(self, part), self.label_lists(part), confidence, strict=True
        )
        return [
            {"labels": names, **record, "label": names[0] if names else None, "confidence": share}
            for record, names, share in found
        ]

    def item_columns(self, items: slice | Array) -> dict[str, Any]:
        from ..io.table import texts_at

        columns = Predictions.item_columns(self, items)
        del columns["label"], columns["confidence"]
        chosen = self.mark_labels(items)
        packed = np.packbits(chosen, 1)
        _, firsts, codes = np.unique(packed, return_index=True, return_inverse=True, axis=0)
        names = np.array(self.labels, object)
        cells = [JOINER.join(names[chosen[first]]) for first in firsts]
        return {"labels": texts_at(cells, codes), **columns}

    def given_classes(self) -> Array:
        return np.nonzero(self.mark_labels())[1]


def find_label_segments(
    cuts: Cuts, index: int, shares: Floats, labels: Sequence[str], thresholds: Floats
) -> list[Segment] | None:
    """Finds, for each label, the runs of an item's windows that have it. They may overlap."""
    found = (
        segment
        for n in np.flatnonzero((shares[cuts.rows_of(index)] >= thresholds).any(0)).tolist()
        for segment in cuts.find_segments(index, shares[:, n : n + 1], [labels[n]], thresholds[n])
        or ()
        if segment["label"] is not None
    )
    return sorted(found, key=itemgetter("start")) or None

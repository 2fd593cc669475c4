"""Predicted classes as arrays, as JSON and as the columns of a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from ...core.arrays import Array, Floats
from ...routes.answers import SAMPLED_ITEMS, Answer, AnswerGroup, Observations
from ...routes.route import AnswerSchema
from .novelty import Novelty
from .segments import Segment

SpanScores = list[tuple[tuple[int, int], float]]

by_probability = itemgetter(1)

NOVELTY: Any = Field(None, description="The share of validation items that looked less unusual.")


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


@dataclass(slots=True)
class Predictions(AnswerGroup):
    item_places: Array
    labels: Sequence[str]
    probabilities: Floats  # [items, labels]
    top_k: int | None
    min_confidence: float
    blank: Array  # bool [items]: texts with nothing to read, which get no label
    importance: Sequence[SpanScores]  # this and the next: for each item, or empty
    segments: Sequence[list[Segment] | None]
    tabulated: bool  # a table has a row for each segment
    novelty: Novelty | None
    levels: Floats | None  # [items, channels]: each one's mean, in training z-scores

    @property
    def places(self) -> Array:
        return self.item_places

    def records(self, part: slice) -> list[Answer]:
        records: list[Answer] = []
        answers = zip(self.probabilities[part].tolist(), self.blank[part].tolist(), strict=True)
        for shares, blank in answers:
            ranked = sorted(zip(self.labels, shares, strict=True), key=by_probability, reverse=True)
            label, confidence = ranked[0]
            given = None if blank or confidence < self.min_confidence else label
            kept = dict(ranked[: self.top_k])
            records.append({"label": given, "confidence": confidence, "probabilities": kept})
        if self.novelty:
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
        """Where each segment is a row, it repeats the answer for the whole item."""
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

        from ...io.arrow import as_arrow, text_array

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
        if self.novelty:
            columns["novelty"] = self.novelty.scores[items]
        return columns

    def counted(self) -> Array:
        """The classes that were answered, one entry for each time."""
        return np.asarray(self.probabilities.argmax(1)[~self.blank])

    def observe(self, seen: Observations) -> None:
        for place in self.counted().tolist():
            seen.classes[self.labels[place]] = seen.classes.get(self.labels[place], 0) + 1
        seen.confidence = [max(shares) for shares in a_few(self.probabilities)]
        observe_drift(seen, self.levels)
        if self.novelty:
            self.novelty.observe(seen)


def a_few(rows: Floats) -> list[list[float]]:
    return list(rows[:: -(-len(rows) // SAMPLED_ITEMS)].tolist())


def observe_drift(seen: Observations, levels: Floats | None) -> None:
    if levels is not None:
        seen.drift = [max(map(abs, each)) for each in a_few(levels)]

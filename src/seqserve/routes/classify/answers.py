"""Predicted classes as arrays, as JSON and as the columns of a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
from pydantic import BaseModel

from ...data.arrays import Array, Floats
from ..answers import SAMPLED_ITEMS, Answer, AnswerGroup, Observations
from ..route import AnswerSchema

SpanScores = list[tuple[tuple[int, int], float]]

by_probability = itemgetter(1)


class Importance(BaseModel, extra="forbid", defer_build=True):
    start: int
    end: int
    score: float


class Prediction(AnswerSchema):
    label: str
    confidence: float
    probabilities: dict[str, float]
    importance: list[Importance] | None = None


@dataclass(slots=True)
class Predictions(AnswerGroup):
    item_places: Array
    labels: Sequence[str]
    probabilities: Floats  # [items, labels]
    top_k: int | None
    importance: Sequence[SpanScores]  # for each item, or empty
    levels: Floats | None  # [items, channels]: each one's mean, in training z-scores

    @property
    def places(self) -> Array:
        return self.item_places

    def records(self, part: slice) -> list[Answer]:
        records: list[Answer] = []
        for shares in self.probabilities[part].tolist():
            ranked = sorted(zip(self.labels, shares, strict=True), key=by_probability, reverse=True)
            label, confidence = ranked[0]
            kept = dict(ranked[: self.top_k])
            records.append({"label": label, "confidence": confidence, "probabilities": kept})
        for record, spans in zip(records, self.importance[part], strict=False):
            record["importance"] = [
                {"start": start, "end": end, "score": score} for (start, end), score in spans
            ]
        return records

    def columns(self, *, spelled: bool) -> tuple[int, dict[str, Any]]:
        """A probability for each class; or with `top_k`, a label and a probability for each rank."""
        from ...tables.arrow import texts_at

        labels, shares = self.labels, self.probabilities
        columns = {"label": texts_at(labels, shares.argmax(1)), "confidence": shares.max(1)}
        if self.top_k is None:
            names = (f"probability_{label}" for label in self.labels)
            return 1, columns | dict(zip(names, shares.T, strict=True))
        ranked = np.argsort(-shares, axis=1, kind="stable")[:, : self.top_k]
        for rank, classes in enumerate(ranked.T, 1):
            columns[f"label_{rank}"] = texts_at(labels, classes)
            columns[f"probability_{rank}"] = shares[np.arange(len(shares)), classes]
        return 1, columns

    def observe(self, seen: Observations) -> None:
        for place in self.probabilities.argmax(1).tolist():
            seen.classes[self.labels[place]] = seen.classes.get(self.labels[place], 0) + 1
        sample = slice(None, None, -(-len(self.probabilities) // SAMPLED_ITEMS))
        seen.confidence = [max(shares) for shares in self.probabilities[sample].tolist()]
        if self.levels is not None:
            seen.drift = [max(map(abs, levels)) for levels in self.levels[sample].tolist()]

"""From a graph's `logits` to a label, its probabilities, and what they rest on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from ...data.arrays import Array, Floats, Tensors
from ...data.errors import InputError
from ...runtime.plan import Answer, Plan, Rows, collate
from ..task import Options

# An explanation is cut into runs of this size, so other requests get their turn in between.
EXPLAIN_TOKENS = 512

by_probability = itemgetter(1)


@dataclass(frozen=True, slots=True)
class Classes:
    labels: Sequence[str]  # in the order of the logits
    temperature: float = 1.0  # divides the logits


@dataclass(frozen=True, slots=True)
class Occlusion:
    """The parts of one item, and how to hide each."""

    spans: Sequence[tuple[int, int]]  # [start, end) in steps or characters
    # Takes a span's place and a way. Gives one row: the item without that span, and no wider.
    hide: Callable[[int, int], Rows]
    ways: int = 1  # a span's score is the mean over these

    @property
    def trials(self) -> int:
        return len(self.spans) * self.ways


class ClassPlan(Plan):
    """One row in, one answer out."""

    __slots__ = ("classes", "id", "logits", "top_k", "warnings")

    logits: Array  # [1, classes], once the first run is over

    def __init__(
        self,
        classes: Classes,
        rows: Rows,
        options: Options,
        id: str | int | None = None,
        warnings: Sequence[str] = (),
    ) -> None:
        if options.top_k is not None and options.top_k < 1:
            raise InputError(f"`top_k` is {options.top_k}. It takes 1 or more.")
        self.rows, self.cost = rows, rows.width
        self.classes, self.top_k, self.id, self.warnings = classes, options.top_k, id, warnings

    def accept(self, outputs: Tensors) -> None:
        self.logits, self.rows = outputs["logits"], None

    def finish(self) -> Answer:
        # Plain floats: with a few classes they are several times as fast as NumPy.
        (logits,) = self.logits.tolist()
        if not math.isfinite(sum(logits)):
            raise InputError("the model's output is not finite. Check the item's values and units.")
        top, temperature = max(logits), self.classes.temperature
        odds = [math.exp((logit - top) / temperature) for logit in logits]
        total = sum(odds)
        ranked = list(zip(self.classes.labels, [each / total for each in odds], strict=True))
        ranked.sort(key=by_probability, reverse=True)
        answer: Answer = {} if self.id is None else {"id": self.id}
        answer["label"], answer["confidence"] = ranked[0]
        answer["probabilities"] = dict(ranked[: self.top_k])
        if self.warnings:
            answer["warnings"] = list(self.warnings)
        return answer


class ExplainPlan(ClassPlan):
    """Also scores each span: how far the label's log-odds fall when that span is hidden."""

    __slots__ = ("occlusion", "outputs", "per_run")

    def __init__(
        self,
        classes: Classes,
        rows: Rows,
        options: Options,
        occlusion: Occlusion,
        id: str | int | None = None,
        warnings: Sequence[str] = (),
    ) -> None:
        super().__init__(classes, rows, options, id, warnings)
        self.occlusion = occlusion
        self.cost *= 1 + occlusion.trials
        self.per_run = max(1, EXPLAIN_TOKENS // rows.width)
        self.outputs: list[Array] = []  # the whole item's logits, then one row for each trial

    def accept(self, outputs: Tensors) -> None:
        self.outputs.append(outputs["logits"])
        self.logits = self.outputs[0]
        done = sum(map(len, self.outputs)) - 1
        trials = range(done, min(done + self.per_run, self.occlusion.trials))
        hidden = [self.occlusion.hide(*divmod(each, self.occlusion.ways)) for each in trials]
        self.rows = None
        if hidden:
            width = max(rows.width for rows in hidden)
            self.rows = Rows(collate(hidden), len(hidden), width, hidden[0].key)

    def finish(self) -> Answer:
        answer = super().finish()
        logits = np.concatenate(self.outputs, dtype=np.float64) / self.classes.temperature
        if not np.isfinite(logits).all():
            raise InputError("the explanation is not finite. Check the item's values and units.")
        odds = log_odds(logits, int(logits[0].argmax()))
        falls = odds[0] - odds[1:].reshape(-1, self.occlusion.ways).mean(1)
        answer["importance"] = [
            {"start": int(start), "end": int(end), "score": float(fall)}
            for (start, end), fall in zip(self.occlusion.spans, falls, strict=True)
        ]
        return answer


def log_odds(logits: Floats, label: int) -> Floats:
    """[rows, classes] -> [rows]. Unlike a probability, it still moves when the model is sure."""
    others = np.logaddexp.reduce(np.delete(logits, label, axis=1), axis=1)
    return np.asarray(logits[:, label] - others)

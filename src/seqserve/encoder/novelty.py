"""How unlike the training data an item is: its novelty score, and the drift of its levels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import Field

from ..core.arrays import Floats, Tensors
from ..core.items import Items
from ..io.answers import SAMPLED_ITEMS, Answer, Observations
from .input import Input

THRESHOLD = 1.0  # training scales a graph's `distance` so that the warning starts here
NOVELTY: Any = Field(None, description="The share of validation items that looked less unusual.")
OUTPUTS = ("distance", "levels")  # of a graph, that `judge_novelty` reads


@dataclass(frozen=True, slots=True)
class Novelty:
    """What the graph says of a group's items besides their answers."""

    scores: Floats | None  # [items]: the share of validation items that looked less unusual
    flagged: int  # items past the threshold
    levels: Floats | None  # [items, channels]: each one's mean, in training z-scores

    def add_to(self, records: list[Answer], part: slice) -> None:
        if self.scores is not None:
            for record, score in zip(records, self.scores[part].tolist(), strict=True):
                record["novelty"] = score

    def columns(self, items: Any = slice(None)) -> dict[str, Floats]:
        return {} if self.scores is None else {"novelty": self.scores[items]}

    def observe(self, seen: Observations) -> None:
        if self.levels is not None:
            seen.drift = [max(map(abs, each)) for each in sample_rows(self.levels)]
        if self.scores is not None:
            seen.judged += len(self.scores)
            seen.novel += self.flagged


def judge_novelty(task: Input, items: Items, outputs: Tensors) -> Novelty:
    """Scores the items, if the model has a detector, and warns of those past the threshold."""
    if "distance" not in outputs:
        return Novelty(None, 0, outputs.get("levels"))
    distances = outputs["distance"][:, 0]
    unusual = distances > THRESHOLD
    if flagged := int(np.count_nonzero(unusual)):
        items.warn("novel", unusual, task.novelty_warning)
    return Novelty(task.score_novelty(distances), flagged, outputs.get("levels"))


def sample_rows(rows: Floats) -> list[list[float]]:
    """Takes the few evenly spaced rows that the metrics look at."""
    return list(rows[:: -(-len(rows) // SAMPLED_ITEMS)].tolist())

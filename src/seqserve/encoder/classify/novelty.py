"""How unlike the training data an item is."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...core.arrays import Floats, Tensors
from ...core.items import Items
from ...routes.answers import Answer, Observations

THRESHOLD = 1.0  # training scales a graph's `distance` so that the warning starts here
WARNING = "It is unlike the training data, so its answer may be wrong however confident it looks."
HINTS = {"Series": " Check its units, its sensors and the order of its channels."}


@dataclass(frozen=True, slots=True)
class Novelty:
    scores: Floats  # [items]: the share of validation items that looked less unusual
    flagged: int  # items past the threshold

    def add_to(self, records: list[Answer], part: slice) -> None:
        for record, score in zip(records, self.scores[part].tolist(), strict=True):
            record["novelty"] = score

    def observe(self, seen: Observations) -> None:
        seen.judged += len(self.scores)
        seen.novel += self.flagged


def judge_novelty(items: Items, outputs: Tensors, quantiles: Sequence[float]) -> Novelty | None:
    """Warns of the items past the threshold. None for a model that has no detector."""
    if "distance" not in outputs:
        return None
    distances = outputs["distance"][:, 0]
    unusual = distances > THRESHOLD
    if flagged := int(np.count_nonzero(unusual)):
        items.warn("novel", unusual, WARNING + HINTS.get(items.noun, ""))
    ranks = np.interp(distances, quantiles, np.arange(len(quantiles)))
    return Novelty(ranks / max(1, len(quantiles) - 1), flagged)

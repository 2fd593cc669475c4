"""Explains a label by occlusion: how far its log-odds fall when each span is hidden."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ...core.arrays import Array, Floats, Tensors
from ...runtime.plan import BATCH_TOKENS, Rows, Runs, collate


@dataclass(frozen=True, slots=True)
class Occlusion:
    """The parts of one item, and how to hide each."""

    spans: Sequence[tuple[int, int]]  # [start, end) in steps or characters
    # Takes a span's place and a way. Gives one row: the item without that span, and no wider.
    hide: Callable[[int, int], Tensors]
    ways: int = 1  # a span's score is the mean over these

    @property
    def trials(self) -> int:
        return len(self.spans) * self.ways


def span_scores(
    occlusion: Occlusion, width: int, whole: Array, temperature: float, multi_label: bool = False
) -> Runs[Floats]:
    """[spans], given the logits of the whole item."""
    logits, size = [whole[None]], max(1, BATCH_TOKENS // width)
    for start in range(0, occlusion.trials, size):
        trials = range(start, min(start + size, occlusion.trials))
        hidden = [Rows(occlusion.hide(*divmod(each, occlusion.ways)), 1, width) for each in trials]
        outputs = yield Rows(collate(hidden), len(hidden), width, key="occlusion")
        logits.append(outputs["logits"])
    with np.errstate(invalid="ignore"):  # the route refuses what is not finite
        scaled, label = np.concatenate(logits, dtype=np.float64) / temperature, int(whole.argmax())
        odds = scaled[:, label] if multi_label else log_odds(scaled, label)
        return np.asarray(odds[0] - odds[1:].reshape(-1, occlusion.ways).mean(1))


def log_odds(logits: Floats, label: int) -> Floats:
    """[rows, classes] -> [rows]. Unlike a probability, it still moves when the model is sure."""
    others = np.logaddexp.reduce(np.delete(logits, label, axis=1), axis=1)
    return np.asarray(logits[:, label] - others)

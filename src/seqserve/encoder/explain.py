"""Explains a label by occlusion: how far its log-odds fall when each span is hidden."""

import numpy as np

from ..core.arrays import Array, Floats, Tensors
from ..runtime.plan import BATCH_TOKENS, Rows, Runs, collate
from .input import NO_EXIT, Encoded, EncoderContract, Occlusion

SpanScores = list[tuple[tuple[int, int], float]]


def count_explaining_tokens(encoded: Encoded) -> int:
    assert encoded.occlusion
    rows = map(encoded.first_row, range(len(encoded.items)))
    return sum(encoded.occlusion(row).trials * int(encoded.widths[row]) for row in rows)


def explain_labels(
    encoded: Encoded, rows: Tensors, shares: Floats, contract: EncoderContract
) -> Runs[list[SpanScores]]:
    """Scores the spans of each item. Of several windows, the surest of its label is explained."""
    assert encoded.occlusion
    importance = []
    for index, label in enumerate(shares.argmax(1)):
        row = encoded.first_row(index)
        if encoded.cuts:
            row += int(rows["probabilities"][encoded.cuts.rows_of(index), label].argmax())
        occlusion, width = encoded.occlusion(row), int(encoded.widths[row])
        depth = int(rows["layers"][row, 0]) if contract.exits else NO_EXIT
        scores = yield from score_spans(occlusion, width, rows["logits"][row], depth, contract)
        importance.append(list(zip(occlusion.spans, scores.tolist(), strict=True)))
    return importance


def score_spans(
    occlusion: Occlusion, width: int, whole: Array, depth: int, contract: EncoderContract
) -> Runs[Floats]:
    """Runs the item without each span, and compares with `whole`, its logits with none hidden.

    `depth` keeps every trial at the exit that gave `whole`.
    """
    logits, size = [whole[None]], max(1, BATCH_TOKENS // width)
    for start in range(0, occlusion.trials, size):
        trials = range(start, min(start + size, occlusion.trials))
        hidden = [Rows(occlusion.hide(*divmod(each, occlusion.ways)), 1, width) for each in trials]
        rows = Rows(collate(hidden), len(hidden), width, key="occlusion")
        outputs = yield contract.set_depth(rows, depth)
        logits.append(outputs["logits"])
    with np.errstate(invalid="ignore"):  # the route refuses what is not finite
        scaled = np.concatenate(logits, dtype=np.float64) / contract.temperature
        label = int(whole.argmax())
        odds = scaled[:, label] if contract.thresholds else log_odds(scaled, label)
        return np.asarray(odds[0] - odds[1:].reshape(-1, occlusion.ways).mean(1))


def log_odds(logits: Floats, label: int) -> Floats:
    """Gives one label's log-odds, which unlike its probability move when the model is sure."""
    others = np.logaddexp.reduce(np.delete(logits, label, axis=1), axis=1)
    return np.asarray(logits[:, label] - others)

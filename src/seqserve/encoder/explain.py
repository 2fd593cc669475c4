"""Explains a label by occlusion: how far its log-odds fall when each span is hidden."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ..core.arrays import Array, Floats, Tensors
from ..core.signals import fill_gaps
from ..io.answers import Answer
from ..runtime.plan import Runs
from .input import NO_EXIT, Encoded, Encoder, Occlusion

MAX_STEP_SPANS = 32
MAX_WORD_SPANS = 64  # an explanation of a longer text hides several words at a time


def occlude_steps(given: Array, usual: Sequence[float], first: int, pace: float) -> Occlusion:
    """Hides each span of a row in two ways: by a line, and by its mirror image in that line.

    The line alone would miss an event that the model assumes to be there when it sees nothing.
    `usual` is each channel's mean in training. The row starts at its item's step `first`, and each
    step is `pace` of the caller's.
    """
    values = fill_gaps(given, usual)
    steps = len(values)
    edges = np.linspace(0, steps, min(steps, MAX_STEP_SPANS) + 1).round().astype(int)

    def hide(trials: Array) -> Tensors:
        # The whole item is the reference for scaling, so that only the span changes.
        reference = values[None].repeat(len(trials), 0)
        hidden = reference.copy()
        for row, span, way in zip(hidden, *np.divmod(trials, 2), strict=True):
            start, end = edges[span : span + 2]
            margin = (end - start) // 2  # so that an event on the border goes entirely
            start, end = max(0, start - margin), min(steps, end + margin)
            line = bridge_span(values, start, end, usual)
            row[start:end] = line + way * (line - values[start:end])
        lengths = np.full(len(trials), steps, np.int32)
        return {"values": hidden, "lengths": lengths, "reference": reference}

    own_edges = np.rint((edges + first) * pace).astype(int).tolist()
    return Occlusion(list(pairwise(own_edges)), hide, ways=2)


def bridge_span(values: Array, start: int, end: int, usual: Sequence[float]) -> Array:
    """Draws a straight line between the levels on the two sides of a span: [steps, channels]."""
    reach = (end - start) // 4 + 1
    sides = [values[max(0, start - reach) : start], values[end : end + reach]]
    anchors = [side.mean(0) for side in sides if len(side)] or [np.array(usual)]
    return np.linspace(anchors[0], anchors[-1], end - start + 2)[1:-1]


def occlude_words(row: Tensors, places: Array, first: int) -> Occlusion:
    """Leaves out each word of a row in turn. `places` are those of its tokens from `first` on."""
    words = np.flatnonzero(np.diff(places[:, 2], prepend=-1))
    edges = np.append(words[:: max(1, -(-len(words) // MAX_WORD_SPANS))], len(places))
    (length,) = row.pop("lengths")

    def hide(trials: Array) -> Tensors:
        counts = np.diff(edges)[trials].astype(np.int32)
        steps = np.arange(length - counts.min())
        kept = steps + counts[:, None] * (steps >= first + edges[trials, None])
        inputs = {name: tokens.take(kept, mode="clip") for name, tokens in row.items()}
        return inputs | {"lengths": length - counts}

    return Occlusion([(int(places[a, 0]), int(places[b - 1, 1])) for a, b in pairwise(edges)], hide)


def encode_trials(encoded: Encoded, row: int) -> tuple[Occlusion, Encoded]:
    """Makes the copies of a row that explain it."""
    assert encoded.occlude
    occlusion = encoded.occlude(row)
    widths = np.full(len(occlusion.spans) * occlusion.ways, encoded.widths[row])
    return occlusion, Encoded(encoded.items, widths, occlusion.hide, key="occlusion")


def list_explained_widths(encoded: Encoded) -> Array:
    """Lists the widths of a group's rows, and of the copies that explain each item."""
    rows = map(encoded.first_row, range(len(encoded.items)))
    return np.concatenate([encoded.widths, *(encode_trials(encoded, n)[1].widths for n in rows)])


def explain_label(
    task: Encoder, encoded: Encoded, outputs: Tensors, index: int, label: int
) -> Runs[list[Answer]]:
    """Scores the spans of an item, given the `outputs` of all rows with nothing hidden.

    Of several windows, the one that is surest of the item's `label` is explained.
    """
    row = encoded.first_row(index)
    if encoded.cuts:
        row += int(outputs["probabilities"][encoded.cuts.rows_of(index), label].argmax())
    occlusion, trials = encode_trials(encoded, row)
    if not occlusion.spans:
        return []
    # Every trial stays at the exit that answered the whole row.
    depth = int(outputs["layers"][row, 0]) if "layers" in outputs else NO_EXIT
    whole, hidden = outputs["logits"][row], (yield from task.run_rows(trials, ["logits"], depth))
    with np.errstate(invalid="ignore"):  # the route refuses what is not finite
        logits = np.vstack([whole, hidden["logits"]], dtype=np.float64) / task.contract.temperature
        best = int(whole.argmax())
        odds = logits[:, best] if task.contract.thresholds else compute_log_odds(logits, best)
        scores = odds[0] - odds[1:].reshape(-1, occlusion.ways).mean(1)
    scored = zip(occlusion.spans, scores.tolist(), strict=True)
    return [{"start": start, "end": end, "score": score} for (start, end), score in scored]


def compute_log_odds(logits: Floats, label: int) -> Floats:
    """Gives one label's log-odds, which unlike its probability move when the model is sure."""
    others = np.logaddexp.reduce(np.delete(logits, label, axis=1), axis=1)
    return np.asarray(logits[:, label] - others)

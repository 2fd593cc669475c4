"""The small steps of a series classifier, as one operator each."""

import numpy as np

from .builder import Builder, Value
from .operator import Operator


def differences(g: Builder, x: Value, gain: Value) -> list[Value]:
    """x [batch, steps, channels], followed by each channel's change times its `gain`."""
    first, earlier = (g.op("Slice", x, [0], [end], [1]) for end in (1, -1))
    before = g.op("Concat", first, earlier, axis=1)
    change = g.op("Mul", g.op("Sub", x, before), gain)
    return [g.op("Concat", x, change, axis=2)]


def stretched_positions(g: Builder, x: Value, lengths: Value, table: Value) -> list[Value]:
    """x + `table` [rows, width], interpolated so that its ends meet each item's ends."""
    op = g.op
    last = op("Sub", g.cast(g.size(table, 0), np.float32), 1.0)
    ends = op("Max", op("Sub", g.cast(lengths, np.float32), 1.0), 1.0)
    tokens = op("Mul", g.cast(g.count(x, 1), np.float32), last)
    place = op("Min", op("Div", tokens, op("Unsqueeze", ends, [1])), last)
    below = op("Min", op("Floor", place), op("Sub", last, 1.0))
    rows, share = g.cast(below, np.int64), op("Unsqueeze", op("Sub", place, below), [2])
    low, high = op("Gather", table, rows), op("Gather", table, op("Add", rows, 1))
    return [op("Add", x, op("Add", low, op("Mul", op("Sub", high, low), share)))]


DIFFERENCES = Operator("DifferencesV1", differences)
STRETCHED_POSITIONS = Operator("StretchedPositionsV1", stretched_positions)

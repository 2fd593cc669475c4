"""From a group of sequences to the rows of a graph: checks, resampling and windows."""

from dataclasses import replace
from functools import partial

import numpy as np

from ....core.arrays import Array, Tensors
from ....core.errors import InputError
from ....core.panel import padded
from ....core.resampling import resample_ranges
from ....core.segments import LARGEST, is_plain, largest_sizes, sum_ranges
from ....io.options import WINDOWS_A_STEP
from ..explain import Occlusion
from ..options import WindowOptions
from ..segments import Cuts, cut_windows
from ..task import Encoded
from .contract import SeriesContract
from .occlusion import occlude
from .signals import Signals

STEPS_PER_TOKEN = 4  # the stem's work on this many steps costs about as much as one token


def encode_signals(contract: SeriesContract, panel: Signals, options: WindowOptions) -> Encoded:
    rate = options.sample_rate or panel.sample_rate
    window = choose_window(panel, options)
    if not is_plain(panel.values):
        panel = check_values(panel)
    pace = 1.0  # the caller's steps in one of the model's
    if rate and contract.sample_rate:
        pace = rate / contract.sample_rate
    elif options.sample_rate:
        panel.warn(
            "rate", True, "It was not resampled: the model was trained with no --sample-rate."
        )
    if not options.truncate and not window and (window is False or not contract.window):
        panel = refuse_long(panel, contract.step_limit * pace)
    given = lengths = panel.lengths
    if rate and contract.sample_rate and pace != 1:
        values, offsets = resample_ranges(
            panel.values, panel.starts, panel.stops, rate, contract.sample_rate
        )
        panel = replace(panel, values=values, offsets=offsets)
        panel.warn("resampled", True, f"Resampled from {rate:g} to {contract.sample_rate:g} Hz.")
        lengths = panel.lengths

    sizes, windowed = window_sizes(contract, lengths, window, pace)
    sizes = check_lengths(contract, panel, sizes)
    if contract.per_step and windowed is not None:
        return rows_at(contract, panel, panel.stops - sizes, sizes)
    if windowed is None and pace == 1:
        return rows_at(contract, panel, panel.starts, sizes)

    windowed = np.zeros(len(panel), bool) if windowed is None else windowed
    strides = sizes // WINDOWS_A_STEP
    if options.stride:
        strides = np.full_like(sizes, min(round(options.stride / pace), lengths.max(initial=1)))
    spans = cut_windows(np.where(windowed, lengths, sizes), sizes, strides.clip(1))
    owners = spans.owners
    paces = (given / lengths)[owners]
    ends = np.rint(spans.borders() * paces).astype(np.int64)
    add_times, tabulated = partial(panel.add_times, rate=rate), bool(window or contract.window)
    cuts = Cuts(spans, ends, windowed, "step", add_times, tabulated)
    encoded = rows_at(contract, panel, panel.starts[owners] + spans.starts, spans.lengths)

    def occlusion(row: int) -> Occlusion:
        assert encoded.occlusion
        found = encoded.occlusion(row)
        own = np.rint((np.array(found.spans) + spans.starts[row]) * paces[row]).astype(int)
        return replace(found, spans=[(start, end) for start, end in own.tolist()])

    return replace(encoded, occlusion=occlusion, cuts=cuts)


def choose_window(panel: Signals, options: WindowOptions) -> bool | int | None:
    """The option `window` as it applies to these items. None leaves it to their lengths."""
    if panel.are_windows:
        return False
    return options.window or options.in_windows or options.window


def estimate_windows(contract: SeriesContract, panel: Signals, options: WindowOptions) -> int:
    window = choose_window(panel, options)
    size = contract.window or contract.max_steps
    longest_whole = size if window or contract.window else contract.step_limit
    if window is not True and window:
        longest_whole = size = window
    if window is False or contract.per_step or len(panel.values) <= longest_whole:
        return len(panel)
    beyond = int((panel.lengths[panel.lengths > longest_whole] - size).sum())
    return len(panel) + beyond // (options.stride or max(1, size // WINDOWS_A_STEP))


def rows_at(contract: SeriesContract, panel: Signals, starts: Array, sizes: Array) -> Encoded:
    """Each row reads `sizes` steps of the panel from its start."""
    lengths, token_steps = sizes.astype(np.int32), min(contract.token_steps, STEPS_PER_TOKEN)

    def inputs(indices: Array) -> Tensors:
        own = lengths[indices]
        return {"values": padded(panel.values, starts[indices], max(own.tolist())), "lengths": own}

    def occlusion(row: int) -> Occlusion:
        return occlude(panel.values[starts[row] : starts[row] + lengths[row]], contract.mean)

    return Encoded(panel, (lengths + token_steps - 1) // token_steps, inputs, occlusion)


def window_sizes(
    contract: SeriesContract, lengths: Array, window: bool | int | None, pace: float
) -> tuple[Array, Array | None]:
    """The steps in each item's rows, and which items are read in windows: None if none is."""
    if window is False:
        return lengths, None
    size = contract.window or contract.max_steps
    if window is not None and window is not True:
        if window > (most := int(contract.step_limit * pace)):
            raise InputError(f"`window` is {window:,}, and the model reads up to {most:,} steps.")
        size = max(1, round(window / pace))
    windowed = lengths > (
        0 if window or contract.per_step else contract.window or contract.step_limit
    )
    if not windowed.any():
        return lengths, None
    return np.where(windowed, lengths.clip(max=size), lengths), windowed


def refuse_long(panel: Signals, limit: float) -> Signals:
    lengths = panel.lengths
    return panel.refuse(
        lengths > limit,
        lambda n: (
            f"it has {lengths[n]:,} steps, and the model reads {int(limit):,}. "
            "Cut it into shorter items, or leave `truncate` on."
        ),
    )


def check_lengths(contract: SeriesContract, panel: Signals, sizes: Array) -> Array:
    """Warns of unusual lengths, and cuts those past the limit."""
    limit, listed = contract.step_limit, sizes.tolist()
    shortest, longest = contract.min_steps / 2, min(2 * contract.max_steps, limit)
    if not listed or (shortest <= min(listed) and max(listed) <= longest):
        return sizes
    seen = " to ".join(map(str, sorted({contract.min_steps, contract.max_steps})))
    panel.warn(
        "length",
        (sizes <= limit) & ((sizes < shortest) | (sizes > longest)),
        lambda n: f"It has {sizes[n]:,} steps, and the model was trained on {seen}.",
    )
    panel.warn(
        "truncated",
        sizes > limit,
        lambda n: (
            f"Truncated: it has {sizes[n]:,} steps, and the model reads {limit:,}, from the "
            "start. Leave out `window` to read them all."
        ),
    )
    return sizes.clip(max=limit)


def check_values(panel: Signals) -> Signals:
    """Warns of gaps, and refuses a series with no value or with one that is too large."""
    missing = sum_ranges(np.isnan(panel.values).sum(1), panel.starts, panel.stops).astype(int)
    panel.warn("filled", missing > 0, lambda n: f"{missing[n]:,} missing value(s) were filled in.")
    sizes = np.fmax.reduce(largest_sizes(panel.values, panel.starts, panel.stops), axis=1)

    def fault(index: int) -> str:
        if np.isnan(sizes[index]):
            return "every value is missing. Give at least one number."
        return f"a value has size {sizes[index]:g}. The limit is {LARGEST:g}."

    return panel.refuse(~(sizes <= LARGEST), fault)

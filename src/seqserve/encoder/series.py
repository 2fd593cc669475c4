"""The input for sequences of numbers: their contract, checks, resampling and windows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from ..core.arrays import LARGEST, Array, Floats, Tensors, is_plain, largest_sizes, sum_ranges
from ..core.errors import InputError
from ..core.items import Examples, Inputs
from ..core.panel import Panel
from ..core.record import Record
from ..core.signals import Signals
from ..io.options import WINDOWS_A_STEP, Expected, Reading, Source
from ..io.recordings import Recordings
from ..io.sequences import parse_plain, parse_sequences, select_channels
from ..task import Facts, Signature, list_names, make_wave
from .explain import occlude_steps
from .input import Encoded, EncoderContract, Input, Occlusion, gather_ranges
from .windows import Cuts, WindowOptions

STEPS_PER_TOKEN = 4  # the stem's work on this many steps costs about as much as one token
EXAMPLE_STEPS = 4096


class Statistics(Record, defer_build=True):
    """What training measures of each channel, for the graph to scale by."""

    mean: tuple[float, ...]
    std: tuple[PositiveFloat, ...]
    amplitude: tuple[PositiveFloat, ...]  # the usual standard deviation within one item

    @classmethod
    def measure(cls, items: Sequence[Floats]) -> Self:
        """Measures items of [steps, channels], which have no missing values."""
        steps = np.array([len(item) for item in items])
        levels = np.stack([item.mean(0) for item in items])
        variances = np.stack([item.var(0) for item in items])
        mean = np.average(levels, 0, steps)
        std = np.sqrt(np.average(variances + (levels - mean) ** 2, 0, steps))
        std = np.where(std > 1e-13 * np.abs(mean) + 1e-100, std, 1.0)
        amplitude = np.sqrt(np.median(variances, 0))
        amplitude = np.where(amplitude > 1e-6 * std, amplitude, std)
        return cls(mean=mean.tolist(), std=std.tolist(), amplitude=amplitude.tolist())


class SeriesContract(Statistics, EncoderContract):
    channels: tuple[str, ...] = Field(min_length=1)
    min_steps: PositiveInt  # the lengths seen in training
    max_steps: PositiveInt
    step_limit: PositiveInt  # longer items are cut
    token_steps: PositiveInt
    window: PositiveInt | None = None  # set when it was trained on windows of recordings
    per_step: bool = False  # its target changes at each step, so it reads only the newest window
    sample_rate: PositiveFloat | None = None  # of its training data, where that was known
    columns: dict[str, str] = Field({})  # as flags named them
    example: list[Any] | None = None

    @model_validator(mode="after")
    def _check_channels(self) -> Self:
        if {len(self.mean), len(self.std), len(self.amplitude)} != {len(self.channels)}:
            raise ValueError("mean, std and amplitude need one number for each channel")
        return self

    def input_signature(self) -> Signature:
        return Signature(channels=self.channels, step=self.describe().get("sample rate"))

    def describe(self) -> Facts:
        lengths = " to ".join(f"{n:,}" for n in sorted({self.min_steps, self.max_steps}))
        facts = {
            "channels": list_names(self.channels),
            "steps": f"trained on {lengths}; it reads up to {self.step_limit:,}",
        }
        if self.window:
            facts["steps"] = f"trained on windows of {self.window:,}"
        if self.sample_rate:
            facts["sample rate"] = f"{self.sample_rate:g} a second"
        return facts

    def make_example(self) -> list[Any]:
        steps = min(self.window or self.max_steps, EXAMPLE_STEPS)
        scales = zip(self.mean, self.amplitude, strict=True)
        return plain_values(np.column_stack([make_wave(steps, 16, *scale) for scale in scales]))

    @property
    def usual_lengths(self) -> tuple[float, int]:
        """The fewest and the most steps of a row that gets no warning."""
        return self.min_steps / 2, min(2 * self.max_steps, self.step_limit)

    def choose_windows(self, window: bool | int | None, pace: float = 1) -> tuple[int, float]:
        """Gives the steps in a window, and the most that an item may have to be read whole.

        `window` is the option, in the caller's steps, of which `pace` make one of the model's.
        """
        size = self.window or self.max_steps
        if window is False:
            return size, math.inf
        if window is not None and window is not True:
            size = window if pace == 1 else max(1, round(window / pace))  # it may overflow a float
        return size, 0 if window or self.per_step else self.window or self.step_limit


class SeriesInput(Input):
    name = "series"
    field = "sequences"
    novelty_warning = (
        f"{Input.novelty_warning} Check its units, its sensors and the order of its channels."
    )
    Contract = SeriesContract
    contract: SeriesContract

    def parse(self, items: Sequence[object], first: int = 0) -> Inputs[Signals]:
        if isinstance(items, Recordings):  # labelled ones, which have the channels and the rate
            batch = replace(items.to_batch(first), sample_rate=None, window=None)
            return Inputs(batch.roster, [batch])
        stamps: dict[int, Sequence[Any]] = {}
        given, groups = parse_sequences(items, first, dated=False, stamps=stamps), []
        for panel in filter(self.match_channels, given.groups):
            signals = Signals(
                roster=panel.roster,
                places=panel.places,
                values=panel.values,
                starts=panel.starts,
                stops=panel.stops,
                stamps=stamps,
            )
            groups.append(signals)
        return Inputs(given.roster, groups)

    def match_channels(self, panel: Panel) -> bool:
        """Gives a panel the model's channels, or else refuses its items and gives False."""
        channels = self.contract.channels
        try:
            if channels != ("value",) or panel.values.shape[1] != 1:  # that one takes any name
                panel.values = select_channels(panel, channels)
        except InputError as error:
            panel.refuse(True, str(error))
            return False
        return True

    def encode(self, signals: Signals, options: WindowOptions) -> Encoded:
        contract, rate = self.contract, options.sample_rate or signals.sample_rate
        window = False if signals.window else options.wanted_window
        if not is_plain(signals.values):
            signals = check_values(signals)
        pace = rate / contract.sample_rate if rate and contract.sample_rate else 1
        if options.sample_rate and not contract.sample_rate:
            message = "It was not resampled: the model was trained with no --sample-rate."
            signals.warn("rate", True, message)
        if not options.truncate and not window and (window is False or not contract.window):
            signals = refuse_long(signals, contract.step_limit * pace)
        given = signals
        if rate and contract.sample_rate and pace != 1:
            signals = signals.resample(rate, contract.sample_rate)
            message = f"Resampled from {rate:g} to {contract.sample_rate:g} Hz."
            signals.warn("resampled", True, message)
        if type(window) is int and window > (most := int(contract.step_limit * pace)):
            raise InputError(f"`window` is {window:,}, and the model reads up to {most:,} steps.")

        size, longest_whole = contract.choose_windows(window, pace)
        starts, lengths, cuts = signals.starts, signals.lengths, None
        windowed = lengths > longest_whole
        is_cut = np.count_nonzero(windowed) > 0
        sizes = np.where(windowed, lengths.clip(max=size), lengths) if is_cut else lengths
        sizes = check_lengths(contract, signals, sizes)
        if is_cut and contract.per_step:
            starts = signals.stops - sizes
        elif is_cut:
            strides = sizes // WINDOWS_A_STEP
            if options.stride:
                strides[:] = min(round(options.stride / pace / given.pace), lengths.max())
            cuts = Cuts(
                np.where(windowed, lengths, sizes),
                sizes,
                strides.clip(1),
                windowed=windowed,
                locate=partial(locate_steps, given, lengths, rate),
                unit="step",
                tabulated=bool(window or contract.window),
            )
            starts, sizes = starts[cuts.owners] + cuts.starts, cuts.sizes
        sizes, token_steps = sizes.astype(np.int32), min(contract.token_steps, STEPS_PER_TOKEN)

        def occlude(row: int) -> Occlusion:
            index, first = (cuts.owners[row], cuts.starts[row]) if cuts else (row, 0)
            values = signals.values[starts[row] : starts[row] + sizes[row]]
            steps = (given.stops[index] - given.starts[index]) * given.pace
            return occlude_steps(values, contract.mean, first, steps / lengths[index])

        inputs = gather_ranges({"values": signals.values}, starts, sizes)
        return Encoded(signals, (sizes + token_steps - 1) // token_steps, inputs, occlude, cuts)

    def encode_usual(self, item: object) -> Tensors | None:
        contract, values = self.contract, item if type(item) is np.ndarray else parse_plain(item)
        if values is None or values.dtype.kind != "f" or not 0 < values.ndim < 3:
            return None
        steps, channels = len(values), len(contract.channels)
        least, most = contract.usual_lengths
        if not least <= steps <= min(most, contract.window or most) or contract.per_step:
            return None
        values = np.asarray(values, np.float64)
        if values.size != steps * channels or not is_plain(values):
            return None
        return {"values": values.reshape(1, steps, -1), "lengths": np.array([steps], np.int32)}

    def count_extra_rows(self, signals: Signals, options: WindowOptions) -> int:
        size, longest_whole = self.contract.choose_windows(options.wanted_window)
        longest = max(size, longest_whole)
        if signals.window or self.contract.per_step or len(signals.values) <= longest:
            return 0
        beyond = int((signals.lengths[signals.lengths > longest] - size).sum())
        stride = options.stride / signals.pace if options.stride else size // WINDOWS_A_STEP
        return int(beyond // max(1, stride))

    def probes(self) -> list[object]:
        contract, rng = self.contract, np.random.default_rng(0)
        longer = min(contract.max_steps + 7, contract.step_limit)
        probes: list[object] = [contract.example] if contract.example else []
        for steps in (contract.max_steps, contract.min_steps, 1, 7, 29, longer):
            noise = rng.normal(size=(steps, len(contract.channels)))
            waves = np.sin(np.arange(steps)[:, None] / 3 + noise[0]) + 0.2 * noise
            probes.append(plain_values(np.add(contract.mean, contract.amplitude * waves)))
        return probes

    def describe_expected(self) -> Expected:
        contract = self.contract
        return Expected(
            channels=contract.channels,
            labels=contract.labels if self.head.has_classes else (),
            numeric=not self.head.has_classes,
            multi_label=bool(contract.thresholds),
            per_step=contract.per_step,
            steps=contract.max_steps if contract.min_steps == contract.max_steps else None,
            columns=contract.columns,
            window=contract.window,
            sample_rate=contract.sample_rate,
        )

    def read(self, source: Source, reading: Reading) -> Iterator[Inputs[Signals]]:
        """Reads each window as an item, or with `segments` each whole recording."""
        from ..io.labelled import read_for_model  # the readers load only when a table is read

        by_step = self.contract.per_step and not (reading.window or reading.stride)
        whole = reading.segments or by_step
        for signals in read_for_model(source, reading, self.describe_expected(), whole=whole):
            yield Inputs(signals.roster, [signals])

    def read_labelled(self, source: Source, reading: Reading) -> Examples:
        from ..io.labelled import read_labelled

        return read_labelled(source, reading, self.describe_expected())

    def read_items(self, table: Source) -> Iterator[Inputs[Signals]]:
        return self.read(table, Reading(segments=True))


def plain_values(values: Floats) -> list[Any]:
    """Lists [steps, channels] as a request would give them."""
    return list((values[:, 0] if values.shape[1] == 1 else values).tolist())


def locate_steps(
    given: Signals, lengths: Array, rate: float | None, index: int, edges: Array
) -> dict[str, list[Any]]:
    """Places an item's segments in the caller's steps, and in its timestamps or else in seconds.

    `edges` and `lengths` count the model's steps. `rate` is that of the `given` signals.
    """
    steps = (given.stops[index] - given.starts[index]) * given.pace
    edges = np.rint(edges * (steps / lengths[index])).astype(int)
    starts, ends = edges[:-1], edges[1:]
    found = {"start": starts.tolist(), "end": ends.tolist()}
    if firsts := given.format_times(index, starts):
        found |= {"start_time": firsts, "end_time": given.format_times(index, ends - 1)}
    elif rate:
        rate *= given.pace
        found |= {"start_time": (starts / rate).tolist(), "end_time": (ends / rate).tolist()}
    return found


def refuse_long(signals: Signals, limit: float) -> Signals:
    lengths = signals.lengths
    return signals.refuse(
        lengths > limit,
        lambda n: (
            f"it has {lengths[n]:,} steps, and the model reads {int(limit):,}. "
            "Cut it into shorter items, or leave `truncate` on."
        ),
    )


def check_lengths(contract: SeriesContract, signals: Signals, sizes: Array) -> Array:
    """Warns of unusual lengths, and cuts those past the limit."""
    limit, listed = contract.step_limit, sizes.tolist()
    shortest, longest = contract.usual_lengths
    if not listed or (shortest <= min(listed) and max(listed) <= longest):
        return sizes
    seen = " to ".join(map(str, sorted({contract.min_steps, contract.max_steps})))
    signals.warn(
        "length",
        (sizes <= limit) & ((sizes < shortest) | (sizes > longest)),
        lambda n: f"It has {sizes[n]:,} steps, and the model was trained on {seen}.",
    )
    signals.warn(
        "truncated",
        sizes > limit,
        lambda n: (
            f"Truncated: it has {sizes[n]:,} steps, and the model reads {limit:,}, from the "
            "start. Leave out `window` to read them all."
        ),
    )
    return sizes.clip(max=limit)


def check_values(signals: Signals) -> Signals:
    """Warns of gaps, and refuses a series with no value or with one that is too large."""
    values, starts, stops = signals.values, signals.starts, signals.stops
    gaps = sum_ranges(np.isnan(values).sum(1), starts, stops).astype(int)
    signals.warn("filled", gaps > 0, lambda n: f"{gaps[n]:,} missing value(s) were filled in.")
    sizes = np.fmax.reduce(largest_sizes(values, starts, stops), axis=1)

    def fault(index: int) -> str:
        if np.isnan(sizes[index]):
            return "every value is missing. Give at least one number."
        return f"a value has size {sizes[index]:g}. The limit is {LARGEST:g}."

    # A short row is padded with the steps that follow it, which must not overflow.
    safe = np.where(np.abs(values) > LARGEST, np.nan, values)
    return replace(signals, values=safe).refuse(~(sizes <= LARGEST), fault)

"""The input for sequences of numbers: their checks, resampling, windows and hidden spans."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from ..core.arrays import LARGEST, Array, Floats, Tensors, is_plain, largest_sizes, sum_ranges
from ..core.errors import InputError
from ..core.items import Inputs
from ..core.panel import Panel, pad_rows
from ..core.record import Record
from ..core.resampling import fill_gaps, resample_ranges
from ..core.times import Times
from ..io.options import WINDOWS_A_STEP, Expected, Reading, Source
from ..io.sequences import parse_plain, parse_sequences, select_channels
from ..task import Facts, Signature, list_names, make_wave
from .input import Encoded, EncoderContract, Input, Occlusion
from .windows import Cuts, Segment, WindowOptions, cut_windows

STEPS_PER_TOKEN = 4  # the stem's work on this many steps costs about as much as one token
EXPLAINED_SPANS = 32
EXAMPLE_STEPS = 4096
PANEL_FIELDS = tuple(each.name for each in fields(Panel))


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


@dataclass(slots=True, kw_only=True)
class Signals(Panel):
    """Sequences with their sample rate and their own times."""

    sample_rate: float | None = None  # a request's option wins over it
    are_windows: bool = False  # the reader has already cut its recordings
    stamps: Mapping[int, Sequence[Any] | Times] = field(default_factory=dict)  # by roster place

    @classmethod
    def of(cls, panel: Panel, **extras: Any) -> Self:
        return cls(**{name: getattr(panel, name) for name in PANEL_FIELDS}, **extras)

    def add_times(self, index: int, segments: list[Segment], rate: float | None) -> None:
        """Adds the timestamps of each segment's first and last step, or its edges in seconds."""
        starts, ends = ([each[key] for each in segments] for key in ("start", "end"))
        if (stamps := self.stamps.get(int(self.places[index]))) is not None:
            times = format_stamps(stamps, starts), format_stamps(stamps, [end - 1 for end in ends])
        elif rate:
            times = [start / rate for start in starts], [end / rate for end in ends]
        else:
            return
        for segment, start, end in zip(segments, *times, strict=True):
            segment.update(start_time=start, end_time=end)


def format_stamps(stamps: Sequence[Any] | Times, steps: list[int]) -> list[Any]:
    if isinstance(stamps, Times):
        return stamps[np.array(steps)].labels(days=True)
    by_place = getattr(stamps, "iloc", stamps)  # a pandas column goes by its index
    given = (by_place[step] for step in steps)
    return [each if type(each) in (str, int, float) else str(each) for each in given]


class SeriesInput(Input):
    name = "series"
    field = "sequences"
    novelty_hint = " Check its units, its sensors and the order of its channels."
    Contract = SeriesContract
    contract: SeriesContract

    def parse(self, items: Sequence[object], first: int = 0) -> Inputs[Signals]:
        stamps: dict[int, Sequence[Any]] = {}
        return self.match_channels(
            parse_sequences(items, first, dated=False, stamps=stamps), stamps
        )

    def parse_in_pieces(self, items: Iterable[object]) -> Iterator[Inputs[Signals]]:
        """Parses items, or takes labelled sequences as panels whose channels go by position."""
        if not hasattr(items, "to_panels"):  # asking for the class would load Arrow
            return super().parse_in_pieces(items)
        panels = (replace(panel, names=None) for panel in items.to_panels())
        return (self.match_channels(Inputs(panel.roster, [panel]), {}) for panel in panels)

    def match_channels(
        self, given: Inputs[Panel], stamps: Mapping[int, Sequence[Any]]
    ) -> Inputs[Signals]:
        """Gives each panel the model's channels, or refuses it."""
        panels = []
        unnamed = self.contract.channels == ("value",)  # such a lone channel takes any name
        for panel in given.groups:
            try:
                if not (unnamed and panel.values.shape[1] == 1):
                    panel.values = select_channels(panel, self.contract.channels)
            except InputError as error:
                panel.refuse(True, str(error))
            else:
                panels.append(Signals.of(panel, stamps=stamps))
        return Inputs(given.roster, panels)

    def check_options(self, options: WindowOptions) -> None:
        """Refuses nothing, since every option applies to sequences."""

    def encode(self, panel: Signals, options: WindowOptions) -> Encoded:
        return encode_signals(self.contract, panel, options)

    def encode_usual(self, item: object) -> Tensors | None:
        contract, values = self.contract, item if type(item) is np.ndarray else parse_plain(item)
        if values is None or values.dtype.kind != "f" or not 0 < values.ndim < 3:
            return None
        steps, channels = len(values), len(contract.channels)
        least, most = find_usual_lengths(contract)
        if not least <= steps <= min(most, contract.window or most) or contract.per_step:
            return None
        values = np.asarray(values, np.float64)
        if values.size != steps * channels or not is_plain(values):
            return None
        return {"values": values.reshape(1, steps, -1), "lengths": np.array([steps], np.int32)}

    def estimate_windows(self, panel: Signals, options: WindowOptions) -> int:
        contract, window = self.contract, choose_window(panel, options)
        size = contract.window or contract.max_steps
        longest_whole = size if window or contract.window else contract.step_limit
        if window is not True and window:
            longest_whole = size = window
        if window is False or contract.per_step or len(panel.values) <= longest_whole:
            return len(panel)
        beyond = int((panel.lengths[panel.lengths > longest_whole] - size).sum())
        return len(panel) + beyond // (options.stride or max(1, size // WINDOWS_A_STEP))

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
            labels=contract.labels if self.serves == "classifier" else (),
            numeric=self.serves != "classifier",
            multi_label=bool(contract.thresholds),
            per_step=contract.per_step,
            steps=contract.max_steps if contract.min_steps == contract.max_steps else None,
            columns=contract.columns,
            window=contract.window,
            sample_rate=contract.sample_rate,
        )

    def read(self, source: Source, reading: Reading) -> Iterator[Inputs[Signals]]:
        """Reads each window as an item, or with `segments` each whole recording."""
        from ..io.labelled import read_for_model  # Arrow loads only when a table is read

        if reading.segments or (self.contract.per_step and not (reading.window or reading.stride)):
            yield from self.read_whole(source, reading)
            return
        cut = bool(reading.window or self.contract.window)
        for panel in read_for_model(source, reading, self.describe_expected()):
            yield Inputs(panel.roster, [Signals.of(panel, are_windows=cut)])

    def read_items(self, table: Source) -> Iterator[Inputs[Signals]]:
        return self.read_whole(table, Reading())

    def read_whole(self, source: Source, reading: Reading) -> Iterator[Inputs[Signals]]:
        from ..io.labelled import read_whole

        for panel, rate, stamps in read_whole(source, reading, self.describe_expected()):
            signals = Signals.of(panel, sample_rate=rate, stamps=stamps)
            yield Inputs(panel.roster, [signals])


def plain_values(values: Floats) -> list[Any]:
    """Lists [steps, channels] as a request would give them."""
    return list((values[:, 0] if values.shape[1] == 1 else values).tolist())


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

    sizes, windowed = choose_sizes(contract, lengths, window, pace)
    sizes = check_lengths(contract, panel, sizes)
    if contract.per_step and windowed is not None:
        return encode_ranges(contract, panel, panel.stops - sizes, sizes)
    if windowed is None and pace == 1:
        return encode_ranges(contract, panel, panel.starts, sizes)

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
    encoded = encode_ranges(contract, panel, panel.starts[owners] + spans.starts, spans.lengths)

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


def encode_ranges(contract: SeriesContract, panel: Signals, starts: Array, sizes: Array) -> Encoded:
    """Makes a row of each range of the panel's steps."""
    lengths, token_steps = sizes.astype(np.int32), min(contract.token_steps, STEPS_PER_TOKEN)

    def inputs(indices: Array) -> Tensors:
        own = lengths[indices]
        return {
            "values": pad_rows(panel.values, starts[indices], max(own.tolist())),
            "lengths": own,
        }

    def occlusion(row: int) -> Occlusion:
        return occlude_steps(panel.values[starts[row] : starts[row] + lengths[row]], contract.mean)

    return Encoded(panel, (lengths + token_steps - 1) // token_steps, inputs, occlusion)


def choose_sizes(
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
    if not np.count_nonzero(windowed):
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


def find_usual_lengths(contract: SeriesContract) -> tuple[float, int]:
    return contract.min_steps / 2, min(2 * contract.max_steps, contract.step_limit)


def check_lengths(contract: SeriesContract, panel: Signals, sizes: Array) -> Array:
    """Warns of unusual lengths, and cuts those past the limit."""
    limit, listed = contract.step_limit, sizes.tolist()
    shortest, longest = find_usual_lengths(contract)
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


def bridge_span(values: Array, start: int, end: int, usual: Sequence[float]) -> Array:
    """Draws a straight line between the levels on the two sides of a span: [steps, channels]."""
    reach = (end - start) // 4 + 1
    sides = [values[max(0, start - reach) : start], values[end : end + reach]]
    anchors = [side.mean(0) for side in sides if len(side)] or [np.array(usual)]
    return np.linspace(anchors[0], anchors[-1], end - start + 2)[1:-1]


def occlude_steps(given: Array, usual: Sequence[float]) -> Occlusion:
    """Hides each span in two ways: by a line, and by its mirror image in that line.

    The line alone would miss an event that the model assumes to be there when it sees nothing.
    `usual` is each channel's mean in training.
    """
    values = fill_gaps(given, usual)
    steps = len(values)
    edges = np.linspace(0, steps, min(steps, EXPLAINED_SPANS) + 1).round().astype(int).tolist()
    spans = list(pairwise(edges))

    def hide(place: int, way: int) -> Tensors:
        start, end = spans[place]
        margin = (end - start) // 2  # so that an event on the border goes entirely
        start, end = max(0, start - margin), min(steps, end + margin)
        hidden, line = values.copy(), bridge_span(values, start, end, usual)
        hidden[start:end] = line + way * (line - values[start:end])
        # The whole item is the reference for scaling, so that only the span changes.
        lengths = np.array([steps], np.int32)
        return {"values": hidden[None], "lengths": lengths, "reference": values[None]}

    return Occlusion(spans, hide, ways=2)

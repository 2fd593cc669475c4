"""Classifies sequences of numbers."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from ....data.arrays import Array, Floats, Tensors
from ....data.errors import InputError
from ....data.items import Inputs
from ....data.panel import Panel, padded
from ....data.segments import LARGEST, is_plain, largest_sizes, sum_ranges
from ....tables.options import Reading, Source
from ....tables.sequences import parse_sequences, select_channels
from ..explain import Occlusion
from ..holdout import LabelledHoldout
from ..options import ClassifyOptions
from ..task import ClassifierTask, Encoded
from .occlusion import occlude
from .scaling import Statistics

if TYPE_CHECKING:
    from ....tables.labelled import Expected

STEPS_PER_TOKEN = 4  # the stem's work on this many steps costs about as much as one token


class SeriesContract(Statistics):
    labels: tuple[str, ...] = Field(min_length=2)
    channels: tuple[str, ...] = Field(min_length=1)
    min_steps: PositiveInt  # the lengths seen in training
    max_steps: PositiveInt
    step_limit: PositiveInt  # longer items are cut
    token_steps: PositiveInt
    window: PositiveInt | None = None  # set when it was trained on windows of recordings
    sample_rate: PositiveInt | None = None  # of the WAV files that it was trained on
    columns: dict[str, str] = Field({})  # as flags named them
    temperature: PositiveFloat = 1.0
    example: list[Any] | None = None

    @model_validator(mode="after")
    def _check_channels(self) -> Self:
        if {len(self.mean), len(self.std), len(self.amplitude)} != {len(self.channels)}:
            raise ValueError("mean, std and amplitude need one number for each channel")
        return self


class SeriesTask(ClassifierTask):
    kind = "series_classifier"
    field = "sequences"
    Contract = SeriesContract
    contract: SeriesContract

    def __init__(self, contract: SeriesContract, folder: Path | None = None) -> None:
        super().__init__(contract, folder)
        self.token_steps = min(contract.token_steps, STEPS_PER_TOKEN)

    def parse(self, items: Sequence[object], first: int = 0) -> Inputs[Panel]:
        given, panels = parse_sequences(items, first, dated=False), []
        unnamed = self.contract.channels == ("value",)  # such a lone channel takes any name
        for panel in given.groups:
            try:
                if not (unnamed and panel.values.shape[1] == 1):
                    panel.values = select_channels(panel, self.contract.channels)
            except InputError as error:
                panel.refuse(True, str(error))
            else:
                panels.append(panel)
        return Inputs(given.roster, panels)

    def encode(self, panel: Panel, options: ClassifyOptions) -> Encoded:
        panel = self.check_lengths(panel, options.truncate)
        if not is_plain(panel.values):
            panel = check_values(panel)
        lengths = panel.lengths.astype(np.int32)

        def inputs(indices: Array) -> Tensors:
            own = lengths[indices]
            values = padded(panel.values, panel.offsets[indices], max(own.tolist()))
            return {"values": values, "lengths": own}

        def occlusion(index: int) -> Occlusion:
            rows = slice(*panel.offsets[index : index + 2])
            return occlude(panel.values[rows], self.contract.mean)

        return Encoded(
            panel, (lengths + self.token_steps - 1) // self.token_steps, inputs, occlusion
        )

    def check_lengths(self, panel: Panel, truncate: bool) -> Panel:
        """Warns of unusual lengths, and cuts or refuses what is past the limit."""
        contract, lengths, limit = self.contract, panel.lengths, self.contract.step_limit
        shortest, longest = contract.min_steps / 2, min(2 * contract.max_steps, limit)
        listed = lengths.tolist()
        if shortest <= min(listed) and max(listed) <= longest:
            return panel
        seen = " to ".join(map(str, sorted({contract.min_steps, contract.max_steps})))
        panel.warn(
            "length",
            (lengths <= limit) & ((lengths < shortest) | (lengths > longest)),
            lambda each: f"It has {lengths[each]:,} steps, and the model was trained on {seen}.",
        )

        def said(index: int) -> str:
            return f"it has {lengths[index]:,} steps, and the model reads {limit:,}"

        if not truncate:
            return panel.refuse(lengths > limit, lambda n: f"{said(n)}. Cut it into shorter items.")
        panel.warn("truncated", lengths > limit, lambda n: f"Truncated: {said(n)}, from the start.")
        return panel.between(panel.starts, panel.starts + np.minimum(lengths, limit))

    def probes(self) -> list[object]:
        contract, rng = self.contract, np.random.default_rng(0)
        longer = min(contract.max_steps + 7, contract.step_limit)
        probes: list[object] = [contract.example] if contract.example else []
        for steps in (contract.max_steps, contract.min_steps, 1, 7, 29, longer):
            noise = rng.normal(size=(steps, len(contract.channels)))
            waves = np.sin(np.arange(steps)[:, None] / 3 + noise[0]) + 0.2 * noise
            probes.append(plain_values(np.add(contract.mean, contract.amplitude * waves)))
        return probes

    def expected(self) -> "Expected":
        from ....tables.labelled import Expected  # Arrow loads only when a table is read

        contract = self.contract
        return Expected(
            channels=contract.channels,
            labels=contract.labels,
            steps=contract.max_steps if contract.min_steps == contract.max_steps else None,
            columns=contract.columns,
            window=contract.window,
            sample_rate=contract.sample_rate,
        )

    def read(self, source: Source, reading: Reading) -> Iterator[Inputs[Panel]]:
        from ....tables.labelled import read_for_model

        for panel, _ in read_for_model(source, reading, self.expected(), labelled=False):
            yield Inputs(panel.roster, [panel])

    def read_holdout(
        self, source: Source, reading: Reading, evaluation: object = None
    ) -> LabelledHoldout:
        from ....tables.labelled import read_for_model

        items: list[object] = []
        labels: list[str] = []
        for panel, given in read_for_model(source, reading, self.expected(), labelled=True):
            each_series = enumerate(np.split(panel.values, panel.stops[:-1]))
            items += ({"values": values, "id": panel.id(index)} for index, values in each_series)
            labels += given or ()
        return LabelledHoldout(items, labels)


def check_values(panel: Panel) -> Panel:
    """Warns of gaps, and refuses a series with no value or with one that is too large."""
    missing = sum_ranges(np.isnan(panel.values).sum(1), panel.starts, panel.stops).astype(int)
    panel.warn("filled", missing > 0, lambda n: f"{missing[n]:,} missing value(s) were filled in.")
    sizes = np.fmax.reduce(largest_sizes(panel.values, panel.starts, panel.stops), axis=1)

    def fault(index: int) -> str:
        if np.isnan(sizes[index]):
            return "every value is missing. Give at least one number."
        return f"a value has size {sizes[index]:g}. The limit is {LARGEST:g}."

    return panel.refuse(~(sizes <= LARGEST), fault)


def plain_values(values: Floats) -> list[Any]:
    """[steps, channels] as a request spells it."""
    return list((values[:, 0] if values.shape[1] == 1 else values).tolist())

"""Classifies sequences of numbers."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ....core.arrays import Floats
from ....core.errors import InputError
from ....core.items import Inputs
from ....io.options import Reading, Source
from ....io.sequences import parse_sequences, select_channels
from ..options import ClassifyOptions, WindowOptions
from ..task import ClassifierTask, Encoded
from .contract import SeriesContract
from .encoding import encode_signals, estimate_windows
from .signals import Signals

if TYPE_CHECKING:
    from ....io.labelled import Expected


class SeriesTask(ClassifierTask):
    kind = "series_classifier"
    field = "sequences"
    Contract = SeriesContract
    contract: SeriesContract

    def parse(self, items: Sequence[object], first: int = 0) -> Inputs[Signals]:
        stamps: dict[int, Sequence[Any]] = {}
        given, panels = parse_sequences(items, first, dated=False, stamps=stamps), []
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

    def encode(self, panel: Signals, options: ClassifyOptions) -> Encoded:
        return encode_signals(self.contract, panel, options)

    def estimate_windows(self, panel: Signals, options: WindowOptions) -> int:
        return estimate_windows(self.contract, panel, options)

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
        from ....io.labelled import Expected  # Arrow loads only when a table is read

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
        """Where there are windows, each is an item; or with `segments`, each whole recording is."""
        from ....io.labelled import read_for_model

        if reading.segments or (self.contract.per_step and not (reading.window or reading.stride)):
            yield from self.read_whole(source, reading)
            return
        cut = bool(reading.window or self.contract.window)
        for panel, _ in read_for_model(source, reading, self.expected(), labelled=False):
            yield Inputs(panel.roster, [Signals.of(panel, are_windows=cut)])

    def read_items(self, table: Source) -> Iterator[Inputs[Signals]]:
        return self.read_whole(table, Reading())

    def read_whole(self, source: Source, reading: Reading) -> Iterator[Inputs[Signals]]:
        from ....io.labelled import read_whole

        for panel, rate, stamps in read_whole(source, reading, self.expected()):
            signals = Signals.of(panel, sample_rate=rate, stamps=stamps)
            yield Inputs(panel.roster, [signals])


def plain_values(values: Floats) -> list[Any]:
    """[steps, channels] as a request spells it."""
    return list((values[:, 0] if values.shape[1] == 1 else values).tolist())

"""What a Chronos bundle says about its inputs."""

from typing import Literal

from pydantic import PositiveInt

from ...core.frequency import Frequency
from ...core.panel import Columns
from ...core.record import Record
from ..split import TrainedRows

DEFAULT_HORIZON = 64


class Tuning(Record):
    """What a fine-tuned model keeps of its training file. `ForecasterSpec` has each field."""

    horizon: PositiveInt
    columns: Columns
    frequency: Frequency | None
    season: PositiveInt
    seen: TrainedRows


class ChronosContract(Record):
    family: Literal["bolt", "2"]
    context: PositiveInt  # steps read
    horizon: PositiveInt  # steps forecast in one run
    patch: PositiveInt
    quantiles: tuple[float, ...]
    arcsinh: bool = False  # squashes the scaled values
    time_scale: PositiveInt  # Chronos-2 is told each step's place, divided by this
    blend: bool = False  # the graph blends the network with classical forecasts
    floored: bool = False  # as in `ForecasterSpec`
    tuning: Tuning | None = None

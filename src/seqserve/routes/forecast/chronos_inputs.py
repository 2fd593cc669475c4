"""How Chronos reads a history: scaled, cut into patches, with a flag on every known value."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from ...data.arrays import Array, Floats
from ...data.frequency import Frequency
from ...data.record import Record
from ...runtime.plan import Rows
from .history import Columns, History
from .split import Seen

FLAT_SCALE = 1e-5  # of a history that never changes
LARGEST_SCALED = 1e30  # fits a float32; a covariate's future can lie any distance from its past


class Tuning(Record):
    """What a fine-tuned model keeps of its training file. Each field is one of `Outline`'s."""

    horizon: PositiveInt
    columns: Columns
    frequency: Frequency | None
    season: PositiveInt
    seen: Seen


class ChronosContract(Record):
    family: Literal["bolt", "2"]
    context: PositiveInt  # steps read
    horizon: PositiveInt  # steps forecast in one run
    patch: PositiveInt
    quantiles: tuple[float, ...]
    arcsinh: bool = False  # squashes the scaled values
    time_scale: PositiveInt  # Chronos-2 is told each step's place, divided by this
    tuning: Tuning | None = None


@dataclass(frozen=True)
class Scaling:
    centre: Floats  # [rows, 1]
    scale: Floats
    arcsinh: bool

    def apply(self, values: Floats) -> Floats:
        with np.errstate(over="ignore"):
            scaled = ((values - self.centre) / self.scale).clip(-LARGEST_SCALED, LARGEST_SCALED)
        return np.arcsinh(scaled) if self.arcsinh else scaled

    def undo(self, outputs: Array) -> Floats:
        """[rows, levels, steps]."""
        scaled = outputs.astype(np.float64)
        with np.errstate(over="ignore", invalid="ignore"):  # `finish` refuses what overflows
            scaled = np.sinh(scaled) if self.arcsinh else scaled
            return scaled * self.scale[..., None] + self.centre[..., None]


def fit_scaling(history: Floats, arcsinh: bool) -> Scaling:
    """history: [rows, steps]. A row with no known value is left as it is."""
    known = ~np.isnan(history)
    counts = known.sum(1, keepdims=True)
    centre = history.sum(1, keepdims=True, where=known) / counts.clip(1)
    scale = np.sqrt(np.square(history - centre).sum(1, keepdims=True, where=known) / counts.clip(1))
    return Scaling(centre, np.where(counts, np.where(scale == 0, FLAT_SCALE, scale), 1), arcsinh)


def patch_rows(
    contract: ChronosContract, history: Floats, future: Floats | None = None, series: int = 1
) -> Rows:
    """Tokens for scaled `history` [rows, steps], the separator, then Chronos-2's `future`.

    The rows are those of `series` separate series, one after another.
    """
    size, (count, steps) = contract.patch, history.shape
    past = -(-steps // size)
    ahead = 0 if future is None else -(-future.shape[1] // size)
    tokens = past + 1 + ahead
    values = np.full((count, tokens * size), np.nan, np.float32)
    values[:, past * size - steps : past * size] = history
    if future is not None:
        values[:, (past + 1) * size :][:, : future.shape[1]] = future
    values = values.reshape(count, tokens, size)
    known = ~np.isnan(values)
    features = [np.where(known, values, 0), known]
    inputs: dict[str, Array] = {
        "observed": known.any(2) | (np.arange(tokens) >= past),
        "lengths": np.full(count, tokens, np.int32),
        "separator": np.full(count, past, np.int32),
    }
    if future is not None:
        places = np.r_[-past * size : size, : ahead * size] / contract.time_scale
        features.insert(0, np.broadcast_to(places.reshape(tokens, size), values.shape))
        inputs["groups"] = np.arange(series, dtype=np.int32).repeat(count // series)
        inputs["queries"] = np.tile(np.arange(past + 1, tokens, dtype=np.int32), (count, 1))
    inputs["patches"] = np.concatenate(features, axis=2, dtype=np.float32)
    return Rows(inputs, count, tokens)


def with_covariates(history: History, horizon: int) -> tuple[Floats, Floats]:
    """Chronos-2's rows, targets first: their past [rows, steps] and future [rows, horizon]."""
    steps, channels = history.targets.shape
    covariates = [*history.past.values(), *history.future.values()]
    rows = np.full((channels + len(covariates), steps + horizon), np.nan)
    rows[:channels, :steps] = history.targets.T
    for row, column in zip(rows[channels:], covariates, strict=True):
        numbers = encode_category(column, history.targets) if column.dtype == object else column
        row[: len(numbers)] = numbers
    return rows[:, :steps], rows[:, steps:]


def encode_category(column: Array, targets: Floats) -> Floats:
    """A text covariate as numbers, the way Chronos-2 was given them. `targets`: [steps, channels].

    With one target, a category stands for that target's smoothed mean in it. With several, it
    stands for its place in the alphabet. Missing is a category of its own.
    """
    past = column[: len(targets)]
    names = [*sorted({name for name in past if name is not None}), None]
    places = {name: place for place, name in enumerate(names)}
    codes = np.array([places[name] for name in past])
    table = np.append(np.arange(len(names)), np.nan)  # the last entry is for an unseen category
    if targets.shape[1] == 1:
        known = ~np.isnan(targets[:, 0])
        values = targets[known, 0]
        sums = np.bincount(codes[known], values, len(table)) + values.sum() / max(1, len(values))
        table = sums / (np.bincount(codes[known], minlength=len(table)) + 1)
    return table[[places.get(name, -1) for name in column]]

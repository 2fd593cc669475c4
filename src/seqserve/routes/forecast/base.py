"""What all forecasters share: items, times, options, warnings, answers, files and backtests."""

import math
from abc import abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...data.arrays import Floats, Tensors
from ...data.errors import InputError, brief
from ...data.frequency import IRREGULAR, Frequency
from ...runtime.plan import Answer, Plan, Rows
from ...tables.options import Reading, Source
from ..task import Options, Task
from .history import Columns, History
from .items import parse_history
from .split import Seen

if TYPE_CHECKING:
    from .backtest import Backtest

MAX_HORIZON = 10_000
MAX_FORECAST_VALUES = 500_000  # steps times channels in one item's forecast
LARGEST = 1e100  # squares and sums of larger values overflow
DEFAULT_QUANTILES = (0.1, 0.5, 0.9)

# Yields the rows of each run, is sent that run's outputs, and returns [levels, horizon, channels].
Runs = Generator[Rows, Tensors, Floats]


@dataclass(frozen=True)
class Outline:
    """What the shared code needs to know about a forecaster."""

    levels: tuple[float, ...]  # of its own quantiles, rising; they span 0.1 to 0.9 at least
    context: int  # the newest steps that it reads
    horizon: int  # when a request names none
    reach: int  # the steps of one run; a longer horizon rolls forward
    backtest_forecasts: int = 25_000  # origins times channels, when no stride is given
    # A zero-shot model has none of these.
    columns: Columns | None = None
    frequency: Frequency | None = None
    season: int | None = None
    seen: Seen | None = None


class ForecastTask(Task):
    """A subclass sets `outline` and writes `runs`."""

    route = "forecast"
    field = "sequences"
    outline: Outline

    @abstractmethod
    def runs(self, history: History, horizon: int) -> Runs:
        """Forecasts in the user's units. The quantiles may cross: they are sorted afterwards.

        `history` has 1 to `context` steps, each target has a value, and each `future` covariate
        has steps + horizon entries. Before its first yield, this may raise `InputError` and add
        to `history.warnings`.
        """

    def cost(self, history: History, first: Rows, horizon: int) -> int:
        """Tokens over all runs."""
        return first.tokens * math.ceil(horizon / self.outline.reach)

    def drift(self, history: History) -> Floats | None:
        """Each target's mean in training z-scores, where the model has such statistics."""
        return None

    def probes(self) -> list[object]:
        lengths = (48, 7, 20, 29, self.outline.context)
        return [
            [round(10 + 3 * math.sin(math.tau * step / 12) + step / 50, 2) for step in range(steps)]
            for steps in lengths
        ]

    def prepare(self, item: object, options: Options) -> "Forecast":
        """Also takes the histories that `read_items` gives."""
        outline = self.outline
        horizon = check_horizon(outline.horizon if options.horizon is None else options.horizon)
        quantiles = DEFAULT_QUANTILES if options.quantiles is None else options.quantiles
        check_quantiles(quantiles, outline.levels)
        if not isinstance(item, History):
            item = parse_history(item, outline.columns, outline.frequency, outline.context)
        history = item.window(max(0, len(item) - outline.context), len(item), horizon)
        if len(item) > outline.context:
            if not options.truncate:
                raise InputError(
                    f"it has {len(item)} steps, and the model reads {outline.context}."
                )
            history.warnings.append(f"Only the newest {outline.context} steps were read.")
        check_history(history, horizon)
        if horizon > outline.reach:
            history.warnings.append(
                f"The horizon {horizon} is past the model's {outline.reach}, so the forecast "
                "rolls forward on its own output. Expect less of the later steps and their band."
            )
        history.warnings += time_warnings(history, outline.frequency)
        return Forecast(self, history, horizon, quantiles)

    def read_items(
        self, source: Source, reading: Reading, future: Path | None = None
    ) -> Iterator[object]:
        """`future` is a file with the later values of covariates that are known in advance."""
        from .files import read_items

        return read_items(source, reading, self.outline, future)

    def read_holdout(self, path: Path, reading: Reading, test: Path | None = None) -> "Backtest":
        """`test` is a file that continues each series, and is then the part to forecast."""
        from .files import read_backtest

        return read_backtest(path, reading, self.outline, test)


class Forecast(Plan):
    __slots__ = ("_asked", "_runs", "_stamps", "_task", "_values", "history")

    def __init__(
        self, task: ForecastTask, history: History, horizon: int, quantiles: tuple[float, ...]
    ) -> None:
        self._task, self.history, self._asked = task, history, quantiles
        self._stamps = history.following(horizon)
        self._runs = task.runs(history, horizon)
        self.rows = first = next(self._runs)
        self.cost = task.cost(history, first, horizon)

    @property
    def drift(self) -> Floats | None:
        return self._task.drift(self.history)

    def accept(self, outputs: Tensors) -> None:
        try:
            self.rows = self._runs.send(outputs)
        except StopIteration as done:
            self.rows, self._values = None, done.value

    def quantiles(self, levels: tuple[float, ...]) -> Floats:
        """[levels, horizon, channels], interpolated between the model's own."""
        values = self._values
        if not np.isfinite(values).all():
            raise InputError("its forecast overflows. Shorten the horizon, or rescale the values.")
        if (values[1:] < values[:-1]).any():
            values = np.sort(values, axis=0)
        below, above, share = neighbours(levels, self._task.outline.levels)
        if share is None:
            return np.asarray(values[below])
        low, high = values[below], values[above]
        return np.asarray(np.minimum(low + share * (high - low), high))

    def finish(self) -> Answer:
        history = self.history
        values = self.quantiles((0.5, *self._asked))
        lists: list[Any]
        if history.form == "flat":
            lists = values[:, :, 0].tolist()
        elif history.form == "steps":
            lists = values.tolist()
        else:
            named = values.transpose(0, 2, 1).tolist()
            lists = [dict(zip(history.names or (), each, strict=True)) for each in named]
        answer: Answer = {} if history.id is None else {"id": history.id}
        answer["point"] = lists[0]
        answer["quantiles"] = dict(zip(map(str, self._asked), lists[1:], strict=True))
        if self._stamps and history.frequency:
            answer["timestamps"] = self._stamps.labels(days=history.frequency.unit != "us")
        if history.warnings:
            answer["warnings"] = history.warnings
        return answer


@lru_cache(maxsize=256)
def neighbours(asked: tuple[float, ...], own: tuple[float, ...]) -> tuple[Any, Any, Floats | None]:
    """The model's levels on each side of those asked for, and how far between them each lies."""
    places = np.interp(asked, own, np.arange(len(own)))
    below = places.astype(np.intp)
    share = (places - below)[:, None, None]
    return below, np.ceil(places).astype(np.intp), share if share.any() else None


def check_horizon(horizon: object) -> int:
    if isinstance(horizon, bool) or not isinstance(horizon, int | Integral):
        raise InputError(f"`horizon` is {brief(horizon)}. It takes a whole number of steps.")
    if not 1 <= int(horizon) <= MAX_HORIZON:
        raise InputError(f"`horizon` is {horizon}. It takes 1 to {MAX_HORIZON:,} steps.")
    return int(horizon)


def check_quantiles(asked: tuple[float, ...], own: tuple[float, ...]) -> None:
    for level in asked:
        if not (isinstance(level, float | Real) and own[0] <= level <= own[-1]):
            raise InputError(
                f"`quantiles` has {brief(level)}. This model gives {own[0]} to {own[-1]}."
            )


def check_magnitudes(history: History) -> Floats:
    """The largest size in each target; NaN for one with no value."""
    largest = np.fmax.reduce(np.abs(history.targets))
    huge = [history.channel(place) for place, size in enumerate(largest.tolist()) if size > LARGEST]
    for name, column in (*history.past.items(), *history.future.items()):
        if column.dtype != object and (np.abs(column) > LARGEST).any():
            huge.append(f"channel {brief(name)}")
    if huge:
        raise InputError(f"{huge[0]} holds a value beyond ±{LARGEST:g}. Rescale it.")
    return np.asarray(largest)


def check_history(history: History, horizon: int) -> None:
    steps, channels = history.targets.shape
    if horizon * channels > MAX_FORECAST_VALUES:
        raise InputError(
            f"{channels} channels over {horizon} steps are more than {MAX_FORECAST_VALUES:,} "
            "values. Ask for a shorter horizon, or fewer channels at a time."
        )
    if (empty := np.isnan(check_magnitudes(history))).any():
        name = history.channel(int(empty.argmax()))
        raise InputError(f"{name} has no value in its newest {steps} step(s). Give at least one.")
    for name, column in history.future.items():
        if len(column) < steps + horizon:
            raise InputError(
                f"{brief(name)} is known for {len(column) - steps} step(s) ahead, and the horizon "
                f"is {horizon}. Give one value a step in `future`; in a table, add rows with an "
                "empty target, or pass --future-file."
            )


def time_warnings(history: History, expected: Frequency | None) -> list[str]:
    if history.times is None:
        return []
    if history.frequency is None:
        return ["One timestamp shows no frequency, so the forecast has no timestamps."]
    if history.frequency == IRREGULAR:
        return ["The times are irregular. The forecast's timestamps repeat their median gap."]
    if expected is not None and history.frequency != expected:
        return [f"The steps are {history.frequency}, and the model was trained on {expected}."]
    return []

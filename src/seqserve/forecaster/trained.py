"""Runs the forecasters that `seqserve train forecaster` makes: their contract and their task."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from ..core.arrays import Array, Floats, Tensors
from ..core.frequency import parse_frequency
from ..core.panel import Columns
from ..core.record import Record
from ..core.windows import Windows, extend_rows
from ..runtime.plan import Rows, Runs
from ..task import make_wave
from .calendar import (
    NO_HOLIDAY,
    WITHOUT_CALENDAR,
    WITHOUT_HOLIDAYS,
    Holidays,
    list_countries,
)
from .covariates import (
    Covariate,
    Cycle,
    list_days,
    measure_log_gaps,
    take_static_cells,
    warn_of_cells,
)
from .spec import ForecastContract, ForecasterSpec, TrainedRows
from .task import ForecastTask

LOWER_LEVELS = (0.01, 0.025, 0.05, 0.1, 0.2, 0.25, 0.3, 0.4)
LEVELS = (*LOWER_LEVELS, 0.5, *(round(1 - level, 3) for level in reversed(LOWER_LEVELS)))
# Student's t with 5 degrees of freedom, as a share of its 0.9 quantile.
USUAL_FACTORS = (2.28, 1.742, 1.365, 1.0, 0.623, 0.492, 0.379, 0.181)
EXAMPLE_VALUES = 2000  # in a made-up item
TOKEN_STEPS = 16  # reading or forecasting this many steps costs about as much as one token
MEDIAN = LEVELS.index(0.5)
SIDES = np.sign(np.array(LEVELS) - 0.5)[:, None, None]

Factors = tuple[NonNegativeFloat, ...]


class Calibration(Record):
    """The network gives a median and a distance on each side. Quantiles lie at multiples."""

    below: Factors = Field(USUAL_FACTORS, min_length=8, max_length=8)  # from the outermost level
    above: Factors = Field(USUAL_FACTORS, min_length=8, max_length=8)
    widths: Factors = Field((1.0,), min_length=1)  # stretch equal parts of the horizon

    @property
    def factors(self) -> Floats:
        """Gives each level's factor. No distance is negative, so the quantiles never cross."""
        return np.sort([*np.negative(self.below), 0.0, *self.above])

    def stretch(self, horizon: int) -> Floats:
        return np.array(self.widths)[np.arange(horizon) * len(self.widths) // horizon]


class Profile(Record):
    """The median of a long history's newest `cycles`, each of `period` steps, as a guide."""

    period: PositiveInt
    cycles: PositiveInt
    window: PositiveInt  # the newest steps of the context, which are all that the network reads


class ForecasterContract(ForecastContract):
    """What a trained forecaster's bundle says about its inputs and its bands."""

    context: PositiveInt
    horizon: PositiveInt
    season: PositiveInt | None = None  # None: it is found in each item
    frequency: str | None = None
    columns: Columns | None = None  # None: any channels, each on its own
    mean: tuple[float, ...] = ()  # of each target in training, to measure drift
    std: tuple[PositiveFloat, ...] = ()
    past: tuple[Covariate, ...] = ()
    future: tuple[Covariate, ...] = ()
    static: tuple[Covariate, ...] = ()
    holidays: Holidays | None = None
    gap: Covariate | None = None  # the time between irregular steps, as a past covariate
    calendar: tuple[Cycle, ...] = ()
    mixed: bool = False  # the channels attend to each other
    seasonal: bool = True  # if not, the season serves only the baselines and MASE
    classical: bool = False  # it reads classical forecasts, and its band follows recent errors
    profile: Profile | None = None
    floored: bool = False  # a series that was never negative gets no negative forecast
    sparse: bool = False  # trained on many zeros: whatever it forecasts below 0 stands for 0
    log_unit: PositiveFloat | None = None  # if set, it reads asinh(value / log_unit)
    calibration: Calibration = Calibration()
    seen: TrainedRows | None = None
    example: Any = None

    @property
    def window(self) -> int:
        """The steps that the network reads."""
        return self.profile.window if self.profile else self.context

    @property
    def known(self) -> tuple[Covariate, ...]:
        """The columns of the graph's input `future`."""
        return self.future + (self.holidays.covariates if self.holidays else ())

    def scale_values(self, values: Floats) -> Floats:
        """Converts from the user's units to the scale that the model works on."""
        return np.arcsinh(values / self.log_unit) if self.log_unit else values

    def unscale_values(self, values: Floats) -> Floats:
        return np.sinh(values) * self.log_unit if self.log_unit else values

    def make_spec(self) -> ForecasterSpec:
        return ForecasterSpec(
            LEVELS,
            self.context,
            horizon=self.horizon,
            reach=self.horizon,
            backtest_forecasts=100_000,
            columns=self.columns,
            frequency=parse_frequency(self.frequency) if self.frequency else None,
            season=self.season,
            seen=self.seen,
            floored=self.floored,
            country=self.holidays.country if self.holidays else None,
            covariates={each.name: each for each in (*self.past, *self.future, *self.static)},
            training_scale=(self.mean, self.std) if self.mean else None,
        )

    def make_example(self) -> Any:
        """Makes up a history. Categories and static values are left out: they may name someone."""
        columns, season = self.columns, self.season or 1
        if not columns:
            return None
        scales = dict(zip(columns.targets, zip(self.mean, self.std, strict=True), strict=True))
        covariates = (*self.past, *self.future)
        scales |= {each.name: (each.mean, each.std) for each in covariates}
        steps = max(8, min(self.context, 4 * max(season, 12), EXAMPLE_VALUES // len(scales)))
        total = steps + (self.horizon if self.future else 0)
        period = max(season, 4)
        cells: dict[str, Sequence[float | None]] = {
            name: make_wave(total, period, mean, std / 2) for name, (mean, std) in scales.items()
        }
        cells |= {each.name: [None] * total for each in covariates if each.categories is not None}
        if len(cells) == 1 and not self.static:
            return cells[columns.targets[0]]
        item = {"values": {name: column[:steps] for name, column in cells.items()}}
        extras = {
            "future": {name: cells[name][steps:] for name in columns.future},
            "static": dict.fromkeys(each.name for each in self.static),
        }
        return item | {key: given for key, given in extras.items() if given}


class TrainedTask(ForecastTask):
    kind = "forecaster"
    Contract = ForecasterContract
    contract: ForecasterContract

    @cached_property
    def channel_tokens(self) -> int:
        return -(-(self.contract.window + self.contract.horizon) // TOKEN_STEPS)

    def probes(self) -> list[object]:
        example = self.contract.example
        return super().probes() if example is None else [example]

    def count_tokens(self, windows: Windows, horizon: int) -> Array:
        runs = -(-horizon // self.contract.horizon)
        return np.full(len(windows), runs * self.channel_tokens * windows.panel.values.shape[1])

    def check(self, windows: Windows, horizon: int) -> Windows:
        contract, lengths = self.contract, windows.lengths
        windows.warn(
            "short",
            lengths < max(3, contract.season or 0),
            lambda each: f"{lengths[each]} step(s) show little, so the band may be too narrow.",
        )
        # A covariate is compared with training's over the horizon, or else at its newest step.
        for each in contract.past:
            column = windows.panel.past[each.name]
            warn_of_cells(windows, each, column[windows.origins - 1, None], column)
        for each in contract.static:
            cells = take_static_cells(windows, each.name)[:, None]
            warn_of_cells(windows, each, cells, np.empty(0, object))
        for each in contract.future:
            cells = windows.take_covariate(each.name, horizon)
            warn_of_cells(windows, each, cells, windows.panel.future[each.name])
        return windows

    def runs(self, windows: Windows, horizon: int, allow_negative: bool = False) -> Runs[Floats]:
        reach, channels = self.contract.horizon, windows.panel.values.shape[1]
        count, width = len(windows), channels * self.channel_tokens
        steps = -(-horizon // reach) * reach
        inputs = self.make_past_inputs(windows)
        ahead = self.make_future_inputs(windows, horizon, steps)
        if self.contract.floored:
            inputs["allow_negative"] = np.full(count, allow_negative)
        if steps == reach:
            outputs = yield Rows(inputs | ahead, count, width, channels)
            return outputs["quantiles"][:, :, :horizon]

        medians, key = [], (channels, "first")
        for start in range(0, steps, reach):
            coming = {name: each[:, start : start + reach].copy() for name, each in ahead.items()}
            outputs = yield Rows(inputs | coming, count, width, key)
            medians.append(outputs["quantiles"][:, MEDIAN])
            if start == 0:
                first = outputs["quantiles"]
                if self.contract.season is None:  # its own forecasts must not change the season
                    inputs["season"], key = outputs["seasons"], (channels, "later")
            inputs = self.continue_inputs(inputs, medians[-1], coming.get("future"))
        return self.extend_band(np.concatenate(medians, axis=1), first)[:, :, :horizon]

    def make_past_inputs(self, windows: Windows) -> Tensors:
        contract, panel, lengths = self.contract, windows.panel, windows.lengths.astype(np.int32)
        steps = max(lengths.tolist())
        inputs = {"values": windows.targets(steps), "lengths": lengths}
        if contract.profile:
            inputs["values"] = bridge_long_gaps(inputs["values"], lengths, contract.window)
        if contract.season is None:
            inputs["calendar_season"] = np.full(len(windows), panel.season, np.int32)
        if contract.static:
            inputs["static"] = make_static_input(contract, windows)
        columns = [
            each.numbers(windows.take_past(panel.past[each.name], steps)) for each in contract.past
        ]
        if contract.gap:
            times = np.zeros(len(panel.values)) if panel.times is None else panel.times.instants
            columns.append(measure_log_gaps(windows.take_past(times, steps)))
        for each in contract.future:
            columns.append(each.numbers(windows.take_past(panel.future[each.name], steps)))
        if contract.holidays:
            days = windows.take_past(list_days(panel), steps)
            columns += list(np.moveaxis(flag_holidays(contract.holidays, windows, days), 2, 0))
        return inputs | ({"covariates": np.stack(columns, axis=2)} if columns else {})

    def make_future_inputs(self, windows: Windows, horizon: int, steps: int) -> Tensors:
        """Makes the inputs of what is known in advance, over `steps` that are whole runs."""
        contract, inputs = self.contract, {}
        if contract.known:
            inputs["future"] = np.full((len(windows), steps, len(contract.known)), np.nan)
            for place, each in enumerate(contract.future):
                inputs["future"][:, :horizon, place] = each.numbers(
                    windows.take_covariate(each.name, horizon)
                )
        if contract.calendar or contract.holidays:
            if following := windows.continue_times(steps):
                days = following.days
            else:
                days = np.full((len(windows), steps), np.nan)
            if contract.calendar:
                inputs["days"] = hide_dates(windows, days)
            if contract.holidays:
                flags = flag_holidays(contract.holidays, windows, days)
                inputs["future"][..., len(contract.future) :] = flags
        return inputs

    def continue_inputs(self, inputs: Tensors, median: Floats, future: Floats | None) -> Tensors:
        """Makes the next run's inputs, whose history ends with this run's forecast."""
        context, lengths = self.contract.context, inputs["lengths"]
        values, longer = extend_rows(inputs["values"], lengths, median, context)
        later = inputs | {"values": values, "lengths": longer}
        if "covariates" in inputs:
            more = np.full((*median.shape[:2], inputs["covariates"].shape[2]), np.nan)
            if future is not None:
                more[..., -future.shape[2] :] = future
            later["covariates"], _ = extend_rows(inputs["covariates"], lengths, more, context)
        return later

    def extend_band(self, medians: Floats, first: Floats) -> Floats:
        """Puts a band around the medians of all runs, [windows, steps, channels].

        `first` has the first run's quantiles, [windows, levels, reach, channels].
        Later runs read smooth forecasts and would be too sure. So the variance goes on growing as
        it did over the first run, which is right both for a random walk and for noise around a
        cycle.
        """
        contract, reach = self.contract, self.contract.horizon
        with np.errstate(over="ignore", invalid="ignore"):  # the route refuses what overflows
            own = contract.scale_values(first)
            variance = np.square(own - own[:, MEDIAN, None])
            growth = variance.mean(2, keepdims=True)
            if half := reach // 2:
                growth = (4 * (growth - variance[:, :, :half].mean(2, keepdims=True))).clip(0)
            grown = [variance + run * growth for run in range(medians.shape[1] // reach)]
            offsets = SIDES * np.sqrt(np.concatenate(grown, axis=2))
            rolled = contract.unscale_values(contract.scale_values(medians)[:, None] + offsets)
        rolled[:, :, :reach] = first
        return np.sort(rolled, axis=1)


def bridge_long_gaps(values: Floats, lengths: Array, window: int) -> Floats:
    """Moves a channel's newest value up to the network's window, if that would hold none."""
    if not np.isnan(values[np.arange(len(values)), lengths - 1]).any():
        return values
    steps = np.arange(values.shape[1])[:, None]
    newest = np.where(~np.isnan(values) & (steps < lengths[:, None, None]), steps, 0).max(1)
    item, channel = np.nonzero(newest < (lengths - window)[:, None])
    values = values.copy()
    values[item, lengths[item] - window, channel] = values[item, newest[item, channel], channel]
    return values


def hide_dates(windows: Windows, days: Floats) -> Floats:
    """Hides the dates of daily series that have lost their calendar, or it would count twice."""
    panel = windows.panel
    if not (WITHOUT_CALENDAR in panel.static and 1 <= panel.step_days < 7):
        return days
    return np.where(panel.static[WITHOUT_CALENDAR][windows.series, None], np.nan, days)


def flag_holidays(holidays: Holidays, windows: Windows, days: Floats) -> Floats:
    """Makes the columns of each series' own country. One that has lost its holidays gets none."""
    static, columns = windows.panel.static, holidays.columns(days)
    countries = list_countries(windows, own := holidays.country.upper())
    for country in set(countries.tolist()) - {own}:
        other = holidays.model_copy(update={"country": country})
        columns[countries == country] = other.columns(days[countries == country])
    if WITHOUT_HOLIDAYS in static:
        columns[static[WITHOUT_HOLIDAYS][windows.series]] = NO_HOLIDAY
    return columns


def make_static_input(contract: ForecasterContract, windows: Windows) -> Floats:
    """Makes the graph's input `static`, [windows, columns]."""
    return np.column_stack(
        [each.numbers(take_static_cells(windows, each.name)) for each in contract.static]
    )

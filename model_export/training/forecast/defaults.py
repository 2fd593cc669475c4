"""A forecaster's contract, sizes and training length, from its training part alone."""

import math
from typing import Literal

import numpy as np
from pydantic import Field, PositiveInt

from seqserve.core.arrays import Array, Floats
from seqserve.core.errors import InputError
from seqserve.core.frequency import IRREGULAR
from seqserve.core.panel import Panel
from seqserve.core.record import Record
from seqserve.forecaster.calendar import describe_holidays
from seqserve.forecaster.covariates import (
    CYCLE_DAYS,
    Covariate,
    Cycle,
    describe_covariate,
    describe_static,
    list_days,
    measure_step_gaps,
    take_static_values,
)
from seqserve.forecaster.trained import ForecasterContract, Profile

from ...blocks import EncoderConfig
from ...graph.forecaster import ForecasterFraming
from ...models.forecaster import ForecasterConfig, HeadName
from ..job import Settings, TrainingConfig, override
from .data import ForecastData

MAX_CONTEXT = 16_384
MAX_DECODED = 128  # patches, since the graph unrolls them
TOKENS = 14
SHORT_CONTEXT, SHORT_TOKENS = 168, 5  # up to so many steps, a smaller network does as well
WHOLE_STEPS = 120  # a series up to this long is read whole
SMALL_FILE = 5000  # values
LARGE_FILE, LARGE_WINDOWS = 150_000, 400  # in values and in windows: a wider model then pays
STEP_NETWORK = 32  # its width
FEWEST_CYCLES = 3  # of a calendar cycle in training; fewer would be learned by heart
PROFILE_WEEKS, PROFILE_SEASONS = 8, 28
SPARSE_SHARE = 0.1  # of the values that are 0


class ModelSettings(Record):
    """The `[model]` table."""

    head: HeadName = "linear"
    patch: PositiveInt | None = None  # steps in one token
    channels: Literal["independent", "mixed"] = "independent"
    dropout: float | None = Field(None, ge=0, lt=1)
    covariates: bool = True
    calendar: bool = True
    scale: Literal["auto", "linear", "log"] = "auto"
    refit: bool = True  # on the validation part too, at the end


def is_large(values: int, window: int) -> bool:
    return values > max(LARGE_FILE, LARGE_WINDOWS * window) and window > SHORT_CONTEXT


def has_step_network(values: int, contract: ForecasterContract) -> bool:
    return contract.profile is not None and values > SMALL_FILE


def choose_training(values: int, contract: ForecasterContract) -> TrainingConfig:
    """Chooses the training settings. A small file gets fewer steps, since it is soon overfitted.

    Much of a step's time does not depend on its batch, so short windows come in large ones.
    """
    if is_large(values, contract.window):
        epochs, size, rate = 6, 128, 3e-3
    elif has_step_network(values, contract):  # which leaves the Transformer little to learn
        epochs, size, rate = 3, 128, 2e-3
    elif values <= SMALL_FILE:
        epochs, size, rate = 6, 64, 1e-3
    else:
        epochs, size, rate = 6, 256 if contract.window <= SHORT_CONTEXT else 128, 2e-3
    return TrainingConfig(
        epochs=epochs, batch_size=size, learning_rate=rate, weight_decay=0.05, patience=4
    )


def choose_window(usual: int, season: int, horizon: int) -> int:
    """Chooses two weeks of a daily cycle, and at most half of a usual series unless that is short.

    The classical forecasts of a short series need all of it.
    """
    longest = max(720, min(8 * season, 2048))
    wanted = min(max(TOKENS * season, 2 * horizon, 96), longest)
    return max(min(wanted, max(usual // 2, min(usual, WHOLE_STEPS))), 2 * season, 8)


def choose_profile(steps: int, window: int, season: int, step_days: float) -> Profile:
    """Chooses the cycles of the median profile within `steps`: weeks, or days, or seasons."""
    if not step_days:  # without dates, a season such as 24 or 96 is taken for a day
        step_days = 1 if season % 24 else 1 / season
    for days in (7, 1):
        period = round(days / step_days)
        if season < period <= steps // FEWEST_CYCLES and period % season == 0:
            return Profile(period=period, cycles=min(steps // period, PROFILE_WEEKS), window=window)
    cycles = min(max(steps // season, 1), PROFILE_SEASONS)
    return Profile(period=season, cycles=cycles, window=window)


def choose_patch(context: int, horizon: int, season: int) -> int:
    """Chooses the steps in a token: whole seasons where that gives a fair number of tokens."""
    if context <= SHORT_CONTEXT:
        steps = max(2, math.ceil(context / SHORT_TOKENS), math.ceil(horizon / 64))
        return season * math.ceil(steps / season) if 3 * season <= context else steps
    if 4 <= season <= 48 and 3 <= context / season <= 32 and horizon <= 64 * season:
        return season
    return max(2, math.ceil(context / TOKENS), math.ceil(horizon / 64))


def choose_calendar_cycles(panel: Panel, horizon: int) -> tuple[Cycle, ...]:
    """Chooses the cycles that the steps resolve, and that training goes through several times."""
    times = panel.take(np.array([panel.lengths.argmax()])).times
    if times is None or not times.dated or len(times) < 2:
        return ()
    days = np.diff(times.wall) / np.timedelta64(1, "D")
    step, span = np.median(days), days.sum()
    if panel.frequency == IRREGULAR:  # the coming times can only be guessed
        step *= 3 * horizon
    return tuple(
        name for name, length in CYCLE_DAYS.items() if 3 * step <= length <= span / FEWEST_CYCLES
    )


def make_contract(data: ForecastData, model: ModelSettings) -> ForecasterContract:
    """Makes the contract from the training part alone, so that nothing later shapes the model."""
    panel, columns, horizon, season = data.training, data.columns, data.horizon, data.season
    lengths = data.cuts.validation - data.panel.starts
    usual = int(np.quantile(lengths, 0.5, weights=lengths, method="inverted_cdf"))  # of all steps
    context = window = data.asked.context or choose_window(usual, season, horizon)
    if not 2 <= context <= MAX_CONTEXT:
        raise InputError(f"The context is {context:,} steps. It takes 2 to {MAX_CONTEXT:,}.")
    frequency = panel.frequency
    targets = list(map(describe_covariate, columns.targets, panel.values.T))
    past = [name for name in columns.past if name not in columns.static]
    static = {
        n: take_static_values(panel.past[n], panel.starts, panel.stops) for n in columns.static
    }
    country, step_days = data.asked.holidays, frequency.days if frequency else 0
    season, profile = season if season < window else 1, None
    if usual > WHOLE_STEPS:
        steps = data.asked.context or min(usual, MAX_CONTEXT)
        profile = choose_profile(steps, window, season, step_days)
        context = max(window, profile.period * profile.cycles)
    return ForecasterContract(
        context=context,
        horizon=horizon,
        season=season,
        profile=profile,
        frequency=frequency and str(frequency),
        columns=columns,
        mean=tuple(each.mean for each in targets),
        std=tuple(each.std for each in targets),
        past=tuple(describe_covariate(name, panel.past[name]) for name in past),
        static=tuple(describe_static(*each) for each in static.items()),
        holidays=describe_holidays(country, list_days(panel), step_days) if country else None,
        future=tuple(describe_covariate(name, panel.future[name]) for name in columns.future),
        gap=describe_covariate("", measure_step_gaps(panel)) if frequency == IRREGULAR else None,
        calendar=choose_calendar_cycles(panel, horizon) if model.calendar else (),
        mixed=model.channels == "mixed" and len(targets) > 1,
        classical=True,
        floored=not data.asked.allow_negative,
        sparse=not data.asked.allow_negative
        and np.count_nonzero(panel.values == 0) > SPARSE_SHARE * data.training_values,
    )


def update_ranges(contract: ForecasterContract, panel: Panel, stops: Array) -> ForecasterContract:
    """Gives each covariate the range that it has in the rows up to `stops`."""
    seen = panel.cut_series(panel.starts, stops)
    columns = seen.past | seen.future

    def update_range(covariate: Covariate) -> Covariate:
        found = describe_covariate(covariate.name, columns[covariate.name])
        return override(covariate, {"range": found.range})

    kinds = ("past", "static", "future")
    return override(
        contract, {kind: tuple(map(update_range, getattr(contract, kind))) for kind in kinds}
    )


def design_network(
    contract: ForecasterContract, values: int, model: ModelSettings, settings: Settings
) -> ForecasterConfig:
    """Chooses the network's sizes. `values` counts those in the training part."""
    context, horizon = contract.window, contract.horizon
    patch = min(model.patch or choose_patch(context, horizon, contract.season or 1), context)
    large = is_large(values, context)
    width, layers = 64 if large else 32, 2 if context > SHORT_CONTEXT else 1
    encoder = EncoderConfig(
        width=width, heads=2, ff_width=2 * width, layers=layers, dropout=0, positions="learned"
    )
    fixed = {"max_tokens": -(-context // patch), "channel_attention": contract.mixed}
    for name in fixed.keys() & settings["encoder"].keys():
        raise InputError(f"`{name}` follows from --context, and `patch` and `channels` in [model].")
    framing = ForecasterFraming(contract)
    config = ForecasterConfig(
        encoder=override(encoder, settings["encoder"] | fixed),
        context=context,
        horizon=horizon,
        patch=patch,
        head=model.head,
        dropout=(0.1 if values > LARGE_FILE else 0.3) if model.dropout is None else model.dropout,
        channels=max(1, len(contract.mean)),
        covariate_features=framing.covariate_features,
        static_features=len(framing.static_tracks),
        future_features=framing.future_features,
        step_network=STEP_NETWORK * has_step_network(values, contract),
    )
    if config.head == "decoder" and config.patches > MAX_DECODED:
        raise InputError(
            f"The decoder makes up to {MAX_DECODED} patches, and this horizon has "
            f"{config.patches}. Raise `patch` in [model], or choose another head."
        )
    return config


def use_log_scale(contract: ForecasterContract, values: Floats) -> ForecasterContract | None:
    """Gives the contract on a log scale, or None if no value is positive.

    Positive covariates that are known in advance go with it, so a slope is an elasticity.
    """
    positive = values[values > 0]
    if not len(positive):
        return None

    def mark_log(covariate: Covariate) -> Covariate:
        return override(covariate, {"log": bool(covariate.range and covariate.range[0] > 0)})

    future = tuple(map(mark_log, contract.future))
    return override(contract, {"log_unit": float(positive.min()), "future": future})

"""Scaling and patching before Chronos and `zero-shot`, and unscaling after them."""

import json
from typing import Any

import numpy as np

from seqserve.core.arrays import Tensors
from seqserve.forecaster.chronos import DEFAULT_HORIZON, ChronosContract
from seqserve.forecaster.zero_shot import ZeroShotContract

from .blend import BLEND_INPUTS, apply_blend, choose_seasons
from .builder import Port, Shape, Size, Value, arange, concat, operator
from .classical import HUGE, NEGATIVE_INPUT, WINDOW, floor_at_zero, forecast_classically
from .framing import Framing, Inner, Named, declare_series_inputs
from .guides import inverse_sinh

FLAT_SCALE = 1e-5  # of a history that never changes
LARGEST_SCALED = 1e30  # fits a float32; a covariate's future can lie at any distance
# The network's inputs, in the order that `make_patches` gives them.
TOKEN_INPUTS = ("patches", "observed", "lengths", "separator", "groups", "queries")


def take_steps(x: Value, steps: Value, wanted: Value) -> Value:
    """Takes each channel's `steps` [rows, n] of x [batch, steps, channels]; NaN unless `wanted`."""
    flat = x.transpose(0, 2, 1).reshape(-1).pad(1, value=np.nan)
    return flat[wanted.where(steps.count(0)[:, None] * x.size(1) + steps, -1)]


def count_future_steps(x: Value, future: Value | None, horizon: Size) -> Value:
    """Counts the steps of `future` as int64 [1], or gives `horizon` if it is absent or empty."""
    usual = x.graph.join_sizes(horizon)
    return (future.size(0) > 0).where(future.size(1), usual) if future else usual


def fit_scaling(history: Value) -> tuple[Value, Value]:
    """Finds the mean and standard deviation of each row's known values; 0 and 1 if it has none."""
    top = history.fill_missing(-HUGE).max()
    centre = top + (history - top).mean_seen()  # exact for a flat history
    distances = history - centre
    scale, some = (distances * distances).mean_seen().sqrt(), history.mark_seen().sum() > 0
    return some.where(centre, 0), some.where(scale.equals(0).where(FLAT_SCALE, scale), 1)


@operator("ChronosPatchesV1")
def make_patches(
    values: Value,
    lengths: Value,
    future: Value | None,
    *,
    context: int,
    patch: int,
    horizon: int,
    time_scale: int,
    arcsinh: int,
) -> list[Value]:
    """Makes `TOKEN_INPUTS` with a row for each channel, then each one's centre and scale.

    A row holds the newest `context` steps, the separator, and the steps of the future. Chronos-Bolt
    has `horizon` and `time_scale` 0: no tokens for the future, and no times in its patches.
    """

    def by_token(x: Value) -> Value:
        return x.cast(np.float32).reshape(0, -1, patch)

    per_item = values.size(0), values.size(2)
    groups = values.count(0)[:, None].expand(*per_item).reshape(-1)
    ends = lengths.cast(np.int64)[groups, None]  # [rows, 1]
    kept, steps_ahead = ends.at_most(context), count_future_steps(values, future, horizon)
    past, ahead = ((steps + patch - 1) // patch for steps in (kept, steps_ahead.squeeze()))
    own_tokens = past + 1 + ahead
    most = own_tokens.op("ReduceMax", keepdims=0)
    tokens, places = arange(most), arange(most * patch)

    offsets = places - past * patch  # [rows, places]: steps from the start of the separator
    in_history = (offsets < 0) & (offsets >= -kept)
    raw = take_steps(values, ends + offsets, in_history)
    centre, scale = fit_scaling(raw)
    later = offsets - patch  # from the start of the future
    if future:
        in_future = (later >= 0) & (later < count_future_steps(values, future, 0))
        raw = in_history.where(raw, take_steps(future, later, in_future))

    missing = raw.is_missing()
    scaled = missing.where(0, (raw - centre) / scale).clip(-LARGEST_SCALED, LARGEST_SCALED)
    known = by_token(~missing)
    features = [by_token(inverse_sinh(scaled) if arcsinh else scaled), known]
    if time_scale:
        times = (places < own_tokens * patch).where((later < 0).where(offsets, later), 0)
        features.insert(0, by_token(times.cast() / time_scale))
    observed = (known.max().squeeze(2) > 0) | ((tokens >= past) & (tokens < own_tokens))
    indices = own_tokens.squeeze(1), past.squeeze(1), groups, past + 1 + arange(ahead)
    scaling = concat([centre, scale]).reshape(*per_item, 2)
    return [concat(features), observed, *(each.cast(np.int32) for each in indices), scaling]


@operator("ChronosQuantilesV1")
def unscale_quantiles(
    x: Value, scaling: Value, future: Value | None, *, levels: int, horizon: int, arcsinh: int
) -> list[Value]:
    """Turns x [rows, tokens, levels * patch] into the user's [batch, levels, horizon, channels].

    The first output is sorted over the levels, and the second is as the network gave it.
    """
    x = x.reshape(0, 0, levels, -1).transpose(0, 2, 1, 3).reshape(scaling.shape(end=2), levels, -1)
    x = x[..., : count_future_steps(x, future, horizon)].cast()
    x = (x.exp() - (-x).exp()) / 2 if arcsinh else x
    centre, scale = scaling[..., None].split(2, 2)
    paths = (x * scale + centre).transpose(0, 2, 3, 1)
    return [paths.top(levels, axis=1, largest=0)[0], paths]


class ChronosFraming(Framing):
    def __init__(self, contract: ChronosContract) -> None:
        self.contract, self.bolt = contract, contract.family == "bolt"
        self.horizon = contract.horizon if self.bolt else min(contract.horizon, DEFAULT_HORIZON)
        self.inputs = declare_series_inputs("channels")
        if not self.bolt:
            shape = ["future_batch", "future_steps", "future_channels"]
            self.inputs["future"] = Port(np.float64, shape, default=np.zeros((0, 0, 0)))
        steps = contract.horizon if self.bolt else "horizon"
        forecast: Shape = ["batch", len(contract.quantiles), steps, "channels"]
        self.outputs = {"quantiles": forecast, "paths": forecast}
        if contract.floored:
            self.inputs |= NEGATIVE_INPUT
        if contract.blend:
            self.inputs |= BLEND_INPUTS
            self.outputs["mean"] = ["batch", steps, "channels"]
        self.metadata = {"levels": json.dumps(contract.quantiles)}

    def frame(self, inputs: Named) -> tuple[Named, Any]:
        """Makes the network's inputs, and each channel's centre and scale: [batch, channels, 2]."""
        contract = self.contract
        *tokens, scaling = make_patches(
            inputs["values"],
            inputs["lengths"],
            inputs.get("future"),
            context=contract.context,
            patch=contract.patch,
            horizon=0 if self.bolt else self.horizon,
            time_scale=0 if self.bolt else contract.time_scale,
            arcsinh=int(contract.arcsinh),
        )
        return dict(zip(TOKEN_INPUTS, tokens, strict=True)), scaling

    def forecast(self, network: Inner, inputs: Named) -> list[Any]:
        """Gives the network's own quantiles in the user's units: sorted, and as they came."""
        tokens, scaling = self.frame(inputs)
        return unscale_quantiles(
            network(tokens)["quantiles"],
            scaling,
            inputs.get("future"),
            levels=len(self.contract.quantiles),
            horizon=self.horizon,
            arcsinh=int(self.contract.arcsinh),
        )

    def wrap_network(self, network: Inner, inputs: Named) -> Named:
        quantiles, paths = self.forecast(network, inputs)
        contract, outputs = self.contract, {"quantiles": quantiles}
        if contract.blend:
            both = apply_blend(inputs, quantiles, contract.quantiles)
            outputs["quantiles"], outputs["mean"] = both
        if contract.floored:
            history, allowed = (inputs["values"], inputs["lengths"]), inputs["allow_negative"]
            for name, each in outputs.items():
                (outputs[name],) = floor_at_zero(*history, each, allowed, context=contract.context)
        return outputs | {"paths": paths}

    def in_network_units(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        _, scaling = self.frame(self.with_defaults(inputs))
        centre, scale = np.moveaxis(scaling[:, None, None], -1, 0)
        scale = np.maximum(scale, 1e-9 * np.abs(centre))  # float64 holds no finer detail
        names = (name for name in ("paths", "quantiles") if name in self.outputs)
        scaled = {name: (outputs[name] - centre) / scale for name in names}
        return {name: np.arcsinh(y) if self.contract.arcsinh else y for name, y in scaled.items()}


DAMPED = 1  # its place among the classical methods
GUIDE_BACKTEST = 16  # recent steps on which the guide's error is measured
WIDEST_BAND = 6  # in such errors; a normal 80% band spans 3.2


# These two do too little work to need kernels.
@operator("FillFutureV1")
def fill_future(
    classical: Value, errors: Value, seasons: Value, future: Value, small: Value
) -> list[Value]:
    """Gives `future` [batch, steps, channels], or with `small` the guide in its place.

    The guide is damped smoothing's forecast, from `classical` [batch, methods, default horizon,
    channels]. Past that horizon it repeats its last step. The second output has the same shape:
    the widest 80% band that `trim_band` allows. The third is float32 [batch]: 1 where nothing is
    known of the future, and otherwise 0.
    """
    reach, small = classical.size(2), small[0]
    places = arange(count_future_steps(future, future, reach).squeeze()).at_most(reach - 1)
    guide, error = (each[:, DAMPED][:, places] for each in (classical, errors))
    given = future.pad(*(guide.shape() - future.shape()).split(3, 0), value=np.nan)
    widest = (small & (seasons > 1)[:, None]).where(error * WIDEST_BAND, np.inf)
    unknown = given.is_missing().cast(np.float32).op("ReduceMin", [1, 2], keepdims=0)
    return [small.where(guide, given), widest, unknown]


@operator("TrimBandV1")
def trim_band(quantiles: Value, guide: Value, widest: Value, *, low: int, high: int) -> list[Value]:
    """Draws the quantiles towards the guide, where their 80% band is wider than `widest`.

    The small network takes a clean cycle for noise, while the guide's errors show that it is not.
    """
    band = quantiles[:, high] - quantiles[:, low]
    too_wide = band > widest
    share = too_wide.where(widest / band, 1)
    return [quantiles * share[:, None] + too_wide.where(guide * (1 - share), 0)[:, None]]


class ZeroShotFraming(ChronosFraming):
    """Chronos-2's framing. With the input `small`, the future's tokens hold a classical guide."""

    def __init__(self, contract: ZeroShotContract) -> None:
        super().__init__(contract)
        self.inputs["small"] = Port(np.bool_, ["small_batch"], default=np.zeros(1, np.bool_))
        self.outputs["seasons"] = ["batch", "channels"]
        del self.outputs["paths"]

    def add_guide(self, inputs: Named) -> Named:
        """Adds the seasons and the outputs of `fill_future`, unless they are there."""
        if "seasons" in inputs:
            return inputs
        seasons = choose_seasons(inputs)
        sizes = {"window": WINDOW, "horizon": self.horizon, "backtest": GUIDE_BACKTEST}
        classical = forecast_classically(inputs["values"], inputs["lengths"], seasons, **sizes)
        filled = fill_future(*classical, seasons, inputs["future"], inputs["small"])
        names = "future", "widest", "unknown"
        return {**inputs, "seasons": seasons, **dict(zip(names, filled, strict=True))}

    def frame(self, inputs: Named) -> tuple[Named, Any]:
        inputs = self.add_guide(inputs)
        tokens, scaling = super().frame(inputs)
        return tokens | {name: inputs[name] for name in ("small", "unknown")}, scaling

    def forecast(self, network: Inner, inputs: Named) -> list[Any]:
        quantiles, paths = super().forecast(network, inputs)
        low, high = map(self.contract.quantiles.index, (0.1, 0.9))
        operands = quantiles, inputs["future"], inputs["widest"]
        return [*trim_band(*operands, low=low, high=high), paths]

    def wrap_network(self, network: Inner, inputs: Named) -> Named:
        inputs = self.add_guide(inputs)
        return super().wrap_network(network, inputs) | {"seasons": inputs["seasons"]}

"""Scaling and patching before Chronos and `zero-shot`, and unscaling after them."""

import json
from collections.abc import Mapping

import numpy as np

from seqserve.core.arrays import Tensors
from seqserve.forecaster.chronos import DEFAULT_HORIZON, ChronosContract
from seqserve.forecaster.zero_shot import ZeroShotContract

from .blend import BLEND_INPUTS, apply_blend, choose_seasons
from .builder import ONE, ZERO, Builder, Operator, Port, Value
from .classical import CLASSICAL_FORECASTS, FLOOR, NEGATIVE_INPUT, WINDOW
from .framing import Call, Framing, Inner, T, declare_series_inputs

FLAT_SCALE = np.float64(1e-5)  # of a history that never changes
LARGEST_SCALED = np.float64(1e30)  # fits a float32; a covariate's future can lie at any distance
# The network's inputs, in the order that `make_patches` gives them.
TOKEN_INPUTS = ("patches", "observed", "lengths", "separator", "groups", "queries")


def take_steps(g: Builder, x: Value, steps: Value, wanted: Value) -> Value:
    """Takes each channel's `steps` [rows, n] of x [batch, steps, channels]; NaN unless `wanted`."""
    flat = g.op("Reshape", g.op("Transpose", x, perm=[0, 2, 1]), [-1])
    starts = g.op("Unsqueeze", g.op("Mul", g.count(steps, 0), g.size(x, 1)), [1])
    places = g.op("Where", wanted, g.op("Add", starts, steps), -1)
    return g.op("Gather", g.op("Concat", flat, np.array([np.nan]), axis=0), places)


def count_future_steps(g: Builder, future: Value | None, horizon: int) -> Value:
    """Counts the steps of `future` as int64 [1], or gives `horizon` if it is absent or empty."""
    if future is None:
        return g.constant([horizon])
    return g.op("Where", g.op("Greater", g.size(future, 0), 0), g.size(future, 1), [horizon])


def fit_scaling(g: Builder, history: Value) -> tuple[Value, Value]:
    """Finds the mean and standard deviation of each row's known values; 0 and 1 if it has none."""
    op = g.op
    missing = op("IsNaN", history)
    counts = op("ReduceSum", op("Where", missing, ZERO, ONE), [1])

    def average(x: Value) -> Value:
        return op("Div", op("ReduceSum", op("Where", missing, ZERO, x), [1]), counts)

    top = op("ReduceMax", op("Where", missing, np.finfo(np.float64).min, history), [1])
    centre = op("Add", top, average(op("Sub", history, top)))  # exact for a flat history
    distances = op("Sub", history, centre)
    scale = op("Sqrt", average(op("Mul", distances, distances)))
    scale = op("Where", op("Equal", scale, ZERO), FLAT_SCALE, scale)
    some = op("Greater", counts, ZERO)
    return op("Where", some, centre, ZERO), op("Where", some, scale, ONE)


def inverse_sinh(g: Builder, x: Value) -> Value:
    """Computes asinh in float64, which ONNX Runtime's own Asinh does not take."""
    root = g.op("Sqrt", g.op("Add", g.op("Mul", x, x), ONE))
    size = g.op("Log", g.op("Add", g.op("Abs", x), root))
    return g.op("Where", g.op("Less", x, ZERO), g.op("Neg", size), size)


def make_patches(
    g: Builder,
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
    op = g.op

    def patches_for(steps: Value) -> Value:
        return op("Div", op("Add", steps, patch - 1), patch)

    def by_token(x: Value) -> Value:
        return op("Reshape", g.cast(x, np.float32), [0, -1, patch])

    per_item = op("Concat", g.size(values, 0), g.size(values, 2), axis=0)
    items = op("Expand", op("Unsqueeze", g.count(values, 0), [1]), per_item)
    groups = op("Reshape", items, [-1])
    ends = op("Unsqueeze", op("Gather", g.cast(lengths, np.int64), groups), [1])  # [rows, 1]
    kept, steps_ahead = op("Min", ends, context), count_future_steps(g, future, horizon)
    past, ahead = patches_for(kept), op("Squeeze", patches_for(steps_ahead))
    own_tokens = op("Add", past, op("Add", ahead, 1))
    tokens = op("Range", 0, op("ReduceMax", own_tokens, keepdims=0), 1)

    # [rows, tokens * patch]: each place's step, counted from the start of the separator.
    places = op("Range", 0, op("Mul", op("Size", tokens), patch), 1)
    offsets = op("Sub", places, op("Mul", past, patch))
    in_history = op("And", op("Less", offsets, 0), op("GreaterOrEqual", offsets, op("Neg", kept)))
    raw = take_steps(g, values, op("Add", ends, offsets), in_history)
    centre, scale = fit_scaling(g, raw)
    later = op("Sub", offsets, patch)  # counted from the start of the future
    if future:
        given = op("Mul", g.size(future, 1), op("Min", g.size(future, 0), 1))  # 0 without rows
        in_future = op("And", op("GreaterOrEqual", later, 0), op("Less", later, given))
        raw = op("Where", in_history, raw, take_steps(g, future, later, in_future))

    missing = op("IsNaN", raw)
    scaled = op("Where", missing, ZERO, op("Div", op("Sub", raw, centre), scale))
    scaled = op("Clip", scaled, -LARGEST_SCALED, LARGEST_SCALED)
    known = by_token(op("Not", missing))
    features = [by_token(inverse_sinh(g, scaled) if arcsinh else scaled), known]
    if time_scale:
        times = op("Where", op("Less", later, 0), offsets, later)
        times = op("Where", op("Less", places, op("Mul", own_tokens, patch)), times, 0)
        features.insert(0, by_token(op("Div", g.cast(times, np.float64), np.float64(time_scale))))
    after_history = op("And", op("GreaterOrEqual", tokens, past), op("Less", tokens, own_tokens))
    observed = op("Or", op("Greater", op("ReduceMax", known, [2], keepdims=0), 0.0), after_history)
    queries = op("Add", op("Add", past, 1), op("Range", 0, ahead, 1))
    indices = op("Squeeze", own_tokens, [1]), op("Squeeze", past, [1]), groups, queries
    scaling = op(
        "Reshape", op("Concat", centre, scale, axis=1), op("Concat", per_item, [2], axis=0)
    )
    patches = op("Concat", *features, axis=2)
    return [patches, observed, *(g.cast(each, np.int32) for each in indices), scaling]


def unscale_quantiles(
    g: Builder,
    x: Value,
    scaling: Value,
    future: Value | None,
    *,
    levels: int,
    horizon: int,
    arcsinh: int,
) -> list[Value]:
    """Turns x [rows, tokens, levels * patch] into the user's [batch, levels, horizon, channels].

    The first output is sorted over the levels, and the second is as the network gave it.
    """
    op = g.op
    x = op("Transpose", op("Reshape", x, [0, 0, levels, -1]), perm=[0, 2, 1, 3])
    x = op("Reshape", x, op("Concat", op("Shape", scaling, end=2), [levels, -1], axis=0))
    x = g.cast(op("Slice", x, [0], count_future_steps(g, future, horizon), [3]), np.float64)
    if arcsinh:
        x = op("Div", op("Sub", op("Exp", x), op("Exp", op("Neg", x))), np.float64(2))
    centre, scale = g.node("Split", [op("Unsqueeze", scaling, [3])], 2, axis=2, num_outputs=2)
    paths = op("Transpose", op("Add", op("Mul", x, scale), centre), perm=[0, 2, 3, 1])
    quantiles, _ = g.node("TopK", [paths, [levels]], 2, axis=1, largest=0)
    return [quantiles, paths]


CHRONOS_PATCHES = Operator("ChronosPatchesV1", make_patches)
CHRONOS_QUANTILES = Operator("ChronosQuantilesV1", unscale_quantiles)


class ChronosFraming(Framing):
    def __init__(self, contract: ChronosContract) -> None:
        self.contract, self.bolt = contract, contract.family == "bolt"
        self.horizon = contract.horizon if self.bolt else min(contract.horizon, DEFAULT_HORIZON)
        self.inputs = declare_series_inputs("channels")
        if not self.bolt:
            shape = ["future_batch", "future_steps", "future_channels"]
            self.inputs["future"] = Port(np.float64, shape, default=np.zeros((0, 0, 0)))
        steps = contract.horizon if self.bolt else "horizon"
        forecast = Port(np.float64, ["batch", len(contract.quantiles), steps, "channels"])
        self.outputs = {"quantiles": forecast, "paths": forecast}
        if contract.floored:
            self.inputs |= NEGATIVE_INPUT
        if contract.blend:
            self.inputs |= BLEND_INPUTS
            self.outputs["mean"] = Port(np.float64, ["batch", steps, "channels"])
        self.metadata = {"levels": json.dumps(contract.quantiles)}

    def frame(self, call: Call[T], inputs: Mapping[str, T]) -> tuple[dict[str, T], T]:
        """Makes the network's inputs, and each channel's centre and scale: [batch, channels, 2]."""
        contract = self.contract
        *tokens, scaling = call(
            CHRONOS_PATCHES,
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

    def forecast(self, call: Call[T], network: Inner[T], inputs: Mapping[str, T]) -> list[T]:
        """Gives the network's own quantiles in the user's units: sorted, and as they came."""
        tokens, scaling = self.frame(call, inputs)
        return call(
            CHRONOS_QUANTILES,
            network(tokens)["quantiles"],
            scaling,
            inputs.get("future"),
            levels=len(self.contract.quantiles),
            horizon=self.horizon,
            arcsinh=int(self.contract.arcsinh),
        )

    def wrap_network(
        self, call: Call[T], network: Inner[T], inputs: Mapping[str, T]
    ) -> dict[str, T]:
        quantiles, paths = self.forecast(call, network, inputs)
        contract, outputs = self.contract, {"quantiles": quantiles}
        if contract.blend:
            both = apply_blend(call, inputs, quantiles, contract.quantiles)
            outputs["quantiles"], outputs["mean"] = both
        if contract.floored:
            history, allowed = (inputs["values"], inputs["lengths"]), inputs["allow_negative"]
            for name, each in outputs.items():
                (outputs[name],) = call(FLOOR, *history, each, allowed, context=contract.context)
        return outputs | {"paths": paths}

    def in_network_units(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        _, scaling = self.frame(Operator.run, self.with_defaults(inputs))
        centre, scale = np.moveaxis(scaling[:, None, None], -1, 0)
        scale = np.maximum(scale, 1e-9 * np.abs(centre))  # float64 holds no finer detail
        names = (name for name in ("paths", "quantiles") if name in self.outputs)
        scaled = {name: (outputs[name] - centre) / scale for name in names}
        return {name: np.arcsinh(y) if self.contract.arcsinh else y for name, y in scaled.items()}


DAMPED = 1  # its place among the classical methods
GUIDE_BACKTEST = 16  # recent steps on which the guide's error is measured
WIDEST_BAND = np.float64(6)  # in such errors; a normal 80% band spans 3.2


def fill_future(
    g: Builder, classical: Value, errors: Value, seasons: Value, future: Value, small: Value
) -> list[Value]:
    """Gives `future` [batch, steps, channels], or with `small` the guide in its place.

    The guide is damped smoothing's forecast, from `classical` [batch, methods, default horizon,
    channels]. Past that horizon it repeats its last step. The second output has the same shape:
    the widest 80% band that `trim_band` allows. The third is float32 [batch]: 1 where nothing is
    known of the future, and otherwise 0.
    """
    op, reach, small = g.op, g.size(classical, 2), g.op("Gather", small, 0)
    steps = op("Where", op("Greater", g.size(future, 0), 0), g.size(future, 1), reach)
    places = op("Min", op("Range", 0, op("Squeeze", steps), 1), op("Sub", reach, 1))
    guide, error = (
        op("Gather", op("Gather", each, DAMPED, axis=1), places, axis=1)
        for each in (classical, errors)
    )
    lacking = op("Sub", op("Shape", guide), op("Shape", future))
    given = op("Pad", future, op("Concat", [0, 0, 0], lacking, axis=0), np.float64(np.nan))
    trimmed = op("And", small, op("Unsqueeze", op("Greater", seasons, np.int32(1)), [1]))
    widest = op("Where", trimmed, op("Mul", error, WIDEST_BAND), np.float64(np.inf))
    unknown = op("ReduceMin", g.cast(op("IsNaN", given), np.float32), [1, 2], keepdims=0)
    return [op("Where", small, guide, given), widest, unknown]


def trim_band(
    g: Builder, quantiles: Value, guide: Value, widest: Value, *, low: int, high: int
) -> list[Value]:
    """Draws the quantiles towards the guide, where their 80% band is wider than `widest`.

    The small network takes a clean cycle for noise, while the guide's errors show that it is not.
    """
    op = g.op
    band = op("Sub", op("Gather", quantiles, high, axis=1), op("Gather", quantiles, low, axis=1))
    too_wide = op("Greater", band, widest)
    share = op("Where", too_wide, op("Div", widest, band), ONE)
    shift = op("Where", too_wide, op("Mul", guide, op("Sub", ONE, share)), ZERO)
    share, shift = (op("Unsqueeze", each, [1]) for each in (share, shift))
    return [op("Add", op("Mul", quantiles, share), shift)]


# These two do too little work to need kernels.
FILL_FUTURE = Operator("FillFutureV1", fill_future)
TRIM_BAND = Operator("TrimBandV1", trim_band)


class ZeroShotFraming(ChronosFraming):
    """Chronos-2's framing. With the input `small`, the future's tokens hold a classical guide."""

    def __init__(self, contract: ZeroShotContract) -> None:
        super().__init__(contract)
        self.inputs["small"] = Port(np.bool_, ["small_batch"], default=np.zeros(1, np.bool_))
        self.outputs["seasons"] = Port(np.int32, ["batch", "channels"])
        del self.outputs["paths"]

    def add_guide(self, call: Call[T], inputs: Mapping[str, T]) -> Mapping[str, T]:
        """Adds the seasons and the outputs of `fill_future`, unless they are there."""
        if "seasons" in inputs:
            return inputs
        seasons = choose_seasons(call, inputs)
        sizes = {"window": WINDOW, "horizon": self.horizon, "backtest": GUIDE_BACKTEST}
        classical = call(CLASSICAL_FORECASTS, inputs["values"], inputs["lengths"], seasons, **sizes)
        filled = call(FILL_FUTURE, *classical, seasons, inputs["future"], inputs["small"])
        names = "future", "widest", "unknown"
        return {**inputs, "seasons": seasons, **dict(zip(names, filled, strict=True))}

    def frame(self, call: Call[T], inputs: Mapping[str, T]) -> tuple[dict[str, T], T]:
        inputs = self.add_guide(call, inputs)
        tokens, scaling = super().frame(call, inputs)
        return tokens | {name: inputs[name] for name in ("small", "unknown")}, scaling

    def forecast(self, call: Call[T], network: Inner[T], inputs: Mapping[str, T]) -> list[T]:
        quantiles, paths = super().forecast(call, network, inputs)
        low, high = map(self.contract.quantiles.index, (0.1, 0.9))
        operands = quantiles, inputs["future"], inputs["widest"]
        return [*call(TRIM_BAND, *operands, low=low, high=high), paths]

    def wrap_network(
        self, call: Call[T], network: Inner[T], inputs: Mapping[str, T]
    ) -> dict[str, T]:
        inputs = self.add_guide(call, inputs)
        return super().wrap_network(call, network, inputs) | {"seasons": inputs["seasons"]}

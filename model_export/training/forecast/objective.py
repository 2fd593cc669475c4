"""The forecaster's training windows, their batches, and its loss."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from seqserve.core.arrays import Array, Floats, Tensors, largest_sizes, mean_ranges
from seqserve.core.errors import InputError
from seqserve.core.panel import Panel, ranges
from seqserve.core.windows import Windows
from seqserve.evaluate.baselines import seasonal_errors
from seqserve.forecaster.covariates import list_days, measure_step_gaps
from seqserve.forecaster.dataset import Cuts
from seqserve.forecaster.trained import LEVELS, USUAL_FACTORS, ForecasterContract, make_static_input

from ...graph.forecaster import LOG_DISTANCE, ForecasterFraming, Scaling
from ...graph.guides import LIMIT
from ...models.forecaster import Forecaster
from ..loop import Batch, Objective, as_batch, in_groups, to_device

TEACHER_DROPOUT = 0.5
BAND_TAIL = 0.1
FARTHEST = 1e6  # of a target, in the graph's units
FACTORS = (*(-each for each in USUAL_FACTORS), 0.0, *reversed(USUAL_FACTORS))  # one for each level
SHARES = tuple(tenths / 10 for tenths in range(1, 11))  # of a network's correction

VALIDATION_VALUES = 2_000_000  # steps of all validation windows together
VALIDATION_ROWS = 4000
FEWEST_BATCHES, MOST_WINDOWS = 10, 16_000  # in an epoch; a larger file is sampled
SHORTENED = 0.1  # the share of windows that lose their start, their end, or their calendar
MAX_WEIGHT = 2.0  # a short window has a large unit, and would drown the others


def append_blank_rows(rows: Floats, count: int = 1) -> Floats:
    """Adds last rows of NaN, which the index -1 then stands for."""
    return np.concatenate([rows, np.full((count, *rows.shape[1:]), np.nan)])


def measure_error_scales(panel: Panel, stops: Array, season: int) -> Floats:
    """Measures the denominator of MASE [series, channels], so that every series weighs the same.

    A floor stops an exact cycle from outweighing the rest. A constant weighs nothing.
    """
    values, starts = panel.values, panel.starts
    means = mean_ranges(values, starts, stops).repeat(panel.lengths, 0)
    spread = mean_ranges(np.abs(values - means), starts, stops)
    scale = np.fmax(seasonal_errors(panel, stops, season), 0.01 * spread)
    return np.where(scale > 1e-14 * largest_sizes(values, starts, stops), scale, np.inf)


def add_targets(
    inputs: Tensors, actual: Floats, scaling: Scaling[Floats], scale: Floats
) -> Tensors:
    """Adds `target`, in the graph's units, and `weight`, which turns its errors into `scale`s."""
    counted = ~np.isnan(actual) & (scaling.unit > 0)
    return inputs | {
        "target": to_graph_units(np.where(counted, actual, scaling.base), scaling),
        "weight": np.where(counted, scaling.unit / scale, 0).astype(np.float32),
        "widening": scaling.widening.astype(np.float32),
    }


def to_graph_units(values: Floats, scaling: Scaling[Floats]) -> Array:
    found = (values - scaling.base) / np.where(scaling.unit > 0, scaling.unit, 1)
    return np.asarray(found.clip(-FARTHEST, FARTHEST), np.float32)


def split_output(forecast: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Splits the output into the median and its distances to the quantiles 0.1 and 0.9."""
    distances = forecast[..., 1:].float().clamp(-LOG_DISTANCE, LOG_DISTANCE).exp()
    below, above = (distances * batch["widening"][..., None]).unbind(2)
    return forecast[..., 0].float(), below, above


def compute_band_losses(forecast: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Computes the median's absolute error and the band's pinball loss, without missing values."""
    median, below, above = split_output(forecast, batch)
    error, weight = batch["target"] - median, batch["weight"]
    missed = error.detach()  # so that the band never pulls the median
    band = BAND_TAIL * (below + above) + (-missed - below).relu() + (missed - above).relu()
    count = weight.count_nonzero().clamp(min=1)
    return (weight * error.abs()).sum() / count, (weight * band).sum() / count


def compute_censored_loss(forecast: Tensor, batch: Batch) -> Tensor:
    """Computes twice the pinball loss of quantiles that stop at `floor` (Powell, 1986).

    The median may lie below the floor. The further it does, the more of the quantiles are zero.
    """
    median, below, above = (each[..., None] for each in split_output(forecast, batch))
    levels, factors = median.new_tensor(LEVELS), median.new_tensor(FACTORS)
    quantiles = median + below * factors.clamp(max=0) + above * factors.clamp(min=0)
    errors = batch["target"][..., None] - quantiles.maximum(batch["floor"][..., None])
    pinball = 2 * (errors * (levels - (errors < 0).float())).mean(2)
    return (batch["weight"] * pinball).sum() / batch["weight"].count_nonzero().clamp(min=1)


def compute_losses(forecast: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Computes the loss, and the part of it that says how good the forecast itself is."""
    if "floor" in batch:
        loss = compute_censored_loss(forecast, batch)
        return loss, loss
    error, band = compute_band_losses(forecast, batch)
    return error + band, error


class ForecastObjective(Objective[Forecaster]):
    contract: ForecasterContract
    validation: list[Batch]
    batch_rows: int
    values: int  # distinct ones in the training part
    shares: Sequence[float] = (1.0,)  # of the network's correction, for validation to choose from

    @abstractmethod
    def draw(self, rng: np.random.Generator) -> Tensors:
        """Draws one training batch, with the targets from `add_targets`."""

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        for _ in range(self.steps_per_epoch):
            arrays = self.draw(rng)
            # Served, the decoder reads its own errors. It must not lean on the truth too much.
            shown = rng.random((len(arrays["target"]), 1)) >= TEACHER_DROPOUT
            yield as_batch(arrays | {"teacher": arrays["target"].clip(-LIMIT, LIMIT) * shown})

    def loss(self, network: Forecaster, batch: Batch) -> Tensor:
        return compute_losses(network(batch)["forecast"], batch)[0]

    @cached_property
    def held(self) -> Batch:
        """The labels of all validation batches."""
        return join_labels(self.validation)

    def validate(self, network: Forecaster) -> dict[str, float] | None:
        """Scores the best share of the correction. On a small file, a part of it does best."""
        if not self.validation:
            return None
        futures = (to_device(each, network)["future"] for each in self.validation)
        plain = torch.cat([network.apply_step_models(each).cpu() for each in futures])
        return self.score_shares(network, plain, self.shares)

    def score_shares(
        self, network: Forecaster, plain: Tensor, shares: Sequence[float]
    ) -> dict[str, float]:
        """Finds the best share of the way from `plain` medians to the network's, on validation."""
        forecast = forecast_batches(network, self.validation)
        correction = forecast[..., 0] - plain

        def scores(share: float) -> tuple[float, float, float]:
            forecast[..., 0] = plain + share * correction
            loss, error = compute_losses(forecast, self.held)
            return error.item(), loss.item(), share

        _, loss, share = min(map(scores, shares))
        return {"loss": loss, "correction": share}


@torch.no_grad()
def forecast_batches(network: Forecaster, batches: Sequence[Batch]) -> Tensor:
    return torch.cat([network(to_device(each, network))["forecast"].cpu() for each in batches])


def join_labels(batches: Sequence[Batch]) -> Batch:
    names = batches[0].keys() & {"target", "weight", "widening", "floor", "unit"}
    return {name: torch.cat([each[name] for each in batches]) for name in names}


class Part(NamedTuple):
    """The training or the validation part, in rows of the panel."""

    origins: Array
    stops: Array  # for each series, where the part ends


class FileObjective(ForecastObjective):
    """Windows of a user's series. A row is one channel; mixed channels stay together."""

    def __init__(
        self, contract: ForecasterContract, panel: Panel, cuts: Cuts, batch_size: int
    ) -> None:
        assert contract.season
        self.contract, self.season, self.starts = contract, contract.season, panel.starts
        self.framing, self.channels = ForecasterFraming(contract), panel.values.shape[1]
        context, horizon = contract.context, contract.horizon
        self.targets = np.asfortranarray(append_blank_rows(panel.values, context))
        # The count of negative values before each row.
        self.negatives = np.pad(panel.values < 0, ((1, 0), (0, 0))).cumsum(0, np.int32)
        self.training = self.find_part(panel.starts + 1, cuts.train, cuts.train)
        last = np.maximum(cuts.validation - horizon, cuts.train)
        validation = self.find_part(cuts.train, last + 1, cuts.validation)
        if len(origins := self.training.origins) < 3:
            raise InputError(
                "The training part has too few values to learn from. Give a longer series, or "
                "forecast this one with a pretrained model."
            )
        scaled = replace(panel, values=contract.scale_values(panel.values))
        self.scales = measure_error_scales(scaled, cuts.train, self.season)
        self.covariates = append_blank_rows(stack_covariates(contract, panel), context)
        self.days = append_blank_rows(list_days(panel))
        if contract.static:
            self.static = make_static_input(
                contract, Windows.from_newest(panel, cuts.validation, len(panel.values))
            )
        # Later origins are drawn more, since early ones have less history than any request will.
        # Each series is drawn equally often, or a long one would drown the rest.
        series, lengths = self.find_series(origins), cuts.train - panel.starts
        self.chances = ((origins - panel.starts[series]) / lengths[series] ** 2).cumsum()
        self.values = len(origins) * self.channels
        self.together = self.channels if contract.mixed else 1
        self.size = math.ceil(batch_size / self.together)  # windows in a batch
        self.batch_rows = self.size * self.together
        drawn = min(self.values, MOST_WINDOWS) / self.together
        self.steps_per_epoch = max(FEWEST_BATCHES, math.ceil(drawn / self.size))

        rows = min(VALIDATION_ROWS, VALIDATION_VALUES // (contract.window + horizon) + 1)
        count = len(validation.origins) * self.channels // self.together
        wanted = min(count, rows // self.together + 1)
        chosen = np.random.default_rng(0).choice(count, wanted, replace=False)
        groups = in_groups(chosen, 2 * self.size)
        self.validation = [as_batch(self.frame(validation, group)) for group in groups]

    def find_part(self, firsts: Array, lasts: Array, stops: Array) -> Part:
        """Finds the origins in [first, last) with a value both to read and to forecast."""
        counts = np.concatenate([[0], (~np.isnan(self.targets).all(1)).cumsum()])
        origins = ranges(firsts, np.minimum(lasts, stops).clip(firsts))
        series = self.find_series(origins)
        before = counts[np.maximum(origins - self.contract.context, self.starts[series])]
        after = counts[np.minimum(origins + self.contract.horizon, stops[series])]
        return Part(origins[(before < counts[origins]) & (counts[origins] < after)], stops)

    def find_series(self, origins: Array) -> Array:
        return np.searchsorted(self.starts, origins, "right") - 1

    def draw(self, rng: np.random.Generator) -> Tensors:
        origins = self.chances.searchsorted(self.chances[-1] * rng.random(self.size))
        each = self.channels // self.together
        arrays = self.frame(self.training, origins * each + rng.integers(each, size=self.size), rng)
        return arrays | {"weight": arrays["weight"].clip(max=MAX_WEIGHT)}

    def frame(self, part: Part, chosen: Array, rng: np.random.Generator | None = None) -> Tensors:
        """Frames the chosen windows. With `rng`, some are cut down to a sparing request's."""
        contract, context, horizon = self.contract, self.contract.context, self.contract.horizon
        places = chosen[:, None] * self.together + np.arange(self.together)
        origins, channels = part.origins[places[:, 0] // self.channels], places % self.channels
        series, steps = self.find_series(origins), np.arange(horizon)
        lengths = np.minimum(origins - self.starts[series], context)
        ahead = origins[:, None] + steps
        ahead[ahead >= part.stops[series, None]] = -1
        dated = np.ones((len(origins), 1), bool)
        if rng:
            start, end, calendar = rng.random((3, len(origins), 1)) / SHORTENED
            lengths = np.minimum(lengths, context ** start[:, 0].clip(max=1) + 1).astype(np.int64)
            if contract.future:
                ahead[steps > end * horizon] = -1
            dated = calendar > 1
        # As in a request, each history starts at step 0, and what follows its length is not read.
        firsts = origins - lengths
        values = sliding_window_view(self.targets, context, 0)[firsts[:, None], channels]
        raw = {"values": values.mT, "lengths": lengths.astype(np.int32)}
        if self.covariates.shape[1]:
            raw["covariates"] = sliding_window_view(self.covariates, context, 0).mT[firsts]
        if contract.static:
            raw["static"] = self.static[series]
        if contract.known:
            raw["future"] = self.covariates[ahead, -len(contract.known) :]
        if contract.calendar:
            raw["days"] = self.days[np.where(dated, ahead, -1)]
        inputs, scaling = self.framing.frame(raw)
        if len(contract.mean) > 1:
            inputs["channels"] = channels.reshape(-1, 1).astype(np.int32)
        if contract.mixed:
            inputs["groups"] = np.arange(len(origins), dtype=np.int32).repeat(self.together)
        actual = self.targets[ahead[:, None], channels[..., None]].reshape(-1, horizon)
        if contract.sparse:
            negatives = self.negatives[np.stack([firsts, origins])[..., None], channels]
            negative = (negatives[1] > negatives[0]).reshape(-1, 1)
            inputs["floor"] = to_graph_units(np.where(negative, -np.inf, 0), scaling)
            inputs["unit"] = scaling.unit.astype(np.float32)
        scale = self.scales[series[:, None], channels].reshape(-1, 1)
        return add_targets(inputs, contract.scale_values(actual), scaling, scale)


def stack_covariates(contract: ForecasterContract, panel: Panel) -> Floats:
    """Stacks the columns of the graph's input `covariates`: [rows, columns]."""
    columns = [each.numbers(panel.past[each.name]) for each in contract.past]
    if contract.gap:
        columns.append(measure_step_gaps(panel))
    columns += [each.numbers(panel.future[each.name]) for each in contract.future]
    if contract.holidays:
        columns.append(contract.holidays.columns(list_days(panel)))
    return np.column_stack([np.empty((len(panel.values), 0)), *columns])

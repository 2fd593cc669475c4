"""The forecaster's batches and loss."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from seqserve.data.arrays import Array, Floats, Tensors
from seqserve.data.panel import Panel
from seqserve.routes.forecast.split import Cuts
from seqserve.routes.forecast.trained.contract import ForecasterContract
from seqserve.routes.forecast.trained.covariates import step_gaps, wall_days

from ...graph.framing.forecast.operators import LOG_DISTANCE
from ...graph.framing.forecast.window import LIMIT
from ...graph.framing.forecaster import ForecasterFraming
from ...models.forecaster import Forecaster
from ...models.network import Network
from ..batching import Batch, as_batch, in_groups, to_device
from ..loop import Objective
from .windows import Part, TrainingWindows, with_blank

VALIDATION_VALUES = 2_000_000  # steps of all validation windows together
VALIDATION_ROWS = 4000
EPOCH_BATCHES = (10, 250)  # a larger file is sampled
SHORTENED = 0.1  # the share of windows that lose their start, their end, or their calendar
TEACHER_DROPOUT = 0.5
MAX_WEIGHT = 2.0  # a short window has a large unit, and would drown the others
BAND_TAIL = 0.1


def labelled(inputs: Tensors, actual: Floats, base: Floats, unit: Floats, scale: Floats) -> Tensors:
    """Adds `target`, in the graph's units, and `weight`, which turns its errors into `scale`s."""
    counted = ~np.isnan(actual) & (unit > 0)
    target = np.where(counted, actual - base, 0) / np.where(unit > 0, unit, 1)
    weight = np.where(counted, unit / scale, 0)
    return inputs | {"target": target.clip(-1e6, 1e6).astype("f4"), "weight": weight.astype("f4")}


def split_output(forecast: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The median, and the distances from it to the quantiles 0.1 and 0.9."""
    below, above = forecast[..., 1:].float().clamp(-LOG_DISTANCE, LOG_DISTANCE).exp().unbind(2)
    return forecast[..., 0].float(), below, above


def losses(forecast: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """The median's absolute error, and the band's pinball loss. Missing values count nowhere."""
    median, below, above = split_output(forecast)
    error, weight = batch["target"] - median, batch["weight"]
    missed = error.detach()  # so that the band never pulls the median
    band = BAND_TAIL * (below + above) + (-missed - below).relu() + (missed - above).relu()
    count = weight.count_nonzero().clamp(min=1)
    return (weight * error.abs()).sum() / count, (weight * band).sum() / count


class ForecastObjective(Objective):
    validation: list[Batch]
    values: int  # distinct ones in the training part
    shares: Sequence[float] = (1.0,)  # of the network's correction, for validation to choose from

    @abstractmethod
    def draw(self, rng: np.random.Generator) -> Tensors:
        """One training batch, from `labelled`."""

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        for _ in range(self.steps_per_epoch):
            arrays = self.draw(rng)
            # Served, the decoder reads its own errors. It must not lean on the truth too much.
            shown = rng.random((len(arrays["target"]), 1)) >= TEACHER_DROPOUT
            yield as_batch(arrays | {"teacher": arrays["target"].clip(-LIMIT, LIMIT) * shown})

    def loss(self, network: Network, batch: Batch) -> Tensor:
        error, band = losses(network(batch)["forecast"], batch)
        return error + band

    @torch.no_grad()
    def forecasts(self, network: Network) -> list[Tensor]:
        """Of the validation batches."""
        return [network(to_device(each, network))["forecast"].cpu() for each in self.validation]

    def validate(self, network: Network) -> dict[str, float] | None:
        """Scores the best share of the correction. On a small file, a part of it does best."""
        assert isinstance(network, Forecaster)
        if not self.validation:
            return None
        forecast, held = torch.cat(self.forecasts(network)), self.held_out()
        futures = (to_device(each, network)["future"] for each in self.validation)
        linear = torch.cat([network.head.readout.linear(each).cpu() for each in futures])
        correction = forecast[..., 0] - linear

        def scores(share: float) -> dict[str, float]:
            forecast[..., 0] = linear + share * correction
            error, band = (each.item() for each in losses(forecast, held))
            return {"loss": error + band, "mase": error, "correction": share}

        return min(map(scores, self.shares), key=itemgetter("mase"))

    def held_out(self) -> Batch:
        names = ("target", "weight")
        return {name: torch.cat([each[name] for each in self.validation]) for name in names}


class FileObjective(ForecastObjective):
    """Windows of a user's series. A row is one channel; mixed channels stay together."""

    def __init__(
        self, contract: ForecasterContract, panel: Panel, cuts: Cuts, batch_size: int
    ) -> None:
        assert contract.season
        self.contract, self.season = contract, contract.season
        self.framing = ForecasterFraming(contract)
        context, horizon = contract.context, contract.horizon
        self.windows = windows = TrainingWindows(panel, cuts, context, horizon, self.season)
        self.covariates = with_blank(covariate_columns(contract, panel))
        days = wall_days(panel.times) if panel.times else np.full(len(panel.values), np.nan)
        self.days = with_blank(days)
        self.channels = windows.channels
        self.values = len(windows.training.origins) * self.channels
        self.together = self.channels if contract.mixed else 1
        self.size = math.ceil(batch_size / self.together)  # windows in a batch
        batches = math.ceil(self.count(windows.training) / self.size)
        self.steps_per_epoch = int(np.clip(batches, *EPOCH_BATCHES))

        rows = min(VALIDATION_ROWS, VALIDATION_VALUES // (context + horizon) + 1)
        count = self.count(windows.validation)
        wanted = min(count, rows // self.together + 1)
        chosen = np.random.default_rng(0).choice(count, wanted, replace=False)
        groups = in_groups(chosen, 2 * self.size)
        self.validation = [as_batch(self.arrays(windows.validation, group)) for group in groups]

    def count(self, part: Part) -> int:
        return len(part.origins) * self.channels // self.together

    def draw(self, rng: np.random.Generator) -> Tensors:
        part = self.windows.training
        arrays = self.arrays(part, rng.integers(self.count(part), size=self.size), rng)
        return arrays | {"weight": arrays["weight"].clip(max=MAX_WEIGHT)}

    def arrays(self, part: Part, chosen: Array, rng: np.random.Generator | None = None) -> Tensors:
        """With `rng`, some windows are cut down to what a sparing request would hold."""
        contract, windows, context = self.contract, self.windows, self.contract.context
        places = chosen[:, None] * self.together + np.arange(self.together)
        origins, channels = part.origins[places[:, 0] // self.channels], places % self.channels
        rows = windows.rows(part, origins)
        dated = np.ones((len(rows), 1), bool)
        if rng:
            start, end, calendar = rng.random((3, len(rows), 1)) / SHORTENED
            steps = np.arange(-context, windows.horizon)
            rows[steps < -(context ** start.clip(max=1)) - 1] = -1
            if contract.future:
                rows[steps > end * windows.horizon] = -1
            dated = calendar > 1
        past, ahead = rows[:, :context], rows[:, context:]
        values = windows.values[rows[:, :, None], channels[:, None]]
        raw = {"values": values[:, :context], "lengths": np.full(len(rows), context, np.int32)}
        if self.covariates.shape[1]:
            raw["covariates"] = self.covariates[past]
        if contract.future:
            raw["future"] = self.covariates[ahead, -len(contract.future) :]
        if contract.calendar:
            raw["days"] = self.days[np.where(dated, ahead, -1)]
        inputs, base, unit = self.framing.frame(raw)
        if len(contract.mean) > 1:
            inputs["channels"] = channels.reshape(-1, 1).astype(np.int32)
        if contract.mixed:
            inputs["groups"] = np.arange(len(rows), dtype=np.int32).repeat(self.together)
        actual = values[:, context:].mT.reshape(-1, windows.horizon)
        scale = windows.scales[windows.series_of(origins)[:, None], channels].reshape(-1, 1)
        return labelled(inputs, actual, base, unit, scale)


def covariate_columns(contract: ForecasterContract, panel: Panel) -> Floats:
    """[rows, columns] of the graph's input `covariates`."""
    columns = [each.numbers(panel.past[each.name]) for each in contract.past]
    if contract.gap:
        columns.append(step_gaps(panel))
    columns += [each.numbers(panel.future[each.name]) for each in contract.future]
    return np.column_stack([np.empty((len(panel.values), 0)), *columns])

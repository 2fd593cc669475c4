"""The forecaster's batches and loss."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from seqserve.data.arrays import Array, Floats, Tensors
from seqserve.routes.forecast.contract import ForecasterContract, Tracks
from seqserve.routes.forecast.covariates import encode
from seqserve.routes.forecast.framing import LIMIT
from seqserve.routes.forecast.history import History
from seqserve.routes.forecast.split import Cut
from seqserve.routes.forecast.trained import LOG_DISTANCE

from ...models.forecaster import Forecaster
from ...models.network import Network
from ..batching import Batch, as_batch, in_groups, to_device
from ..loop import Objective
from .windows import Part, Windows, join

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
        self,
        contract: ForecasterContract,
        histories: Sequence[History],
        cuts: Sequence[Cut],
        batch_size: int,
    ) -> None:
        assert contract.season
        self.contract, self.season = contract, contract.season
        context, horizon = contract.context, contract.horizon
        self.windows = windows = Windows(histories, cuts, context, horizon, self.season)
        parts = [
            each.window(0, cut.validation, 0) for each, cut in zip(histories, cuts, strict=True)
        ]
        self.tracks = Tracks(
            join([contract.past_track(each, len(each)) for each in parts]),
            join([encode(contract.future, each.future, len(each)) for each in parts]),
            join(
                [
                    contract.calendar_track(each.times.wall if each.times else None, len(each))
                    for each in parts
                ]
            ),
        )
        self.channels = len(windows.values)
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
        windows, context = self.windows, self.contract.context
        rows = (chosen[:, None] * self.together + np.arange(self.together)).ravel()
        origins, channels = part.origins[rows // self.channels], rows % self.channels
        indices = windows.indices(part, origins)
        dated = np.ones((len(rows), 1), bool)
        if rng:
            start, end, calendar = (
                rng.random((3, len(chosen), 1)).repeat(self.together, 1) / SHORTENED
            )
            steps = np.arange(-context, windows.horizon)
            indices[steps < -(context ** start.clip(max=1)) - 1] = -1
            if self.contract.future:
                indices[steps > end * windows.horizon] = -1
            dated = calendar > 1
        values = windows.values[channels[:, None], indices]
        tracks = Tracks(
            self.tracks.past[:, indices[:, :context]].swapaxes(0, 1),
            self.tracks.future[:, indices].swapaxes(0, 1),
            np.nan_to_num(self.tracks.calendar[:, indices[:, context:]] * dated).swapaxes(0, 1),
        )
        inputs, base, unit = self.contract.inputs(
            values[:, :context], channels, self.season, tracks
        )
        scale = windows.scales[windows.series_of(origins), channels, None]
        return labelled(inputs, values[:, context:], base, unit, scale)

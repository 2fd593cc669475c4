"""The forecaster's loss, and its choice of how much of the network to keep."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from seqserve.core.arrays import Array, Floats, Tensors
from seqserve.forecaster.trained import LEVELS, USUAL_FACTORS

from ...graph.framing.forecast.operators import LOG_DISTANCE
from ...graph.framing.forecast.window import LIMIT
from ...graph.framing.forecaster import Scaling
from ...models.forecast.forecaster import Forecaster
from ...models.network import Network
from ..batching import Batch, as_batch, to_device
from ..loop import Objective

TEACHER_DROPOUT = 0.5
BAND_TAIL = 0.1
FARTHEST = 1e6  # of a target, in the graph's units
FACTORS = (*(-each for each in USUAL_FACTORS), 0.0, *reversed(USUAL_FACTORS))  # one for each level


def labelled(inputs: Tensors, actual: Floats, scaling: Scaling[Floats], scale: Floats) -> Tensors:
    """Adds `target`, in the graph's units, and `weight`, which turns its errors into `scale`s."""
    counted = ~np.isnan(actual) & (scaling.unit > 0)
    return inputs | {
        "target": in_graph_units(np.where(counted, actual, scaling.base), scaling),
        "weight": np.where(counted, scaling.unit / scale, 0).astype(np.float32),
        "widening": scaling.widening.astype(np.float32),
    }


def in_graph_units(values: Floats, scaling: Scaling[Floats]) -> Array:
    found = (values - scaling.base) / np.where(scaling.unit > 0, scaling.unit, 1)
    return np.asarray(found.clip(-FARTHEST, FARTHEST), np.float32)


def split_output(forecast: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """The median, and the distances from it to the quantiles 0.1 and 0.9."""
    distances = forecast[..., 1:].float().clamp(-LOG_DISTANCE, LOG_DISTANCE).exp()
    below, above = (distances * batch["widening"][..., None]).unbind(2)
    return forecast[..., 0].float(), below, above


def losses(forecast: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """The median's absolute error, and the band's pinball loss. Missing values count nowhere."""
    median, below, above = split_output(forecast, batch)
    error, weight = batch["target"] - median, batch["weight"]
    missed = error.detach()  # so that the band never pulls the median
    band = BAND_TAIL * (below + above) + (-missed - below).relu() + (missed - above).relu()
    count = weight.count_nonzero().clamp(min=1)
    return (weight * error.abs()).sum() / count, (weight * band).sum() / count


def censored_loss(forecast: Tensor, batch: Batch) -> Tensor:
    """Twice the pinball loss over all levels, of quantiles that stop at `floor` (Powell, 1986).

    The median may lie below the floor. The further it does, the more of the quantiles are zero.
    """
    median, below, above = (each[..., None] for each in split_output(forecast, batch))
    levels, factors = median.new_tensor(LEVELS), median.new_tensor(FACTORS)
    quantiles = median + below * factors.clamp(max=0) + above * factors.clamp(min=0)
    errors = batch["target"][..., None] - quantiles.maximum(batch["floor"][..., None])
    pinball = 2 * (errors * (levels - (errors < 0).float())).mean(2)
    return (batch["weight"] * pinball).sum() / batch["weight"].count_nonzero().clamp(min=1)


def errors_of(forecast: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """The loss, and the part of it that says how good the forecast itself is."""
    if "floor" in batch:
        loss = censored_loss(forecast, batch)
        return loss, loss
    error, band = losses(forecast, batch)
    return error + band, error


class ForecastObjective(Objective):
    validation: list[Batch]
    batch_rows: int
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
        return errors_of(network(batch)["forecast"], batch)[0]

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

        def scores(share: float) -> tuple[float, float, float]:
            forecast[..., 0] = linear + share * correction
            loss, error = errors_of(forecast, held)
            return error.item(), loss.item(), share

        _, loss, share = min(map(scores, self.shares))
        return {"loss": loss, "correction": share}

    def held_out(self) -> Batch:
        return labels_of(self.validation)


def labels_of(batches: Sequence[Batch]) -> Batch:
    names = batches[0].keys() & {"target", "weight", "widening", "floor", "unit"}
    return {name: torch.cat([each[name] for each in batches]) for name in names}

"""The augmented batches and the loss that train a series model's stem, encoder and head."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from seqserve.core.arrays import Array, Floats
from seqserve.io.options import WINDOWS_A_STEP

from ...models.blocks import real_tokens, take_tokens
from ...models.network import Network
from ...models.series import SeriesClassifier
from ..loop import SERIES_POOL, Batch, Objective, to_device
from ..targets import Targets
from .config import SeriesTraining
from .data import ScaledSeries

CHANGED = 0.5  # share of the items; the rest show the network the data as it will come
KEPT = 0.35, 0.65  # the least and the most of a spliced window that is its own
ROUGH = 0.7  # beyond this roughness, interpolating would smooth the signal away


class Augmentation:
    """Random changes that leave a sequence's class as it is.

    `changes` and `roughness` are those of `ScaledSeries.differences`.
    """

    def __init__(self, config: SeriesTraining, changes: Floats, roughness: float) -> None:
        self.config, self.smooth = config, roughness < ROUGH
        self.noise = torch.tensor(config.noise * changes, dtype=torch.float32)

    def __call__(self, batch: Batch, rng: np.random.Generator) -> Batch:
        x, lengths = batch["values"], batch["lengths"]
        draws = rng.uniform(-1, 1, (6, len(x), 1)) * (rng.random((len(x), 1)) < CHANGED)
        shift, crop, scaling, noise, gap, position = torch.tensor(draws, dtype=torch.float32)
        x, lengths = self.shift_and_crop(
            x, lengths, shift * self.config.shift, crop * self.config.crop
        )
        real = real_tokens(lengths, x.shape[1])[..., None]
        level = (x * real).sum(1, keepdim=True) / lengths[:, None, None]
        x = level + (x - level) * (scaling * self.config.scaling).exp()[..., None]
        gaussian = torch.from_numpy(rng.standard_normal(x.shape, np.float32))
        x += gaussian * self.noise * noise[..., None]
        x = mask_span(x, lengths, gap.clamp(min=0) * self.config.masking, position.abs())
        return batch | {"values": x * real, "lengths": lengths}

    def shift_and_crop(
        self, x: Tensor, lengths: Tensor, shift: Tensor, crop: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Shifts and crops in time, by shares [batch, 1] of each row's length."""
        steps, last = torch.arange(x.shape[1]), (lengths - 1)[:, None]
        if self.smooth:  # the crop is stretched to the full length; a negative one zooms out
            positions = steps * (1 - crop) + last * (crop / 2 + shift)
            positions = positions.clamp(min=0).minimum(last)
            low, high = take_tokens(x, positions.floor()), take_tokens(x, positions.ceil())
            return low.lerp(high, positions.frac()[..., None].to(x.dtype)), lengths
        kept = lengths - (crop.abs() * last)[:, 0].int()  # a rough signal's crop just ends sooner
        positions = (steps + (shift * last).trunc()).abs()  # mirrored at both ends
        positions = (last - (last - positions).abs()).clamp(min=0)
        return take_tokens(x, positions), kept


class Splicing:
    """Replaces the ends of some windows with another class's steps, and keeps their labels.

    A window then learns the class of its middle, which is the part that it labels in `segments`.
    Without this, the louder of two classes in a window wins, and a short, quiet fault is missed.
    """

    def __init__(self, data: ScaledSeries, training: Array, share: float) -> None:
        self.data, self.training, self.share = data, training, share

    def __call__(self, batch: Batch, rng: np.random.Generator) -> Batch:
        x, lengths = batch["values"].clone(), batch["lengths"].tolist()
        for row in np.flatnonzero(rng.random(len(x)) < self.share).tolist():
            other = self.data.values[rng.choice(self.training)]
            steps = min(lengths[row], len(other))
            kept = round(steps * rng.uniform(*KEPT))
            middle = round(steps / WINDOWS_A_STEP)
            first = (steps + middle) // 2 - kept + rng.integers(kept - middle + 1)
            first = int(np.clip(first, 0, steps - kept))
            for end in (slice(first), slice(first + kept, steps)):
                x[row, end] = torch.tensor(other[end])
        return batch | {"values": x}


def mask_span(x: Tensor, lengths: Tensor, share: Tensor, position: Tensor) -> Tensor:
    """Draws a straight line over one span, as the filling of gaps does: it then means "unknown"."""
    last = (lengths - 1)[:, None]
    size = (share * last).floor()
    start = (position * (last - size)).floor()
    along = ((torch.arange(x.shape[1]) - start) / size.clamp(min=1))[..., None]
    line = take_tokens(x, start).lerp(take_tokens(x, start + size), along.to(x.dtype))
    return torch.where((along > 0) & (along < 1), line, x)


SCORED_STEPS = 16_384  # in one batch, outside training


@torch.no_grad()
def encoder_logits(network: SeriesClassifier, data: ScaledSeries, indices: Array) -> Tensor:
    """Computes the encoder's logits [indices, classes], and returns them on the CPU."""

    def logits(batch: Batch) -> Tensor:
        return network.encoder_logits(to_device(batch, network)).cpu()

    return data.apply(logits, indices, network.config.classes, SCORED_STEPS)


class SeriesObjective(Objective):
    def __init__(
        self,
        data: ScaledSeries,
        targets: Targets,
        training: Array,
        validation: Array,
        config: SeriesTraining,
    ) -> None:
        self.data, self.training, self.validation = data, training, validation
        self.steps_per_epoch = math.ceil(len(training) / config.batch_size)
        self.restore_best = not config.refit
        self.augment = Augmentation(config, *data.differences(training))
        self.splice = Splicing(data, training, config.splicing)
        self.targets = targets
        self.error = targets.loss(training, config.label_smoothing, config.balance)

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        # Of even sizes, since batch norm cannot learn from a last batch of one item.
        groups = np.array_split(rng.permutation(self.training), self.steps_per_epoch)
        return self.data.epoch(groups, SERIES_POOL, rng, self.change)

    def change(self, batch: Batch, rng: np.random.Generator) -> Batch:
        return self.augment(self.splice(batch, rng) if self.splice.share else batch, rng)

    def loss(self, network: Network, batch: Batch) -> Tensor:
        assert isinstance(network, SeriesClassifier)
        return self.error(network.encoder_logits(batch), batch["targets"])

    def validate(self, network: Network) -> dict[str, float] | None:
        assert isinstance(network, SeriesClassifier)
        if not len(self.validation):
            return None
        logits = encoder_logits(network, self.data, self.validation)
        targets = torch.from_numpy(self.data.targets[self.validation])
        scores = self.targets.epoch_scores(logits.numpy(), self.validation)
        return {"loss": self.error(logits, targets).item(), **scores}

"""The augmented batches and the loss that train a series model's stem, encoder and head."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from seqserve.core.arrays import Array, Floats
from seqserve.io.options import WINDOWS_A_STEP

from ...blocks import real_tokens, take_tokens
from ...models.series import SeriesClassifier
from ..job import TrainingConfig
from ..loop import Batch, ItemObjective, to_device
from ..targets import Targets
from .data import ScaledSeries

CHANGED = 0.5  # share of the items; the rest show the network the data as it will come
KEPT = 0.35, 0.65  # the least and the most of a spliced window that is its own
ROUGH = 0.7  # beyond this roughness, interpolating would smooth the signal away
SCORED_STEPS = 16_384  # in one batch, outside training
# Batches that are sorted together. Where length tells the classes apart, a larger pool would show
# batch norm one class at a time.
SERIES_POOL = 3


class SeriesTraining(TrainingConfig):
    validation: float = Field(0.2, ge=0, le=0.5)  # share of the items
    refit: bool = True  # the later epochs train on the validation items too
    novelty: bool = True  # False leaves out the detector, which is most of a tiny fit's time
    balance: float = Field(0.5, ge=0, le=1)  # 1 gives every class the same total weight
    label_smoothing: float = Field(0.1, ge=0, lt=1)
    # Augmentation; 0 turns one off.
    noise: float = Field(0.1, ge=0)  # beside a channel's usual change in one step
    scaling: float = Field(0.1, ge=0, le=1)
    shift: float = Field(0.03, ge=0, le=0.5)  # this and the next two: shares of the length
    crop: float = Field(0.1, ge=0, le=0.5)
    masking: float = Field(0.1, ge=0, le=0.5)
    splicing: float = Field(0, ge=0, le=1)  # share of the items whose ends come from another


class Augmentation:
    """Random changes that leave a sequence's class as it is.

    `changes` and `roughness` are those of `ScaledSeries.measure_changes`.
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


def mask_span(x: Tensor, lengths: Tensor, share: Tensor, position: Tensor) -> Tensor:
    """Draws a straight line over one span, as the filling of gaps does: it then means "unknown"."""
    last = (lengths - 1)[:, None]
    size = (share * last).floor()
    start = (position * (last - size)).floor()
    along = ((torch.arange(x.shape[1]) - start) / size.clamp(min=1))[..., None]
    line = take_tokens(x, start).lerp(take_tokens(x, start + size), along.to(x.dtype))
    return torch.where((along > 0) & (along < 1), line, x)


class SeriesObjective(ItemObjective[SeriesClassifier]):
    """The augmented batches and the loss that train a series model's stem, encoder and head."""

    pool = SERIES_POOL
    items: ScaledSeries

    def __init__(
        self,
        items: ScaledSeries,
        targets: Targets,
        training: Array,
        validation: Array,
        config: SeriesTraining,
    ) -> None:
        super().__init__(items, training, config.batch_size)
        self.targets, self.validation, self.splicing = targets, validation, config.splicing
        self.augmentation = Augmentation(config, *items.measure_changes(training))
        self.error = targets.make_loss(training, config.label_smoothing, config.balance)

    def draw_groups(self, rng: np.random.Generator) -> list[Array]:
        # Of even sizes, since batch norm cannot learn from a last batch of one item.
        return np.array_split(rng.permutation(self.training), self.steps_per_epoch)

    def augment(self, batch: Batch, rng: np.random.Generator) -> Batch:
        return self.augmentation(self.splice(batch, rng) if self.splicing else batch, rng)

    def splice(self, batch: Batch, rng: np.random.Generator) -> Batch:
        """Replaces the ends of some windows with another class's steps, and keeps their labels.

        A window then learns the class of its middle, which is the part that it labels in
        `segments`. Without this, the louder of two classes wins, and a quiet fault is missed.
        """
        x, lengths = batch["values"].clone(), batch["lengths"].tolist()
        for row in np.flatnonzero(rng.random(len(x)) < self.splicing).tolist():
            other = self.items.values[rng.choice(self.training)]
            steps = min(lengths[row], len(other))
            kept = round(steps * rng.uniform(*KEPT))
            middle = round(steps / WINDOWS_A_STEP)
            first = (steps + middle) // 2 - kept + rng.integers(kept - middle + 1)
            first = int(np.clip(first, 0, steps - kept))
            for end in (slice(first), slice(first + kept, steps)):
                x[row, end] = torch.tensor(other[end])
        return batch | {"values": x}

    def loss(self, network: SeriesClassifier, batch: Batch) -> Tensor:
        return self.error(network.encoder_logits(batch), batch["targets"])

    def predict_held_out(self, network: SeriesClassifier) -> Tensor:
        """Computes the encoder's logits for the validation items."""

        def predict(batch: Batch) -> Tensor:
            return network.encoder_logits(to_device(batch, network))

        return self.items.apply(predict, self.validation, SCORED_STEPS)

    def validate(self, network: SeriesClassifier) -> dict[str, float] | None:
        if not len(held := self.validation):
            return None
        logits = self.predict_held_out(network)
        loss = self.error(logits, torch.from_numpy(self.items.targets[held]))
        return {"loss": loss.item(), **self.targets.score_epoch(logits.numpy(), held)}

"""Random changes that leave a sequence's class as it is."""

import numpy as np
import torch
from torch import Tensor

from seqserve.core.arrays import Floats

from ...models.layout import real_tokens, take_tokens
from ..batching import Batch
from .config import SeriesTraining

CHANGED = 0.5  # share of the items; the rest show the network the data as it will come
ROUGH = 0.7  # beyond this roughness, interpolating would smooth the signal away


class Augmentation:
    """`changes` and `roughness` are those of `ScaledSeries.differences`."""

    def __init__(self, config: SeriesTraining, changes: Floats, roughness: float) -> None:
        self.config, self.smooth = config, roughness < ROUGH
        self.noise = torch.tensor(config.noise * changes, dtype=torch.float32)

    def __call__(self, batch: Batch, rng: np.random.Generator) -> Batch:
        x, lengths = batch["values"], batch["lengths"]
        draws = rng.uniform(-1, 1, (6, len(x), 1)) * (rng.random((len(x), 1)) < CHANGED)
        shift, crop, scaling, noise, gap, position = torch.tensor(draws, dtype=torch.float32)
        x, lengths = self.move(x, lengths, shift * self.config.shift, crop * self.config.crop)
        real = real_tokens(lengths, x.shape[1])[..., None]
        level = (x * real).sum(1, keepdim=True) / lengths[:, None, None]
        x = level + (x - level) * (scaling * self.config.scaling).exp()[..., None]
        gaussian = torch.from_numpy(rng.standard_normal(x.shape, np.float32))
        x += gaussian * self.noise * noise[..., None]
        x = mask(x, lengths, gap.clamp(min=0) * self.config.masking, position.abs())
        return batch | {"values": x * real, "lengths": lengths}

    def move(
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


def mask(x: Tensor, lengths: Tensor, share: Tensor, position: Tensor) -> Tensor:
    """Draws a straight line over one span, as the filling of gaps does: it then means "unknown"."""
    last = (lengths - 1)[:, None]
    size = (share * last).floor()
    start = (position * (last - size)).floor()
    along = ((torch.arange(x.shape[1]) - start) / size.clamp(min=1))[..., None]
    line = take_tokens(x, start).lerp(take_tokens(x, start + size), along.to(x.dtype))
    return torch.where((along > 0) & (along < 1), line, x)

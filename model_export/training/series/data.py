"""A series model's training data: read, checked, split, scaled, batched and augmented."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from seqserve.core.arrays import LARGEST, Array, Floats, Tensors
from seqserve.core.console import progress
from seqserve.core.errors import InputError
from seqserve.core.signals import fill_gaps
from seqserve.encoder.series import Statistics
from seqserve.evaluate.items import respell
from seqserve.io.labelled import read_for_training
from seqserve.io.options import WINDOWS_A_STEP
from seqserve.io.recordings import Recordings
from seqserve.io.table import quote_names
from seqserve.runtime.plan import stack

from ...blocks import real_tokens, take_tokens
from ...graph.framing import scale_item
from ...models.series import SeriesClassifier
from ..job import Job, TrainingConfig
from ..loop import Batch, ItemObjective, TrainingSet, to_device
from ..splits import connect_pairs, group_series, stratified_split
from ..targets import Classes, Numbers, Targets
from ..trainer import Finding, Item, check_constants, check_duplicates, problem_if

FEWEST_RECORDINGS = 3  # in every class, to hold out whole recordings
FEWEST_EXAMPLES = 3  # in a class, for `--check`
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


class SeriesData:
    """Labelled sequences in the user's units. `label` names the column of their targets."""

    def __init__(
        self, sequences: Recordings, kind: type[Targets] = Classes, label: str | None = None
    ) -> None:
        self.sequences, self.kind, self.window = sequences, kind, sequences.window
        self.channels = sequences.channels
        self.targets = kind(sequences.labels.tolist(), label or "value")
        self.lengths = sequences.lengths
        self.usual_steps = int(np.quantile(self.lengths, 0.6))

    @cached_property
    def copies(self) -> Array:
        """Numbers the items, so that copies and near copies share a number."""
        return group_series(self.sequences.arrays, self.targets.strata)

    @cached_property
    def sources(self) -> Array:
        """Gives each window's recording. Two count as one if most of either's are copies."""
        recordings = self.sequences.places
        _, firsts, groups = np.unique(self.copies, return_index=True, return_inverse=True)
        pairs = np.column_stack([recordings, recordings[firsts[groups]]])
        pairs, shared = np.unique(pairs, axis=0, return_counts=True)
        windows = np.bincount(recordings)
        copied = pairs[2 * shared > windows[pairs].min(1)]
        return np.asarray(connect_pairs(copied, len(windows))[recordings])

    @property
    def per_step(self) -> bool:
        """Whether the number to predict changes within a recording."""
        pairs = set(zip(self.sequences.places.tolist(), self.sequences.labels, strict=True))
        changes = len(pairs) > len({recording for recording, _ in pairs})
        return self.kind is Numbers and self.window is not None and changes

    def statistics(self, indices: Array) -> Statistics:
        """Measures each channel's scale on these items alone."""
        values = self.sequences.take(indices).arrays
        counts = sum(np.count_nonzero(~np.isnan(each), axis=0) for each in values)
        means = sum(np.nansum(each, 0) for each in values) / np.maximum(counts, 1)
        return Statistics.measure([fill_gaps(each, means) for each in values])

    def scale_items(self, statistics: Statistics, step_limit: int) -> "ScaledSeries":
        """Scales every item as the graph's own operator does."""
        values = [scale_item(each[:step_limit], statistics) for each in self.sequences.arrays]
        return ScaledSeries(values, self.targets.values)

    def split(self, share: float, seed: int) -> tuple[Array, Array]:
        """Gives training and validation indices. No copy, or step of a recording, is in both."""
        strata = self.targets.strata
        if self.window is None:
            return stratified_split(strata, share, seed, self.copies)
        recordings = self.sequences.places
        numbers, firsts = np.unique(self.sources, return_index=True)
        classes = strata[firsts]
        if self.kind is Numbers:  # one recording may run through the whole range of them
            strata, classes = np.zeros_like(strata), np.zeros_like(classes)
        if np.bincount(classes, minlength=strata.max() + 1).min() >= FEWEST_RECORDINGS:
            held = np.isin(self.sources, numbers[stratified_split(classes, share, seed)[1]])
            return np.flatnonzero(~held), np.flatnonzero(held)
        return split_by_time(recordings, self.sequences.begins, strata, self.window, share)


def split_by_time(
    recordings: Array, starts: Array, targets: Array, window: int, share: float
) -> tuple[Array, Array]:
    """Holds out the last windows of each class in each recording, and drops those they overlap."""
    groups = recordings * (targets.max() + 1) + targets
    order = np.argsort(groups, kind="stable")
    _, firsts, counts = np.unique(groups[order], return_index=True, return_counts=True)
    held = np.zeros(len(order), bool)
    rank_from_end = (firsts + counts).repeat(counts) - np.arange(len(order))
    held[order] = rank_from_end <= (counts * share).repeat(counts)
    moments = recordings * (starts.max() + 2 * window) + starts  # rising, with recordings apart
    low, high = (np.searchsorted(moments[held], moments + each) for each in (1 - window, window))
    training = np.flatnonzero(low == high)
    validation = held & np.isin(targets, targets[training])
    if len(np.unique(targets[training])) <= targets.max():  # too short to spare any
        return np.arange(len(targets)), np.flatnonzero(validation)[:0]
    return training, np.flatnonzero(validation)


def read_series(job: Job, kind: type[Targets], channels: Sequence[str] = ()) -> SeriesData:
    """Reads labelled sequences. Those with no value are reported and left out."""
    name, reading = job.name, job.reading
    found = read_for_training(
        job.table, reading, channels, numeric=kind is Numbers, multi_label=kind.multi_label
    )
    gaps = np.array([np.isnan(each).mean() for each in found.arrays])
    if len(empty := np.flatnonzero(gaps == 1)):
        which = quote_names((found.item_names[index] for index in empty), 5)
        progress.print(f"Leaving out {len(empty):,} sequence(s) with no values: {which}.")
    if holed := np.count_nonzero((gaps > 0) & (gaps < 1)):
        progress.print(f"{holed:,} sequence(s) have missing values, filled by straight lines.")
    if len(empty) == len(found):
        raise InputError(f"No sequence of {name} has both values and a label.")
    for item, values in zip(found.item_names, found.arrays, strict=True):
        if (size := np.fmax.reduce(np.abs(values), axis=None)) > LARGEST:
            raise InputError(
                f"Sequence {item} of {name}: a value has size {size:g}. The limit is {LARGEST:g}."
            )
    return SeriesData(found.take(gaps < 1), kind, reading.label)


def check_data(data: SeriesData, test: Recordings | None) -> list[Finding]:
    def list_items(found: Recordings, prefix: str = "") -> list[Item]:
        labels = respell(found.labels.tolist(), data.targets.names)
        columns = zip(found.item_names, found.arrays, labels, strict=True)
        return [Item(prefix + name, hash(each.tobytes()), label) for name, each, label in columns]

    items, tested = list_items(data.sequences), list_items(test, "test ") if test else []
    low = np.fmin.reduce(list(map(np.fmin.reduce, data.sequences.arrays)))
    high = np.fmax.reduce(list(map(np.fmax.reduce, data.sequences.arrays)))
    constant = (data.channels[index] for index in np.flatnonzero(~(low < high)))
    findings = [
        *check_duplicates({"training": items, "test": tested}),
        check_constants(constant, "--channel"),
    ]
    if not isinstance(targets := data.targets, Classes):
        return findings
    rare = quote_names(
        np.array(targets.names)[np.bincount(targets.values) < FEWEST_EXAMPLES].tolist()
    )
    advice = "Check their spelling, then add examples or merge them."
    return [*findings, problem_if(f"Classes with under {FEWEST_EXAMPLES} items", rare, advice)]


class ScaledSeries(TrainingSet):
    def __init__(self, values: Sequence[Array], targets: Array) -> None:
        """Takes each item's values as float32 [steps, channels]."""
        self.values, self.targets = values, targets
        self.lengths = np.array([len(each) for each in values], np.int32)

    def inputs(self, indices: Array) -> Tensors:
        values = stack([self.values[index][None] for index in indices])
        return {"values": values, "lengths": self.lengths[indices]}

    def differences(self, indices: Array) -> tuple[Floats, float]:
        """Each channel's usual change in one step, and its size beside the values' own spread."""
        changes = np.zeros(self.values[0].shape[1])
        spread = 0.0
        for index in indices:
            changes += np.square(np.diff(self.values[index], axis=0)).sum(0)
            spread += float(self.values[index].var(0).sum()) * len(self.values[index])
        sizes = np.sqrt(changes / self.lengths[indices].sum())
        return sizes, float(np.sqrt(changes.sum() / max(spread, 1e-12)))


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
        self.augmentation = Augmentation(config, *items.differences(training))
        self.error = targets.loss(training, config.label_smoothing, config.balance)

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
        return {"loss": loss.item(), **self.targets.epoch_scores(logits.numpy(), held)}

"""A series model's training data: read, checked, scaled, split, and stacked into batches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from seqserve.core.arrays import LARGEST, Array, Floats, Tensors
from seqserve.core.console import progress
from seqserve.core.errors import InputError
from seqserve.core.signals import fill_gaps
from seqserve.encoder.series import Statistics
from seqserve.evaluate.items import respell
from seqserve.io.labelled import read_for_training
from seqserve.io.options import Reading, Source
from seqserve.io.recordings import Sequences
from seqserve.io.table import quote_names
from seqserve.runtime.plan import stack

from ...graph.framing import scale_item
from ..loop import Batch, TrainingSet
from ..splits import connect_pairs, group_series, stratified_split
from ..targets import Classes, Numbers, Targets
from ..trainer import Finding, Item, check_constants, check_duplicates, problem_if, source_name

FEWEST_RECORDINGS = 3  # in every class, to hold out whole recordings
FEWEST_EXAMPLES = 3  # in a class, for `--check`


@dataclass(frozen=True)
class SeriesData:
    """Labelled sequences in the user's units."""

    name: str
    sequences: Sequences
    columns: Mapping[str, str] = field(default_factory=dict)  # that flags named
    kind: type[Targets] = Classes

    @property
    def channels(self) -> tuple[str, ...]:
        return self.sequences.recordings.channels

    @property
    def window(self) -> int | None:
        return self.sequences.window

    @cached_property
    def targets(self) -> Targets:
        return self.kind(self.sequences.labels.tolist(), self.columns.get("label", "value"))

    @cached_property
    def lengths(self) -> Array:
        return np.asarray(self.sequences.ends - self.sequences.begins)

    @cached_property
    def copies(self) -> Array:
        """Numbers the items, so that copies and near copies share a number."""
        return group_series(self.sequences.arrays, self.targets.strata)

    @cached_property
    def sources(self) -> Array:
        """Gives each window's recording. Two count as one if most of either's are copies."""
        recordings = self.sequences.sources
        _, firsts, groups = np.unique(self.copies, return_index=True, return_inverse=True)
        pairs = np.column_stack([recordings, recordings[firsts[groups]]])
        pairs, shared = np.unique(pairs, axis=0, return_counts=True)
        windows = np.bincount(recordings)
        copied = pairs[2 * shared > windows[pairs].min(1)]
        return np.asarray(connect_pairs(copied, len(windows))[recordings])

    @property
    def per_step(self) -> bool:
        """Whether the number to predict changes within a recording."""
        pairs = set(zip(self.sequences.sources.tolist(), self.sequences.labels, strict=True))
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
        recordings = self.sequences.sources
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


class ScaledSeries(TrainingSet):
    def __init__(self, values: Sequence[Array], targets: Array) -> None:
        """Takes each item's values as float32 [steps, channels]."""
        self.values, self.targets = values, targets
        self.lengths = np.array([len(each) for each in values], np.int32)

    def inputs(self, indices: Array) -> Tensors:
        values = stack([self.values[index][None] for index in indices])
        return {"values": values, "lengths": self.lengths[indices]}

    def apply(
        self, function: Callable[[Batch], Tensor], indices: Array, width: int, steps: int
    ) -> Tensor:
        """Runs `function` on batches of about `steps` steps, and gives [indices, width]."""
        results = torch.empty(len(indices), width)
        order = np.argsort(self.lengths[indices], kind="stable")
        batch_of = self.lengths[indices[order]].cumsum(dtype=np.int64) // steps
        for group in np.split(order, np.flatnonzero(np.diff(batch_of)) + 1):
            if len(group):
                results[group] = function(self.batch(indices[group]))
        return results

    def differences(self, indices: Array) -> tuple[Floats, float]:
        """Each channel's usual change in one step, and its size beside the values' own spread."""
        changes = np.zeros(self.values[0].shape[1])
        spread = 0.0
        for index in indices:
            changes += np.square(np.diff(self.values[index], axis=0)).sum(0)
            spread += float(self.values[index].var(0).sum()) * len(self.values[index])
        sizes = np.sqrt(changes / self.lengths[indices].sum())
        return sizes, float(np.sqrt(changes.sum() / max(spread, 1e-12)))


def read_series(
    table: Source, reading: Reading, channels: Sequence[str] = (), kind: type[Targets] = Classes
) -> SeriesData:
    """Reads labelled sequences. Those with no value are reported and left out."""
    found = read_for_training(
        table, reading, channels, numeric=kind is Numbers, multi_label=kind.multi_label
    )
    name = source_name(table)
    gaps = np.array([np.isnan(each).mean() for each in found.arrays])
    if len(empty := np.flatnonzero(gaps == 1)):
        which = quote_names((found.names[index] for index in empty), 5)
        progress.print(f"Leaving out {len(empty):,} sequence(s) with no values: {which}.")
    if holed := np.count_nonzero((gaps > 0) & (gaps < 1)):
        progress.print(f"{holed:,} sequence(s) have missing values, filled by straight lines.")
    if len(empty) == len(found):
        raise InputError(f"No sequence of {name} has both values and a label.")
    for item, values in zip(found.names, found.arrays, strict=True):
        if (size := np.fmax.reduce(np.abs(values), axis=None)) > LARGEST:
            raise InputError(
                f"Sequence {item} of {name}: a value has size {size:g}. The limit is {LARGEST:g}."
            )
    columns = reading.model_dump(include={"label", "id", "time"}, exclude_none=True)
    return SeriesData(name, found.take(gaps < 1), columns, kind)


def check_data(data: SeriesData, test: Sequences | None) -> list[Finding]:
    def list_items(found: Sequences, prefix: str = "") -> list[Item]:
        labels = respell(found.labels.tolist(), data.targets.names)
        columns = zip(found.names, found.arrays, labels, strict=True)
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

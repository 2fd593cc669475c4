"""A series model's training data: read, checked, split and scaled."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from seqserve.core.arrays import LARGEST, Array, Floats, Tensors
from seqserve.core.console import progress
from seqserve.core.errors import InputError
from seqserve.core.signals import fill_gaps
from seqserve.encoder.series import Statistics
from seqserve.evaluate.items import respell
from seqserve.io.labelled import read_for_training
from seqserve.io.recordings import Recordings
from seqserve.io.table import quote_names
from seqserve.runtime.plan import stack

from ...graph.framing import scale_item
from ..job import Job
from ..loop import TrainingSet
from ..splits import connect_pairs, group_series, stratified_split
from ..targets import Classes, Numbers, Targets
from ..trainer import Finding, Item, check_constants, check_duplicates, problem_if

FEWEST_RECORDINGS = 3  # in every class, to hold out whole recordings
FEWEST_EXAMPLES = 3  # in a class, for `--check`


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

    def measure_statistics(self, indices: Array) -> Statistics:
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

    def measure_changes(self, indices: Array) -> tuple[Floats, float]:
        """Measures each channel's usual change in one step, and its size beside their spread."""
        changes = np.zeros(self.values[0].shape[1])
        spread = 0.0
        for index in indices:
            changes += np.square(np.diff(self.values[index], axis=0)).sum(0)
            spread += float(self.values[index].var(0).sum()) * len(self.values[index])
        sizes = np.sqrt(changes / self.lengths[indices].sum())
        return sizes, float(np.sqrt(changes.sum() / max(spread, 1e-12)))

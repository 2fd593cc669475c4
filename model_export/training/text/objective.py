"""Texts as batches of windows, their embeddings, and the loss that trains a text model."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from rich.progress import track
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from seqserve.core.arrays import Array, Tensors
from seqserve.core.console import progress
from seqserve.encoder.text import TextInput
from seqserve.encoder.windows import WindowOptions
from seqserve.runtime.plan import Rows
from seqserve.runtime.session import Session

from ...export.calibration import plan_int8, record_ranges
from ...graph.cpu import CpuGraph
from ...graph.graph import Graph
from ...models.network import Network
from ...models.text import TextClassifier
from ..loop import TEXT_POOL, Batch, EncodedSet, Objective, in_groups, to_device
from ..novelty import fit_novelty
from ..splits import stratified_sample
from ..targets import Targets

LABEL_SMOOTHING = 0.05
MOST_WINDOWS = 16  # of one text, evenly spread over it
ENCODED_ITEMS = 256  # at once
SCORED_TOKENS = 1024  # in one batch, outside training
STORED_TOKENS = 8192  # a larger batch computes its activations again, to bound memory

DETECTOR_ITEMS, ITEMS_A_CLASS = 2000, 20  # of the training items; whichever is more
MARGIN = 1.2  # see `fit_novelty`
SHRINKAGE = 5.0  # a strange text differs in the directions that known ones vary in too
FALSE_ALARMS = 0.03  # strange texts lie just beyond the known ones, so 1% would let most pass

fit_text_novelty = partial(
    fit_novelty, margin=MARGIN, shrinkage=SHRINKAGE, false_alarms=FALSE_ALARMS
)


class TextSet(EncodedSet):
    """Texts in the windows that the served model reads. `lengths` count all of a text's windows."""

    def __init__(self, rows: Sequence[Rows], targets: Array) -> None:
        super().__init__(rows, targets)
        self.windows = np.array([len(each.inputs["lengths"]) for each in rows])
        self.lengths = self.lengths * self.windows

    def inputs(self, indices: Array) -> Tensors:
        return super().inputs(indices) | {"windows": self.windows[indices]}


def encode_texts(task: TextInput, items: Sequence[object], targets: Array) -> TextSet:
    rows = []
    for first in range(0, len(items), ENCODED_ITEMS):
        inputs = task.parse(items[first : first + ENCODED_ITEMS], first)
        groups = task.encode_all(inputs, WindowOptions())
        inputs.roster.raise_first()
        (encoded,) = groups
        offsets = encoded.cuts.offsets if encoded.cuts else np.arange(len(encoded.items) + 1)
        for windows in np.split(np.arange(offsets[-1]), offsets[1:-1]):
            if len(windows) > MOST_WINDOWS:
                windows = np.linspace(windows[0], windows[-1], MOST_WINDOWS).astype(int)
            rows.append(encoded.rows(windows, int(encoded.widths[windows[0]])))
    return TextSet(rows, targets)


class Embeddings(NamedTuple):
    """Two vectors for each text, both [texts, width]."""

    mean: Tensor  # over the windows. The head's logits for it are the served ones
    first: Tensor  # of the first window, since the novelty detector judges single windows


def pool_windows(features: Tensor, windows: Tensor) -> Embeddings:
    """Pools [rows, width], of which each text has so many `windows`."""
    sums = features.new_zeros(len(windows), features.shape[1])
    sums = sums.index_add(0, torch.repeat_interleave(windows), features)
    return Embeddings(sums / windows[:, None], features[windows.cumsum(0) - windows])


@torch.no_grad()
def embed_with(embed_rows: Callable[[Batch], Tensor], items: TextSet, indices: Array) -> Embeddings:
    """Embeds these texts in batches of similar lengths."""
    order = np.argsort(items.lengths[indices], kind="stable")
    batch_of = items.lengths[indices[order]].cumsum() // SCORED_TOKENS
    groups = np.split(indices[order], np.flatnonzero(np.diff(batch_of)) + 1)
    quiet = not progress.is_terminal
    found = []
    for group in track(groups, "reading", console=progress, transient=True, disable=quiet):
        batch = items.batch(group)
        found.append(pool_windows(embed_rows(batch), batch["windows"]))
    return Embeddings(*(torch.cat(each)[np.argsort(order)] for each in zip(*found, strict=True)))


def embed_in_torch(network: TextClassifier, items: TextSet, indices: Array) -> Embeddings:
    network.eval()
    return embed_with(
        lambda batch: network.features(to_device(batch, network)).cpu(), items, indices
    )


@contextmanager
def open_int8(
    network: TextClassifier, emit: Callable[[Graph], None], items: TextSet, indices: Array
) -> Iterator[Callable[[Batch], Tensor]]:
    """Runs `emit`'s `embedding` on the kernels that serve a model, at least twice torch's speed."""
    with record_ranges(network) as ranges:
        embed_in_torch(network, items, indices[:: math.ceil(len(indices) / 16)])
    graph = CpuGraph("int8", plan_int8(ranges))
    emit(graph)
    with TemporaryDirectory() as folder:
        graph.save(path := Path(folder, "encoder.onnx"))
        session = Session(path, "int8", threads=torch.get_num_threads())

        def embed_rows(batch: Batch) -> Tensor:
            inputs = {name: batch[name].numpy() for name in items.rows[0].inputs}
            return torch.from_numpy(session.run(inputs)["embedding"])

        yield embed_rows


def embed_texts(
    network: TextClassifier, items: TextSet, indices: Array, device: str = "cpu"
) -> Embeddings:
    """Embeds many texts in the fastest way that the device has. The network stays on the CPU."""
    if device == "cpu":
        with open_int8(network, network.emit, items, indices) as embed_rows:
            return embed_with(embed_rows, items, indices)
    found = embed_in_torch(network.to(device), items, indices)
    network.cpu()
    return found


class TextObjective(Objective):
    """The loss on labelled texts. A long one gets the mean of its windows, as when served."""

    def __init__(
        self, items: TextSet, targets: Targets, training: Array, validation: Array, batch_size: int
    ) -> None:
        self.items, self.targets, self.batch_size = items, targets, batch_size
        self.training, self.validation = training, validation
        self.steps_per_epoch = math.ceil(len(training) / batch_size)
        self.error = targets.loss(training, LABEL_SMOOTHING)

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        groups = in_groups(rng.permutation(self.training), self.batch_size)
        return self.items.epoch(groups, TEXT_POOL, rng, augment=None)

    def loss(self, network: Network, batch: Batch) -> Tensor:
        return self.error(self.predict(network, batch)["logits"], batch["targets"])

    def predict(self, network: Network, batch: Batch) -> Batch:
        assert isinstance(network, TextClassifier)
        rows, width = batch["ids"].shape
        if rows * width <= STORED_TOKENS:
            features = network.features(batch)
        else:
            size, names = max(1, STORED_TOKENS // width), self.items.rows[0].inputs
            parts = [{n: batch[n][at : at + size] for n in names} for at in range(0, rows, size)]
            features = torch.cat(
                [checkpoint(network.features, part, use_reentrant=False) for part in parts]
            )
        mean = pool_windows(features, batch["windows"]).mean
        return {"logits": network.head(network.dropout(mean))}

    def validate(self, network: Network) -> dict[str, float] | None:
        assert isinstance(network, TextClassifier)
        if not len(self.validation):
            return None
        return score_logits(self.validation_logits(network), self.targets, self.validation)

    def validation_logits(self, network: TextClassifier) -> Array:
        if not len(self.validation):
            return np.zeros((0, len(self.targets.names)), np.float32)
        return apply_head(network, embed_in_torch(network, self.items, self.validation).mean)


@torch.no_grad()
def apply_head(network: TextClassifier, features: Tensor) -> Array:
    logits: Tensor = network.head(features.to(network.head.weight.device))
    return logits.cpu().numpy()


def score_logits(logits: Array, targets: Targets, held: Array) -> dict[str, float]:
    """Scores held-out logits at their best scale, so that overconfidence alone stops nothing."""
    logits = logits * targets.best_scale(logits, held)
    loss = targets.loss(held, smoothing=0, balance=0)
    error = loss(torch.from_numpy(logits), torch.from_numpy(targets.values[held]))
    return {"loss": error.item(), **targets.epoch_scores(logits, held)}


def add_detector(
    network: TextClassifier, items: TextSet, strata: Array, training: Array, validation: Array
) -> tuple[float, ...]:
    """Gives the network a novelty detector, and returns the contract's `novelty`.

    Only texts that training has not seen can calibrate it.
    """
    network.set_detector(None)
    if not len(validation):
        return ()
    most = max(DETECTOR_ITEMS, ITEMS_A_CLASS * len(np.unique(strata)))
    some = stratified_sample(training, strata, most / len(training))
    indices, held = np.concatenate([some, validation]), len(some) + np.arange(len(validation))
    features = embed_texts(network, items, indices).first
    detector, quantiles = fit_text_novelty(features, strata[indices], [held])
    network.set_detector(detector)
    return quantiles

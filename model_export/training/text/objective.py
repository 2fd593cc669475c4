"""Texts as batches of windows, their embeddings, and the loss that trains a text model."""

import math
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from seqserve.core.arrays import Array
from seqserve.encoder.text import TextInput
from seqserve.encoder.windows import WindowOptions
from seqserve.runtime.session import Session

from ...export.calibration import plan_int8, record_ranges
from ...graph.cpu import CpuGraph
from ...graph.graph import Emit
from ...models.filters import NoveltyDetector
from ...models.text import TextClassifier
from ..heads import fit_novelty
from ..loop import Batch, EncodedSet, ItemObjective, to_device
from ..splits import stratified_sample
from ..targets import Targets

MEAN, FIRST = 0, 1  # a text's two vectors; see `pool_windows`
LABEL_SMOOTHING = 0.05
MOST_WINDOWS = 16  # of one text, evenly spread over it
ENCODED_ITEMS = 256  # at once
SCORED_TOKENS = 1024  # in one batch, outside training
STORED_TOKENS = 8192  # a larger batch computes its activations again, to bound memory

DETECTOR_ITEMS, ITEMS_A_CLASS = 2000, 20  # of the training items; whichever is more
MARGIN = 1.2  # see `fit_novelty`
SHRINKAGE = 5.0  # a strange text differs in the directions that known ones vary in too
FALSE_ALARMS = 0.03  # strange texts lie just beyond the known ones, so 1% would let most pass


def encode_texts(task: TextInput, items: Sequence[object], targets: Array) -> EncodedSet:
    """Cuts texts into the windows that the served model reads."""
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
    return EncodedSet(rows, targets)


def pool_windows(features: Tensor, windows: Tensor) -> Tensor:
    """Pools [rows, width], of which each text has so many `windows`, to [texts, 2, width].

    A text's first vector is the mean, whose logits are the served ones. Its second is that of its
    first window, since the novelty detector judges single windows.
    """
    sums = features.new_zeros(len(windows), features.shape[1])
    sums = sums.index_add(0, torch.repeat_interleave(windows), features)
    return torch.stack([sums / windows[:, None], features[windows.cumsum(0) - windows]], 1)


def embed_in_torch(network: TextClassifier, items: EncodedSet, indices: Array) -> Tensor:
    """Gives the two vectors of `pool_windows` for these texts."""

    def embed(batch: Batch) -> Tensor:
        return pool_windows(network.features(to_device(batch, network)).cpu(), batch["windows"])

    network.eval()
    return items.apply(embed, indices, SCORED_TOKENS, "reading")


def embed_in_int8(network: TextClassifier, items: EncodedSet, indices: Array, emit: Emit) -> Tensor:
    """Embeds texts as `emit`'s `embedding`, on the kernels: at least twice torch's speed."""
    with record_ranges(network) as ranges:
        embed_in_torch(network, items, indices[:: math.ceil(len(indices) / 16)])
    graph = CpuGraph("int8", plan_int8(ranges))
    graph.add_network(emit, items.rows[0].inputs)
    with TemporaryDirectory() as folder:
        graph.save(path := Path(folder, "encoder.onnx"))
        session = Session(path, "int8", threads=torch.get_num_threads())

        def embed(batch: Batch) -> Tensor:
            vectors = session.run(items.graph_inputs(batch))["embedding"]
            return pool_windows(torch.from_numpy(vectors), batch["windows"])

        return items.apply(embed, indices, SCORED_TOKENS, "reading")


def embed_texts(
    network: TextClassifier, items: EncodedSet, indices: Array, device: str = "cpu"
) -> Tensor:
    """Embeds texts in the fastest way that the device has. The network stays on the CPU."""
    if device == "cpu":
        return embed_in_int8(network, items, indices, network.emit)
    found = embed_in_torch(network.to(device), items, indices)
    network.cpu()
    return found


class TextObjective(ItemObjective[TextClassifier]):
    """The loss on labelled texts. A long one gets the mean of its windows, as when served."""

    items: EncodedSet

    def __init__(
        self, items: EncodedSet, targets: Targets, training: Array, validation: Array, size: int
    ) -> None:
        super().__init__(items, training, size)
        self.targets, self.validation = targets, validation
        self.error = targets.make_loss(training, LABEL_SMOOTHING)

    def loss(self, network: TextClassifier, batch: Batch) -> Tensor:
        return self.error(self.predict(network, batch)["logits"], batch["targets"])

    def predict(self, network: TextClassifier, batch: Batch) -> Batch:
        rows, width = batch["ids"].shape
        if rows * width <= STORED_TOKENS:
            features = network.features(batch)
        else:
            size, names = max(1, STORED_TOKENS // width), self.items.input_names
            parts = [{n: batch[n][at : at + size] for n in names} for at in range(0, rows, size)]
            features = torch.cat(
                [checkpoint(network.features, part, use_reentrant=False) for part in parts]
            )
        mean = pool_windows(features, batch["windows"])[:, MEAN]
        return {"logits": network.head(network.dropout(mean))}

    def validate(self, network: TextClassifier) -> dict[str, float] | None:
        if not len(held := self.validation):
            return None
        logits = apply_head(network, embed_in_torch(network, self.items, held))
        return score_logits(logits, self.targets, held)


@torch.no_grad()
def apply_head(network: TextClassifier, vectors: Tensor) -> Array:
    logits: Tensor = network.head(vectors[:, MEAN].to(network.head.weight.device))
    return logits.cpu().numpy()


def score_logits(logits: Array, targets: Targets, held: Array) -> dict[str, float]:
    """Scores held-out logits at their best scale, so that overconfidence alone stops nothing."""
    logits = logits * targets.find_best_scale(logits, held)
    error = targets.make_plain_loss()
    loss = error(torch.from_numpy(logits), torch.from_numpy(targets.values[held]))
    return {"loss": loss.item(), **targets.score_epoch(logits, held)}


def fit_text_novelty(
    vectors: Tensor, strata: Array, folds: Sequence[Array]
) -> tuple[NoveltyDetector, tuple[float, ...]]:
    return fit_novelty(vectors, strata, folds, MARGIN, SHRINKAGE, FALSE_ALARMS)


def add_detector(
    network: TextClassifier, items: EncodedSet, strata: Array, training: Array, validation: Array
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
    features = embed_texts(network, items, indices)[:, FIRST]
    detector, quantiles = fit_text_novelty(features, strata[indices], [held])
    network.set_detector(detector)
    return quantiles

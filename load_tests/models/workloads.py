"""The models and batches that `load_tests.models` times."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

import numpy as np
import torch
from torch import Tensor, nn

from seqserve.core.arrays import Tensors
from seqserve.model_export.blocks import EncoderConfig, Layout, pool
from seqserve.model_export.graph.cpu import CpuGraph
from seqserve.model_export.models.encoder import Encoder

CLASSES = 4


@dataclass(frozen=True)
class Workload:
    config: EncoderConfig
    lengths: tuple[int, ...]
    features: int = 1  # numbers in one token
    pooling: Literal["mean", "first"] = "mean"

    def inputs(self) -> Tensors:
        shape = len(self.lengths), max(self.lengths), self.features
        values = np.random.default_rng(0).standard_normal(shape, np.float32)
        return {"values": values, "lengths": np.array(self.lengths, np.int32)}

    def multiply_adds(self) -> int:
        """Those that the answer needs in the encoder's linear layers and attention."""
        config, linear, attention = self.config, 0, 0
        width = config.width
        for layer in range(config.layers):
            for keys in self.lengths:
                lone = self.pooling == "first" and layer == config.layers - 1
                queries = 1 if lone else keys
                linear += 2 * width * (keys * width + queries * (width + config.ff_width))
                seen = min(keys, config.window(layer) + 1) if config.window(layer) else keys
                attention += 2 * width * queries * seen
        return linear + attention


def long(steps: int, window: int = 0) -> Workload:
    return Workload(EncoderConfig(max_tokens=steps, windows=(window, window)), (steps,))


WIDE = EncoderConfig(
    width=768, heads=12, ff_width=3072, layers=6, norm_position="post", positions="learned"
)
RAGGED = np.random.default_rng(0).permutation(np.linspace(5, 55, 32).round().astype(int))
WORKLOADS = {
    "small-1": Workload(EncoderConfig(), (64,)),
    "small-32": Workload(EncoderConfig(), (64,) * 32),
    "patch": Workload(EncoderConfig(width=128, heads=8, layers=3), (42,) * 56, 16),
    "wide-ragged": Workload(WIDE, tuple(RAGGED.tolist()), 16, "first"),
    "long-dense": long(8192),
    "long-window": long(8192, 32),
}


class Classifier(nn.Module):
    """A linear stem, the encoder, pooling and a linear head, with seeded weights."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.pooling = workload.pooling
        self.stem = nn.Linear(workload.features, workload.config.width)
        self.encoder = Encoder(workload.config)
        self.head = nn.Linear(workload.config.width, CLASSES)
        self.eval().requires_grad_(False)

    def forward(self, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        x = self.encoder(self.stem(values), Layout(lengths))
        if self.pooling == "first":
            x = x[:, 0]
        else:
            x = x.mean(1) if lengths is None else pool(x, lengths, "mean")
        return cast(Tensor, self.head(x))

    def export(self, path: Path, precision: Literal["fp32", "int8"] = "int8") -> Path:
        graph = CpuGraph(precision)
        values = graph.input("values", np.float32, ["batch", "tokens", self.stem.in_features])
        lengths = graph.input("lengths", np.int32, ["batch"])
        x = graph.linear(self.stem, values, lengths, exact=True)
        if self.pooling == "first":
            first = (lengths - lengths)[:, None]
            x = self.encoder.emit(graph, x, Layout(lengths), first).squeeze(1)
        else:
            x = graph.pool(self.encoder.emit(graph, x, Layout(lengths)), lengths, "mean")
        graph.output("logits", graph.linear(self.head, x, exact=True), ["batch", CLASSES])
        graph.save(path)
        return path

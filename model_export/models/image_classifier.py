"""An image as a sequence of patches behind a class token: the Vision Transformer."""

from typing import cast

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from seqserve.core.record import Record

from ..graph.blocks import Layout
from ..graph.graph import Graph, Value
from .config import EncoderConfig
from .encoder import Encoder
from .network import Network


class PatchConfig(Record):
    classes: PositiveInt
    grid: tuple[PositiveInt, PositiveInt]  # patches down and across
    patch: tuple[PositiveInt, PositiveInt]  # pixels down and across
    mean: tuple[float, float, float]  # of red, green and blue, from 0 to 255
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]


class ImageConfig(PatchConfig):
    encoder: EncoderConfig


class PatchNetwork(Network):
    """uint8 `pixels` [batch, height, width, 3] -> `logits` [batch, classes], by way of patches."""

    mean: Tensor  # this and `std` have one number for each of a patch's
    std: Tensor

    def __init__(self, config: PatchConfig, width: int) -> None:
        super().__init__()
        self.config = config
        (self.rows, self.columns), (self.down, self.across) = config.grid, config.patch
        for name, colours in {"mean": config.mean, "std": config.std}.items():
            repeated = torch.tensor(colours).repeat(self.down * self.across)
            self.register_buffer(name, repeated, persistent=False)
        self.stem = nn.Linear(len(self.mean), width)

    def patches(self, pixels: Tensor) -> Tensor:
        """[batch, patches, width], row by row."""
        grid = pixels.reshape(-1, self.rows, self.down, self.columns, 3 * self.across)
        patches = grid.transpose(2, 3).reshape(len(grid), self.rows * self.columns, -1)
        return cast(Tensor, self.stem((patches - self.mean) / self.std))

    def emit_patches(self, graph: Graph) -> Value:
        op, height, width = graph.op, self.rows * self.down, self.columns * self.across
        pixels = graph.cast(
            graph.input("pixels", np.uint8, ["batch", height, width, 3]), np.float32
        )
        grid = op("Reshape", pixels, [0, self.rows, self.down, self.columns, -1])
        patches = op(
            "Reshape", op("Transpose", grid, perm=[0, 1, 3, 2, 4]), [0, -1, len(self.mean)]
        )
        scaled = op("Div", op("Sub", patches, self.mean), self.std)
        return graph.linear(self.stem, scaled, exact=True)


class ImageClassifier(PatchNetwork):
    kind = "image_classifier"
    Config = ImageConfig
    config: ImageConfig

    def __init__(self, config: ImageConfig) -> None:
        super().__init__(config, config.encoder.width)
        self.class_token = nn.Parameter(torch.zeros(1, 1, config.encoder.width))
        self.encoder = Encoder(config.encoder)
        self.head = nn.Linear(config.encoder.width, config.classes)

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        x = self.patches(inputs["pixels"])
        x = torch.cat([self.class_token.expand(len(x), -1, -1), x], 1)
        return {"logits": self.head(self.encoder(x, Layout())[:, 0])}

    def emit(self, graph: Graph) -> None:
        op, x = graph.op, self.emit_patches(graph)
        one_each = op("Concat", graph.size(x, 0), [1], axis=0)
        token = op("Expand", self.class_token, op("Concat", one_each, [1], axis=0))
        first = op("Expand", np.int32(0), one_each)
        x = self.encoder.emit(graph, op("Concat", token, x, axis=1), Layout(), first)
        logits = graph.linear(self.head, op("Squeeze", x, [1]), exact=True)
        graph.output("logits", logits, ["batch", self.config.classes])

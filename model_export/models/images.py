"""The image classifiers: the Vision Transformer and the Swin Transformer."""

from typing import cast

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from seqserve.core.record import Record

from ..blocks import Block, EncoderConfig, FeedForward, Layout, make_norm
from ..graph.builder import Value, Values, concat
from ..graph.graph import Graph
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

    def embed_patches(self, pixels: Tensor) -> Tensor:
        """Embeds the patches row by row: [batch, patches, width]."""
        grid = pixels.reshape(-1, self.rows, self.down, self.columns, 3 * self.across)
        patches = grid.transpose(2, 3).reshape(len(grid), self.rows * self.columns, -1)
        return cast(Tensor, self.stem((patches - self.mean) / self.std))

    def emit_patches(self, graph: Graph, pixels: Value) -> Value:
        grid = pixels.cast(np.float32).reshape(0, self.rows, self.down, self.columns, -1)
        patches = grid.transpose(0, 1, 3, 2, 4).reshape(0, -1, len(self.mean))
        return graph.linear(self.stem, (patches - self.mean) / self.std, exact=True)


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
        x = self.embed_patches(inputs["pixels"])
        x = torch.cat([self.class_token.expand(len(x), -1, -1), x], 1)
        return {"logits": self.head(self.encoder(x, Layout())[:, 0])}

    def emit(self, graph: Graph, inputs: Values) -> Values:
        x = self.emit_patches(graph, inputs["pixels"])
        one_each = graph.join_sizes(x.size(0), 1)
        x = concat([graph.value(self.class_token).expand(one_each, 1), x], 1)
        x = self.encoder.emit(graph, x, Layout(), graph.value(np.int32(0)).expand(one_each))
        return {"logits": graph.linear(self.head, x.squeeze(1), exact=True)}


# The Swin Transformer for images (Liu et al. 2021): attention in shifted windows of patches.


MASKED_SCORE = -100.0  # between the patches that a shift brings together from opposite edges


class SwinConfig(PatchConfig):
    stages: tuple[EncoderConfig, ...]  # after each but the last, 2 by 2 patches become one
    window: PositiveInt  # patches along a side
    absolute_positions: bool = False


def cut_squares(grid: Tensor, side: int) -> Tensor:
    """Cuts [rows, columns] into [squares, side, side]."""
    return grid.unfold(0, side, side).unfold(1, side, side).flatten(0, 1)


def number_grid(rows: int, columns: int) -> Tensor:
    return torch.arange(rows * columns).view(rows, columns)


class WindowAttention(Block):
    """Attends within windows of [batch, patches, width], whose patches go row by row."""

    order: Tensor  # the patches, window by window
    distances: Tensor  # [area, area]: for two patches of a window, their row of `table`
    mask: Tensor  # [windows, 1, area, area]

    def __init__(self, config: EncoderConfig, grid: tuple[int, int], side: int, shift: int) -> None:
        super().__init__(config)
        self.query, self.key, self.value, self.out = (
            nn.Linear(config.width, config.width) for _ in range(4)
        )
        self.table = nn.Parameter(torch.zeros((2 * side - 1) ** 2, config.heads))
        order = cut_squares(number_grid(*grid).roll((-shift, -shift), (0, 1)), side).flatten(1)
        edges = 2 * (order // grid[1] < shift) + (order % grid[1] < shift)  # those it wrapped over
        mask = MASKED_SCORE * (edges[:, :, None] != edges[:, None])
        places = number_grid(side, 2 * side - 1)[:, :side].flatten()
        distances = places[:, None] - places + places[-1]
        buffers = {"order": order.flatten(), "distances": distances, "mask": mask[:, None]}
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor if shift or name != "mask" else tensor[:1], False)
        self.split = [*order.shape, config.heads, config.head_size]

    def make_offsets(self) -> Tensor:
        """Gives what is added to the scores: [windows or 1, heads, area, area]."""
        return self.table[self.distances].permute(2, 0, 1) + self.mask

    def forward(self, x: Tensor) -> Tensor:
        y = self.enter(x[:, self.order])
        q, k, v = (
            layer(y).view(-1, *self.split).transpose(2, 3)
            for layer in (self.query, self.key, self.value)
        )
        scores = q @ k.mT * self.config.head_size**-0.5 + self.make_offsets()
        mixed = (scores.softmax(-1) @ v).transpose(2, 3).reshape(x.shape)
        return self.leave(x, self.out(mixed)[:, self.order.argsort()])

    def emit(self, graph: Graph, x: Value) -> Value:
        """Writes the attention as plain nodes, since the fused one takes no 2D offsets.

        Each product is of one window's own matrices, so its bits do not depend on the batch.
        """
        y = graph.norm(self.norm, x[:, self.order])
        q, k, v = (
            graph.linear(layer, y).reshape(0, *self.split)
            for layer in (self.query, self.key, self.value)
        )
        q, k, v = q.transpose(0, 1, 3, 2, 4), k.transpose(0, 1, 3, 4, 2), v.transpose(0, 1, 3, 2, 4)
        scores = q * self.config.head_size**-0.5 @ k + self.make_offsets()
        mixed = (scores.op("Softmax") @ v).transpose(0, 1, 3, 2, 4)
        mixed = mixed.reshape(0, -1, self.config.width)
        return x + graph.linear(self.out, mixed)[:, self.order.argsort()]


class SwinLayer(nn.Module):
    def __init__(self, config: EncoderConfig, grid: tuple[int, int], side: int, index: int) -> None:
        super().__init__()
        shift = side // 2 if index % 2 and min(grid) > side else 0
        self.attention = WindowAttention(config, grid, side, shift)
        self.feed_forward = FeedForward(config)

    def forward(self, x: Tensor) -> Tensor:
        return cast(Tensor, self.feed_forward(self.attention(x)))

    def emit(self, graph: Graph, x: Value) -> Value:
        return graph.feed_forward(self.feed_forward, self.attention.emit(graph, x))


class PatchMerging(nn.Module):
    """Each 2 by 2 patches become one of twice the width."""

    order: Tensor

    def __init__(self, width: int, grid: tuple[int, int]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width)
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)
        self.register_buffer("order", cut_squares(number_grid(*grid), 2).mT.flatten(), False)

    def forward(self, x: Tensor) -> Tensor:
        joined = x[:, self.order].reshape(len(x), -1, self.reduction.in_features)
        return cast(Tensor, self.reduction(self.norm(joined)))

    def emit(self, graph: Graph, x: Value) -> Value:
        joined = x[:, self.order].reshape(0, -1, self.reduction.in_features)
        return graph.linear(self.reduction, graph.norm(self.norm, joined))


class SwinClassifier(PatchNetwork):
    kind = "swin_classifier"
    Config = SwinConfig
    config: SwinConfig

    def __init__(self, config: SwinConfig) -> None:
        first, last, grid = config.stages[0], config.stages[-1], config.grid
        super().__init__(config, first.width)
        self.entry = nn.LayerNorm(first.width)
        table = torch.zeros(1, grid[0] * grid[1], first.width)
        self.positions = nn.Parameter(table) if config.absolute_positions else None
        self.stages = nn.ModuleList()
        for number, stage in enumerate(config.stages, 1):
            layers = nn.Sequential(
                *(SwinLayer(stage, grid, config.window, index) for index in range(stage.layers))
            )
            if number < len(config.stages):
                layers.add_module("merging", PatchMerging(stage.width, grid))
                grid = grid[0] // 2, grid[1] // 2
            self.stages.append(layers)
        self.last_patches = grid[0] * grid[1]
        self.norm = make_norm(last)
        self.head = nn.Linear(last.width, config.classes)

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        x = self.entry(self.embed_patches(inputs["pixels"]))
        x = x if self.positions is None else x + self.positions
        for stage in self.stages:
            x = stage(x)
        return {"logits": self.head(self.norm(x).mean(1))}

    def emit(self, graph: Graph, inputs: Values) -> Values:
        x = graph.norm(self.entry, self.emit_patches(graph, inputs["pixels"]))
        x = x if self.positions is None else x + self.positions
        for stage in cast(list[list[SwinLayer | PatchMerging]], self.stages):
            for layer in stage:
                x = layer.emit(graph, x)
        lengths = graph.value(np.int32(self.last_patches)).expand(x.size(0))
        pooled = graph.pool(graph.norm(self.norm, x), lengths, "mean")
        return {"logits": graph.linear(self.head, pooled, exact=True)}

"""Early exits: small heads before the last layer, which answer the texts that they are sure of."""

from typing import NamedTuple

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from seqserve.core.record import Record

from ..graph.builder import Value
from ..graph.graph import Graph
from .blocks import pool


class ExitConfig(Record):
    layers: NonNegativeInt  # before it; 0 reads the word table
    units: PositiveInt
    scale: PositiveFloat = 1.0  # turns the sum of the votes so far into logits
    # A row leaves if its two best logits lie so far apart, and it is no stranger and no longer.
    margin: float = 0.0
    distance: float = 1.0
    tokens: PositiveInt = 1


class Verdict(NamedTuple):
    votes: Tensor  # [batch, classes]: the sum over this exit and the earlier ones
    logits: Tensor
    distance: Tensor  # [batch, 1]: an estimate of the whole network's
    sure: Tensor  # bool [batch, 1]


def summarize_tokens(x: Tensor, lengths: Tensor) -> Tensor:
    """Gives what an exit reads: the mean of the real tokens, and then their maximum."""
    return torch.cat([pool(x, lengths, "mean"), pool(x, lengths, "max")], 1)


class Exit(nn.Module):
    """`training/text/exits.py` fits it to a finished network, which it never changes."""

    def __init__(self, config: ExitConfig, width: int, classes: int) -> None:
        super().__init__()
        self.config = config
        self.hidden = nn.Linear(2 * width, config.units)
        self.vote = nn.Linear(config.units, classes)
        self.gauge = nn.Linear(config.units + 2, 1)  # reads the units and the two best logits

    def forward(self, summary: Tensor, lengths: Tensor, earlier: Tensor | None) -> Verdict:
        config, units = self.config, self.hidden(summary).relu()
        votes = self.vote(units) if earlier is None else self.vote(units) + earlier
        best = (logits := votes * config.scale).topk(2).values
        distance = self.gauge(torch.cat([units, best], 1)).relu()
        sure = (best[:, :1] - best[:, 1:] > config.margin) & (distance < config.distance)
        return Verdict(votes, logits, distance, sure & (lengths[:, None] <= config.tokens))

    def emit(self, graph: Graph, x: Value, lengths: Value, earlier: Value | None) -> list[Value]:
        """Gives the values of a `Verdict`. None of their bits depends on the batch."""
        config, op = self.config, graph.op
        summary = graph.segments(x, lengths, 0)
        units = graph.linear(self.hidden, summary, activation="relu", exact=True)
        votes = graph.linear(self.vote, units, exact=True)
        votes = op("Add", votes, earlier) if earlier else votes
        logits = op("Mul", votes, config.scale)
        best, _ = graph.node("TopK", [logits, [2]], 2)
        read = op("Concat", units, best, axis=1)
        distance = graph.linear(self.gauge, read, activation="relu", exact=True)
        margin = op("Sub", *graph.node("Split", [best], 2, axis=1, num_outputs=2))
        sure = op(
            "And", op("Greater", margin, config.margin), op("Less", distance, config.distance)
        )
        short = op("LessOrEqual", op("Unsqueeze", lengths, [1]), np.int32(config.tokens))
        return [votes, logits, distance, op("And", sure, short)]

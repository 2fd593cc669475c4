"""What each block of a trained classifier does on sample inputs, and how much that matters."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ...graph.blocks import Layout
from ...models.blocks import Attention, FeedForward
from ...models.encoder import Encoder
from ...models.network import Network
from ..batching import Batch

Prunable = Attention | FeedForward


def blocks_of(layer: nn.Module) -> list[Prunable]:
    """In the order in which they run."""
    return [each for each in layer.modules() if isinstance(each, Prunable)]


def last_linear(block: Prunable) -> nn.Linear:
    """The layer that reads the heads or the units, and writes to the residual stream."""
    return block.out if isinstance(block, Attention) else block.down


class Trace:
    """One block's values in the latest forward pass."""

    hidden: Tensor  # [batch, tokens, features]: what `last_linear` reads
    update: Tensor  # [batch, tokens, width]: what it writes
    norm_input: Tensor

    def __init__(self, block: Prunable) -> None:
        self.block = block

    def total(self) -> Tensor:
        """The residual stream with the update added, before any norm."""
        pre_norm = self.block.config.norm_position == "pre"
        return (self.norm_input + self.update if pre_norm else self.norm_input).detach()

    def on_linear(self, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        self.hidden, self.update = inputs[0], output

    def on_norm(self, _: nn.Module, inputs: tuple[Tensor]) -> None:
        self.norm_input = inputs[0]


@contextmanager
def tracing(blocks: Sequence[Prunable]) -> Iterator[list[Trace]]:
    traces = [Trace(block) for block in blocks]
    with ExitStack() as hooks:
        for trace in traces:
            hooks.enter_context(last_linear(trace.block).register_forward_hook(trace.on_linear))
            hooks.enter_context(trace.block.norm.register_forward_pre_hook(trace.on_norm))
        yield traces


@dataclass
class BlockStatistics:
    """Of one block, with an entry for each batch."""

    totals: list[Tensor] = field(default_factory=list)  # [tokens, width], as `Trace.total`
    token_weights: list[Tensor] = field(default_factory=list)  # [tokens]: the gradient's size
    means: list[Tensor] = field(default_factory=list)  # [batch, features], as are the next two
    gradients: list[Tensor] = field(default_factory=list)
    effects: list[Tensor] = field(default_factory=list)

    def add(self, trace: Trace, gradient: Tensor, update_gradient: Tensor) -> None:
        hidden, gradient = trace.hidden.detach().float(), gradient.float()
        self.totals.append(trace.total().flatten(0, 1))
        self.token_weights.append(update_gradient.float().norm(dim=2).flatten())
        self.means.append(hidden.mean(1))
        self.gradients.append(gradient.sum(1))
        self.effects.append((hidden * gradient).sum(1))

    def importance(self, parts: int) -> Tensor:
        """[parts]: how far the answers would move, to first order, if a part gave only its mean."""
        moves = torch.cat(self.effects) - torch.cat(self.means).mean(0) * torch.cat(self.gradients)
        return torch.unflatten(moves, 1, (parts, -1)).sum(2).square().sum(0)


@dataclass
class Survey:
    inputs: list[tuple[Tensor, Layout[Tensor]]]  # of the first layer, for each batch
    statistics: dict[Prunable, BlockStatistics]


def survey(
    network: Network, encoder: Encoder, blocks: Sequence[Prunable], batches: Sequence[Batch]
) -> Survey:
    """The batches have no padding. Needs no labels: it follows the network's own answers."""
    found = Survey([], {block: BlockStatistics() for block in blocks})

    def on_layer(_: nn.Module, arguments: tuple[int, Tensor, Layout[Tensor]]) -> None:
        index, x, layout = arguments
        if index == 0:
            found.inputs.append((x.detach(), layout))

    with tracing(blocks) as traces, encoder.merges.register_forward_pre_hook(on_layer):
        for batch in batches:
            logits = network(batch)["logits"].float()
            # Log-odds, whose gradient does not vanish where the network is sure.
            top, label = logits.max(1, keepdim=True)
            odds = top.sum() - logits.scatter(1, label, -torch.inf).logsumexp(1).sum()
            watched = [each for trace in traces for each in (trace.hidden, trace.update)]
            gradients = iter(torch.autograd.grad(odds, watched))
            for trace in traces:
                found.statistics[trace.block].add(trace, next(gradients), next(gradients))
    return found

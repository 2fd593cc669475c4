"""Fills a smaller encoder with the layers, heads and feed-forward units that matter most.

Each block that lost something is then refitted by least squares, so that the residual stream stays
close to the original's. That recovers most of the loss before any training.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from ..blocks import Attention, EncoderConfig, FeedForward, Layout
from ..models.encoder import Encoder
from ..models.network import Network, copy_weights
from .loop import Batch

Prunable = Attention | FeedForward

SIZES = ("layers", "heads", "ff_width")
RIDGE = 0.03  # beside a feature's mean variance; it pulls towards the original weights


def choose_layers(total: int, count: int) -> list[int]:
    """Chooses `count` evenly spaced layers, from the first to the last."""
    return [int(each) for each in np.linspace(0, total - 1, count).round()]


def why_not_prunable(old: EncoderConfig, new: EncoderConfig) -> str | None:
    """Says why an encoder of the `new` shape cannot be cut out of the `old` one, or gives None."""
    for name in SIZES:
        if getattr(new, name) > getattr(old, name):
            return f"{name} is {getattr(new, name)}, and the model has only {getattr(old, name)}"
    if new.layers < old.layers and (old.merges or old.attention):
        return "a model with `merges` or `attention` must keep all its layers"
    if new.heads < old.heads and old.biased:
        return "a model with relative positions must keep all its heads"
    free = {*SIZES, "head_width", "windows", "global_tokens", "dropout"}
    others_differ = new.model_dump(exclude=free) != old.model_dump(exclude=free)
    if others_differ or new.head_size != old.head_size:
        return "the encoder differs in more than its layers, heads and feed-forward units"
    return None


def list_blocks(layer: nn.Module) -> list[Prunable]:
    """Lists a layer's attention and feed-forward blocks, in the order in which they run."""
    return [each for each in layer.modules() if isinstance(each, Prunable)]


def get_last_linear(block: Prunable) -> nn.Linear:
    """Gives the layer that reads the heads or the units, and writes to the residual stream."""
    return block.out if isinstance(block, Attention) else block.down


class Trace:
    """One block's values in the latest forward pass."""

    hidden: Tensor  # [batch, tokens, features]: what `get_last_linear` reads
    update: Tensor  # [batch, tokens, width]: what it writes
    norm_input: Tensor

    def __init__(self, block: Prunable) -> None:
        self.block = block

    def total(self) -> Tensor:
        """Gives the residual stream with the update added, before any norm: [tokens, width]."""
        pre_norm = self.block.config.norm_position == "pre"
        total = self.norm_input + self.update if pre_norm else self.norm_input
        return total.detach().flatten(0, 1)

    def on_linear(self, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        self.hidden, self.update = inputs[0], output

    def on_norm(self, _: nn.Module, inputs: tuple[Tensor]) -> None:
        self.norm_input = inputs[0]


@contextmanager
def trace_blocks(blocks: Sequence[Prunable]) -> Iterator[list[Trace]]:
    traces = [Trace(block) for block in blocks]
    with ExitStack() as hooks:
        for trace in traces:
            hooks.enter_context(get_last_linear(trace.block).register_forward_hook(trace.on_linear))
            hooks.enter_context(trace.block.norm.register_forward_pre_hook(trace.on_norm))
        yield traces


class Survey(NamedTuple):
    """What one block did on the surveyed batches."""

    totals: Tensor  # [tokens, width], as `Trace.total`
    token_weights: Tensor  # [tokens]: the size of the gradient on its update
    moves: Tensor  # [items, features]: how far each answer would move if a feature gave its mean


def survey_blocks(
    network: Network, blocks: Sequence[Prunable], batches: Sequence[Batch]
) -> tuple[list[tuple[Tensor, Layout[Tensor]]], dict[Prunable, Survey]]:
    """Gives the first layer's inputs for each unpadded batch, and a survey of each block.

    It needs no labels, since it follows the network's own answers.
    """
    inputs, merges = [], cast(Encoder, network.encoder).merges
    seen: dict[Prunable, list[tuple[Tensor, ...]]] = {block: [] for block in blocks}

    def on_layer(_: nn.Module, arguments: tuple[int, Tensor, Layout[Tensor]]) -> None:
        index, x, layout = arguments
        if index == 0:
            inputs.append((x.detach(), layout))

    with trace_blocks(blocks) as traces, merges.register_forward_pre_hook(on_layer):
        for batch in batches:
            logits = network(batch)["logits"].float()
            # Log-odds, whose gradient does not vanish where the network is sure.
            top, label = logits.max(1, keepdim=True)
            odds = top.sum() - logits.scatter(1, label, -torch.inf).logsumexp(1).sum()
            watched = [each for trace in traces for each in (trace.hidden, trace.update)]
            found = iter(torch.autograd.grad(odds, watched))
            for trace in traces:
                hidden, gradient = trace.hidden.detach().float(), next(found).float()
                weights = next(found).float().norm(dim=2).flatten()
                sums = hidden.mean(1), gradient.sum(1), (hidden * gradient).sum(1)
                seen[trace.block].append((trace.total(), weights, *sums))
    surveys = {}
    for block in blocks:
        totals, weights, means, gradients, effects = map(
            torch.cat, zip(*seen.pop(block), strict=True)
        )
        surveys[block] = Survey(totals, weights, effects - means.mean(0) * gradients)
    return inputs, surveys


@torch.no_grad()
def cut_block(old: Prunable, new: Prunable, moves: Tensor) -> None:
    size = old.config.head_size if isinstance(old, Attention) else 1
    importance = torch.unflatten(moves, 1, (-1, size)).sum(2).square().sum(0)  # of heads or units
    parts = importance.topk(get_last_linear(new).in_features // size).indices.sort().values
    kept = (parts[:, None] * size + torch.arange(size)).flatten()
    for name, layer in new.named_children():
        source = old.get_submodule(name)
        if layer is get_last_linear(new):
            layer.weight.copy_(source.get_parameter("weight")[:, kept])
        elif isinstance(layer, nn.Linear):
            for key, weights in layer.named_parameters():
                weights.copy_(source.get_parameter(key)[kept])


def refit_layer(layer: nn.Linear, hidden: Tensor, errors: Tensor, token_weights: Tensor) -> None:
    """Adds the weighted least-squares map from `hidden` [tokens, in] to `errors` [tokens, out]."""
    with torch.autocast("cpu", enabled=False):
        shares = (token_weights + 1e-12) / (token_weights + 1e-12).sum()
        centre, offset = (shares @ each * (layer.bias is not None) for each in (hidden, errors))
        hidden, errors = (hidden - centre) * shares[:, None].sqrt(), errors * shares[:, None].sqrt()
        products = hidden.T @ hidden
        products.diagonal().add_(RIDGE * products.diagonal().mean() + 1e-12)
        change = torch.linalg.solve(products, hidden.T @ errors)
        layer.weight.add_(change.T)
        if layer.bias is not None:
            layer.bias.add_(offset - centre @ change)
    torch.clear_autocast_cache()  # it would go on using the weights from before


def prune_into(teacher: Network, student: Network, batches: Sequence[Batch]) -> None:
    """Copies the teacher's most important parts into a student that shares its stem.

    `why_not_prunable` must accept the two. The batches have no padding.
    """
    old, new = (cast(Encoder, each.eval().encoder) for each in (teacher, student))
    sources = [old.layers[index] for index in choose_layers(len(old.layers), len(new.layers))]
    blocks = [each for layer in sources for each in list_blocks(layer)]
    inputs, surveys = survey_blocks(teacher, blocks, batches)
    with torch.no_grad():
        for index, (source, layer) in enumerate(zip(sources, new.layers, strict=True)):
            copy_weights(source, layer)
            pairs = list(zip(list_blocks(source), list_blocks(layer), strict=True))
            for whole, block in pairs:
                cut_block(whole, block, surveys[whole].moves)
            inputs = [new.merges(index, *each) for each in inputs]
            for whole, block in pairs:
                hidden, totals, wanted = [], [], surveys.pop(whole)
                with trace_blocks([block]) as (trace,):
                    for x, layout in inputs:
                        layer(x, layout, new.bias)
                        hidden.append(trace.hidden.flatten(0, 1).float())
                        totals.append(trace.total())
                errors = wanted.totals.float() - torch.cat(totals)
                refit_layer(get_last_linear(block), torch.cat(hidden), errors, wanted.token_weights)
            inputs = [(layer(x, layout, new.bias), layout) for x, layout in inputs]

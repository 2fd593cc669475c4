"""Fills a smaller classifier with the layers, heads and feed-forward units that matter most.

Each block that lost something is then refitted by least squares, so that the residual stream
stays close to the original's. That recovers most of the loss before any training.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from ...models.blocks import Attention
from ...models.config import EncoderConfig
from ...models.encoder import Encoder
from ...models.network import Network, copy_weights
from ..batching import Batch
from .survey import BlockStatistics, Prunable, blocks_of, last_linear, survey, tracing

SIZES = ("layers", "heads", "ff_width")
RIDGE = 0.03  # beside a feature's mean variance; it pulls towards the original weights


def encoder_of(network: Network) -> Encoder:
    return cast(Encoder, network.encoder)


def kept_layers(total: int, count: int) -> list[int]:
    """Evenly spaced, from the first to the last."""
    return [int(each) for each in np.linspace(0, total - 1, count).round()]


def obstacle(old: EncoderConfig, new: EncoderConfig) -> str | None:
    """Why an encoder of the `new` shape cannot be cut out of the `old` one."""
    for name in SIZES:
        if getattr(new, name) > getattr(old, name):
            return f"{name} is {getattr(new, name)}, and the model has only {getattr(old, name)}"
    if new.layers < old.layers and (old.merges or old.attention):
        return "a model with `merges` or `attention` must keep all its layers"
    if new.heads < old.heads and old.positions == "relative":
        return "a model with relative positions must keep all its heads"
    free = {*SIZES, "head_width", "windows", "global_tokens", "dropout"}
    others_differ = new.model_dump(exclude=free) != old.model_dump(exclude=free)
    if others_differ or new.head_size != old.head_size:
        return "the encoder differs in more than its layers, heads and feed-forward units"
    return None


@torch.no_grad()
def cut_block(old: Prunable, new: Prunable, statistics: BlockStatistics) -> None:
    whole, wanted = last_linear(old).in_features, last_linear(new).in_features
    size = old.config.head_size if isinstance(old, Attention) else 1
    importance = statistics.importance(whole // size)  # of each head or unit
    parts = importance.topk(wanted // size).indices.sort().values
    kept = (parts[:, None] * size + torch.arange(size)).flatten()
    for name, layer in new.named_children():
        source = old.get_submodule(name)
        if layer is last_linear(new):
            layer.weight.copy_(source.get_parameter("weight")[:, kept])
        elif isinstance(layer, nn.Linear):
            for key, weights in layer.named_parameters():
                weights.copy_(source.get_parameter(key)[kept])


def refit(layer: nn.Linear, hidden: Tensor, errors: Tensor, token_weights: Tensor) -> None:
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
    """The two differ by no `obstacle`, and share a stem. The batches have no padding."""
    old, new = encoder_of(teacher.eval()), encoder_of(student.eval())
    sources = [old.layers[index] for index in kept_layers(len(old.layers), len(new.layers))]
    found = survey(teacher, old, [each for layer in sources for each in blocks_of(layer)], batches)
    inputs = found.inputs
    with torch.no_grad():
        for index, (source, layer) in enumerate(zip(sources, new.layers, strict=True)):
            copy_weights(source, layer)
            pairs = list(zip(blocks_of(source), blocks_of(layer), strict=True))
            for whole, block in pairs:
                cut_block(whole, block, found.statistics[whole])
            inputs = [new.merges(index, *each) for each in inputs]
            for whole, block in pairs:
                hidden, totals, wanted = [], [], found.statistics.pop(whole)
                with tracing([block]) as (trace,):
                    for x, layout in inputs:
                        layer(x, layout, new.bias)
                        hidden.append(trace.hidden.flatten(0, 1).float())
                        totals.append(trace.total().flatten(0, 1))
                errors = torch.cat(wanted.totals).float() - torch.cat(totals)
                weights = torch.cat(wanted.token_weights)
                refit(last_linear(block), torch.cat(hidden), errors, weights)
            inputs = [(layer(x, layout, new.bias), layout) for x, layout in inputs]

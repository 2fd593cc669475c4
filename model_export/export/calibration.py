"""Measures each layer on sample inputs, then plans its rounding and removes its dead work."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter

import torch
from torch import Tensor, nn

from ..blocks import FeedForward
from ..graph.weights import BURST, QUAD, LinearPlan, pad_to, quantize
from ..models.chronos import ResidualMlp
from ..models.network import Network

FP16_LIMIT = 16_000.0  # a quarter of the largest fp16, leaving room for unseen inputs
NARROWEST_PLANNED = 256  # narrower layers grow no outlier channels
KEPT_TOKENS, KEPT_OUTPUTS = 48, 64  # of each pass through a layer, to estimate its error
CAPS = (1.5, 3.0)  # multiples of the mean channel's size
SMOOTHING_GAIN = 0.92  # smoothing takes time, so it must leave no more than this share of the error
# A layer's rounding error, as a share of its output, that calls for each remedy.
FINE_ABOVE, EXACT_ABOVE = 0.012, 0.08


@dataclass
class Range:
    inputs: Tensor  # [in]: the largest size that each input channel reached
    output: float
    tokens: list[Tensor]  # each [n, in]: a sample of the inputs


Ranges = Mapping[nn.Module, Range]


@contextmanager
def record_ranges(network: nn.Module) -> Iterator[Ranges]:
    """Records each layer's ranges over every forward pass made inside the block."""
    ranges: dict[nn.Module, Range] = {}

    def record(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        x = inputs[0].movedim(1, -1) if isinstance(layer, nn.Conv1d) else inputs[0]
        x = x.flatten(0, -2)
        sizes = x.abs().amax(0)
        seen = ranges.setdefault(layer, Range(sizes, 0.0, []))
        seen.tokens.append(x[torch.linspace(0, len(x) - 1, min(len(x), KEPT_TOKENS)).long()])
        seen.inputs = torch.maximum(seen.inputs, sizes)
        seen.output = max(seen.output, output.abs().max().item())

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Linear | nn.Conv1d):
                hooks.enter_context(layer.register_forward_hook(record))
        yield ranges


def find_fp16_overflows(ranges: Ranges) -> set[nn.Module]:
    peaks = {layer: max(seen.output, seen.inputs.max().item()) for layer, seen in ranges.items()}
    return {layer for layer, peak in peaks.items() if peak > FP16_LIMIT}


def plan_int8(ranges: Ranges, fine_above: float = FINE_ABOVE) -> dict[nn.Module, LinearPlan]:
    """Chooses for each wide layer the cheapest form that rounds the samples well.

    A layer whose error would pass `fine_above` gets the finer weights.
    """
    return {
        layer: plan_layer(layer.weight.detach(), seen, fine_above)
        for layer, seen in ranges.items()
        if isinstance(layer, nn.Linear) and layer.in_features >= NARROWEST_PLANNED
    }


def plan_layer(weight: Tensor, seen: Range, fine_above: float) -> LinearPlan:
    tokens = torch.cat(seen.tokens)
    plain, *smoothed = (
        (estimate_rounding_error(weight, tokens, each, fine=False), each)
        for each in (None, *list_smoothings(seen.inputs, weight.abs().amax(0)))
    )
    best = min(smoothed, key=itemgetter(0))
    error, smoothing = best if best[0] <= SMOOTHING_GAIN * plain[0] else plain
    if error <= fine_above:
        return LinearPlan(smoothing)
    error = estimate_rounding_error(weight, tokens, smoothing, fine=True)
    return LinearPlan(smoothing, fine=True, exact=error > EXACT_ABOVE)


def list_smoothings(inputs: Tensor, weights: Tensor) -> list[Tensor]:
    """Lists ways to move the size of outlier channels from the inputs into the weights.

    The first shares it evenly (SmoothQuant, Xiao et al. 2023), and the others only cap the inputs.
    A channel that is quiet in the samples may be loud later, so none counts as below the mean.
    """
    inputs, weights = ((each / (each.mean() + 1e-12)).clamp(min=1) for each in (inputs, weights))
    return [(inputs / weights).sqrt(), inputs**0.75, *((inputs / cap).clamp(min=1) for cap in CAPS)]


def estimate_rounding_error(
    weight: Tensor, tokens: Tensor, smoothing: Tensor | None, *, fine: bool
) -> float:
    """Estimates INT8's error in a token's output, as a share of that output's size.

    Every token weighs the same: the few with huge outputs would hide what the others lose.
    """
    if smoothing is not None:
        weight, tokens = weight * smoothing, tokens / smoothing
    sampled = slice(None, None, -(-len(weight) // KEPT_OUTPUTS))
    peaks, weight = weight.abs().amax(1), weight[sampled]
    sizes = (tokens @ weight.T).square().mean(1)
    steps = quantize(pad_to(weight.numpy(), 1, BURST * QUAD), 1 if fine else BURST)[1]
    weight_steps = torch.from_numpy(steps).where(weight.any(1), 0)
    # One output with a huge weight can have most of the error, and the sample seldom holds it.
    unsampled = (peaks.square().mean() - peaks[sampled].square().mean()) / 127**2
    token_steps = (tokens.amax(1) - tokens.amin(1)) / 255
    # Rounding to a step adds a variance of step² / 12.
    variances = token_steps.square() * weight.square().sum(1).mean()
    variances += (weight_steps.square().mean() + unsampled) * tokens.square().sum(1)
    return float((variances / 12 / sizes.clamp(min=sizes.median() + 1e-30)).mean().sqrt())


NARROWEST_REWRITTEN = 512  # hidden units; only large pretrained layers have idle ones
# The share of a layer's strength that its dead units may take with them: less than rounding does.
NEGLIGIBLE = 2e-3
UNIT_MULTIPLE = 64  # that a rewritten layer keeps, so that no tile is partly empty


def remove_dead_work(
    network: Network, ranges: Ranges, negligible: float = NEGLIGIBLE
) -> tuple[Network, Ranges]:
    """Makes a copy that gives the same answers with less work, and gives its layers' ranges.

    Only the INT8 graphs are made from the copy. It shares each tensor that it does not change.
    `negligible` is the share of a layer's strength that may be dropped with its weakest units.
    """
    shared = {id(each): each for each in chain(network.parameters(), network.buffers())}
    copy = deepcopy(network, shared)
    twins = zip(network.modules(), copy.modules(), strict=True)
    own = {twin: ranges[layer] for layer, twin in twins if layer in ranges}
    with torch.no_grad():
        for module in copy.modules():
            if isinstance(module, FeedForward | ResidualMlp) and module.down in own:
                own[module.down] = trim_units(module.up, module.down, own[module.down], negligible)
    return copy, own


def trim_units(up: nn.Linear, down: nn.Linear, seen: Range, negligible: float) -> Range:
    """Drops dead hidden units, and groups the others by how often they fire.

    Weight decay leaves a unit that never fires with almost no weights. After a ReLU the kernels
    skip each four neighbours that are silent, so the few busy units should lie together.
    """
    if up.out_features < NARROWEST_REWRITTEN:
        return seen
    reach = up.weight.square().sum(1) + (0 if up.bias is None else up.bias.square())
    powers = (reach * down.weight.square().sum(0)).double()
    ordered, strongest = powers.sort(descending=True)
    dead = int((ordered.flip(0).cumsum(0) <= negligible**2 * powers.sum()).sum())
    needed = max(1, len(powers) - dead)
    kept = strongest[: needed + -needed % UNIT_MULTIPLE].sort().values
    firing = torch.cat(seen.tokens).ne(0).float().mean(0)[kept]
    if firing.mean() < 0.5 and len(kept) % UNIT_MULTIPLE == 0:
        quads = kept[firing.argsort(descending=True, stable=True)].view(BURST, -1, QUAD)
        # Busy units have large weights, and a burst of them would need coarser levels.
        kept = quads.transpose(0, 1).flatten()
    elif len(kept) == len(powers):
        return seen
    up.weight, down.weight = nn.Parameter(up.weight[kept]), nn.Parameter(down.weight[:, kept])
    if up.bias is not None:
        up.bias = nn.Parameter(up.bias[kept])
    up.out_features = down.in_features = len(kept)
    return Range(seen.inputs[kept], seen.output, [each[:, kept] for each in seen.tokens])

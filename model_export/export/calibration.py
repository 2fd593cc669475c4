"""What each layer's values look like on sample inputs, and what follows for INT8 and fp16."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from operator import itemgetter

import torch
from torch import Tensor, nn

from ..graph.weights import BURST, QUAD, LinearPlan, pad_to, quantize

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
    """Fills the result from every forward pass made inside the block."""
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


def too_wide_for_fp16(ranges: Ranges) -> set[nn.Module]:
    peaks = {layer: max(seen.output, seen.inputs.max().item()) for layer, seen in ranges.items()}
    return {layer for layer, peak in peaks.items() if peak > FP16_LIMIT}


def plan_int8(ranges: Ranges) -> dict[nn.Module, LinearPlan]:
    """For each wide layer, the cheapest form whose rounding error is small on the samples."""
    return {
        layer: plan_layer(layer.weight.detach(), seen)
        for layer, seen in ranges.items()
        if isinstance(layer, nn.Linear) and layer.in_features >= NARROWEST_PLANNED
    }


def plan_layer(weight: Tensor, seen: Range) -> LinearPlan:
    tokens = torch.cat(seen.tokens)
    some = weight[:: -(-len(weight) // KEPT_OUTPUTS)]
    plain, *smoothed = (
        (rounding_error(some, tokens, each, fine=False), each)
        for each in (None, *smoothings(seen.inputs, weight.abs().amax(0)))
    )
    best = min(smoothed, key=itemgetter(0))
    error, smoothing = best if best[0] <= SMOOTHING_GAIN * plain[0] else plain
    if error <= FINE_ABOVE:
        return LinearPlan(smoothing)
    error = rounding_error(some, tokens, smoothing, fine=True)
    return LinearPlan(smoothing, fine=True, exact=error > EXACT_ABOVE)


def smoothings(inputs: Tensor, weights: Tensor) -> list[Tensor]:
    """Ways to move the size of outlier channels from the inputs into the weights.

    The first shares it evenly (SmoothQuant, Xiao et al. 2023), and the others only cap the inputs.
    A channel that is quiet in the samples may be loud later, so none counts as below the mean.
    """
    inputs, weights = ((each / (each.mean() + 1e-12)).clamp(min=1) for each in (inputs, weights))
    return [(inputs / weights).sqrt(), inputs**0.75, *((inputs / cap).clamp(min=1) for cap in CAPS)]


def rounding_error(
    weight: Tensor, tokens: Tensor, smoothing: Tensor | None, *, fine: bool
) -> float:
    """The expected size of INT8's error in a token's output, as a share of that output's size.

    Every token weighs the same: the few with huge outputs would hide what the others lose.
    """
    sizes = (tokens @ weight.T).square().mean(1)
    if smoothing is not None:
        weight, tokens = weight * smoothing, tokens / smoothing
    steps = quantize(pad_to(weight.numpy(), 1, BURST * QUAD), 1 if fine else BURST)[1]
    weight_steps = torch.from_numpy(steps).where(weight.any(1), 0)
    token_steps = (tokens.amax(1) - tokens.amin(1)) / 255
    # Rounding to a step adds a variance of step² / 12.
    variances = token_steps.square() * weight.square().sum(1).mean()
    variances += weight_steps.square().mean() * tokens.square().sum(1)
    return float((variances / 12 / sizes.clamp(min=sizes.median() + 1e-30)).mean().sqrt())

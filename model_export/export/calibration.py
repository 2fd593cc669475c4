"""What each layer's values look like on sample inputs, and what follows for INT8 and fp16."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .weights import BURST, QUAD, LinearPlan, pad_to, quantize

FP16_LIMIT = 16_000.0  # a quarter of the largest fp16, leaving room for unseen inputs
NARROWEST_PLANNED = 256  # narrower layers grow no outlier channels
KEPT_TOKENS = 48  # of each pass through a layer
SMOOTHING_GAIN = 0.8  # smoothing takes time, so it must leave no more than this share of the error
# A layer's rounding error, as a share of its output, that calls for each remedy.
FINE_ABOVE, EXACT_ABOVE = 0.02, 0.08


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
    smoothing: Tensor | None = balance(seen.inputs, weight.abs().amax(0))
    error = rounding_error(weight * smoothing, tokens / smoothing, fine=False)
    if error > SMOOTHING_GAIN * (plain := rounding_error(weight, tokens, fine=False)):
        smoothing, error = None, plain
    if error <= FINE_ABOVE:
        return LinearPlan(smoothing)
    factor = 1.0 if smoothing is None else smoothing
    error = rounding_error(weight * factor, tokens / factor, fine=True)
    return LinearPlan(smoothing, fine=True, exact=error > EXACT_ABOVE)


def balance(inputs: Tensor, weights: Tensor) -> Tensor:
    """Shares each channel's size evenly between inputs and weights (SmoothQuant, Xiao et al.).

    A channel that is quiet in the samples may be loud later, so none counts as below the mean.
    """
    inputs, weights = (each.clamp(min=each.mean() + 1e-12) for each in (inputs, weights))
    return (inputs / weights).sqrt()


def rounding_error(weight: Tensor, tokens: Tensor, *, fine: bool) -> float:
    """The expected size of INT8's error in `tokens @ weight.T`, as a share of that product's."""
    some = weight[:: -(-len(weight) // 128)]  # output channels enough for a mean
    steps = quantize(pad_to(some.numpy(), 1, BURST * QUAD), 1 if fine else BURST)[1]
    weight_steps = torch.from_numpy(steps).where(some.any(1), 0)
    token_steps = (tokens.amax(1) - tokens.amin(1)) / 255
    # Rounding to a step adds a variance of step² / 12.
    variance = token_steps.square().mean() * some.square().sum(1).mean()
    variance += weight_steps.square().mean() * tokens.square().sum(1).mean()
    return float((variance / 12 / (tokens @ some.T).square().mean().clamp(min=1e-30)).sqrt())

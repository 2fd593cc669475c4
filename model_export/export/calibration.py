"""What each layer's values look like on sample inputs, and what follows for INT8 and fp16."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .weights import LinearPlan

FP16_LIMIT = 16_000.0  # a quarter of the largest fp16, leaving room for unseen inputs
NARROWEST_SMOOTHED = 256  # narrower models grow no outlier channels
ALPHA = 0.5


@dataclass
class Range:
    inputs: Tensor  # [in]: the largest size that each input channel reached
    output: float


Ranges = Mapping[nn.Module, Range]


@contextmanager
def record_ranges(network: nn.Module) -> Iterator[Ranges]:
    """Fills the result from every forward pass made inside the block."""
    ranges: dict[nn.Module, Range] = {}

    def record(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        x = inputs[0].movedim(1, -1) if isinstance(layer, nn.Conv1d) else inputs[0]
        sizes = x.abs().flatten(0, -2).amax(0)
        seen = ranges.setdefault(layer, Range(sizes, 0.0))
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


def plan_int8(network: nn.Module, ranges: Ranges) -> dict[nn.Module, LinearPlan]:
    return {}

"""What the fused operators need to know of a torch module."""

from typing import Any

import torch
from torch import Tensor, nn

from .blocks import Attention, Block, Norm


def layer_attributes(layer: nn.Linear | nn.Conv1d) -> dict[str, int]:
    taps = dilation = 1
    if isinstance(layer, nn.Conv1d):
        (taps,), (dilation,) = layer.kernel_size, layer.dilation
        if taps % 2 == 0 or layer.stride != (1,) or layer.groups != 1:
            raise ValueError(f"{layer} needs an odd kernel size, stride 1 and one group")
    outputs, inputs = layer.weight.shape[:2]
    return {"input_width": inputs, "output_width": outputs, "taps": taps, "dilation": dilation}


def entry_layers(block: Block, *, memory: bool) -> list[nn.Module]:
    """The layers that read a pre-norm block's normalized input."""
    names = ("query",) if memory else ("query", "key", "value", "up")
    return [layer for name, layer in block.named_children() if name in names]


def norm_terms(layer: Norm) -> Tensor:
    """float32 [2, width]: the gain and the shift."""
    shift = getattr(layer, "bias", None)
    return torch.stack([layer.weight, torch.zeros_like(layer.weight) if shift is None else shift])


def norm_attributes(layer: Norm) -> dict[str, Any]:
    epsilon = torch.finfo(torch.float32).eps if layer.eps is None else layer.eps
    return {"rms": int(isinstance(layer, nn.RMSNorm)), "epsilon": float(epsilon)}


def head_attributes(block: Attention) -> dict[str, Any]:
    config = block.config
    return {"heads": config.heads, "head_width": config.head_size, "scale": float(block.scale)}

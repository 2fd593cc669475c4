"""Filling and scaling in front of a format 1 series classifier."""

from typing import Any

import numpy as np

from ...core.arrays import Array, Floats, Tensors
from ..plan import Run
from .rows import steps_from, sum_steps

QUIET, LOUD, SLOPE, SILENT = 0.5, 2.0, 0.25, 1e-7
FARTHEST_LEVEL = 20.0


def run_classifier(contract: dict[str, Any], run: Run, inputs: Tensors) -> Tensors:
    mean, std, amplitude = (np.array(contract[name]) for name in ("mean", "std", "amplitude"))
    lengths = inputs["lengths"]
    values = filled(inputs["values"], lengths, mean)
    reference = filled(inputs["reference"], lengths, mean) if "reference" in inputs else values
    steps = lengths[:, None, None]
    centres = sum_steps(reference) / steps
    with np.errstate(over="ignore"):
        squares = sum_steps(np.square((reference - centres) / amplitude))
    size = np.sqrt(squares.mean(2, keepdims=True) / steps)
    levels = ((centres - mean) / std).clip(-FARTHEST_LEVEL, FARTHEST_LEVEL)
    scaled = (values - centres) / amplitude * gain(size) + levels
    logits = run({"values": np.nan_to_num(scaled).astype(np.float32), "lengths": lengths})["logits"]
    return {"logits": logits, "levels": levels[:, 0]}


def gain(size: Floats) -> Floats:
    """The factor for an item whose amplitude is `size` times the usual one."""
    loud, quiet = size.clip(LOUD, 1e300), size.clip(SILENT, QUIET)
    damped = LOUD * (1 + SLOPE * np.log(loud / LOUD)) / loud
    raised = QUIET / (1 - SLOPE * np.log(quiet / QUIET)) / quiet
    return np.asarray(damped * raised)  # each is 1 outside its range


def filled(values: Floats, lengths: Array, fallback: Floats) -> Floats:
    """Gaps become straight lines, a channel with no value its `fallback`, and padding NaN."""
    values = steps_from(values, lengths, np.zeros_like(lengths), values.shape[1])
    steps = np.arange(values.shape[1])
    gaps = np.isnan(values) & (steps < lengths[:, None])[..., None]
    for row, channel in np.argwhere(gaps.any(1)):
        line = values[row, : lengths[row], channel]
        known = np.flatnonzero(~np.isnan(line))
        line[:] = (
            np.interp(steps[: len(line)], known, line[known]) if len(known) else fallback[channel]
        )
    return values

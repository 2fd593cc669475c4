"""Scaling and patching around a format 1 Chronos graph."""

from typing import Any

import numpy as np

from ...core.arrays import Array, Floats, Tensors
from ..plan import Run
from .rows import by_channel, steps_from, sum_steps

FLAT_SCALE = 1e-5  # of a history that never changes
LARGEST_SCALED = 1e30  # fits a float32; a covariate's future can lie any distance from its past


def run_chronos(contract: dict[str, Any], run: Run, inputs: Tensors) -> Tensors:
    items, _, channels = inputs["values"].shape
    lengths = np.minimum(inputs["lengths"], contract["context"])
    firsts = inputs["lengths"] - lengths
    history = steps_from(inputs["values"], inputs["lengths"], firsts, int(lengths.max()))
    counts = (~np.isnan(history)).sum(1, keepdims=True)
    centre = sum_steps(history) / counts.clip(1)
    spread = np.sqrt(sum_steps(np.square(history - centre)) / counts.clip(1))
    scale = np.where(counts, np.where(spread == 0, FLAT_SCALE, spread), 1)

    def scaled(values: Floats) -> Floats:
        found = ((values - centre) / scale).clip(-LARGEST_SCALED, LARGEST_SCALED)
        return np.asarray(np.arcsinh(found) if contract["arcsinh"] else found)

    with np.errstate(over="ignore", invalid="ignore"):  # the task refuses what overflows
        future = scaled(inputs["future"]) if "future" in inputs else None
        outputs = run(patched(contract, scaled(history), lengths, future))["quantiles"]
        levels = len(contract["quantiles"])
        outputs = outputs.reshape(items, channels, outputs.shape[1], levels, -1)
        paths = outputs.transpose(0, 3, 2, 4, 1).reshape(items, levels, -1, channels)
        paths = paths[:, :, : None if future is None else future.shape[1]].astype(np.float64)
        paths = np.sinh(paths) if contract["arcsinh"] else paths
        paths = paths * scale[:, None] + centre[:, None]
    return {"quantiles": np.sort(paths, axis=1), "paths": paths}


def patched(
    contract: dict[str, Any], history: Floats, lengths: Array, future: Floats | None
) -> Tensors:
    """A row for each channel: the history's patches, the separator, then Chronos-2's future."""
    size, (items, _, channels) = contract["patch"], history.shape
    past = -(-lengths // size)
    ahead = 0 if future is None else -(-future.shape[1] // size)
    tokens = int(past.max()) + 1 + ahead
    values = steps_from(history, lengths, lengths - past * size, tokens * size)
    if future is not None:
        places = ((past + 1) * size)[:, None] + np.arange(future.shape[1])
        values[np.arange(items)[:, None], places] = future
    patches = by_channel(values).reshape(-1, tokens, size)
    known = ~np.isnan(patches)
    separator = past.repeat(channels).astype(np.int32)
    features = [np.where(known, patches, 0), known]
    inputs = {
        "observed": known.any(2) | (np.arange(tokens) >= separator[:, None]),
        "lengths": separator + np.int32(1 + ahead),
        "separator": separator,
    }
    if future is not None:
        steps = np.arange(tokens * size) - separator[:, None] * size
        steps = np.where(steps < size, steps, steps - size)  # the separator takes no time
        features.insert(0, (steps / contract["time_scale"]).reshape(patches.shape))
        inputs["groups"] = np.arange(items, dtype=np.int32).repeat(channels)
        inputs["queries"] = separator[:, None] + np.arange(1, ahead + 1, dtype=np.int32)
    return inputs | {"patches": np.concatenate(features, axis=2, dtype=np.float32)}

"""Runs encoded items through their graph. Classifying, regressing and embedding all do so."""

from collections.abc import Collection

import numpy as np

from ...core.arrays import Array, Tensors
from ...core.items import Items
from ...runtime.plan import Runs, blocks
from .task import Encoded


def row_outputs(encoded: Encoded, names: Collection[str], budget: int) -> Runs[Tensors]:
    """Runs the rows in blocks of similar width. Keeps the named outputs that the graph has."""
    count, found = len(encoded.widths), {}
    for block, width in blocks(encoded.widths, budget):
        outputs = yield encoded.rows(block, width)
        kept = {name: outputs[name] for name in names if name in outputs}
        if count == 1:
            return kept
        for name, output in kept.items():
            if name not in found:
                found[name] = np.empty((count, *output.shape[1:]), output.dtype)
            found[name][block] = output
    return found


def without_faulty(items: Items, outputs: Tensors, faulty: Array) -> tuple[Items, Tensors]:
    """Refuses the items whose outputs are not finite, which `faulty` marks."""
    message = "the model's output is not finite. Check the item's values and units."
    kept = items.refuse(faulty, message)
    if kept is items:
        return items, outputs
    return kept, {name: output[~faulty] for name, output in outputs.items()}

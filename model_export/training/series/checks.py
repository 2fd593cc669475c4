"""What `--check` looks for in a series classifier's data."""

from collections.abc import Mapping, Sequence

import numpy as np

from seqserve.core.arrays import Array
from seqserve.encoder.classify.holdout import respell
from seqserve.io.labelled import Example
from seqserve.io.table import listed

from ..checks import Finding, Item, check_constants, check_duplicates, problem_if
from ..targets import Classes
from .data import SeriesData

FEWEST_EXAMPLES = 3  # in a class


def check_data(
    data: SeriesData, splits: Mapping[str, Array], test: Sequence[Example]
) -> list[Finding]:
    def item(name: str, example: Example, label: str | None) -> Item:
        return Item(name, hash(example.values.tobytes()), label)

    items = [item(data.item_name(n), each, each.label) for n, each in enumerate(data.examples)]
    parts = {name: [items[index] for index in indices] for name, indices in splits.items()}
    labels = respell([str(each.label) for each in test], data.targets.names)
    parts["test"] = [
        item(f"test {each.id or n + 1}", each, labels[n]) for n, each in enumerate(test)
    ]
    low = np.fmin.reduce([np.fmin.reduce(example.values) for example in data.examples])
    high = np.fmax.reduce([np.fmax.reduce(example.values) for example in data.examples])
    constant = (data.channels[index] for index in np.flatnonzero(~(low < high)))
    findings = [*check_duplicates(parts), check_constants(constant, "--channel")]
    if not isinstance(targets := data.targets, Classes):
        return findings
    rare = listed(np.array(targets.names)[np.bincount(targets.values) < FEWEST_EXAMPLES].tolist())
    advice = "Check their spelling, then add examples or merge them."
    return [*findings, problem_if(f"Classes with under {FEWEST_EXAMPLES} items", rare, advice)]

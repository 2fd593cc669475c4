"""`--check` for a series classifier."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from seqserve.classification.holdout import respell
from seqserve.readers.example import Example
from seqserve.readers.labelled import read_for_model
from seqserve.readers.options import Reading
from seqserve.readers.table import listed

from .checks import Finding, Item, check_constants, check_duplicates, check_learning
from .series import SeriesRun

FEWEST_EXAMPLES = 3  # in a class


def check_series(run: SeriesRun, test: Path | None, reading: Reading) -> list[Finding]:
    data = run.data
    splits = {
        name: [item(data.examples[place], data.item_name(place)) for place in places]
        for name, places in (("training", run.training), ("validation", run.validation))
    }
    if test:
        examples = read_for_model(test, reading, run.start.contract, labelled=True)
        splits["test"] = named_items(examples, data.labels)
    low = np.fmin.reduce([np.fmin.reduce(example.values) for example in data.examples])
    high = np.fmax.reduce([np.fmax.reduce(example.values) for example in data.examples])
    constant = (data.channels[place] for place in np.flatnonzero(~(low < high)))
    rare = np.flatnonzero(np.bincount(data.targets) < FEWEST_EXAMPLES)
    objective = run.objective(run.training, run.validation, run.config)
    return [
        *check_duplicates(splits),
        check_constants(constant, "--channel"),
        Finding(
            f"Classes with under {FEWEST_EXAMPLES} items",
            listed(data.labels[place] for place in rare) or "none",
            "Check their spelling, then add examples or merge them." if len(rare) else "",
        ),
        *check_learning(run.network, objective, run.config),
    ]


def item(example: Example, name: str, label: str | None = None) -> Item:
    return Item(name, hash(example.values.tobytes()), label or example.label)


def named_items(examples: Iterable[Example], known: tuple[str, ...]) -> list[Item]:
    found = list(examples)
    labels = respell([str(example.label) for example in found], known)
    return [
        item(example, f"test {example.id or number}", label)
        for number, (example, label) in enumerate(zip(found, labels, strict=True), 1)
    ]

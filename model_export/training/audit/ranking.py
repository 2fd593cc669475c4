"""Ranks items by how strongly a model that never saw them disagrees with their label."""

from typing import Any

import numpy as np
from scipy.special import expit

from seqserve.core.arrays import Array
from seqserve.core.console import progress
from seqserve.core.errors import InputError
from seqserve.encoder.classify.label_sets import JOINER
from seqserve.io.options import Reading, Source
from seqserve.io.texts import holds_text

from ..novelty import stratified_folds
from ..targets import Targets
from ..text.head import FOLDS, out_of_fold
from .features import Featured, series_features, text_features

SMALL_FILE = 1000  # items; it gets twice the folds, since each item counts
LIKELY_WRONG = 0.9  # a doubt above this is counted in the summary


def audit_labels(
    table: Source, reading: Reading, kind: type[Targets], base: str | None
) -> dict[str, list[Any]]:
    """Columns with a row for each item, the most doubtful first."""
    if holds_text(table, reading):
        data = text_features(table, reading, kind, base)
    elif base:
        raise InputError("--from is for texts, and this file holds sequences. Leave it out.")
    else:
        data = series_features(table, reading, kind)
    targets, everything = data.targets, np.arange(len(data.groups))
    logits = out_of_fold(data.features, targets.values, targets, grouped_folds(data))
    logits = logits.astype(np.float64) * targets.best_scale(logits, everything)
    given, suggested, odds = (doubt_sets if targets.multi_label else doubt_classes)(logits, targets)
    doubt = expit(odds)
    count = np.count_nonzero(doubt > LIKELY_WRONG)
    progress.print(
        f"Models that had not seen them agree with {np.mean(odds <= 0):.1%} of the {len(odds):,} "
        f"items' labels. {count:,} have a doubt above {LIKELY_WRONG}."
    )
    verdicts = {"label": given, "suggested": suggested, "doubt": doubt.round(4).tolist()}
    order = np.argsort(-odds, kind="stable").tolist()
    columns = data.before | verdicts | data.after
    return {name: [cells[index] for index in order] for name, cells in columns.items()}


def grouped_folds(data: Featured) -> list[Array]:
    _, firsts, groups = np.unique(data.groups, return_index=True, return_inverse=True)
    if len(firsts) < 4:
        raise InputError(f"There are {len(firsts)} different items: too few to compare.")
    count = FOLDS * (2 if len(groups) < SMALL_FILE else 1)
    folds = stratified_folds(data.targets.strata[firsts], count, seed=0)
    return [np.flatnonzero(np.isin(groups, fold)) for fold in folds]


def doubt_classes(logits: Array, targets: Targets) -> tuple[list[str], list[str], Array]:
    """The label, the model's answer, and the log-odds of the likeliest other label against it."""
    names, own = (
        np.array(targets.names, object),
        np.eye(logits.shape[1], dtype=bool)[targets.values],
    )
    odds = np.where(own, -np.inf, logits).max(1) - logits[own]
    return names[targets.values].tolist(), names[logits.argmax(1)].tolist(), odds


def doubt_sets(logits: Array, targets: Targets) -> tuple[list[str], list[str], Array]:
    """The same for several labels. The odds are against the item's most doubtful yes or no."""
    names = np.array(targets.names, object)
    given, suggested = (
        [JOINER.join(names[row]) for row in grid] for grid in (targets.values, logits > 0)
    )
    return given, suggested, np.where(targets.values, -logits, logits).max(1)

"""`seqserve audit`: ranks items by how strongly a model that never saw them doubts their label."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import msgspec
import numpy as np
import pyarrow as pa
import torch
from scipy.special import expit
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from torch import Tensor

from seqserve.cli.output import check_output, open_output
from seqserve.core.arrays import Array
from seqserve.core.console import progress
from seqserve.core.errors import InputError
from seqserve.core.items import list_ids
from seqserve.encoder.classify import JOINER
from seqserve.io.texts import holds_text
from seqserve.io.writing import BY_SUFFIX

from ..pretrained.checkpoint import UnreachableError
from .heads import predict_out_of_fold
from .job import Job
from .series.bank import BankFit
from .series.data import FEWEST_RECORDINGS, SeriesData, read_series
from .series.trainer import start_fresh
from .splits import group_texts, report_copies, stratified_folds
from .targets import Targets
from .text.objective import MEAN, embed_texts, encode_texts
from .text.start import SCRATCH, choose_encoder, start_text_model
from .text.trainer import read_corpus

FOLDS = 5
SMALL_FILE = 1000  # items; it gets twice the folds, since each item counts
LIKELY_WRONG = 0.9  # a doubt above this is counted in the summary
HASHED_FEATURES = 4096
STRETCH = 8  # neighbouring windows that stay in one fold


class Featured(NamedTuple):
    """A labelled file as fixed features, on which heads can be cross-validated in seconds."""

    features: Tensor  # [items, width]
    targets: Targets
    groups: Array  # int [items]; those of one group would vouch for each other
    before: dict[str, list[Any]]  # the columns that name each item
    after: dict[str, list[Any]]  # and those that show it


def featurize_texts(job: Job, kind: type[Targets]) -> Featured:
    items, base = read_corpus(job, kind), job.base
    targets = kind(items.labels.tolist())
    shown = {name: cells.tolist() for name, cells in items.columns.items()}
    whole = [" ".join(parts) for parts in zip(*shown.values(), strict=True)]
    if base is None:
        try:
            base = choose_encoder(items)
        except UnreachableError:
            progress.print("No pretrained encoder could be downloaded. One would find more.")
    if base in (None, SCRATCH):
        progress.print("Comparing the texts by their letters.")
        features = featurize_letters(whole)
    else:
        progress.print(f"Comparing the texts by their embeddings from {base}.")
        start = start_text_model(replace(job, base=base), items, targets)
        encoded = encode_texts(start.task, items, targets.values)
        features = embed_texts(start.network, encoded, np.arange(len(items)))[:, MEAN]
    names: dict[str, list[Any]] = {"row": items.rows.tolist()}
    if ids := list_ids(items.ids):
        names["id"] = ids
    report_copies(copies := group_texts(items, targets.strata))
    return Featured(features, targets, copies, names, shown)


def featurize_letters(texts: list[str]) -> Tensor:
    """Computes the TF-IDF of short runs of characters, which suits any script."""
    counter = HashingVectorizer(
        analyzer="char_wb", ngram_range=(1, 4), n_features=1 << 20, alternate_sign=False, norm=None
    )
    weighted = TfidfTransformer(sublinear_tf=True).fit_transform(counter.transform(texts)).tocoo()
    signs = 1 - 2 * (weighted.col // HASHED_FEATURES % 2)  # so that collisions cancel on average
    folded = np.zeros((len(texts), HASHED_FEATURES), np.float32)
    np.add.at(folded, (weighted.row, weighted.col % HASHED_FEATURES), signs * weighted.data)
    return torch.from_numpy(folded)


def featurize_series(job: Job, kind: type[Targets]) -> Featured:
    """Computes the rates of a filter bank, each on one scale."""
    if job.base:
        raise InputError("--from is for texts, and this file holds sequences. Leave it out.")
    data = read_series(job, kind)
    everything = np.arange(len(data.sequences))
    network, sizes, _, items = start_fresh(data, everything, job.settings)
    network.reset_bank(sizes.filters)
    rates = BankFit(network, items, everything, seed=0).measure_rates(everything)
    spread = rates.std(0)
    names: dict[str, list[Any]] = {"id": data.sequences.item_names}
    if data.sequences.roster.ids is None:  # a window's own id has only its steps
        names["id"] = (data.sequences.places + 1).astype(str).tolist()
    if data.window:
        names["start"] = data.sequences.begins.tolist()
    scaled = rates / (spread + 0.1 * spread.mean() + 1e-3)
    report_copies(data.copies)
    groups = group_windows(data) if data.window else data.copies
    return Featured(scaled, data.targets, groups, names, {})


def group_windows(data: SeriesData) -> Array:
    """Groups whole recordings if every class has several, and otherwise stretches of them."""
    classes = np.unique(np.column_stack([data.targets.strata, data.sources]), axis=0)[:, 0]
    if np.bincount(classes).min() >= FEWEST_RECORDINGS:
        return data.sources
    stretches = np.unique(data.sequences.begins, return_inverse=True)[1] // STRETCH
    return np.asarray(data.sources * (stretches.max() + 1) + stretches)


def audit_labels(job: Job, kind: type[Targets]) -> dict[str, list[Any]]:
    """Audits a file. Gives columns with a row for each item, the most doubtful first."""
    featurize = featurize_texts if holds_text(job.table, job.reading) else featurize_series
    features, targets, groups, before, after = featurize(job, kind)
    if (different := len(np.unique(groups))) < 4:
        raise InputError(f"There are {different} different items: too few to compare.")
    folds = stratified_folds(targets.strata, FOLDS * (1 + (len(groups) < SMALL_FILE)), 0, groups)
    logits = predict_out_of_fold(features, targets.values, targets, folds)
    logits = logits.astype(np.float64) * targets.find_best_scale(logits, np.arange(len(groups)))
    given, suggested, odds = (doubt_sets if targets.multi_label else doubt_classes)(logits, targets)
    doubt = expit(odds)
    count = np.count_nonzero(doubt > LIKELY_WRONG)
    progress.print(
        f"Models that had not seen them agree with {np.mean(odds <= 0):.1%} of the {len(odds):,} "
        f"items' labels. {count:,} have a doubt above {LIKELY_WRONG}."
    )
    verdicts = {"label": given, "suggested": suggested, "doubt": doubt.round(4).tolist()}
    order = np.argsort(-odds, kind="stable").tolist()
    columns = before | verdicts | after
    return {name: [cells[index] for index in order] for name, cells in columns.items()}


def write_audit(job: Job, kind: type[Targets], output: Path | None) -> None:
    suffix = check_output(output, cast(Path, job.table))  # before the work
    table = pa.table(audit_labels(job, kind))
    with open_output(output) as stream:
        if suffix == ".json":
            stream.write(msgspec.json.encode(table.to_pylist()) + b"\n")
        elif suffix == ".jsonl":
            stream.write(msgspec.json.Encoder().encode_lines(table.to_pylist()))
        else:
            BY_SUFFIX[suffix].write(stream, [table])
        stream.flush()


def doubt_classes(logits: Array, targets: Targets) -> tuple[list[str], list[str], Array]:
    """Gives the label, the model's answer, and the log-odds of the likeliest other against it."""
    names = np.array(targets.names, object)
    own = np.eye(len(names), dtype=bool)[targets.values]
    odds = np.where(own, -np.inf, logits).max(1) - logits[own]
    return names[targets.values].tolist(), names[logits.argmax(1)].tolist(), odds


def doubt_sets(logits: Array, targets: Targets) -> tuple[list[str], list[str], Array]:
    """Gives the labels, the model's, and the log-odds against the most doubtful yes or no."""
    names = np.array(targets.names, object)
    given, suggested = (
        [JOINER.join(names[row]) for row in grid] for grid in (targets.values, logits > 0)
    )
    return given, suggested, np.where(targets.values, -logits, logits).max(1)

"""The head that gives each item a label, or a set of labels."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field

from ..core.arrays import Floats
from ..core.errors import InputError, brief
from ..core.items import Inputs, Items
from ..core.record import option
from ..io.answers import Answers
from ..io.options import Reading
from ..runtime.plan import Plan, Runs
from ..task import Count, Facts, Route, list_names
from . import novelty
from .contract import EncoderContract
from .explain import SpanScores, count_explaining_tokens, explain_labels
from .input import Encoded, Input, plan_groups, refuse_faulty
from .predictions import LabelSetPredictions, Prediction, Predictions, find_label_segments
from .windows import Cuts, Segment, WindowOptions

OUTPUTS = ("probabilities", "logits", *novelty.OUTPUTS)
CONFIDENT = 0.5  # for a window to overrule `normal`, unless `min_confidence` is given
MAX_EXPLAINED_ITEMS = 256


class ClassifyOptions(WindowOptions):
    top_k: Count | None = option("Keep the likeliest classes only.", "N")
    explain: bool = Field(False, description="Add the importance of steps or characters.")
    min_confidence: Annotated[float, Field(ge=0, le=1)] | None = option(
        "Below this confidence, the label is left empty.", "SHARE"
    )
    normal: str | None = option(
        "The label that means that nothing is wrong. Any other confident segment decides the "
        "answer.",
        "LABEL",
    )

    @property
    def in_windows(self) -> bool:
        return super().in_windows or (self.window is None and self.normal is not None)

    @property
    def needs_places(self) -> bool:
        return self.explain

    def share_flags(self, reading: Reading) -> tuple[Self, Reading]:
        """Keeps a recording whole if `normal` is set, since its parts then decide one answer."""
        options, reading = super().share_flags(reading)
        if self.normal is None:
            return options, reading
        return options, reading.model_copy(update={"segments": True})

    @property
    def item_limit(self) -> tuple[int, str] | None:
        return (MAX_EXPLAINED_ITEMS, "explain") if self.explain else None


def plan(task: Input, inputs: Inputs[Any], options: ClassifyOptions) -> Plan[Answers]:
    if options.normal is not None and options.normal not in task.contract.labels:
        known = brief(list(task.contract.labels))
        raise InputError(f"`normal` is {brief(options.normal)}. The model's labels are {known}.")
    groups = task.encode_all(inputs, options)
    explaining = sum(map(count_explaining_tokens, groups)) if options.explain else 0
    return plan_groups(inputs, groups, partial(classify, task, options), explaining)


def classify(task: Input, options: ClassifyOptions, encoded: Encoded) -> Runs[Predictions]:
    labels, cuts = task.contract.labels, encoded.cuts
    outputs = rows = yield from task.run_rows(encoded, OUTPUTS)
    if cuts:
        outputs = cuts.merge(rows)
        apply_verdicts(outputs["probabilities"], rows["probabilities"], cuts, task, options)
    faulty = np.asarray(~np.isfinite(outputs["logits"]).all(axis=1))
    importance: list[SpanScores] = []
    if options.explain:
        importance = yield from explain_labels(
            encoded, rows, outputs["probabilities"], task.contract
        )
        finite = [np.isfinite([score for _, score in spans]).all() for spans in importance]
        faulty |= ~np.array(finite, bool)
        importance = [spans for spans, bad in zip(importance, faulty, strict=True) if not bad]
    items, outputs = refuse_faulty(encoded.items, outputs, faulty)
    shares, least, segments = outputs["probabilities"], options.min_confidence or 0, []
    thresholds = np.maximum(task.contract.thresholds, least) if task.contract.thresholds else None
    if cuts:
        answered, windows = np.flatnonzero(~faulty).tolist(), rows["probabilities"]
        if thresholds is None:
            segments = [cuts.find_segments(each, windows, labels, least) for each in answered]
            verdicts = [[labels[each]] for each in shares.argmax(1)]
        else:
            segments = [find_label_segments(cuts, n, windows, labels, thresholds) for n in answered]
            verdicts = [list(compress(labels, each)) for each in shares >= thresholds]
        if options.normal is None:
            warn_of_other_labels(items, segments, verdicts, cuts.unit)
    found = (
        items.places,
        labels,
        shares,
        options.top_k,
        least,
        np.zeros(len(items), bool) if encoded.blank is None else encoded.blank[~faulty],
        importance,
        segments,
        bool(cuts and cuts.tabulated),
        novelty.judge_novelty(task, items, outputs),
    )
    return Predictions(*found) if thresholds is None else LabelSetPredictions(*found, thresholds)


def apply_verdicts(
    shares: Floats, windows: Floats, cuts: Cuts, task: Input, options: ClassifyOptions
) -> None:
    """Changes `shares`, each item's mean over its `windows`, where a part of it must decide."""
    normal = None if options.normal is None else task.contract.labels.index(options.normal)
    if task.contract.thresholds:  # an item has every label that a part of it has
        shares[:] = cuts.reduce(np.maximum, windows)
        if normal is not None:
            shares[:, normal] = cuts.reduce(np.minimum, windows[:, normal])
    elif normal is not None:
        least = CONFIDENT if options.min_confidence is None else options.min_confidence
        classes, confidence = windows.argmax(1), windows.max(1)
        alarms = np.where((classes != normal) & (confidence >= least), confidence, 0)
        for index in np.flatnonzero(cuts.reduce(np.maximum, alarms)).tolist():
            rows = cuts.rows_of(index)
            label = np.bincount(classes[rows], alarms[rows]).argmax()
            shares[index] = windows[rows][(classes[rows] == label) & (alarms[rows] > 0)].mean(0)


def warn_of_other_labels(
    items: Items, segments: Sequence[list[Segment] | None], verdicts: Sequence[list[str]], unit: str
) -> None:
    """Warns of items with a part whose label differs, since a mean may hide a fault there."""
    others = [
        [each for each in found or () if each["label"] not in (*verdict, None)]
        for found, verdict in zip(segments, verdicts, strict=True)
    ]

    def message(index: int) -> str:
        longest = max(others[index], key=lambda each: each["end"] - each["start"])
        return (
            f"Parts of it have another label, such as {brief(longest['label'])} from {unit} "
            f"{longest['start']:,} to {longest['end']:,}. See `segments`, or set `normal`."
        )

    items.warn("mixed", np.array([bool(each) for each in others]), message)


def count_numbers(task: Input, inputs: Inputs[Any], options: ClassifyOptions) -> int:
    return task.count_rows(inputs, options) * len(task.contract.labels)


def describe_labels(contract: EncoderContract) -> Facts:
    how_many = "any number" if contract.thresholds else "one"
    gives = f"{how_many} of {len(contract.labels):,} labels, and each one's probability"
    return {"gives": gives, "labels": list_names(contract.labels)} | contract.describe_extras()


CLASSIFY = Route(
    name="classify",
    summary="Classify sequences, texts or images",
    serves="classifier",
    item_fields=("sequences", "texts", "images"),
    reply_field="predictions",
    options=ClassifyOptions,
    answer_schema=Prediction,
    reply_numbers=count_numbers,
    plan=plan,
    describe=describe_labels,
)

"""The head that gives each item a label, or a set of labels."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import compress
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, field_validator

from ..core.arrays import Floats
from ..core.errors import InputError, TooLargeError, quote_value
from ..core.items import Inputs, Items
from ..core.record import option
from ..io.answers import Answer, Answers
from ..io.options import Reading
from ..runtime.plan import Plan, Run, Runs
from ..task import Count, Facts, Route, list_names
from . import novelty
from .candidates import find_entailment, make_candidates
from .explain import SpanScores, count_explaining_tokens, explain_labels
from .input import ANY_EXIT, Encoded, EncoderContract, Input, plan_groups, refuse_faulty
from .predictions import (
    LabelSetPredictions,
    Prediction,
    Predictions,
    find_label_segments,
    make_record,
)
from .tokens import is_invisible
from .windows import Cuts, Segment, WindowOptions

OUTPUTS = ("probabilities", "logits", "layers", *novelty.OUTPUTS)
CONFIDENT = 0.5  # for a window to overrule `normal`, unless `min_confidence` is given
MAX_EXPLAINED_ITEMS = 256
MAX_CANDIDATES = 1000
LONE_OPTIONS = frozenset({"top_k", "min_confidence", "truncate", "on_error", "explain"})
MAX_PAIRS = 200_000  # of a text's window and a label, in one request to an NLI model


def list_labels(given: object) -> object:
    """Takes any collection of labels. A lone string holds several, separated by commas."""
    if isinstance(given, Iterable) and not isinstance(given, str | bytes | dict):
        given = list(given)
    lone = given[0] if isinstance(given, list) and len(given) == 1 else given
    return list(filter(None, map(str.strip, lone.split(",")))) if isinstance(lone, str) else given


Phrase = Annotated[str, Field(max_length=1000)]
Labels = Annotated[
    list[Phrase], Field(min_length=1, max_length=MAX_CANDIDATES), BeforeValidator(list_labels)
]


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
    candidate_labels: Labels | None = option(
        "Labels for an NLI model or an embedder to choose from, with no training.", "LABEL,..."
    )
    hypothesis_template: Phrase | None = option(
        "The sentence that each candidate label is put in, with {} in its place.", "TEXT"
    )
    multi_label: bool = Field(False, description="Judge each candidate label by itself.")

    @field_validator("candidate_labels")
    @classmethod
    def _check_labels(cls, labels: list[str] | None) -> list[str] | None:
        for label, count in Counter(labels).items():
            if count > 1 or is_invisible(label.replace("_", " ")):
                raise ValueError(
                    f"the label {quote_value(label)} is {'repeated' if count > 1 else 'blank'}"
                )
        return labels

    @field_validator("hypothesis_template")
    @classmethod
    def _check_template(cls, template: str | None) -> str | None:
        if template is not None and "{}" not in template:
            raise ValueError("it needs {} where the label goes, as in 'This is about {}.'")
        return template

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
    candidates = None
    if labels := options.candidate_labels:
        candidates = make_candidates(task, labels, options.hypothesis_template, options.multi_label)
        task, inputs = candidates.task, candidates.select(inputs)
    elif not task.contract.labels:
        raise InputError("An embedder has no labels. Call `embed`, or give `candidate_labels`.")
    elif options.hypothesis_template or options.multi_label:
        raise InputError("`hypothesis_template` and `multi_label` need `candidate_labels`.")
    if options.normal is not None and options.normal not in task.contract.labels:
        known = quote_value(list(task.contract.labels))
        raise InputError(
            f"`normal` is {quote_value(options.normal)}. The model's labels are {known}."
        )
    groups = task.encode_all(inputs, options)
    explaining = sum(map(count_explaining_tokens, groups)) if options.explain else 0
    answer = partial(classify, task, options)
    if candidates is None:
        return plan_groups(inputs, groups, answer, explaining)
    rows, own = sum(len(each.widths) for each in groups), sum(each.cost for each in groups)
    more = candidates.count_tokens(rows, own + explaining) - own
    return plan_groups(inputs, groups, partial(candidates.intercept, answer), more)


def classify(task: Input, options: ClassifyOptions, encoded: Encoded) -> Runs[Predictions]:
    labels, cuts = task.contract.labels, encoded.cuts
    outputs = rows = yield from task.run_rows(encoded, OUTPUTS, ANY_EXIT)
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
        options.candidate_labels is None,
        shares,
        outputs["logits"],
        options.top_k,
        least,
        np.zeros(len(items), bool) if encoded.blank is None else encoded.blank[~faulty],
        importance,
        segments,
        bool(cuts and cuts.tabulated),
        novelty.judge_novelty(task, items, outputs),
    )
    return Predictions(*found) if thresholds is None else LabelSetPredictions(*found, thresholds)


def classify_lone(task: Input, run: Run, item: object, options: ClassifyOptions) -> Answer | None:
    """Answers one usual item as `plan` would, without columns, which cost more than its run."""
    contract = task.contract
    if options.explain or contract.thresholds or not options.model_fields_set <= LONE_OPTIONS:
        return None
    if (inputs := task.encode_usual(item)) is None:
        return None
    outputs = run(inputs)
    if not math.isfinite(sum(outputs["logits"].tolist()[0])):
        return None
    (shares,) = outputs["probabilities"].tolist()
    record = make_record(contract.labels, shares, options.top_k, options.min_confidence or 0)
    if "distance" in outputs:
        record["novelty"] = float(task.score_novelty(distance := outputs["distance"].item()))
        if distance > novelty.THRESHOLD:
            record["warnings"] = [novelty.WARNING + task.novelty_hint]
    return record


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
            f"Parts of it have another label, such as {quote_value(longest['label'])} from {unit} "
            f"{longest['start']:,} to {longest['end']:,}. See `segments`, or set `normal`."
        )

    items.warn("mixed", np.array([bool(each) for each in others]), message)


def count_numbers(task: Input, inputs: Inputs[Any], options: ClassifyOptions) -> int:
    labels = options.candidate_labels or task.contract.labels
    numbers = task.count_rows(inputs, options) * len(labels)
    is_nli = options.candidate_labels and find_entailment(task.contract.labels) is not None
    if is_nli and numbers > MAX_PAIRS:
        raise TooLargeError(
            f"An NLI model reads each text once for each label, which makes {numbers:,} pairs. "
            f"The limit is {MAX_PAIRS:,}. Split the request, or use an embedder."
        )
    return numbers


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
    answer_lone=classify_lone,
    describe=describe_labels,
)

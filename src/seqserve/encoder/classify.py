"""The head that gives each item a label, or a set of labels."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Annotated, Any, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, BeforeValidator, Field, field_validator

from ..core.arrays import Array, Floats
from ..core.errors import InputError, TooLargeError, quote_value
from ..core.items import Inputs, Items
from ..core.record import option
from ..io.answers import Answer, Answers, Observations
from ..io.options import Reading
from ..io.table import as_arrow, text_array, texts_at
from ..runtime.plan import Plan, Run, Runs
from ..task import AnswerSchema, Count, Facts, Route, list_names
from .candidates import find_entailment, make_candidates
from .explain import explain_label, list_explained_widths
from .input import (
    ANY_EXIT,
    NOVELTY_FIELD,
    NOVELTY_OUTPUTS,
    Encoded,
    Encoder,
    EncoderContract,
    ItemAnswers,
    plan_items,
    refuse_faulty,
    sample_rows,
)
from .tokens import is_invisible
from .windows import Cuts, Segment, WindowOptions

JOINER = "|"  # between the labels in a table's cell
OUTPUTS = ("probabilities", "logits", "layers", *NOVELTY_OUTPUTS)
CONFIDENT = 0.5  # for a window to overrule `normal`, unless `min_confidence` is given
MAX_EXPLAINED_ITEMS = 256
MAX_CANDIDATES = 1000
LONE_OPTIONS = frozenset({"top_k", "min_confidence", "truncate", "on_error", "explain"})
MAX_PAIRS = 200_000  # of a text's window and a label, in one request to an NLI model

by_probability = itemgetter(1)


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


class Importance(BaseModel, extra="forbid", defer_build=True):
    start: int
    end: int
    score: float


class LabelledSegment(BaseModel, extra="forbid", defer_build=True):
    start: int
    end: int = Field(description="The step or character after its last one.")
    label: str | None
    confidence: float
    start_time: str | float | None = Field(None, description="A timestamp, or else in seconds.")
    end_time: str | float | None = None
    field: str | None = Field(None, description="`pair`, if its characters are counted there.")


class Prediction(AnswerSchema):
    label: str | None = Field(description="Null below `min_confidence`, and for an empty text.")
    labels: list[str] | None = Field(
        None, description="Of a multi-label model: those that reach their thresholds."
    )
    confidence: float
    probabilities: dict[str, float]
    novelty: float | None = NOVELTY_FIELD
    segments: list[LabelledSegment] | None = None
    importance: list[Importance] | None = None


def make_record(
    labels: Sequence[str], shares: list[float], top_k: int | None, min_confidence: float
) -> Answer:
    ranked = sorted(zip(labels, shares, strict=True), key=by_probability, reverse=True)
    label, confidence = ranked[0]
    given = None if confidence < min_confidence else label
    return {"label": given, "confidence": confidence, "probabilities": dict(ranked[:top_k])}


@dataclass
class Predictions(ItemAnswers):
    labels: Sequence[str]
    own_labels: bool  # they are the model's, and not a caller's
    probabilities: Floats  # [items, labels]
    logits: Array
    top_k: int | None
    min_confidence: float
    thresholds: Sequence[float]  # of a multi-label model: one for each label
    blank: Array  # bool [items]: texts with nothing to read, which get no label
    importance: Sequence[list[Answer]]  # this and the next: for each item, or empty
    segments: Sequence[list[Segment]] = ()
    tabulated: bool = False  # a table has a row for each segment

    def find_segments(self, cuts: Cuts, index: int, shares: Floats) -> list[Segment]:
        """Finds the segments of an item, from its windows' probabilities."""
        return cuts.find_segments(index, shares, self.labels, self.min_confidence)

    def records(self, part: slice) -> list[Answer]:
        labels, top_k, least = self.labels, self.top_k, self.min_confidence
        answers = zip(self.probabilities[part].tolist(), self.blank[part].tolist(), strict=True)
        records = [
            make_record(labels, shares, top_k, math.inf if blank else least)
            for shares, blank in answers
        ]
        self.add_novelty(records, part)
        for record, segments in zip(records, self.segments[part], strict=False):
            if segments:
                record["segments"] = segments
        for record, spans in zip(records, self.importance[part], strict=False):
            record["importance"] = spans
        return records

    def columns(self, *, spelled: bool) -> tuple[int | Array, dict[str, Any]]:
        """Gives a row for each item, or one for each segment that repeats its item's answer."""
        if not (self.tabulated and any(self.segments)):
            return 1, self.tabulate_items(slice(None))
        parts = [found or [{}] for found in self.segments]
        counts = np.array([len(found) for found in parts])
        columns = self.tabulate_items(np.arange(len(parts)).repeat(counts))
        flat = [segment for found in parts for segment in found]
        for key in dict.fromkeys(key for segment in flat for key in segment):
            columns[f"segment_{key}"] = pa.array([segment.get(key) for segment in flat])
        return counts, columns

    def tabulate_items(self, items: slice | Array) -> dict[str, Any]:
        """Gives a probability for each class, or with `top_k` a label and one for each rank."""
        labels, shares = self.labels, self.probabilities[items]
        confidence = shares.max(1)
        choices = pa.concat_arrays([text_array(labels), pa.nulls(1, pa.large_string())])
        unlabelled = (confidence < self.min_confidence) | self.blank[items]
        given = np.where(unlabelled, len(labels), shares.argmax(1))
        columns = {"label": choices.take(as_arrow(given)), "confidence": confidence}
        if self.top_k is None:
            names = (f"probability_{label}" for label in self.labels)
            columns |= dict(zip(names, shares.T, strict=True))
        else:
            ranked = np.argsort(-shares, axis=1, kind="stable")[:, : self.top_k]
            for rank, classes in enumerate(ranked.T, 1):
                named = np.where(self.blank[items], len(labels), classes)
                columns[f"label_{rank}"] = choices.take(as_arrow(named))
                columns[f"probability_{rank}"] = shares[np.arange(len(shares)), classes]
        return columns | ({} if self.novelty is None else {"novelty": self.novelty[items]})

    def rank_labels(self, part: slice) -> list[list[str]]:
        """Lists each item's labels, the likeliest first. A blank item has none."""
        found = zip(self.probabilities[part].argmax(1).tolist(), self.blank[part], strict=True)
        return [[] if blank else [self.labels[place]] for place, blank in found]

    def spell_labels(self, part: slice) -> list[str]:
        return list(map(JOINER.join, self.rank_labels(part)))

    def list_classes(self) -> Array:
        """Lists the classes that were answered, with an entry for each time."""
        return np.asarray(self.probabilities.argmax(1)[~self.blank])

    def observe(self, seen: Observations) -> None:
        # Metrics need no key, so they never show a caller's text.
        for place in self.list_classes().tolist() if self.own_labels else ():
            seen.classes[self.labels[place]] = seen.classes.get(self.labels[place], 0) + 1
        seen.confidence = [max(shares) for shares in sample_rows(self.probabilities)]
        super().observe(seen)


class LabelSetPredictions(Predictions):
    """A multi-label model's answers: each label whose probability reaches its own threshold.

    `label` and `confidence` are those of the likeliest label that an item has.
    """

    def mark_labels(self, part: slice | Array = slice(None)) -> Array:
        """Marks the labels that each item has: bool [items, labels]."""
        return np.asarray((self.probabilities[part] >= self.thresholds) & ~self.blank[part, None])

    def rank_labels(self, part: slice) -> list[list[str]]:
        chosen = self.mark_labels(part)
        items, classes = np.nonzero(chosen)
        order = np.lexsort((-self.probabilities[part][chosen], items))
        names = np.array(self.labels, object)[classes[order]].tolist()
        starts = np.searchsorted(items, np.arange(len(chosen) + 1)).tolist()
        return list(map(names.__getitem__, map(slice, starts, starts[1:])))

    def find_segments(self, cuts: Cuts, index: int, shares: Floats) -> list[Segment]:
        """Finds, for each label, the runs of windows that have it. They may overlap."""
        found = []
        for n in np.flatnonzero((shares >= self.thresholds).any(0)).tolist():
            runs = cuts.find_segments(index, shares[:, [n]], [self.labels[n]], self.thresholds[n])
            found += [each for each in runs if each["label"] is not None]
        return sorted(found, key=itemgetter("start"))

    def records(self, part: slice) -> list[Answer]:
        shares = self.probabilities[part]
        firsts = (shares + self.mark_labels(part)).argmax(1)  # with no label, the likeliest
        confidence = shares[np.arange(len(firsts)), firsts].tolist()
        found = zip(super().records(part), self.rank_labels(part), confidence, strict=True)
        return [
            {"labels": names, **record, "label": names[0] if names else None, "confidence": share}
            for record, names, share in found
        ]

    def tabulate_items(self, items: slice | Array) -> dict[str, Any]:
        columns = super().tabulate_items(items)
        del columns["label"], columns["confidence"]
        chosen = self.mark_labels(items)
        packed = np.packbits(chosen, 1)
        _, firsts, codes = np.unique(packed, return_index=True, return_inverse=True, axis=0)
        names = np.array(self.labels, object)
        cells = [JOINER.join(names[chosen[first]]) for first in firsts]
        return {"labels": texts_at(cells, codes), **columns}

    def list_classes(self) -> Array:
        return np.nonzero(self.mark_labels())[1]


def plan(task: Encoder, inputs: Inputs[Any], options: ClassifyOptions) -> Plan[Answers]:
    if labels := options.candidate_labels:
        task = make_candidates(task, labels, options.hypothesis_template, options.multi_label)
    elif not task.contract.labels:
        raise InputError("An embedder has no labels. Call `embed`, or give `candidate_labels`.")
    elif options.hypothesis_template or options.multi_label:
        raise InputError("`hypothesis_template` and `multi_label` need `candidate_labels`.")
    if options.normal is not None and options.normal not in task.contract.labels:
        known = quote_value(list(task.contract.labels))
        raise InputError(
            f"`normal` is {quote_value(options.normal)}. The model's labels are {known}."
        )
    if options.explain:
        return plan_items(classify, task, inputs, options, list_explained_widths)
    return plan_items(classify, task, inputs, options)


def classify(task: Encoder, encoded: Encoded, options: ClassifyOptions) -> Runs[Predictions]:
    contract, cuts, least = task.contract, encoded.cuts, options.min_confidence or 0
    outputs = rows = yield from task.run_rows(encoded, OUTPUTS, ANY_EXIT)
    if cuts:
        outputs = cuts.merge(rows)
        apply_verdicts(outputs["probabilities"], rows["probabilities"], cuts, contract, options)
    faulty = np.asarray(~np.isfinite(outputs["logits"]).all(axis=1))
    importance = []
    for index, label in enumerate(outputs["probabilities"].argmax(1) if options.explain else ()):
        spans = yield from explain_label(task, encoded, rows, index, label)
        faulty[index] |= not all(math.isfinite(span["score"]) for span in spans)
        if not faulty[index]:
            importance.append(spans)
    items, outputs = refuse_faulty(encoded.items, outputs, faulty)
    found = (LabelSetPredictions if contract.thresholds else Predictions)(
        items.places,
        labels=contract.labels,
        own_labels=options.candidate_labels is None,
        probabilities=outputs["probabilities"],
        logits=outputs["logits"],
        top_k=options.top_k,
        min_confidence=least,
        thresholds=[max(each, least) for each in contract.thresholds],
        blank=np.zeros(len(items), bool) if encoded.blank is None else encoded.blank[~faulty],
        importance=importance,
    )
    if cuts:
        answered, shares = np.flatnonzero(~faulty).tolist(), rows["probabilities"]
        found.segments = [found.find_segments(cuts, n, shares[cuts.rows_of(n)]) for n in answered]
        found.tabulated = cuts.tabulated
        if options.normal is None:
            warn_of_other_labels(items, found, cuts.unit)
    return found.judge_novelty(task, items, outputs)


def classify_lone(task: Encoder, run: Run, item: object, options: ClassifyOptions) -> Answer | None:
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
        score, is_unusual = task.score_novelty(outputs["distance"].item())
        record["novelty"] = float(score)
        if is_unusual:
            record["warnings"] = [task.novelty_warning]
    return record


def apply_verdicts(
    shares: Floats, windows: Floats, cuts: Cuts, contract: EncoderContract, options: ClassifyOptions
) -> None:
    """Changes `shares`, each item's mean over its `windows`, where a part of it must decide."""
    normal = None if options.normal is None else contract.labels.index(options.normal)
    if contract.thresholds:  # an item has every label that a part of it has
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


def warn_of_other_labels(items: Items, found: Predictions, unit: str) -> None:
    """Warns of items with a part whose label differs, since a mean may hide a fault there."""
    others = [
        [each for each in segments if each["label"] not in (*labels, None)]
        for segments, labels in zip(found.segments, found.rank_labels(slice(None)), strict=True)
    ]

    def message(index: int) -> str:
        longest = max(others[index], key=lambda each: each["end"] - each["start"])
        return (
            f"Parts of it have another label, such as {quote_value(longest['label'])} from {unit} "
            f"{longest['start']:,} to {longest['end']:,}. See `segments`, or set `normal`."
        )

    items.warn("mixed", np.array([bool(each) for each in others]), message)


def count_numbers(task: Encoder, inputs: Inputs[Any], options: ClassifyOptions) -> int:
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
    has_classes=True,
    item_fields=("sequences", "texts", "images"),
    reply_field="predictions",
    options=ClassifyOptions,
    answer_schema=Prediction,
    reply_numbers=count_numbers,
    plan=plan,
    json_only=("explain",),
    answer_lone=classify_lone,
    describe=describe_labels,
)

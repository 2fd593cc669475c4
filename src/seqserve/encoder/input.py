"""Where inputs and heads meet: an encoder's contract, items as a graph's rows, and their runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import Field, PositiveFloat

from ..core.arrays import Array, Floats, Tensors
from ..core.errors import InputError
from ..core.items import Examples, Inputs, Items
from ..core.panel import pad_rows
from ..core.record import Record
from ..io.answers import SAMPLED_ITEMS, Answer, AnswerGroup, Answers, Observations
from ..io.options import Reading, Source
from ..runtime.plan import Plan, Rows, Runs, blocks
from ..task import Contract, Facts, ItemField, Route, Task
from .windows import Cuts, WindowOptions

INTERVAL_LEVEL = 0.9
# The input `depth` of a graph with early exits: the fewest layers that a row passes, or these.
ANY_EXIT, NO_EXIT = -1, 1 << 20
NOVEL_DISTANCE = 1.0  # training scales a graph's `distance` so that the warning starts here
NOVELTY_OUTPUTS = ("distance", "levels")
NOVELTY_FIELD: Any = Field(
    None, description="The share of validation items that looked less unusual."
)


class Target(Record, defer_build=True):
    """The number that a regressor predicts: `mean + std * logit`, within its bounds."""

    mean: float = 0.0
    std: PositiveFloat = 1.0
    low: float | None = None  # where the training targets pile up, or 0 if none was negative
    high: float | None = None
    # For a few rising values: the value, and the errors at the low and high ends of its interval.
    errors: tuple[tuple[float, float, float], ...] = ()

    @property
    def bounds(self) -> tuple[float, float]:
        return -np.inf if self.low is None else self.low, np.inf if self.high is None else self.high

    def intervals(self, values: Floats) -> Floats | None:
        """Gives each value's low and high end, [items, 2], or None if it was never calibrated."""
        if not self.errors:
            return None
        knots, *ends = zip(*self.errors, strict=True)
        errors = np.column_stack([np.interp(values, knots, each) for each in ends])
        return np.asarray((values[:, None] + errors).clip(*self.bounds))


class EncoderContract(Contract):
    """What a bundle says about the outputs of an encoder. Each input's contract adds to it."""

    # Of the logits. A regressor's one label is its target, and an embedder has none.
    labels: tuple[str, ...]
    temperature: PositiveFloat = 1.0  # divides the logits
    thresholds: tuple[float, ...] = ()  # a multi-label model has one for each label
    target: Target | None = None  # a regressor has one
    strict_tags: bool = False  # a tagger learned that a B tag opens every entity
    embedding_width: int = 0  # export sets it; 0 for a graph that gives no `embedding`
    # Evenly spaced quantiles of the graph's `distance` on validation items; empty if it has none.
    novelty: tuple[float, ...] = ()
    exits: tuple[int, ...] = ()  # the layers before each early exit
    exits_reason: str = ""  # what validation showed of exits, if they were tried

    def describe_extras(self) -> Facts:
        """Says what the model gives besides the answer of its head."""
        extras = ["a novelty score"] if self.novelty else []
        if self.embedding_width:
            extras.append(f"a vector of {self.embedding_width:,} numbers on /embed")
        facts = {"also": " and ".join(extras), "early exits": self.exits_reason}
        return {name: fact for name, fact in facts.items() if fact}

    def set_depth(self, rows: Rows, depth: int) -> Rows:
        """Has these rows answered by the first exit after `depth` layers or more, sure or not."""
        if not self.exits or depth == ANY_EXIT:
            return rows
        inputs = rows.inputs | {"depth": np.full(rows.count, depth, np.int32)}
        return replace(rows, inputs=inputs, key=(rows.key, "depth"))


Gather = Callable[[Array], Tensors]  # gives a graph's inputs for the rows at these indices


@dataclass(frozen=True, slots=True)
class Occlusion:
    """The spans of one row, and copies of the row that each have one of them hidden."""

    spans: Sequence[tuple[int, int]]  # [start, end) in the caller's steps or characters
    hide: Gather  # the copies go span by span
    ways: int = 1  # copies for each span, whose score is the mean over them


@dataclass(frozen=True, slots=True)
class Encoded:
    """A group's items that passed their checks. Without `cuts`, each is one row."""

    items: Items
    widths: Array  # [rows]: tokens
    inputs: Gather
    occlude: Callable[[int], Occlusion] | None = None  # the row at this index
    cuts: Cuts | None = None
    blank: Array | None = None  # bool [items]: texts with nothing to read, which get no label
    # For each token of the texts that is read: its text, its place among the tokens of all rows
    # end to end, and its characters [tokens, 2]. Where windows overlap, the more central has it.
    locate_tokens: Callable[[], tuple[Array, Array, Array]] | None = None
    key: Hashable = None  # of its `Rows`

    def first_row(self, index: int) -> int:
        return int(self.cuts.offsets[index]) if self.cuts else index

    def rows(self, indices: Array, width: int) -> Rows:
        return Rows(self.inputs(indices), len(indices), width, self.key)


def gather_ranges(columns: Tensors, starts: Array, lengths: Array) -> Gather:
    """Makes a row of each range of these columns. `lengths` are int32, as a graph takes them."""

    def gather(indices: Array) -> Tensors:
        firsts, own = starts[indices], lengths[indices]
        width = max(own.tolist())
        rows = {name: pad_rows(column, firsts, width) for name, column in columns.items()}
        rows["lengths"] = own
        return rows

    return gather


class Encoder(ABC):
    """Makes the rows of a graph from one kind of item, and runs them. A head sees only this."""

    field: ClassVar[ItemField]
    truncates: ClassVar[bool] = False  # where one row is wanted, a long item is cut to its start
    unit_vectors: ClassVar[bool] = False  # the mean of its windows' vectors keeps their length
    novelty_warning: ClassVar[str] = (
        "It is unlike the training data, so its answer may be wrong however confident it looks."
    )
    contract: EncoderContract
    block_tokens: int

    @abstractmethod
    def encode(self, items: Any, options: WindowOptions) -> Encoded:
        """Checks and encodes one group of the items that `parse` or `read` gave."""

    def encode_usual(self, item: object) -> Tensors | None:
        """Gives the graph's inputs for an item that `encode` would neither cut nor warn of."""
        return None

    @cached_property
    def _novelty_curve(self) -> tuple[Floats, Floats]:
        return np.array(self.contract.novelty), np.linspace(0, 1, len(self.contract.novelty))

    def score_novelty(self, distances: Any) -> tuple[Any, Any]:
        """Scores one `distance` or an array of them, and says which call for a warning.

        A score is the share of validation items whose `distance` was less.
        """
        return np.interp(distances, *self._novelty_curve), distances > NOVEL_DISTANCE

    def check_options(self, options: WindowOptions) -> None:
        """Refuses the options that mean nothing for this kind of item."""
        if options.sample_rate and self.field != "sequences":
            raise InputError(f"`sample_rate` is for sequences, not {self.field}.")

    def count_extra_rows(self, items: Any, options: WindowOptions) -> int:
        """Estimates a group's windows after each item's first, from its shapes alone."""
        return 0

    def count_rows(self, inputs: Inputs[Any], options: WindowOptions) -> int:
        """Counts a request's items, with a long one counted once for each window."""
        extra = (self.count_extra_rows(items, options) for items in inputs.groups)
        return inputs.roster.count + sum(extra)

    def count_tokens(self, widths: Array) -> int:
        """Counts the tokens that the model reads for rows of these widths."""
        return int(sum(widths.tolist()))

    def encode_all(self, inputs: Inputs[Any], options: WindowOptions) -> list[Encoded]:
        """Encodes every group, and keeps those that still have items after their checks."""
        self.check_options(options)
        groups = (self.encode(items, options) for items in inputs.groups)
        return [encoded for encoded in groups if len(encoded.items)]

    def run_rows(
        self, encoded: Encoded, names: Collection[str], depth: int = NO_EXIT
    ) -> Runs[Tensors]:
        """Runs the rows in blocks of similar width. Keeps the named outputs that the graph has."""
        count, found = len(encoded.widths), {}
        for block, width in blocks(encoded.widths, self.block_tokens):
            outputs = yield self.contract.set_depth(encoded.rows(block, width), depth)
            kept = {name: outputs[name] for name in names if name in outputs}
            if count == 1:
                return kept
            for name, output in kept.items():
                if name not in found:
                    found[name] = np.empty((count, *output.shape[1:]), output.dtype)
                found[name][block] = output
        return found


class Input(Encoder, Task):
    """The task of an encoder model: it reads and encodes one kind of item, whatever the head."""

    name: ClassVar[str]  # "text" makes the kind "text_classifier" with the head `CLASSIFY`

    def __init__(self, contract: EncoderContract, head: Route) -> None:
        super().__init__(contract)
        self.kind, self.serves, self.route = f"{self.name}_{head.serves}", head.serves, head.name
        self.head = head

    @classmethod
    def open(cls, contract: Any, route: Route, folder: Path) -> Self:
        return cls(contract, route)

    @abstractmethod
    def read_labelled(self, source: Source, reading: Reading) -> Examples:
        """Reads all of a source's items with their labels, to score the model on."""

    def item_rows(self, inputs: Inputs[Any]) -> dict[int, Rows]:
        """Gives the first row of each item that passes its checks, by its place in the roster."""
        by_place, options = {}, WindowOptions(window=False if self.truncates else None)
        for encoded in self.encode_all(inputs, options):
            for index, place in enumerate(encoded.items.places.tolist()):
                row = encoded.first_row(index)
                by_place[place] = encoded.rows(np.array([row]), int(encoded.widths[row]))
        return {place: by_place[place] for place in sorted(by_place)}

    def first_rows(self, items: Sequence[object]) -> list[Rows]:
        return list(self.item_rows(self.parse(items)).values())


@dataclass
class ItemAnswers(AnswerGroup):
    """The base of a head's answers to one group."""

    item_places: Array
    _: KW_ONLY
    novelty: Floats | None = None  # [items]: the share of validation items that looked less unusual
    novel: int = 0  # items that were warned of
    levels: Floats | None = None  # [items, channels]: each one's mean, in training z-scores

    @property
    def places(self) -> Array:
        return self.item_places

    def judge_novelty(self, task: Encoder, items: Items, outputs: Tensors) -> Self:
        """Scores how unlike the training data the items are, and warns of the strangest."""
        self.levels = outputs.get("levels")
        if "distance" in outputs:
            self.novelty, unusual = task.score_novelty(outputs["distance"][:, 0])
            self.novel = int(np.count_nonzero(unusual))
            if self.novel:
                items.warn("novel", unusual, task.novelty_warning)
        return self

    def add_novelty(self, records: list[Answer], part: slice) -> list[Answer]:
        if self.novelty is not None:
            for record, score in zip(records, self.novelty[part].tolist(), strict=True):
                record["novelty"] = score
        return records

    def observe(self, seen: Observations) -> None:
        if self.levels is not None:
            seen.drift = [max(map(abs, each)) for each in sample_rows(self.levels)]
        if self.novelty is not None:
            seen.judged += len(self.novelty)
            seen.novel += self.novel


def sample_rows(rows: Floats) -> list[list[float]]:
    """Takes the few evenly spaced rows that the metrics look at."""
    return list(rows[:: -(-len(rows) // SAMPLED_ITEMS)].tolist())


def plan_items(
    answer: Callable[[Any, Encoded, Any], Runs[AnswerGroup]],
    task: Encoder,
    inputs: Inputs[Any],
    options: WindowOptions,
    list_widths: Callable[[Encoded], Array] = attrgetter("widths"),
) -> Plan[Answers]:
    """Plans a head: `answer` takes the task, each encoded group in turn, and the options.

    `list_widths` gives the width of every row that `answer` will run.
    """
    groups = task.encode_all(inputs, options)

    def runs() -> "Runs[Answers]":  # quoted, or each request would build the type
        answered = []
        for encoded in groups:
            answered.append((yield from answer(task, encoded, options)))
        return Answers(inputs.roster, [each for each in answered if len(each.places)])

    return Plan(runs(), sum(task.count_tokens(list_widths(each)) for each in groups))


def refuse_faulty(items: Items, outputs: Tensors, faulty: Array) -> tuple[Items, Tensors]:
    """Refuses the items whose outputs are not finite, which `faulty` marks."""
    message = "the model's output is not finite. Check the item's values and units."
    kept = items.refuse(faulty, message)
    if kept is items:
        return items, outputs
    return kept, {name: output[~faulty] for name, output in outputs.items()}

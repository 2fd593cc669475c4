"""What a family of models provides: a contract, a task that reads items, and routes to answers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Protocol, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from .core.items import Examples, Inputs
from .core.record import Record
from .io.answers import Answer, Answers
from .io.options import Reading, Source, Stepping
from .runtime.plan import BATCH_TOKENS, Plan, Result, Rows, Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_LISTED = 12  # names in a line for a person

Facts = dict[str, str]  # for a person, by a short heading
Scores = dict[str, Any]
ItemField = Literal["sequences", "texts", "images"]  # where a request has its items


@dataclass(frozen=True)
class Signature:
    """What a request must hold to suit a model."""

    route: str = ""
    field: str = ""
    channels: tuple[str, ...] | None = None  # in the order of unnamed ones; None takes any
    past: frozenset[str] = frozenset()  # covariates
    future: frozenset[str] = frozenset()
    static: frozenset[str] = frozenset()
    categorical: frozenset[str] = frozenset()
    step: str | None = None  # a frequency or a sample rate, where training knew it

    def change_from(self, old: "Signature") -> str | None:
        """Says why a request that suits `old` may not suit this model, or None if all do."""
        if (self.route, self.field) != (old.route, old.field):
            return f"it takes {self.field} on /{self.route}, not {old.field} on /{old.route}"
        counts = {len(self.channels or ()), len(old.channels or ())}
        is_lone = counts == {1}  # its name does not matter
        if self.channels is not None and self.channels != old.channels and not is_lone:
            before = "any channels" if old.channels is None else list_names(old.channels)
            return f"it takes the channels {list_names(self.channels)}, not {before}"
        roles = {
            "past covariates": (self.past, old.past),
            "covariates known in advance": (self.future, old.future),
            "static covariates": (self.static, old.static),
            "covariates that hold text": (self.categorical, old.categorical),
        }
        for role, (new, known) in roles.items():
            if new != known:
                return f"its {role} are {list_names(sorted(new))}, not {list_names(sorted(known))}"
        if self.step and old.step and self.step != old.step:
            return f"its steps are {self.step}, not {old.step}"
        return None


def list_names(names: Sequence[object]) -> str:
    """Joins names for a person to read, and counts those past the first few."""
    shown = ", ".join(map(str, names[:MOST_LISTED])) or "none"
    more = len(names) - MOST_LISTED
    return f"{shown} and {more:,} more" if more > 0 else shown


class Contract(Record, defer_build=True):
    """What a manifest stores for a task: its labels, channels, lengths and calibration."""

    def input_signature(self) -> Signature:
        return Signature()

    def describe(self) -> Facts:
        """Says what the model reads, for `seqserve info` and the service's page."""
        return {}

    def make_example(self) -> Any:
        """Makes up an item, for a model whose stored example comes from its training data."""
        return None


def make_wave(steps: int, period: int, mean: float, spread: float) -> list[float]:
    """Makes a noisy sine wave. Two digits of its level are kept, so as not to give data away."""
    noise = np.random.default_rng(0).normal(0, 0.2, steps)
    wave = np.sin(math.tau * np.arange(steps) / period) + noise
    values = float(f"{mean:.2g}") + spread * wave
    return list(values.round(3 - math.floor(math.log10(spread))).tolist())


class Reader(ABC):
    """Turns lists and tables into a route's inputs."""

    piece_items: ClassVar[int] = 8192  # of a long list, that are prepared at once
    stepping = Stepping()  # how the rows of a series become steps

    def with_options(self, options: object) -> Self:
        """Gives this reader, or a copy that follows what the options say of steps."""
        if not isinstance(options, Stepping) or options.steps() == self.stepping.steps():
            return self
        reader = copy(self)
        reader.stepping = options
        return reader

    @abstractmethod
    def parse(self, items: Sequence[object], first: int = 0) -> Inputs[Any]:
        """Parses a request's list, or an array with an item a row. The roster notes bad items.

        `first` counts the items that came before these.
        """

    def parse_in_pieces(self, items: Iterable[object]) -> Iterator[Inputs[Any]]:
        """Parses any number of items, in bounded memory."""
        if isinstance(items, Examples):
            yield from (self.parse(part, first) for first, part in items.split(self.piece_items))
            return
        remaining, done = iter(items), 0
        while piece := list(islice(remaining, self.piece_items)):
            yield self.parse(piece, done)
            done += len(piece)

    @abstractmethod
    def read(self, source: Source, reading: Reading) -> Iterator[Inputs[Any]]:
        """Reads the items of a file, a body or a data frame, in pieces of bounded size."""

    def read_items(self, table: Source) -> Iterator[Inputs[Any]]:
        """Reads a table that stands for a request's list, so its items come as the list's would."""
        return self.read(table, Reading(**self.stepping.steps()))


class Task(Reader):
    """Reads items for one kind of model. Training, the commands and the service all use it."""

    kind: str  # this and the next are stored in the manifest, as `kind` and `task`
    serves: str
    route: str  # the one that `predict` and `evaluate` take
    field: ClassVar[ItemField]
    answer_column: ClassVar[str] = "label"  # the name that the y of `(X, y)` takes in a table
    Contract: ClassVar[type[Contract]]
    block_tokens = BATCH_TOKENS  # padded tokens in a block of rows; a GPU measures its own
    reads_tables: ClassVar[bool] = True
    quick_bytes: ClassVar[int] = 128 * 1024  # of items in JSON that take a few ms at most to check

    def __init__(self, contract: Any) -> None:
        self.contract = contract

    @property
    def season(self) -> int | None:
        """The steps in one cycle of the training data, where the model has one."""
        return None

    @classmethod
    def open(cls, contract: Any, route: "Route", folder: Path) -> Self:
        """Makes the task of a bundle, given its main route and the folder with its files."""
        return cls(contract)

    def check_request(self, items: Sequence[object]) -> None:
        """Refuses a request to the service whose items would cost too much to parse."""

    def save(self, folder: Path) -> None:
        """Writes the files that `open` reads, such as a tokenizer."""

    @abstractmethod
    def probes(self) -> list[object]:
        """Makes up items of several lengths, as plain JSON, for warm-up and checks with no data."""

    @abstractmethod
    def first_rows(self, items: Sequence[object]) -> list[Rows]:
        """Gives the graph's inputs for each item's first run, without the refused items."""


class Runner(Protocol):
    """A loaded model, as scoring needs it."""

    @property
    def task(self) -> "Task": ...

    def run(self, plan: Plan[Result]) -> Result: ...


def parse_whole(given: object) -> object:
    """Turns 24.0 into 24, as JSON may spell it, and refuses true and false."""
    if isinstance(given, bool):
        raise ValueError("it takes a whole number")
    return int(given) if isinstance(given, float) and given.is_integer() else given


Whole = BeforeValidator(parse_whole)
Count = Annotated[int, Field(ge=1), Whole]


class Options(Record):
    """The options that every route has. Each field of a subclass is a field of its requests."""

    truncate: bool = Field(True, description="False refuses an item longer than the model reads.")
    on_error: Literal["fail", "skip"] = Field(
        "fail", description="With skip, an item that cannot be answered does not stop the others."
    )

    @property
    def item_limit(self) -> tuple[int, str] | None:
        """Where an option makes each item costly: the most items in a request, and that option."""
        return None

    def share_flags(self, reading: Reading) -> tuple[Self, Reading]:
        """Completes these options and a table's reading flags with what the other implies."""
        return self, reading


class AnswerSchema(BaseModel):
    """Describes one entry of a reply, for OpenAPI."""

    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False, defer_build=True)

    id: str | int | None = None
    warnings: list[str] = Field([], description="What was done to the input, such as truncation.")


def own_reader(task: Task) -> Reader:
    return task


@dataclass(frozen=True)
class Route:
    """Something that a model can be asked. The service, the commands and `Model` follow it."""

    name: str  # its path, and its method of `Model`
    summary: str
    serves: str  # what a model is called whose main route this is, such as "classifier"
    item_fields: tuple[str, ...]  # the fields of a request that may hold its items
    reply_field: str
    options: type[Options]
    answer_schema: type[AnswerSchema]
    # Both take a task that it serves, that task's inputs, and this route's options.
    reply_numbers: Callable[[Any, Inputs[Any], Any], int]  # from shapes alone, before any work
    plan: Callable[[Any, Inputs[Any], Any], Plan[Answers]]
    # A short cut for one item in Python. It takes the task, a graph, the item and the options, and
    # gives what `plan` would, or None for an item that needs `plan`.
    answer_lone: Callable[[Any, Run, object, Any], Answer | None] | None = None
    has_classes: bool = False  # the contract's `labels` are classes, and not a target's name
    takes_pairs: bool = True  # of texts
    names_channels: bool = False  # an answer repeats their names
    # Where one answer may be huge: the numbers in each list of its JSON, and in each row of a
    # table. It takes the task, one group of its inputs, and the options.
    measure_lines: Callable[[Any, Any, Any], tuple[int, int]] | None = None
    describe: Callable[[Any], Facts] | None = None  # says what it gives, from the contract
    reader: Callable[[Any], Reader] = own_reader  # what reads its items, given the task
    # A reply lists each answer's own `reply_field` bare, and has the rest of them in `details`.
    bare: bool = False
    reads_future: bool = False  # it takes a second table, with the coming values of covariates
    json_only: tuple[str, ...] = ()  # options that add what a table has no room for
    command: str = "predict"  # the one that has its options as flags
    evaluation: type[Record] = Record  # the flags of `evaluate` that apply
    # Draws pieces of answers: their first series, or those with the given ids.
    draw: Callable[[Iterable[Answers], object], "Figure"] | None = None
    # Takes a function that answers every piece, and the options. Adds a piece with their sums.
    add_totals: Callable[[Callable[[Any], Iterator[Answers]], Any], Iterator[Answers]] | None = None

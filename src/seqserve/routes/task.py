"""Pre- and post-processing for each kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import islice
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal, Protocol, Self, cast

from pydantic import ValidationError

from ..core.errors import BundleError, describe_invalid
from ..core.items import Inputs
from ..core.record import Record
from ..io.options import Reading, Source, Stepping
from ..runtime.bundle import Bundle, unreadable
from ..runtime.plan import BATCH_TOKENS, Plan, Result, Rows

# Stored in manifests, so the names on the left never change.
TASKS = {
    "series_classifier": "encoder.classify.series.task:SeriesTask",
    "text_classifier": "encoder.classify.text.task:TextTask",
    "image_classifier": "encoder.classify.image.task:ImageTask",
    "series_regressor": "encoder.regress.series:SeriesRegressorTask",
    "text_regressor": "encoder.regress.text:TextRegressorTask",
    "text_embedder": "encoder.embed.text:TextEmbedderTask",
    "forecaster": "forecaster.trained:TrainedTask",
    "chronos": "forecaster.chronos:ChronosTask",
}

Scores = dict[str, Any]


class Runner(Protocol):
    """A loaded model, as scoring needs it."""

    @property
    def task(self) -> "Task": ...

    def run(self, plan: Plan[Result]) -> Result: ...


class Reader(ABC):
    """Turns lists and tables into a route's inputs."""

    piece_items: ClassVar[int] = 8192  # of a long list, that are prepared at once
    stepping = Stepping()  # how the rows of a series become steps

    def with_options(self, options: object) -> Self:
        """This reader, or a copy that follows what the options say of steps."""
        if not isinstance(options, Stepping) or options.steps() == self.stepping.steps():
            return self
        reader = copy(self)
        reader.stepping = options
        return reader

    @abstractmethod
    def parse(self, items: Sequence[object], first: int = 0) -> Inputs[Any]:
        """A request's list, or an array with an item a row. Bad items are noted in the roster.

        `first` counts the items that came before these.
        """

    def parse_in_pieces(self, items: Iterable[object]) -> Iterator[Inputs[Any]]:
        """Any number of items, in bounded memory."""
        remaining, done = iter(items), 0
        while piece := list(islice(remaining, self.piece_items)):
            yield self.parse(piece, done)
            done += len(piece)

    @abstractmethod
    def read(self, source: Source, reading: Reading) -> Iterator[Inputs[Any]]:
        """The items of a file, a body or a data frame, in pieces of bounded size."""

    def read_items(self, table: Source) -> Iterator[Inputs[Any]]:
        """A table that stands for a request's list, so that its items come as the list's would."""
        return self.read(table, Reading(**self.stepping.steps()))


class Task(Reader):
    """Reads items for one kind of model. Training, the commands and the service all use it."""

    kind: ClassVar[str]
    serves: ClassVar[str]  # a manifest's `task`, which decides the routes that it answers
    route: ClassVar[str]  # the one of those that `predict` and `evaluate` take
    field: ClassVar[Literal["sequences", "texts", "images"]]
    answer_column: ClassVar[str] = "label"  # the name that the y of `(X, y)` takes in a table
    Contract: ClassVar[type[Record]]
    block_tokens = BATCH_TOKENS  # padded tokens in a block of rows; a GPU measures its own

    def __init__(self, contract: Any, folder: Path | None = None) -> None:
        """`folder` holds the task's own files, such as a tokenizer."""
        self.contract = contract

    def save(self, folder: Path) -> None:
        """Writes the files that `__init__` reads."""

    @abstractmethod
    def probes(self) -> list[object]:
        """Made-up items of several lengths, as plain JSON, for warm-up and checks without data."""

    @abstractmethod
    def first_rows(self, items: Sequence[object]) -> list[Rows]:
        """The graph's inputs for each item's first run. Items that it refuses are left out."""


def task_class(bundle: Bundle) -> type[Task]:
    kind = bundle.manifest.kind
    if kind not in TASKS:
        raise BundleError(f"{bundle.folder} holds a {kind!r} model. Upgrade seqserve to open it.")
    return cast(type[Task], resolve_name(f"seqserve.{TASKS[kind]}"))


def open_task(bundle: Bundle) -> Task:
    task = task_class(bundle)
    bundle.verify(bundle.task_files())
    return task(open_contract(bundle), bundle.folder)


def open_contract(bundle: Bundle) -> Record:
    try:
        return task_class(bundle).Contract.model_validate(bundle.manifest.contract)
    except ValidationError as error:
        raise unreadable(bundle.folder, describe_invalid(error)) from error
